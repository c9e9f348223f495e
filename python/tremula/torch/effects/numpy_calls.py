"""Follows what NumPy does with data, at the two edges of a program.

What needs only Python's state is repeated by the guard, and so before anything has changed. What
needs the program's results is repeated by the templates, and only if the call keeps its answer.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula._engine import Check
from tremula.torch import private
from tremula.torch.effects import arithmetic, arrays, numbers, numpy_rules
from tremula.torch.effects.array_state import ArrayState
from tremula.torch.effects.formulas import Number, in_order
from tremula.torch.effects.numbers import Numbers, is_number, number_of
from tremula.torch.effects.numpy_rules import Rule
from tremula.torch.effects.steps import (
    Operand,
    Step,
    Unfollowed,
    bind,
    is_constant,
    is_late,
    leaves_of,
)
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Variable
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.recorder import Recorder

Function = Callable[..., Any]

_MOST_LISTED = 256  # of a result's items, each of which becomes a step
_OF_LISTS = {id(np.mean): arithmetic.numpy_mean, id(np.sum): arithmetic.numpy_sum}


def _quiet(function: Function) -> Function:
    """Warnings appear only in calls that run in PyTorch."""

    def run(*operands: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*operands)

    return run


def _is_data(value: Any) -> bool:
    return is_number(value) or arrays.is_stand_in(value)


def _can_stand_for(value: Any, is_late: bool) -> bool:
    kind = type(value)
    if kind in (tuple, list):
        leaves = list(leaves_of(value))
        return len(leaves) <= _MOST_LISTED and all(_can_stand_for(x, is_late) for x in leaves)
    if kind is np.ndarray:
        return value.dtype.kind in "biufc"
    if kind in (bool, np.bool_):  # there is only one of each, so it cannot be disguised
        return not is_late
    return kind in (int, float) or issubclass(kind, np.number)


def _may_raise(function: Function, operands: tuple[Operand, ...], args: Any, value: Any) -> bool:
    """With other data."""
    scalars = [type(x.value) for x in operands if type(x.value) in (int, float)]
    if function is int:
        return np.result_type(operands[0].value).kind not in "biu"
    if type(value) in (int, float) and scalars:
        is_by_constant = function is operator.truediv and not _is_data(args[1])
        return not (is_by_constant or function is float or function in numpy_rules.TOTAL)
    if getattr(value, "dtype", np.dtype(float)).kind not in "iu":
        return False
    return function in numpy_rules.POWERS or (
        bool(scalars) and (float in scalars or value.dtype != np.int64)
    )


class NumpyCalls:
    def __init__(self, snapshot: Snapshot, recorder: Recorder, numbers: Numbers) -> None:
        self._snapshot, self._recorder, self._numbers = snapshot, recorder, numbers
        self.state = ArrayState(snapshot, numbers)
        self.pin, self.tensor_of = self.state.pin, self.state.tensor_of
        self._number_nodes: dict[Number, int] = {}
        self._has_guarded_errors = False
        # Tells whether this is a place for a step. It is asked during Tremula's own work too.
        self.can_follow: Callable[[], bool] = lambda: False
        self.fix_sizes: Callable[[torch.Tensor], None] = lambda _: None  # that might vary
        self.formats: Callable[[Function, Any, Any, types.FrameType], bool] = lambda *_: False

    def convert(self, function: Function, x: Any, spec: Any, frame: types.FrameType) -> Any:
        """For `repr`, `str`, `format`, `float` and `int` of any stand-in."""
        if self._recorder.pause.depth or not self.formats(function, x, spec, frame):
            return function(numbers.pinned(arrays.exposed(x)), *spec)
        return function(number_of(x).value if is_number(x) else arrays.step_of(x).value, *spec)

    def read_shape(self, operand: Operand) -> None:
        if isinstance(operand, Step) and operand.tensor is not None:
            self.fix_sizes(operand.tensor)

    def of_tensor(self, tensor: torch.Tensor, **options: Any) -> Any:
        """Stands in for `tensor.numpy()`, or gives NotImplemented."""
        if not (self.can_follow() and is_plain(tensor)):
            return NotImplemented
        with private.unrecorded():
            value = torch.Tensor.numpy(tensor, **options)
        buffers = frozenset([self._recorder.view_of(tensor).buffer])
        return self.state.add(self, Step(value, tensor=tensor.detach(), buffers=buffers))

    def call_by_its_rule(self, function: Function, args: Any, kwargs: Any) -> Any:
        return self.call(*numpy_rules.rule_of(function), args, kwargs)

    def replacement_for(self, function: Function) -> Function:
        @functools.wraps(function)
        def following(*args: Any, **kwargs: Any) -> Any:
            with self._recorder.pause:
                has_data = self.can_follow() and any(map(_is_data, leaves_of(args[:1])))
            if has_data:
                return self.call_by_its_rule(function, args, kwargs)
            return function(*args, **kwargs)

        return following

    def call(self, function: Function, rule: Rule | None, args: Any, kwargs: Any) -> Any:
        if rule and not self._recorder.pause.depth:
            with self._recorder.pause:
                try:
                    if self.can_follow() and numpy_rules.is_lenient():
                        self._guard_errors()
                        return self._follow(function, rule, args, kwargs)
                except Unfollowed:
                    pass
        return arrays.call_with_exposed(function, args, kwargs)

    def draw(self, function: Function, generator: Step, args: Any, kwargs: Any) -> Any:
        """`function` takes the generator first. Raises Unfollowed before it has drawn."""
        run, operands = self._bind(function, Rule.EARLY, (generator, *args), kwargs)
        value = run(*[x.value for x in operands])
        with self._snapshot.noting():
            is_filled = type(value) is np.ndarray and any(value is x.value for x in operands)
            if is_filled or not _can_stand_for(value, False):
                raise Refusal(
                    Kind.RANDOMNESS,
                    f"It fills an array, or draws a long list, with {function.__name__}().",
                )
            return self._result(self._step(run, operands, value))
        return value

    def operand_of(self, value: Any) -> Any:
        """Or else the constant that it is. Raises Unfollowed."""
        if is_number(value):
            number = number_of(value)
            return number.value if number.is_pinned else number
        if arrays.is_stand_in(value):
            return arrays.step_of(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            nodes = self._snapshot.nodes
            if (node := nodes.node_of(value)) is None:  # it follows from what is guarded
                node = nodes.constant(value.copy("K"), Variable("an array"))
            return Step(value, node, is_steady=True)
        if type(value) is Step or is_constant(value):
            return value
        raise Unfollowed

    def _guard_errors(self) -> None:
        if not self._has_guarded_errors:
            self._has_guarded_errors, nodes = True, self._snapshot.nodes
            node = nodes.apply(numpy_rules.is_lenient, [], Variable("numpy.geterr()"))
            nodes.expect(node, Check.Is, True)

    def _follow(self, function: Function, rule: Rule, args: Any, kwargs: Any) -> Any:
        if not kwargs and (number := self._as_number(function, args)) is not None:
            return number
        run, operands = self._bind(function, rule, args, kwargs)
        if all(isinstance(x, Step) and x.is_steady for x in operands):
            raise Unfollowed  # comparing the arrays takes less than computing with them
        try:
            value = run(*[x.value for x in operands])
        except Exception as error:  # which the plain function raises again
            raise Unfollowed from error
        for operand in operands:
            self.read_shape(operand)
        name, late = function.__name__, any(map(is_late, operands))
        with self._snapshot.noting():
            if type(value) is np.ndarray and any(value is x.value for x in operands):
                if name not in numpy_rules.MAY_RETURN_OPERAND or len(operands) > 1:
                    raise Refusal(Kind.EFFECT, f"It gives NumPy's {name}() an array to fill.")
                return self._same(self._step(run, operands, value), args[0])
            may_raise = late and _may_raise(function, operands, args, value)
            if _can_stand_for(value, late) and not may_raise:
                return self._result(self._step(run, operands, value))
            for operand in operands:
                self.pin(operand)
        return value

    def _as_number(self, function: Function, args: Any) -> Any:
        """Where the program can compute it too, so that it may be compared or meet a tensor."""
        first = arrays.step_of(args[0]) if args and arrays.is_stand_in(args[0]) else None
        if first and first.tensor is not None and first.value.dtype.kind in "iuf":
            is_item = function is arrays.method_named("item") and first.value.size == 1
            if len(args) == 1 and (is_item or (function in (float, int) and not first.value.ndim)):
                number = self._numbers.item(first.tensor)
                return number if is_item else numbers.apply(function, number)
        if id(function) in _OF_LISTS and len(args) == 1 and type(args[0]) in (list, tuple):
            function, args = _OF_LISTS[id(function)], args[0]
        values = list(map(numbers.plain, args))
        if function not in arithmetic.NUMPY or not numbers.has_numbers(args):
            return None
        if not all(type(x) in (int, float, np.float64) for x in values):
            return None
        for number in map(number_of, filter(is_number, args)):
            self._numbers.settle_type(number)
        is_real = type(_quiet(function)(*values)) is np.float64
        return numbers.apply(function, *args) if is_real else None

    def _bind(
        self, function: Function, rule: Rule, args: Any, kwargs: Any
    ) -> tuple[Function, tuple[Operand, ...]]:
        if kwargs.get("out") is not None or "where" in kwargs:
            raise Unfollowed
        count = {Rule.ELEMENTWISE: len(args), Rule.OF_FIRST: 1, Rule.EARLY: 0}[rule]
        data, options = list(leaves_of(args[:count])), list(leaves_of((args[count:], kwargs)))
        has_late_data = any(_is_data(x) and self._is_late(x) for x in data)
        for option in filter(_is_data, options):
            if has_late_data or self._is_late(option):
                numbers.pinned(arrays.exposed(option))
        if not self.can_follow():  # that may have been an obstacle
            raise Unfollowed
        return bind(function, args, kwargs, self.operand_of)

    def _is_late(self, stand_in: Any) -> bool:
        operand = self.operand_of(stand_in)
        return type(operand) in (Step, Number) and is_late(operand)

    def _step(self, run: Function, operands: tuple[Operand, ...], value: Any) -> Step:
        late, steps = any(map(is_late, operands)), [x for x in operands if isinstance(x, Step)]
        for operand in operands:
            self.state.note_read(operand, late)
        if not late:
            nodes = self._snapshot.nodes
            cause = next((x for x in operands if x not in steps or not x.is_steady), operands[0])
            given = list(map(self._node, operands))
            node = nodes.apply(_quiet(run), given, nodes.sources[self._node(cause)])
            return Step(value, node, is_drawn=any(x.is_drawn for x in operands))
        shown = [x.buffers for x in steps if type(value) in (np.ndarray, tuple, list)]
        if type(value) is np.ndarray:
            shown = [x.buffers for x in steps if np.may_share_memory(x.value, value)]
        return Step(value, None, _quiet(run), operands, buffers=frozenset().union(*shown))

    def _node(self, operand: Operand) -> int:
        known, nodes = self._number_nodes, self._snapshot.nodes
        if isinstance(operand, Number):
            for number in in_order(operand, lambda x: x.node is not None or x in known):
                assert number.function
                run, parts = bind(number.function, number.operands, {}, lambda x: x)
                known[number] = nodes.apply(run, list(map(self._node, parts)))
        return known[operand] if operand.node is None else operand.node  # type: ignore[index]

    def _same(self, step: Step, operand: Any) -> Any:
        if step.node is not None:
            self._snapshot.nodes.expect(
                step.node, Check.Same, None, self._node(arrays.step_of(operand))
            )
        return operand

    def _result(self, step: Step) -> Any:
        value, kind, nodes = step.value, type(step.value), self._snapshot.nodes
        if kind in (tuple, list):
            if step.node is not None:
                nodes.expect(nodes.call(step.node, len), Check.Equal, len(value))
            getters = map(operator.itemgetter, range(len(value)))
            return kind(self._result(self._step(x, (step,), x(value))) for x in getters)
        if step.node is None:
            return self.state.add(self, step)
        if kind in (bool, np.bool_) or (kind is int and abs(value) >= arithmetic.EXACT_INTEGERS):
            nodes.expect(step.node, Check.Equal, value)
            return value
        if kind in arithmetic.DTYPES:
            nodes.expect(step.node, Check.Type, kind)
            return self._numbers.source(value, step.node, False, step.is_drawn)
        return self.state.add(self, step)
