"""Sees which Python code and which built-in functions a call runs, as a profiler does."""

import contextlib
import cProfile
import dis
import functools
import importlib._bootstrap
import inspect
import logging
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

import tremula._engine as _engine
from tremula.torch import private
from tremula.torch.obstacles import Kind, Obstacles, Pause, Refusal
from tremula.torch.reads import trust
from tremula.torch.reads.attributes import Attributes
from tremula.torch.reads.bytecode import codes_in, names_in
from tremula.torch.reads.classes import Classes
from tremula.torch.reads.modules import Modules
from tremula.torch.reads.patches import Patches
from tremula.torch.reads.shadows import Shadows
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Item, Variable
from tremula.torch.reads.trust import Trust


def _code_of(function: Any) -> types.CodeType:
    return inspect.unwrap(function).__code__


_IMPORT = _code_of(importlib._bootstrap._find_and_load)  # type: ignore[attr-defined]
# These are no part of the call: they act only once, or ask about the machine.
_ASIDE = {
    id(_IMPORT),
    id(_code_of(warnings._showwarnmsg)),  # type: ignore[attr-defined]
    *(id(_code_of(function)) for function in private.MACHINE_QUERIES),
}
_ENVIRONMENT_LOOKUP = _code_of(type(os.environ).__getitem__)
_REFUSED = {
    id(
        _code_of(logging.Logger.findCaller)
    ): "It logs more than texts, numbers, arrays and tensors.",
    id(_code_of(torch.manual_seed)): "It calls manual_seed().",
    id(_code_of(type(os.environ).__iter__)): "It goes through all environment variables.",
}
# Besides the user's, their code computes with numbers that may be data.
_COMPUTES = ("torch.optim", "torch.nn.utils", "torch.nn.modules", "torch.distributions")
UNSEEN = object()
_ALL_CODE = 0  # in place of an id
_FUNCTION_PARTS = {"__defaults__", "__kwdefaults__", "__closure__"}
_HOOKED_BY_CLASSES = "__init__", "__post_init__", "__setattr__", "__getattribute__"


def _environment_variable(name: str, _: Any) -> str | None:
    return os.environ.get(name)


def _running_frame() -> types.FrameType:
    """The innermost one that is neither Tremula's nor a library's."""
    frame = sys._getframe(1)
    while frame.f_back and trust.of_code(frame.f_code, frame.f_globals) not in trust.FOLLOWED:
        frame = frame.f_back
    return frame


def can_see_frames() -> bool:
    """It cannot at a debugger's prompt, nor beside a profiler that it could not put back."""
    outer, events = sys.getprofile(), list[None]()
    if outer is not None and not callable(outer) and not isinstance(outer, cProfile.Profile):
        return False
    sys.setprofile(lambda *_: events.append(None))
    _environment_variable("", None)
    restore_profiler(outer)
    return bool(events)


def restore_profiler(outer: Any) -> None:
    sys.setprofile(outer if callable(outer) else None)
    if isinstance(outer, cProfile.Profile):
        outer.enable()


class _Code(NamedTuple):
    """Code that has run, with certain globals. src/bindings/frames.cpp knows the fields' order."""

    code: types.CodeType  # keeps its id taken
    trust: Trust
    shadows: dict[str, Any]
    is_ordinary: bool  # so that later frames need nothing but the shadows
    harmless_calls: set[Any] | None  # of built-in functions. None if any is harmless


class Frames:
    """The profile function is `Events`, in C++. It reads the public tables, and calls `on_...`."""

    def __init__(
        self,
        snapshot: Snapshot,
        classes: Classes,
        modules: Modules,
        attributes: Attributes,
        patches: Patches,
        obstacles: Obstacles,
        pause: Pause,
    ) -> None:
        self._snapshot, self._classes, self._modules = snapshot, classes, modules
        self._attributes, self._patches = attributes, patches
        self._obstacles, self._pause = obstacles, pause
        self.shadows = Shadows()
        self.codes: dict[tuple[int, int], _Code] = {}  # by the ids of the code and the globals
        self._ran: set[int] = set()
        self._nested: set[int] = set()  # in the code that has run, so the call may have made it
        self._waiting: dict[int, list[types.FunctionType]] = {}  # by the code's id
        self.on_return: dict[types.FrameType, Callable[[Any], None]] = {}
        self.opaque: set[int] = set()  # the code that may have C call something unseen
        self._named_parts: set[str] = set()
        self._harmless_calls: dict[Trust, set[Any]] = {}
        self._events: _engine.Events | None = None
        self._thread = threading.get_ident()
        # For where no frame can be seen: each function that is reached counts as running.
        self.assumes_all_run = False
        self._assumed: list[types.FunctionType] = []
        # By a name: what each frame of a library's function of that name runs inside.
        self.around: dict[str, Callable[[types.FrameType], AbstractContextManager[None]]] = {}
        # For a frame of new code: what it runs inside unobserved, if it is no part of the program.
        self.around_report: Callable[[types.FrameType], Any] = lambda _: None
        self.on_stopped: Callable[[types.FrameType], None] = lambda _: None  # by a frame's event
        self.on_opaque: Callable[[], None] = lambda: None
        self.on_many_events: Callable[[int], None] = lambda _: None  # told how many more
        # Tells whether such a call needs no more notice, from any code that is trusted alike.
        self.on_built_in: Callable[[types.FrameType, Any, Trust], bool] | None = None

    def __enter__(self) -> None:
        self._outer, self._events = sys.getprofile(), _engine.Events(self._pause, self)
        self._events.on_many = self.on_many_events
        sys.setprofile(self._events)

    def __exit__(self, *_: object) -> None:
        was_replaced = self._events and sys.getprofile() is not self._events
        self.stop()
        if was_replaced:
            self._obstacles.add(Kind.SURROUNDINGS, "It starts a profiler, or recurses too deeply.")

    def stop(self) -> None:
        events, self._events = self._events, None
        if events is None:
            return
        events.stop()
        if sys.getprofile() in (None, events):
            restore_profiler(self._outer)
        while self.on_return:
            self.on_return.popitem()[1](None)

    def release(self) -> None:
        for table in (self._waiting, self.codes, self._ran, self._nested):
            table.clear()

    def mark_opaque(self) -> None:
        """The running code has reached a function or a class that needs real numbers."""
        self.opaque.add(id(_running_frame().f_code) if self._events else _ALL_CODE)

    def is_in_opaque_code(self) -> bool:
        if not self.opaque:
            return False
        return _ALL_CODE in self.opaque or id(_running_frame().f_code) in self.opaque

    def callee_of(self, frame: types.FrameType) -> Any:
        """The built-in function that the frame is in, or None. UNSEEN, if it is calling something
        else that is written in C, such as a class or a partial."""
        if self._events is None or threading.get_ident() != self._thread:
            return None
        built_in = self._events.built_in_called_by(frame)
        is_call = "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return UNSEEN if built_in is None and is_call else built_in

    def has_run(self, code: types.CodeType) -> bool:
        return id(code) in self._ran

    def watch(self, function: types.FunctionType) -> None:
        """Its closure matters only if it runs."""
        if self.has_run(function.__code__):
            self._snapshot.read_closure(function)
        else:
            self._waiting.setdefault(id(function.__code__), []).append(function)
            self._read_parts(function, self._named_parts)
        if trust.of_code(function.__code__, function.__globals__) is Trust.USER:
            self._snapshot.read_fixed(self._snapshot.nodes[function], function, "__dict__")
        if self.assumes_all_run:
            self._assume_run(function)

    def _assume_run(self, function: types.FunctionType) -> None:
        """The outermost call does all the work, since functions lead too far for recursion."""
        self._assumed.append(function)
        if len(self._assumed) > 1:
            return
        for each in self._assumed:
            namespace, built_ins = each.__globals__, each.__builtins__  # type: ignore[attr-defined]
            for code in codes_in(each.__code__):
                frame: Any = types.SimpleNamespace(
                    f_code=code, f_globals=namespace, f_builtins=built_ins
                )
                if (id(code), id(namespace)) not in self.codes:
                    with self._snapshot.noting():
                        self._on_first_call(frame, self._snapshot.scope.trust_in(code, namespace))
        self._assumed.clear()

    def _read_parts(self, function: types.FunctionType, names: set[str]) -> None:
        if "__closure__" in names:
            self._snapshot.read_closure(function)
        for name in names - {"__closure__"}:
            self._snapshot.read_fixed(self._snapshot.nodes[function], function, name)

    def _add_named_parts(self, code: types.CodeType, is_followed: bool) -> None:
        """Functions take no hooks, so code that names a part of one may use that of any."""
        parts = _FUNCTION_PARTS if is_followed else _FUNCTION_PARTS - {"__closure__"}
        if new := parts.intersection(code.co_names) - self._named_parts:
            self._named_parts |= new
            for function in [x for functions in self._waiting.values() for x in functions]:
                self._read_parts(function, new)

    def on_opaque_code(self) -> None:
        """It starts, or goes on after a call."""
        with self._snapshot.noting():
            self.on_opaque()

    def on_call(self, frame: types.FrameType, known: _Code | None) -> None:
        """Of code that is new, or not ordinary."""
        code = frame.f_code
        if id(code) in _ASIDE:
            self._step_aside(frame)
            return
        level = known.trust if known else self._snapshot.scope.trust_in(code, frame.f_globals)
        if level is Trust.OWN:
            self.codes[id(code), id(frame.f_globals)] = _Code(code, level, {}, True, None)
            self._ran.add(id(code))
            return
        with self._snapshot.noting():
            if code is _ENVIRONMENT_LOOKUP:
                self._read_environment(frame.f_locals["key"])
            elif level is Trust.OPAQUE:
                self.on_opaque()
            elif level is Trust.LIBRARY and code.co_name in self.around:
                self._enter(frame, self.around[code.co_name](frame))
            elif level in trust.FOLLOWED and (context := self.around_report(frame)):
                self._enter(frame, context)
                return
            if known is None:
                self._on_first_call(frame, level)
            if known is None and code.co_freevars:
                # This refreshes the copy that Python may write back, over a stand-in in a cell.
                frame.f_locals  # noqa: B018

    def _enter(self, frame: types.FrameType, context: AbstractContextManager[None]) -> None:
        context.__enter__()

        def leave(_: Any) -> None:
            with self._pause:
                context.__exit__(None, None, None)

        self.on_return[frame] = leave

    def _step_aside(self, frame: types.FrameType) -> None:
        stack, caller = contextlib.ExitStack(), frame.f_back
        name = frame.f_locals["name"] if frame.f_code is _IMPORT else None
        stack.enter_context(self._pause.aside())
        if name:
            stack.enter_context(self._patches.suspended())
        while caller and caller.f_code.co_name in ("_gcd_import", "import_module"):
            caller = caller.f_back
        is_followed = caller and trust.of_code(caller.f_code, caller.f_globals) in trust.FOLLOWED

        def come_back(_: Any) -> None:
            stack.close()
            if name and is_followed:
                with self._snapshot.noting():
                    self._modules.read_import(name)

        self.on_return[frame] = come_back

    def _read_environment(self, name: str) -> None:
        source = Item(Variable("os.environ"), name)
        if source not in self._snapshot.nodes.sources:
            node = self._snapshot.nodes.constant(None, source)
            self._snapshot.probe(node, None, functools.partial(_environment_variable, name))

    def _on_first_call(self, frame: types.FrameType, level: Trust) -> None:
        code, is_followed = frame.f_code, level in trust.FOLLOWED
        is_strict = self._snapshot.scope.is_strict
        if is_strict and id(code) in _REFUSED:
            raise Refusal(Kind.CODE, _REFUSED[id(code)])
        if is_strict and private.starts_dynamo(code):
            cause = "It calls something from torch.compile, or a higher-order operator."
            raise Refusal(Kind.CODE, cause, "Call the plain function instead.")
        computes = is_followed or str(frame.f_globals.get("__name__")).startswith(_COMPUTES)
        is_special = level is Trust.OPAQUE or code is _ENVIRONMENT_LOOKUP
        self.codes[id(code), id(frame.f_globals)] = _Code(
            code,
            level,
            self.shadows.for_frame(frame, computes, is_followed) if self.shadows.are_on else {},
            is_ordinary=not is_special and (is_followed or code.co_name not in self.around),
            harmless_calls=self._harmless_calls.setdefault(level, set())
            if self.on_built_in
            else None,
        )
        self._add_named_parts(code, is_followed)
        if is_followed:
            self._on_first_followed_call(frame, level)
        else:
            self._read_closures(code)
            self._classes.add_names(frozenset(code.co_names), is_followed=False)
            self._modules.read_library_globals(frame)

    def _read_closures(self, code: types.CodeType) -> None:
        self._ran.add(id(code))
        for function in self._waiting.pop(id(code), ()):
            self._snapshot.read_closure(function)

    def _on_first_followed_call(self, frame: types.FrameType, level: Trust) -> None:
        code, names = frame.f_code, names_in(frame.f_code)
        self._snapshot.appended_names |= names.appended
        self._classes.add_names(names.attributes | {code.co_name}, is_followed=True)
        is_strict = self._snapshot.scope.is_strict
        if is_strict and level is Trust.USER and not self._is_accounted_for(frame):
            cause = f"It runs {code.co_name}(), which no argument, attribute or variable leads to."
            line = f"{code.co_filename}:{code.co_firstlineno}"
            raise Refusal(Kind.CODE, cause, "Call that function directly.", line)
        if level is Trust.USER and "__globals__" in code.co_names:
            raise Refusal(Kind.OBJECT, "It goes into a function's __globals__.")
        self._nested.update(id(x) for x in code.co_consts if type(x) is types.CodeType)
        self._read_closures(code)
        if names.computes_names:
            self._classes.add_computed_names()
        if code.co_name not in _HOOKED_BY_CLASSES and names.attributes & {*_HOOKED_BY_CLASSES[2:]}:
            self._attributes.add_unhooked_names(names.strings)
        self._modules.read_globals(frame, names)

    def _is_accounted_for(self, frame: types.FrameType) -> bool:
        """A library may also keep functions in a table, as for flattening a user's class."""
        code, caller = frame.f_code, frame.f_back
        if id(code) not in self._waiting:
            self._classes.read_method(code)
        if id(code) in self._waiting or id(code) in self._nested or self.has_run(code):
            return True
        if caller is None or code.co_freevars or private.starts_backward(caller.f_code):
            return False
        return trust.of_code(caller.f_code, caller.f_globals) is not Trust.USER
