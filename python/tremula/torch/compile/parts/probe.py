"""Estimates a run's operators, by their lines, which is far cheaper than recording it.

It is a profile function and not one of PyTorch's modes, so it changes nothing that PyTorch does.
"""

import collections
import sys
import types
from typing import Any

import torch

from tremula.source.statements import Run
from tremula.source.syntax import first_line
from tremula.torch import private
from tremula.torch.compile.blame import Place, places_below
from tremula.torch.reads.frames import can_see_frames, restore_profiler

_MOST_EVENTS = 100_000
_QUESTIONS = ("size", "dim", "numel", "stride", "is_", "_is_", "has_", "_has_", "get_", "_get_")
_SETTINGS = ("set_", "_set_", "_record_function", "_len_")


def _is_an_operator(function: Any) -> bool:
    is_method = issubclass(type(function.__self__), torch.Tensor)
    is_pytorchs = is_method or str(function.__module__).startswith("torch")
    return is_pytorchs and not function.__name__.startswith(_QUESTIONS + _SETTINGS)


def is_probing() -> bool:
    return type(getattr(sys.getprofile(), "__self__", None)) is Probe


class Probe:
    def __init__(self) -> None:
        self.operators = self._events = self._nodes = 0
        self._has_fused_update = self._has_forward_pass = False
        self._stacks = collections.Counter[tuple[Place, ...]]()
        self._frame: types.FrameType | None = None
        self._outer: Any = None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._frame, self._outer = sys._getframe(), sys.getprofile()
        self._nodes = private.next_node_number()
        try:
            if can_see_frames():
                sys.setprofile(self._on_event)
            return function(*args, **kwargs)
        finally:
            self._stop()

    def _stop(self) -> None:
        if is_probing():
            restore_profiler(self._outer)
        self._frame = None

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """Python's own operators raise no event, but those with a gradient leave a node."""
        self._events += 1
        if self._events > _MOST_EVENTS or (event == "call" and private.starts_dynamo(frame.f_code)):
            self._stop()
            return
        nodes, self._nodes = self._nodes, private.next_node_number()
        if count := self._nodes - nodes + (event == "c_call" and _is_an_operator(argument)):
            self.operators += count
            self._has_forward_pass |= self._nodes > nodes
            self._has_fused_update |= event == "c_call" and argument.__name__.startswith("_fused_")
            self._stacks[places_below(self._frame)] += count

    @property
    def is_a_fused_update(self) -> bool:
        """An optimizer's, which is one operator here, but many for each weight in a recording."""
        return self._has_fused_update and not self._has_forward_pass

    def _below(self, file: str, run: Run) -> list[tuple[tuple[Place, ...], int]]:
        """The stacks that pass through the run, from there down, each with its count."""
        lines = range(first_line(run[0].node), (run[-1].node.end_lineno or 0) + 1)
        found = []
        for stack, count in self._stacks.items():
            hits = (
                k for k, x in enumerate(stack) if x.line in lines and x.code.co_filename == file
            )
            if (depth := next(hits, None)) is not None:
                found.append((stack[depth + 1 :], count))
        return found

    def operators_in(self, file: str, run: Run) -> int:
        return sum(count for _, count in self._below(file, run))

    def operators_under(self, code: types.CodeType) -> int:
        key = code.co_filename, code.co_firstlineno
        return sum(
            count
            for stack, count in self._stacks.items()
            if any((x.code.co_filename, x.code.co_firstlineno) == key for x in stack)
        )

    def calls(self) -> list[list[types.CodeType]]:
        """Each chain of calls that led to an operator, from the outermost."""
        return [[x.code for x in stack] for stack in self._stacks]

    def calls_with_most_work(self) -> tuple[Place, ...]:
        """They lead to the innermost function with over half of the operators, if a callee has."""
        counts = collections.Counter[tuple[tuple[Place, ...], types.CodeType]]()
        for stack, count in self._stacks.items():
            for depth in range(1, len(stack)):
                counts[stack[:depth], stack[depth].code] += count
        heavy = (calls for (calls, _), count in counts.items() if 2 * count > self.operators)
        return max(heavy, key=len, default=())

    def callees_of(self, file: str, run: Run) -> collections.Counter[types.CodeType]:
        """The functions that it calls, with their operators. Lambdas and the like are skipped."""
        callees = collections.Counter[types.CodeType]()
        for stack, count in self._below(file, run):
            if named := [x.code for x in stack if x.code.co_name.isidentifier()]:
                callees[named[0]] += count
        return callees
