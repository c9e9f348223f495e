"""Estimates from counts how long a call takes in each of its ways, in microseconds.

The constants were measured on small training steps. Only their ratios matter.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tremula.torch.tape.entries import Entry, Operation, Scan

# For one operator, with the Python and the autograd around it.
_TO_RUN, _TO_RECORD, _TO_TRY, _TO_COMPILE = 10, 300, 20, 600
_TO_LOWER = 150  # which is a part of compiling it
_SURELY_SAVED = 6  # of running it. Bare operators take less than the average
_FOR_AN_ELEMENT = 0.002
_FOR_A_TERM = 0.000025
# By the place of the left factor.
_PRODUCTS = {"aten.mm.default": 0, "aten.bmm.default": 0, "aten.addmm.default": 1}
_SAVED_OF_ELEMENTS = 0.1
_TO_BUILD_A_NODE, _TO_CHECK_A_NODE = 35, 0.015  # of a guard
_FOR_A_RECORDING, _FOR_A_COMPILATION = 5_000, 30_000
EVENTS_FOR_AN_OPERATOR = 400  # take as long to record
_FOR_AN_EVENT = 0.05  # when it is not recorded
_FOR_A_LAUNCH, _FOR_A_DRAW = 12, 20
_FOR_A_MISS = 100  # most of it because the plain call has emptied the processor's caches
_FOR_A_FALLBACK, _FOR_A_STRETCH = 120, 160  # the latter for its autograd node and backward launch
FOR_A_VARYING_STRETCH = 80  # beyond that, for its formulas and its exact copies


@dataclass(frozen=True)
class Work:
    """What a recording saw of a call."""

    operators: int = 0  # that were recorded
    unseen_operators: int = 0  # that ran after an obstacle, or in a scan's further iterations
    events: int = 0  # Python's calls and returns, rounded down to many thousands
    elements: int = 0  # of the operators' results
    products: float = 0  # the time of its matrix products, which no program saves
    nodes: int = 0  # of the guard
    stretches: int = 0  # of its result's backward pass

    @functools.cached_property
    def eager(self) -> float:
        operators = of_operators(self.operators + self.unseen_operators)
        return operators + _FOR_AN_ELEMENT * self.elements + _FOR_AN_EVENT * self.events

    @property
    def overhead(self) -> float:
        """The part of a plain call that does not grow with its sizes."""
        return self.eager - _FOR_AN_ELEMENT * self.elements

    @property
    def is_mostly_arithmetic(self) -> bool:
        return self.eager + self.products > 2 * self.overhead

    @property
    def lowering(self) -> float:
        return _TO_LOWER * self.operators

    @property
    def recording(self) -> float:
        length = self.operators + self.events / EVENTS_FOR_AN_OPERATOR
        return _FOR_A_RECORDING + _TO_RECORD * length + _TO_BUILD_A_NODE * self.nodes

    @property
    def trial(self) -> float:
        return _TO_TRY * self.operators

    @property
    def compiling(self) -> float:
        """A cached program is charged the same, so that a run's bits do not depend on the cache."""
        return _FOR_A_COMPILATION * (1 + self.stretches) + _TO_COMPILE * self.operators

    @property
    def _saved(self) -> float:
        saved: float = _SURELY_SAVED * max(self.operators + self.unseen_operators, 1)
        saved += _SAVED_OF_ELEMENTS * _FOR_AN_ELEMENT * self.elements
        return saved + _FOR_AN_EVENT * self.events

    def saving(self, fallbacks: int, draws: int) -> float:
        """Of a call that a program makes. It is negative if PyTorch would be faster."""
        added = _FOR_A_LAUNCH + _TO_CHECK_A_NODE * self.nodes + _FOR_A_STRETCH * self.stretches
        return self._saved - added - _FOR_A_FALLBACK * fallbacks - _FOR_A_DRAW * draws

    @property
    def break_even(self) -> int:
        """The calls in which a program saves the time of recording and compiling the operators.
        It is taken to save half of a plain call at most."""
        cost = (_TO_RECORD + _TO_COMPILE) * max(self.operators, 1)
        return math.ceil(cost / min(self.eager / 2, self._saved))


def of_operators(count: int) -> float:
    """In PyTorch, whatever their sizes."""
    return _TO_RUN * max(count, 1)


def of_a_miss(guards: Sequence[Work]) -> float:
    return _FOR_A_MISS + sum(1 + _TO_CHECK_A_NODE * work.nodes for work in guards)


def recordable_operators(time: float) -> float:
    return time / _TO_RECORD


def elements_of(entries: Sequence[Entry]) -> int:
    elements = 0
    for entry in entries:
        if isinstance(entry, Operation):
            elements += _made_by(entry)
        elif isinstance(entry, Scan):
            elements += _iterations(entry) * elements_of(entry.body)
    return elements


def products_of(entries: Sequence[Entry]) -> float:
    terms = 0
    for entry in entries:
        if isinstance(entry, Operation) and entry.name in _PRODUCTS and entry.results[0]:
            left = entry.args[_PRODUCTS[entry.name]]
            terms += math.prod(entry.results[0].shape) * left.shape[-1]
    return _FOR_A_TERM * terms


def _made_by(operation: Operation) -> int:
    views = operation.results
    if operation.written and any(part in operation.name for part in ("index", "scatter")):
        views = tuple(operation.operands[1:])  # it leaves most of a table or a cache alone
    return sum(math.prod(x.shape) for x in views if x)


def repeated_operators(entries: Sequence[Entry]) -> int:
    """A tape has only one iteration of a scan."""
    return sum((_iterations(x) - 1) * len(x.body) for x in entries if isinstance(x, Scan))


def _iterations(scan: Scan) -> int:
    rows = scan.inputs[scan.carries :]
    return max(rows[0].shape[0], 1) if rows else 1
