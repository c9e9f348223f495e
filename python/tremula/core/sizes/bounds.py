"""Chooses the bounds at which a varying program is compiled."""

import collections
import math
import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tremula.core.sizes.formulas import value_at
from tremula.core.sizes.varying import VaryingProgram

P = TypeVar("P")

_PICOSECONDS = 1e6  # in a microsecond
_ROOM = 8, 4, 2, 1.5, 1.25, 1.1  # factors beyond the sizes seen, the most generous first
_MOST_RUNGS = 24  # beyond them, only sizes that none holds get another
_MOST_COUNTED, _CALLS_BETWEEN_LOOKS = 4096, 16
_CHEAP_SHARE = 0.1  # of a call's time


def rounded_up(size: float) -> int:
    """There are four steps in each doubling, and large ones are whole vectors."""
    size = max(math.ceil(size), 2)
    step = max(1 << (size - 1).bit_length() >> 3, 8 if size > 32 else 4 if size > 8 else 2)
    return -(-size // step) * step


def with_counts(program: VaryingProgram, given: Sequence[int], room: float = 1) -> list[int]:
    """Adds bounds for the symbols that the program computes, from their shares in the samples."""
    bounds, symbols = list(given), program.fitter.symbols
    samples = list(zip(*(x.series for x in symbols)))
    for number in range(len(given), len(symbols)):
        among, series = program.counts[number].among, symbols[number].series
        shares = [n / max(value_at(among, sample), 1) for n, sample in zip(series, samples)]
        most = among if isinstance(among, int) else among.largest(bounds)
        if among == 1:  # nothing is known of it, but that it may grow with the others
            growth = max((n / max(x.series) for n, x in zip(given, symbols)), default=1)
            most = math.ceil(max(growth, 1))
        expected = most * (2 * max(shares) - min(shares))
        bound = rounded_up(room * expected + 3 * math.sqrt(max(expected, 0)))
        bounds.append(min(bound, most) if max(shares) <= 1 and among != 1 else bound)
    return bounds


def generous(program: VaryingProgram, largest: Sequence[int], overhead: float) -> list[int]:
    """As much room above the `largest` sizes as costs little. `overhead` is the rest of a call's
    time, in the units of the program's work."""
    tight = with_counts(program, [rounded_up(n) for n in largest])
    work = value_at(program.work, tight)
    for room in _ROOM:
        bounds = with_counts(program, [rounded_up(room * n) for n in largest], room)
        if value_at(program.work, bounds) - work <= _CHEAP_SHARE * (work + overhead):
            return bounds
    return tight


@dataclass
class Rung(Generic[P]):
    """One compilation."""

    bounds: Sequence[int]
    work: float  # in microseconds
    program: P


class Ladder(Generic[P]):
    """A varying program's compilations, and the choice of the next.

    Each serves all sizes up to its bounds. One with tighter bounds is due once the padding that it
    would have spared has cost as much as compiling it. Sizes that keep recurring get exact bounds.
    """

    def __init__(self, varying: VaryingProgram, overhead: float) -> None:
        """`overhead` is what a call takes beside the program's work. Times are in microseconds."""
        self.varying, self._overhead = varying, overhead
        self.rungs: list[Rung[P]] = []
        brought = [x.series for x in varying.fitter.symbols if not x.is_computed]
        self._largest = [max(series) for series in brought]
        self._smallest = [min(series) for series in brought]
        self._usual_work = self._work_at([rounded_up(statistics.mean(x)) for x in brought])
        self._best: dict[tuple[int, ...], tuple[Rung[P] | None, float]] = {}  # by tight bounds
        self._exact: dict[tuple[int, ...], Rung[P]] = {}  # by the symbols that a call brings
        self._recurrences = collections.Counter[tuple[int, ...]]()
        self._calls = collections.Counter[tuple[int, ...]]()  # by tight bounds

    def _work_at(self, given: Sequence[int]) -> float:
        return value_at(self.varying.work, with_counts(self.varying, given)) / _PICOSECONDS

    def add(self, bounds: Sequence[int], program: P) -> None:
        self.rungs.append(Rung(bounds, value_at(self.varying.work, bounds) / _PICOSECONDS, program))
        self._exact[tuple(bounds[: len(self._largest)])] = self.rungs[-1]
        self._best.clear()

    def best_for(self, symbols: Sequence[int]) -> tuple[Rung[P] | None, float]:
        """The quickest that holds these sizes, and the time that it wastes beyond tight bounds."""
        if exact := self._exact.get(tuple(symbols)):
            return exact, 0
        tight = tuple(map(rounded_up, symbols))
        if tight not in self._best:
            holding = [x for x in self.rungs if all(map(operator.le, tight, x.bounds))]
            best = min(holding, key=lambda x: x.work, default=None)
            self._best[tight] = best, best.work - self._work_at(tight) if best else math.inf
        return self._best[tight]

    def next_bounds(self, symbols: Sequence[int], saving: float, price: float) -> list[int] | None:
        """Notes a call, and gives the bounds that are worth compiling now, if any.

        A program with no waste would have this `saving` in each call, and takes `price` to compile.
        """
        best, waste = self.best_for(symbols)
        if best and len(self.rungs) >= _MOST_RUNGS:
            return None
        if best and self._is_worth_exact_bounds(tuple(symbols), best, price):
            return with_counts(self.varying, symbols)
        if waste <= 0:
            return None
        if best is None:
            self._largest = list(map(max, self._largest, symbols))
            likely = [high + (high - low) // 3 for low, high in zip(self._smallest, self._largest)]
            for largest in (likely, self._largest):
                bounds = generous(self.varying, largest, self._overhead * _PICOSECONDS)
                if value_at(self.varying.work, bounds) / _PICOSECONDS - self._usual_work < saving:
                    return bounds
        tight = tuple(map(rounded_up, symbols))
        self._calls[tight] += 1
        # Earlier calls count at today's waste, since a later rung may have spared most of theirs.
        regret = self._calls[tight] * min(waste, saving)
        return with_counts(self.varying, tight) if regret >= price else None

    def _is_worth_exact_bounds(self, symbols: tuple[int, ...], best: Rung[P], price: float) -> bool:
        if len(self._recurrences) > _MOST_COUNTED:
            self._recurrences.clear()
        self._recurrences[symbols] += 1
        calls = self._recurrences[symbols]
        if calls % _CALLS_BETWEEN_LOOKS or symbols in self._exact:
            return False
        return calls * (best.work - self._work_at(symbols)) >= 2 * price
