"""Counts a run's operators by their lines, which is far cheaper than recording it."""

import collections
import sys
import types
from typing import Any

from tremula.source.statements import Run
from tremula.source.syntax import first_line
from tremula.torch import private
from tremula.torch.compile.blame import Place, places_below

_MOST_LOCATED = 4096  # operators. Further ones only add to the total


class Probe(private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operators = 0
        self._stacks = collections.Counter[tuple[Place, ...]]()
        self._frame: types.FrameType | None = None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._frame = sys._getframe()
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._frame = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(op, "is_view", False) and getattr(op, "namespace", "") != "profiler":
            self.operators += 1
            if self.operators <= _MOST_LOCATED:
                self._stacks[places_below(self._frame)] += 1
        return op(*args, **kwargs or {})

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

    def callees_of(self, file: str, run: Run) -> collections.Counter[types.CodeType]:
        """The functions that it calls, with their operators. Lambdas and the like are skipped."""
        callees = collections.Counter[types.CodeType]()
        for stack, count in self._below(file, run):
            if named := [x.code for x in stack if x.code.co_name.isidentifier()]:
                callees[named[0]] += count
        return callees
