"""Decides which calls are worth recording and compiling.

It counts calls and reads no clock, so that a run can be repeated bit for bit.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tremula.core.sizes.fitting import FEWEST_SAMPLES
from tremula.torch.compile import costs
from tremula.torch.compile.budget import Budget
from tremula.torch.compile.costs import Work
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.sources import Source
from tremula.torch.tape.buffers import is_plain

_FEW_SIGNATURES = 6  # up to here, each is compiled as soon as it recurs
_FIXED_SETS = 4  # of sizes; with more, they vary
_RARE_MISSES = 8  # a family that misses one call in so many is good enough for a while
_LEAST_GAIN = 0.15  # of a call's time. Below it, padding is likely to eat what a program saves
_MOST_SIGNATURES = 4096
_DEPTH = 3
_FREE_COMPILATIONS = 10  # for one signature; each further one must first be earned
_FREE_CHANGES = 2  # the same, for the changes of one value
_FREE_RECORDINGS = 6  # in a row that no later call matched; then they grow rare
_RECORDINGS_ON_CREDIT = 6  # towards a first program
_NUMBERS_ON_CREDIT = 2  # recordings in debt, for numbers that change after a program was made
_RECORDINGS_AFTER_A_CHANGE = 3  # in debt, once no program has served for long
_PATIENCE_GROWTH = 4  # each such credit makes the next wait so much longer
_BACK_OFF = 32  # each recording that fares as the last did makes the next wait so much longer
_FREE_MISSES = 8  # in a row; then calls may skip the guards
_SHARE_FOR_MISSES = Budget.SHARE / 8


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


def shapes_of_tensors(arguments: Any) -> Hashable:
    """A signature for a function's local variables, whose other objects may hold anything."""
    return tuple([value.shape for value in arguments[1].values() if is_plain(value)])


def _is_promising(work: Work) -> bool:
    return work.saving(0, 0) > _LEAST_GAIN * (work.eager + work.products)


@dataclass
class History:
    """Of the calls with one signature."""

    is_for_samples: bool = False  # of varying sizes, whatever their signatures
    plain_calls: int = 0
    misses: int = 0  # since the last recording
    unused_recordings: int = 0  # in a row
    compilations: int = 0
    has_credit: bool = False  # for its next program
    refutations: int = 0
    price: float = 0  # of a whole recording, if the last was cut short
    last_obstacle: Obstacle | None = None
    repeated_obstacles: int = 0  # recordings in a row that met that of the one before
    futile_changes: int = 0  # the same, for those that were made for one change
    last_change: Source | None = None  # that the last recording was made for
    differences: int = 0  # calls in a row that differed from the last recording by that again
    compiled_changes: collections.Counter[Source] = field(default_factory=collections.Counter)
    numbers: dict[Source, set[Any]] = field(default_factory=dict)  # the values seen at each
    logs: set[Source] = field(default_factory=set)  # lists that have been seen to grow
    counters: frozenset[Source] = frozenset()  # numbers that are data from the start

    def varies(self, source: Source, value: Any) -> bool:
        """An integer is often a size or a mode, so it has to change twice unless it counts up."""
        if source in self.counters and type(value) in (int, float):
            return True
        seen = self.numbers.setdefault(source, set())
        most = 2 if type(value) is int and not self.is_for_samples else 1
        if len(seen) <= most:
            is_counting = type(value) is int and value - 1 in seen
            seen.update((value, None) if is_counting else (value,))  # None stands for a third value
            if len(seen) > most:  # it starts afresh, as data
                self.differences, self.last_change = 0, None
        return len(seen) > most

    def keeps_differing(self, change: Source | None, has_grown: bool = False) -> bool:
        """Told what kept the last recording from being used, and if that call appended to it."""
        is_same = bool(self.unused_recordings) and change == self.last_change
        self.differences = self.differences + 1 if is_same else 0
        # Calls that were not recorded prove less, since they may be like each other.
        is_constant = self.differences >= (3 if self.futile_changes >= 2 or has_grown else 8)
        return is_constant or self.unused_recordings >= _FREE_RECORDINGS

    def is_futile(self, change: Source | None) -> bool:
        """Whether the last recording was made for the same change, and never used."""
        if change is None:
            return False
        becomes_data = [type(x) for x in self.numbers.get(change, ())] == [int, int]
        return bool(self.unused_recordings) and change == self.last_change and not becomes_data


class Policy:
    """All is paid from the budget. But a first program may be made in debt, and so may the one
    that follows a lasting change."""

    def __init__(
        self,
        is_unlimited: bool,
        signature: Callable[[Any], Hashable] = signature_of,
        new_history: Callable[[], History] = History,
    ) -> None:
        self._signature, self.new_history = signature, new_history
        self.budget = Budget(is_unlimited)
        self._histories: dict[Hashable, History] = {}
        self._last: Work | None = None  # of the last recording
        # The recordings left to make in debt, by whether gradients are on, until there is a
        # program. A script may evaluate before it trains, which would not pay for training.
        self._credit = dict.fromkeys((False, True), _RECORDINGS_ON_CREDIT)
        self.last_obstacle: Obstacle | None = None
        self._credit_for_numbers = _NUMBERS_ON_CREDIT
        self._misses = 0  # in a row
        self._uses = 0  # of programs, in a row
        self._idle_calls = 0  # by which misses have lately outnumbered uses
        self._patience = math.inf  # so many of those show that a change has come to stay
        self._hidden_sizes: set[int] = set()  # hashes of those that no signature shows
        self.wrong_sizes = 0  # calls whose data gave other sizes than a recording's
        self._last_counted: object = None
        self._pause = 0  # that followed that call

    def history_of(self, arguments: Any) -> History:
        signature = self._signature(arguments)
        if signature not in self._histories:
            if len(self._histories) > _MOST_SIGNATURES:
                del self._histories[next(iter(self._histories))]
            self._histories[signature] = self.new_history()
        return self._histories[signature]

    def _is_common(self, history: History) -> bool:
        is_one_of_few = len(self._histories) <= _FEW_SIGNATURES and not self.has_little_to_gain
        if is_one_of_few or history.is_for_samples:
            return True
        return history.plain_calls >= (self._last or Work()).break_even

    def _end_credit(self) -> None:
        for has_gradients in (False, torch.is_grad_enabled()):
            self._credit.pop(has_gradients, None)

    # Recordings.

    def is_due(self, history: History, has_program: bool) -> bool:
        """`has_program` says that one passed its guard but failed a check, as odd data makes it."""
        history.misses += 1
        wait = (1 + has_program) * 4 ** max(history.unused_recordings - _FREE_RECORDINGS + 1, 0)
        return history.misses >= wait and self._is_common(history)

    def is_first_call(self, history: History) -> bool:
        """That of the whole function, which is recorded only if it is short."""
        is_first = history.plain_calls == 1 and len(self._histories) == 1 and self._last is None
        return is_first and not self.budget.is_unlimited

    def can_pay_to_record(self, history: History, change: Source | None) -> bool:
        """`change` is what differs from the last recording."""
        if self.budget.is_unlimited:
            return True
        if history.plain_calls == 1:  # it may be the only one, and often makes state
            return self.is_first_call(history)
        futile = history.futile_changes + 1 if history.is_futile(change) else 0
        repetitions = max(history.repeated_obstacles, futile)
        if history.misses < _BACK_OFF**repetitions:
            return False
        if self.budget.covers(history.price):
            return True
        is_rare = self._uses >= _RARE_MISSES  # as the branch is that reports every 50th step
        is_new_number = change in history.numbers and history.compilations
        if is_new_number and not is_rare and self._credit_for_numbers > 0:
            self._credit_for_numbers -= 1  # the same program is likely to serve, as in a new epoch
            history.has_credit = True
            return True
        return not repetitions and self._credit.get(torch.is_grad_enabled(), 0) > 0

    def begin_recording(self, history: History, change: Source | None) -> None:
        history.futile_changes = history.futile_changes + 1 if history.is_futile(change) else 0
        history.misses, history.last_change = 0, change
        history.unused_recordings += 1
        if torch.is_grad_enabled() in self._credit:
            self._credit[torch.is_grad_enabled()] -= 1

    def end_recording(self, history: History, work: Work, obstacle: Obstacle | None) -> None:
        self._last, self._misses = work, 0
        self.budget.earn(work.eager)
        self.budget.spend(work.recording)
        is_repeated = obstacle is not None and obstacle == history.last_obstacle
        history.repeated_obstacles = history.repeated_obstacles + 1 if is_repeated else 0
        history.last_obstacle, history.price = obstacle, 0
        if obstacle and obstacle == self.last_obstacle:  # other shapes would meet it too
            self._end_credit()
        self.last_obstacle = obstacle
        if obstacle and obstacle.kind is Kind.LENGTH:
            # Autograd's count is rough, and an attempt that falls short is lost.
            operators = 2 * (work.operators + work.unseen_operators)
            history.price = replace(work, operators=operators, events=4 * work.events).recording
            self._end_credit()

    # Samples of varying sizes.

    @property
    def sets_of_sizes(self) -> int:
        return len(self._histories) + len(self._hidden_sizes)

    @property
    def sizes_vary(self) -> bool:
        return self.sets_of_sizes > _FIXED_SETS or self.wrong_sizes > 1

    @property
    def has_little_to_gain(self) -> bool:
        """Whether its sizes vary, and a whole recording has shown it to be mostly arithmetic."""
        work = self._last if self.sizes_vary and self.last_obstacle is None else None
        return work is not None and work.is_mostly_arithmetic and not _is_promising(work)

    def are_new_sizes(self, sizes: Hashable) -> bool:
        """Notes those that kept a recording from matching. They may never come again."""
        if sizes is None or hash(sizes) in self._hidden_sizes:
            return False
        if len(self._hidden_sizes) > _MOST_SIGNATURES:
            self._hidden_sizes.pop()
        self._hidden_sizes.add(hash(sizes))
        return not self.budget.is_unlimited or len(self._hidden_sizes) > 1

    def can_pay_to_sample(self, served: int, missed: int, work: Work | None) -> bool:
        """Of the calls since the last family was made, it has `served` some and `missed` others.
        `work` is the last sample's."""
        if work is None and self.has_little_to_gain:
            work = self._last
        if work is None or self.budget.is_unlimited:
            return self.is_on_credit or self.budget.covers()
        if missed < served // _RARE_MISSES and missed < work.break_even:
            return False
        if _is_promising(work):
            return self.is_on_credit or self.budget.covers()
        self._end_credit()  # a program for one of many sizes would gain even less
        return self.budget.covers(FEWEST_SAMPLES * work.recording)

    @property
    def is_on_credit(self) -> bool:
        """Whether the function's next program may be made in debt."""
        return torch.is_grad_enabled() in self._credit

    # Programs.

    def is_worth_compiling(
        self, history: History, work: Work, change: Source | None, recurrences: int
    ) -> bool:
        """`recurrences` are the calls so far that the program would have stood for."""
        is_restless = history.compilations >= _FREE_COMPILATIONS
        if not history.is_for_samples and not self.budget.is_unlimited:
            is_restless |= self.has_little_to_gain  # and this size may be a rare one
        if change and not self.budget.is_unlimited:
            is_restless |= history.compiled_changes[change] >= _FREE_CHANGES
        if not (recurrences >= work.break_even if is_restless else self._is_common(history)):
            return False
        # The program's own recording and trials do not count against it.
        is_paid = self.is_on_credit or history.has_credit
        return is_paid or self.budget.covers(-work.recording - 2 * work.trial)

    def note_compilation(self, history: History, change: Source | None, is_new: bool) -> None:
        """`is_new` is false if the function had the same program already."""
        history.compilations, history.has_credit = history.compilations + is_new, False
        if change:
            history.compiled_changes[change] += 1
        self._end_credit()
        self._idle_calls = 0
        if self._patience == math.inf and self._last:
            self._patience = self._last.break_even / 2

    def note_use(self, history: History) -> None:
        history.unused_recordings = history.differences = self._misses = 0
        self._uses += 1
        self._idle_calls -= self._idle_calls > 0

    # Calls in PyTorch.

    def count(self, kind: object) -> int:
        """The calls that one of this `kind` stands for: a pause between two was likely the same."""
        calls = 1 + self._pause if kind is self._last_counted else 1
        self._last_counted, self._pause = kind, 0
        return calls

    def note_miss(self, guards: Sequence[Work]) -> int:
        """Gives how many of the next calls should go straight to PyTorch."""
        if self.budget.is_unlimited or self._last is None:
            return 0
        cost, eager = costs.of_a_miss(guards), self._last.eager
        self._misses, self._uses = self._misses + 1, 0
        # The pauses grow slowly, and vary so as not to keep step with a cycle of the caller's.
        longest = int(2 * cost / (_SHARE_FOR_MISSES * eager))
        self._pause = max(self._misses - _FREE_MISSES, 0) % (longest + 1)
        self.budget.earn((1 + self._pause) * eager)
        self.budget.spend(cost)
        self._idle_calls += 1 + self._pause
        if self._idle_calls > self._patience:  # as when a warm-up has ended
            self._patience *= _PATIENCE_GROWTH
            self._credit.setdefault(torch.is_grad_enabled(), _RECORDINGS_AFTER_A_CHANGE)
        return self._pause
