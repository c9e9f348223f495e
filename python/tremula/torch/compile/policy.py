"""Decides which calls are worth recording and compiling.

It counts calls and reads no clock, so that a run can be repeated bit for bit.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tremula.torch.obstacles import Obstacle
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.sources import Source
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.entries import Entry, Operation

_FEW_SIGNATURES = 6  # up to here, each is compiled as soon as it recurs
_MOST_SIGNATURES = 4096
_DEPTH = 3
_FREE_COMPILATIONS = 10  # for one signature; each further one must first be earned
_FREE_RECORDINGS = 6  # in a row that no later call matched; then they grow rare
# Rough times in microseconds, for one operator. Only their ratio matters.
_TO_COMPILE, _TO_DISPATCH, _FOR_AN_ELEMENT = 2000, 4, 0.002


def signature_of(value: Any, depth: int = _DEPTH + 1) -> Hashable:
    """The shapes among a call's arguments, found without running any of the user's code.

    The guards are exact; this only sorts calls.
    """
    kind = type(value)
    if kind is np.ndarray or is_plain(value):
        return value.shape
    if depth == 0 or callable(value):
        return None
    items: Iterable[Any]
    if issubclass(kind, tuple | list):
        items = (tuple if issubclass(kind, tuple) else list).__iter__(value)
    else:
        entries = value if issubclass(kind, dict) else slot_value(value, "__dict__")
        items = () if entries is MISSING else dict.values(entries)
    return tuple(signature_of(item, depth - 1) for item in itertools.islice(items, 64))


@dataclass
class History:
    """Of the calls with one signature."""

    plain_calls: int = 0
    misses: int = 0  # since the last recording
    recordings: int = 0
    unused_recordings: int = 0  # in a row
    compilations: int = 0
    refutations: int = 0
    break_even: int = 0  # the plain calls that take twice as long as compiling would
    last_obstacle: Obstacle | None = None
    differences: list[Obstacle | None] = field(default_factory=list)
    numbers: dict[Source, set[Any]] = field(default_factory=dict)  # the values seen at each
    logs: set[Source] = field(default_factory=set)  # lists that have been seen to grow

    def varies(self, source: Source, value: Any) -> bool:
        """An integer is often a size or a mode, so it has to change twice."""
        seen, most = self.numbers.setdefault(source, set()), 2 if type(value) is int else 1
        if len(seen) <= most:
            seen.add(value)
            if len(seen) > most:
                self.differences.clear()  # it starts afresh, as data
        return len(seen) > most

    def keeps_differing(self, what: Obstacle | None) -> bool:
        """Told what kept the last recording from being used, before another is made."""
        was_used = self.unused_recordings == 1  # which is the one that is about to be made
        self.differences = [] if was_used else [*self.differences[-3:], what]
        is_hopeless = self.differences.count(what) == 4 or self.unused_recordings > _FREE_RECORDINGS
        return what is not None and is_hopeless

    def estimate_from(self, entries: Sequence[Entry]) -> None:
        operations = [entry for entry in entries if isinstance(entry, Operation)]
        elements = sum(math.prod(x.shape) for op in operations for x in op.results if x)
        count = max(len(operations), 1)
        plain = _TO_DISPATCH * count + _FOR_AN_ELEMENT * elements
        self.break_even = math.ceil(2 * _TO_COMPILE * count / plain)


class Policy:
    def __init__(self) -> None:
        self._histories: dict[Hashable, History] = {}
        self._last: History | None = None  # that was recorded

    def history_of(self, arguments: Any) -> History:
        if len(self._histories) > _MOST_SIGNATURES:
            del self._histories[next(iter(self._histories))]
        return self._histories.setdefault(signature_of(arguments), History())

    def _has_earned_a_program(self, history: History) -> bool:
        if len(self._histories) <= _FEW_SIGNATURES or self._last is None:
            return True
        return history.plain_calls >= self._last.break_even

    def is_worth_compiling(self, history: History, recurrences: int) -> bool:
        """`recurrences` are the calls so far that the program would have stood for."""
        if history.compilations >= _FREE_COMPILATIONS:
            return recurrences >= history.break_even
        return self._has_earned_a_program(history)

    def should_record(self, history: History, has_program: bool) -> bool:
        """`has_program` says that one passed its guard but failed a check, as odd data makes it."""
        history.misses += 1
        wait = (1 + has_program) * 4 ** max(history.unused_recordings - _FREE_RECORDINGS + 1, 0)
        if history.misses < wait or not self._has_earned_a_program(history):
            return False
        history.misses, self._last = 0, history
        history.recordings += 1
        history.unused_recordings += 1
        return True
