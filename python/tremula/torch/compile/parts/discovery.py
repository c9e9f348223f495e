"""Finds a whole program's steps and busy modules from the stack, and makes parts of them."""

import collections
import dataclasses
import threading
import types
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tremula.core import devices
from tremula.core.function import Function
from tremula.core.store import Store
from tremula.inspection import Explanation, Inspection
from tremula.source.sites import current, sites_of
from tremula.torch.compile.parts.loops import LoopFinder, users_frames
from tremula.torch.compile.parts.part import Part
from tremula.torch.compile.parts.plan import give_sites
from tremula.torch.compile.parts.splitter import Splitter, is_observed
from tremula.torch.compile.program import Program

_CALLS_BETWEEN_LOOKS = 97  # of modules. A prime, so that it keeps no step with the program
_CALLS_BETWEEN_RARE_LOOKS, _IDLE_LOOKS = 997, 64  # once so many have found nothing new
_CALLS_BEFORE_A_LAYER = 10_000  # at most, of modules without weights, such as a loader's transforms
_LOOKS_FOR_A_MODULE = 2  # that must find it running
_CALLEES_PATIENCE = 32  # by then, a step that calls it has a program of its own


def _is_a_modules_method(frame: types.FrameType) -> bool:
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] != "self":
        return False
    return issubclass(type(frame.f_locals.get("self")), torch.nn.Module)


class Discovery:
    """It serves the thread that made it. `inspect`, `explain` and `profile` take it."""

    def __init__(self) -> None:
        self._splitter = Splitter(Function(Store(devices.engine_state)))
        self._thread = threading.get_ident()
        self._finders = weakref.WeakKeyDictionary[torch.optim.Optimizer, LoopFinder]()
        self._until_look, self._idle_looks = _CALLS_BETWEEN_LOOKS, 0
        self._seeking = 0  # the calls in which a finder still waits for a forward pass
        self._looks = collections.Counter[tuple[str, int]]()
        self._parts: dict[tuple[str, int], list[Part]] = {}
        self._are_methods: dict[types.CodeType, bool] = {}
        current.handler = self._splitter
        self._splitter.clock.switch("what runs before the first part")
        register_optimizer_step_pre_hook(_on_step)
        torch.nn.Module.__call__ = _call_module  # type: ignore[assignment]

    def _is_to_look(self) -> bool:
        is_own = threading.get_ident() == self._thread and current.handler is self._splitter
        return is_own and not is_observed()

    def note_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> None:
        if not self._is_to_look():
            return
        plan, is_new = self._splitter.plan, optimizer not in self._finders
        self._finders.setdefault(optimizer, LoopFinder()).note_step(plan)
        if self._finders[optimizer].is_searching:
            self._seeking = _CALLS_BEFORE_A_LAYER
        if is_new and type(closure) is types.FunctionType:  # one step may call it very often
            for sites in give_sites([closure.__code__]).values():
                plan.add_function(sites, _CALLEES_PATIENCE)

    def count_module_call(self, module: torch.nn.Module) -> None:
        if self._seeking > 0:
            self._seek_forward(module)
        self._until_look -= 1
        if self._until_look > 0:
            return
        is_idle = self._idle_looks > _IDLE_LOOKS
        self._until_look = _CALLS_BETWEEN_RARE_LOOKS if is_idle else _CALLS_BETWEEN_LOOKS
        if self._is_to_look():
            self._idle_looks += 1
            self._splitter.earn(self._until_look)  # a module runs about one operator of its own
            self._look(module)

    def _seek_forward(self, module: torch.nn.Module) -> None:
        if not self._is_to_look():
            return
        self._seeking -= 1
        weights = torch.nn.Module.parameters(module, recurse=False)
        if torch.is_grad_enabled() and any(x.requires_grad for x in weights):
            self._seeking = 0
            for finder in [x for x in self._finders.values() if x.is_searching]:
                finder.note_forward()

    def _look(self, module: torch.nn.Module) -> None:
        frames = users_frames()
        for frame in frames:
            if frame.f_code not in self._are_methods:
                # A loop may update its weights by itself, with no optimizer to show it.
                if (sites := sites_of(frame.f_code)) and not self._finders:
                    self._splitter.plan.add_training_loops(sites)
                self._are_methods[frame.f_code] = _is_a_modules_method(frame)
        methods = [x.f_code for x in frames if self._are_methods[x.f_code]]
        if not methods and self._has_a_program(type(module).forward):
            return  # its caller would compile it again
        for code in methods or [x.f_code for x in frames[-1:]]:
            if self._takes_the_module(code):
                break

    def _has_a_program(self, function: Any) -> bool:
        code = getattr(function, "__code__", None)
        parts = self._parts.get((code.co_filename, code.co_firstlineno), ()) if code else ()
        return any(part.compiled_calls for part in parts)

    def _takes_the_module(self, code: types.CodeType) -> bool:
        """Not if it can have no parts, or is running for good, as a method that trains is."""
        key = code.co_filename, code.co_firstlineno  # its code changes when it gets sites
        self._looks[key] += 1
        if self._looks[key] == _LOOKS_FOR_A_MODULE:
            plan = self._splitter.plan
            given = give_sites([code]).values()
            self._parts[key] = [x for s in given for x in plan.add_function(s, _CALLEES_PATIENCE)]
        if self._looks[key] <= 4 * _LOOKS_FOR_A_MODULE:
            self._idle_looks = 0
            return True
        parts = self._parts[key]
        return any(part.calls for part in parts) if parts else sites_of(code) is not None

    def _inspect(self) -> Inspection:
        facts = self._splitter.programs.inspect()
        return dataclasses.replace(facts, parts=self._splitter.compiled_parts())

    def _explain(self) -> Explanation:
        return self._splitter.explanation()

    def _programs(self, caller: str) -> Function[Program]:
        return self._splitter.programs


_discoveries: list[Discovery] = []  # there is one at most


_MODULE_CALL: Any = torch.nn.Module.__call__


# These are plain functions, since a guard would follow a method or a closure to its object.
def _on_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _discoveries[0].note_step(optimizer, args[1] if args[1:] else kwargs.get("closure"))


def _call_module(*args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _discoveries[0].count_module_call(args[0])
    return _MODULE_CALL(*args, **kwargs)


def discovery() -> Discovery:
    if not _discoveries:
        _discoveries.append(Discovery())
    return _discoveries[0]
