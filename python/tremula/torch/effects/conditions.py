"""The numbers in Python's state that a program takes as data, and what must be true of them."""

import operator
from typing import Any

from tremula.torch.effects.arithmetic import EXACT_INTEGERS
from tremula.torch.effects.formulas import FormulaBuilder, Number, are_same
from tremula.torch.effects.numbers import Numbers


def _first_node(number: Number) -> int:
    """That of a number that it is computed from."""
    while number.node is None:
        number = next(x for x in number.operands if type(x) is Number)
    return number.node


class Conditions:
    """All arithmetic that needs no tensor is done first, since any of it may raise."""

    def __init__(self, numbers: Numbers) -> None:
        builder = FormulaBuilder(lambda leaf: operator.itemgetter(leaf.node))
        self._nodes = [x.node for x in numbers.sources if x.node is not None]
        own = [x for x in numbers.derived.values() if not x.is_computed]
        self._types = [(builder.slot_of(x), type(x.value), x.is_mixed) for x in own]
        self._values = [
            (builder.slot_of(x), x.value, _first_node(x))
            for x in numbers.pinned
            if not x.is_computed
        ]
        self.tensors = [numbers.as_tensor(x) for x in numbers.inputs]
        self._inputs = [
            (builder.slot_of(x), tensor.numpy()) for x, tensor in zip(numbers.inputs, self.tensors)
        ]
        self._formulas = builder.formulas
        self._last: list[Any] | None = None
        self.failed_node: int | None = None
        self.failed_by_an_int = False  # that was pinned, as a size would be

    def hold(self, objects: list[Any]) -> bool:
        """If so, `tensors` now have this call's values."""
        given = [objects[node] for node in self._nodes]
        if self._last is not None and all(map(operator.is_, given, self._last)):
            return True
        self._last, self.failed_node = None, next(iter(self._nodes), None)
        self.failed_by_an_int = False
        try:
            values = self._formulas.evaluate(objects)
        except (ArithmeticError, ValueError, TypeError):  # which the plain call will raise
            return False
        for slot, wanted, node in self._values:
            if not are_same(values[slot], wanted):
                self.failed_node, self.failed_by_an_int = node, type(wanted) is int
                return False
        if not all(type(values[k]) is kind or is_mixed for k, kind, is_mixed in self._types):
            return False
        for slot, memory in self._inputs:
            if type(values[slot]) is int and abs(values[slot]) >= EXACT_INTEGERS:
                return False
            memory[()] = values[slot]
        self._last = given
        return True
