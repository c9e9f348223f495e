"""Follows what Python reads in a call, and builds the guard that checks it in later ones.

Whatever it cannot follow is an obstacle: an object of an unknown kind, an unknown C function, or
code that nothing known leads to.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.obstacles import Kind, Obstacles, Pause, Refusal
from tremula.torch.reads import built_ins, flow, kinds, trust
from tremula.torch.reads.attributes import Attributes
from tremula.torch.reads.built_ins import Verdict
from tremula.torch.reads.callers import Callers
from tremula.torch.reads.classes import Classes
from tremula.torch.reads.frames import Frames
from tremula.torch.reads.libraries import Libraries
from tremula.torch.reads.modules import Modules
from tremula.torch.reads.patches import Patches
from tremula.torch.reads.scope import Scope
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Variable
from tremula.torch.reads.trust import Trust
from tremula.torch.tape.buffers import Buffers


def _cannot_repeat(function: Any) -> Refusal:
    cause = f"It calls {function.__name__}(), whose effect or result a program cannot repeat."
    return Refusal(Kind.CODE, cause)


def _is_for_users_code(frame: types.FrameType | None) -> bool:
    """Whether `inspect` was called by followed code."""
    while frame and frame.f_globals.get("__name__") == "inspect":
        frame = frame.f_back
    return frame is not None and trust.of_code(frame.f_code, frame.f_globals) is Trust.USER


class Tracker:
    """Create it with `pause` entered, and `stop` it in any case."""

    def __init__(
        self, obstacles: Obstacles, pause: Pause, buffers: Buffers, scope: Scope | None = None
    ) -> None:
        self._pause, self._thread = pause, threading.get_ident()
        self.patches = Patches()
        self.snapshot = snapshot = Snapshot(obstacles, pause, buffers, scope or Scope())
        self._libraries = Libraries(snapshot.nodes)
        self.classes = Classes(snapshot, self._libraries)
        modules = Modules(snapshot, self._libraries, self._watch)
        self.attributes = Attributes(snapshot, self.classes, modules, self.patches, pause)
        self.frames = Frames(
            snapshot, self.classes, modules, self.attributes, self.patches, obstacles, pause
        )
        snapshot.on_reach = self._on_reach
        if snapshot.scope.is_strict:
            self.frames.on_opaque, self.frames.on_built_in = self._on_opaque, self._on_built_in
        for function in (id, hash):
            self.frames.shadows.add_for_users(function, self._pinning_identity(function))
        self._callers = Callers()
        self._saved_random_state = self._has_stopped = False
        self.added_hooks = False  # to autograd's nodes
        # Told of each instance and generator that is reached.
        self.on_object: Callable[[Any], None] = lambda _: None
        # Code is about to run that needs real numbers and arrays.
        self.on_opaque: Callable[[], None] = lambda: None

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives the arguments as the call should get them."""
        self.attributes.patch(torch.Tensor)
        given = self.snapshot.read_arguments(args, kwargs)
        self.snapshot.root(function, Variable(getattr(function, "__name__", "self")))
        for hooks in private.GLOBAL_HOOKS:
            self.snapshot.root(hooks, Variable("the global hooks"))
        return given

    def replace_function(self, module: Any, name: str, real: Any, stand_in: Any) -> None:
        """For the call, whether it finds the function in its module or has imported it."""
        self.snapshot.replaced[id(stand_in)] = stand_in, real
        self.frames.shadows.add_for_users(real, stand_in)
        if vars(module)[name] is real:
            self.patches.replace(module, name, stand_in)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self.frames, self._pause.lifted():
            yield

    def stop(self) -> None:
        """At once, and for good."""
        self._has_stopped = True
        self.frames.stop()
        self.attributes.close()
        self.snapshot.watched.close()
        self.patches.undo()

    def finish(self) -> None:
        """Completes the guard."""
        self.stop()
        if self.attributes.pending_numpy:
            raise self.attributes.pending_numpy
        self._callers.finish(self.classes.names)
        self.snapshot.tensors.read_write_rules()
        self.snapshot.identities.finish()
        self.snapshot.rule_out_filled_caches()
        self._libraries.finish(self.classes.names, self.frames.has_run)

    def release(self) -> None:
        """Lets go of the call's objects, but for those that the guard holds."""
        snapshot = self.snapshot
        parts = snapshot.tensors, snapshot.nodes, snapshot.watched, snapshot, self.classes
        for part in (*parts, self._libraries):
            vars(part).clear()
        self.attributes.release()
        self.frames.release()

    def _watch(self, value: Any) -> None:
        if not self.snapshot.scope.follows(value, Variable("")):
            return
        if issubclass(type(value), type):
            self.classes.add(value)
        elif kinds.is_patchable(type(value)) or type(value) is types.ModuleType:
            self.attributes.watch(value)

    def _on_reach(self, value: Any) -> None:
        if type(value) is types.FunctionType:
            self.frames.watch(value)
        elif type(value) is types.BuiltinFunctionType:
            self._judge(value, built_ins.of_function(value))
        elif issubclass(type(value), type):
            self._judge(value, built_ins.of_class(value))
            self.classes.add(value)
        else:
            self._watch(value)
            self.on_object(value)

    def _judge(self, function: Any, verdict: Verdict) -> None:
        """C may call it, and no event would show that."""
        if not self.snapshot.scope.is_strict:
            return
        if verdict is Verdict.OPAQUE:
            self.frames.mark_opaque()
            self._on_opaque()
        elif verdict is not Verdict.PURE:
            raise _cannot_repeat(function)

    def _on_opaque(self) -> None:
        self.snapshot.watched.read_all()
        self.on_opaque()

    def _on_built_in(self, frame: types.FrameType, function: Any, level: Trust) -> bool:
        """Tells whether later calls of it need no notice."""
        name, owner = function.__name__, function.__self__
        if name in private.NODE_HOOK_METHODS:
            self.added_hooks = True
            return False
        if function is threading.get_ident and level in trust.FOLLOWED:
            self._libraries.add_getter(function)
        verdict = built_ins.of_function(function)
        is_pytorchs = str(function.__module__).startswith("torch")
        is_pure = verdict is Verdict.PURE and type(owner) is not torch.Generator
        if is_pure and not is_pytorchs:
            return True
        is_librarys = verdict is Verdict.FOR_LIBRARIES and level is not Trust.USER
        if is_librarys and function is not sys._getframe:
            return True
        with self.snapshot.noting():
            if type(owner) is torch.Generator and name in ("get_state", "set_state"):
                self._saved_random_state |= name == "get_state"
                if not self._saved_random_state:
                    raise Refusal(Kind.RANDOMNESS, "It sets a random generator's state.")
            elif verdict is Verdict.OPAQUE:
                self._on_opaque()
            elif verdict is Verdict.FOR_LIBRARIES:
                is_users = level is Trust.USER or _is_for_users_code(frame)
                if is_users and not (function is sys._getframe and self._callers.allow(frame)):
                    raise _cannot_repeat(function)
            elif verdict is Verdict.UNKNOWN:
                raise _cannot_repeat(function)
            elif is_pytorchs:
                self._libraries.on_pytorch_call(function, level is Trust.USER)
        return is_pure

    def _pinning_identity(self, function: Callable[[Any], int]) -> Callable[[Any], int]:
        def pinning(value: Any, /) -> int:
            if self._pause.depth or threading.get_ident() != self._thread or self._has_stopped:
                return function(value)
            original, caller = self.snapshot.original(value), sys._getframe(1)
            with self.snapshot.noting():
                is_key = function is id and flow.is_only_a_key(caller)
                self.snapshot.identities.add(original, is_key)
            return function(original)

        return pinning
