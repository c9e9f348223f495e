"""A program must foretell one plain call before it is used.

That call has no stand-ins and no tracker, so it shows whatever those changed or missed: its uses of
PyTorch, with their scalars, its effects and its result must be those of the recorded one.
"""

import contextlib
import enum
import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tremula.log import logger
from tremula.torch import private
from tremula.torch.capture import control
from tremula.torch.capture.active import active
from tremula.torch.compile.modes import hidden_from_fast_paths, intended_call
from tremula.torch.compile.trace import ANY_TENSOR, Call, Data, Form, Group, Made, Old, Trace
from tremula.torch.effects.changes import Place
from tremula.torch.effects.formulas import Formulas, are_same
from tremula.torch.effects.templates import Template
from tremula.torch.reads.holders import slot_value

_UNKNOWN = object()  # a number that was read where no trace is kept
_MOST_COMPARED = 1000  # items of a container. A longer one shows a change by its length


class Effect(NamedTuple):
    place: Place
    node: int
    key: Template | None  # None if it is one of the call's new objects
    value: Any  # a token


@dataclass(frozen=True)
class Prediction:
    calls: tuple[Call, ...]
    result: Any
    effects: tuple[Effect, ...]
    holders: tuple[int, ...]  # the nodes of the containers that must not change
    formulas: Formulas  # its leaves get the guard's objects, and the numbers that were read
    path: tuple[tuple[int, Any], ...]  # the slots and values of the numbers that decided it


class Verdict(enum.Enum):
    CONFIRMED = enum.auto()
    OTHER_PATH = enum.auto()  # the data led elsewhere, which says nothing
    REFUTED = enum.auto()


def read_number(slot: int) -> Callable[[list[Any], dict[int, Any]], Any]:
    return lambda _, numbers: numbers.get(slot, _UNKNOWN)


class _Witness(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs or {})
        function, kwargs = intended_call(function, args, kwargs)
        if not self._trace.is_tracing():
            return function(*args, **kwargs)
        return self._trace.call(function, args, kwargs, _run, contextlib.nullcontext())

    def scan(self, *args: Any) -> Any:
        with self._trace.muted():
            return control.plain_scan(*args)


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _contents(holder: Any) -> list[Any] | int:
    if type(holder) is types.CellType:
        return [slot_value(holder, "cell_contents")]
    if len(holder) > _MOST_COMPARED:
        return len(holder)
    return [*dict.keys(holder), *dict.values(holder)] if isinstance(holder, dict) else [*holder]


def _is_unchanged(before: Any, now: Any) -> bool:
    if type(before) is int or type(now) is int:
        return before == now
    return len(before) == len(now) and all(map(_is_same_value, before, now))


def _is_same_value(a: Any, b: Any) -> bool:
    """A function may store a value that was there already."""
    if type(a) is tuple and type(b) is tuple:
        return _is_unchanged(a, b)
    return a is b or (type(a) in (int, float, str) and are_same(a, b))


class Trial:
    """One plain call, which has passed the guard and given its `objects`."""

    def __init__(self, prediction: Prediction, objects: list[Any]) -> None:
        self._prediction, self._objects = prediction, objects
        self._values: list[Any] = []
        self.verdict, self.line = Verdict.OTHER_PATH, ""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        old = set(map(id, self._objects))
        trace = Trace(lambda x: id(x) if id(x) in old else None)
        before = [_contents(self._objects[node]) for node in self._prediction.holders]
        with (witness := _Witness(trace)), hidden_from_fast_paths(witness, lambda: False):
            active.recorded_scan = witness.scan
            try:
                result = function(*args, **kwargs)
            finally:
                active.recorded_scan = None
        with private.unrecorded():
            self.verdict = self._judge(trace, result, before)
        return result

    def _judge(self, trace: Trace, result: Any, before: list[Any]) -> Verdict:
        if (values := self._evaluate(trace.calls)) is None:
            return Verdict.OTHER_PATH
        self._values = values
        taken = [(values[slot], wanted) for slot, wanted in self._prediction.path]
        if any(x is not _UNKNOWN and not are_same(x, wanted) for x, wanted in taken):
            return Verdict.OTHER_PATH
        verdict = self._judge_calls(trace.calls)
        if verdict is Verdict.CONFIRMED and not self._has_same_effects(trace, result, before):
            verdict = Verdict.REFUTED
        is_path_unknown = any(x is _UNKNOWN for x, _ in taken)
        return Verdict.OTHER_PATH if verdict is Verdict.REFUTED and is_path_unknown else verdict

    def _judge_calls(self, calls: Sequence[Call]) -> Verdict:
        for wanted, seen in itertools.zip_longest(self._prediction.calls, calls):
            is_same = wanted and seen and _is_same_function(wanted, seen)
            if not is_same or not self._matches(wanted.arguments, seen.arguments):
                logger.debug(f"A recording foretold {wanted}, and the plain call made {seen}.")
                self.line = (seen or wanted).line
                return Verdict.REFUTED
            if not self._matches(wanted.answer, seen.answer):
                return Verdict.OTHER_PATH
        return Verdict.CONFIRMED

    def _has_same_effects(self, trace: Trace, result: Any, before: list[Any]) -> bool:
        prediction, objects = self._prediction, self._objects
        pairs = [(prediction.result, trace.token(result))]
        for place, node, key, value in prediction.effects:
            if key:
                pairs.append((value, trace.token(place.get(objects[node], key(objects, [], {})))))
        for wanted, seen in pairs:
            if not self._matches(wanted, seen):
                logger.debug(f"A recording foretold {wanted}, and the plain call left {seen}.")
                return False
        now = (_contents(objects[node]) for node in prediction.holders)
        return all(map(_is_unchanged, before, now))

    def _evaluate(self, calls: Sequence[Call]) -> list[Any] | None:
        """The recorded call's arithmetic, on the numbers that this call read. None if it raises."""
        numbers: dict[int, Any] = {}
        for wanted, seen in zip(self._prediction.calls, calls):
            if not _is_same_function(wanted, seen):
                break
            _collect(wanted.answer, seen.answer, numbers)
        values: list[Any] = []
        for function, slots in self._prediction.formulas.steps:
            operands = (self._objects, numbers) if slots is None else [values[k] for k in slots]
            try:
                is_known = not any(x is _UNKNOWN for x in operands)
                values.append(function(*operands) if is_known else _UNKNOWN)
            except (ArithmeticError, ValueError, TypeError):
                return None
        return values

    def _matches(self, wanted: Any, seen: Any) -> bool:
        kind = type(wanted)
        if kind is Data:
            value = self._values[wanted.slot]
            return value is _UNKNOWN or self._matches(Group(type(value), (value,)), seen)
        if kind is Old:
            return type(seen) is Old and seen.key == id(self._objects[wanted.key])
        if kind is Made:
            is_any = wanted is ANY_TENSOR or seen is ANY_TENSOR
            return type(seen) in (Made, Old) and (is_any or seen == wanted)
        if kind is Form and type(seen) is Form:
            extents = itertools.zip_longest(wanted.shape, seen.shape, fillvalue=-1)
            return wanted.dtype == seen.dtype and all(a in (b, None) for a, b in extents)
        if kind is Group:
            is_alike = type(seen) is Group and seen.kind is wanted.kind
            is_alike = is_alike and len(seen.items) == len(wanted.items)
            return is_alike and all(map(self._matches, wanted.items, seen.items))
        return are_same(wanted, seen)


def _is_same_function(a: Call, b: Call) -> bool:
    return getattr(a.function, "__code__", a.function) == getattr(
        b.function, "__code__", b.function
    )


def _collect(wanted: Any, seen: Any, numbers: dict[int, Any]) -> None:
    if type(wanted) is Data and type(seen) is Group:
        numbers[wanted.slot] = seen.items[0]
    elif type(wanted) is Group and type(seen) is Group:
        for pair in zip(wanted.items, seen.items):
            _collect(*pair, numbers)
