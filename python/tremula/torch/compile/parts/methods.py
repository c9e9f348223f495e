"""Compiles a module's other methods in parts, such as a policy's `evaluate` or a flow's `log_prob`.

They get sites, so the module gains no attribute that a copy or a pickle would take along.
"""

import inspect
import types
from typing import Any

import torch

from tremula.core.function import Function
from tremula.source.frames import read_locals
from tremula.source.outlining import Cells
from tremula.source.sites import Sites, prepared, sites_of
from tremula.torch import private
from tremula.torch.compile.function import CompiledFunction
from tremula.torch.compile.parts.splitter import Splitter, is_observed
from tremula.torch.compile.program import Program
from tremula.torch.reads.guards import accept_equivalents

_PLAIN_CALL = inspect.getattr_static(CompiledFunction, "_call_plain").__code__
_files: set[str] = set()  # that have such methods, which spares most frames a closer look


class Methods:
    def __init__(self, functions: list[types.FunctionType], programs: Function[Program]) -> None:
        self.splitter, self.eager_calls = Splitter(programs), 0
        self._is_counted = False  # the running call, among the eager ones
        self.sites: set[Sites] = set()
        for function in functions:
            old = function.__code__
            if (code := prepared(old)) and (sites := sites_of(code)):
                function.__code__ = code
                accept_equivalents({id(old): code})
                self.splitter.plan.add_function(sites)
                self.splitter.plan.add_training_loops(sites)  # a `fit` is called only once
                self.sites.add(sites)
                sites.on.add(0)  # which counts the calls
                sites.fallback = _on_site
                _files.add(code.co_filename)

    def enter(self, sites: Sites, number: int, frame: types.FrameType, cells: Cells) -> int:
        splitter, before = self.splitter, self.splitter.compiled_calls
        following = splitter(sites, number, frame, cells)
        if splitter.compiled_calls == before:  # a part may have been split, in a callee too
            for planned, _ in list(splitter.plan.parts):
                planned.fallback = _on_site
        elif self._is_counted:
            self.eager_calls, self._is_counted = self.eager_calls - 1, False
        return following

    def begin_call(self) -> None:
        self.eager_calls, self._is_counted = self.eager_calls + 1, True


def _methods_behind(frame: types.FrameType) -> Methods | None:
    """Those of the module whose method runs in it, if that is compiled."""
    code = frame.f_code
    if not code.co_argcount or code.co_filename not in _files:
        return None
    module: Any = next(iter(read_locals(frame, code.co_varnames[:1]).values()), None)
    if not issubclass(type(module), torch.nn.Module):
        return None
    methods = getattr(private.compiled_call(module), "methods", None)
    return methods if methods and sites_of(code) in methods.sites else None


def _on_site(sites: Sites, number: int, frame: types.FrameType, cells: Cells) -> int:
    """The innermost method on the stack owns the site."""
    if is_observed():
        return 0
    owners: list[tuple[Methods, types.FrameType]] = []
    caller: types.FrameType | None = frame
    while caller:
        if caller.f_code is _PLAIN_CALL:  # a function or a `forward` that will be compiled itself
            return 0
        if methods := _methods_behind(caller):
            owners.append((methods, caller))
        caller = caller.f_back
    if not owners:
        return 0
    methods = owners[0][0]
    if number == 0 and [x for owner, x in owners if owner is methods] == [frame]:
        methods.begin_call()
    return methods.enter(sites, number, frame, cells)
