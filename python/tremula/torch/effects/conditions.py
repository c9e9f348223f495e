"""The numbers in Python's state that a program takes as data, and what must be true of them."""

from typing import Any

import numpy as np

from tremula.torch.effects.numbers import Number, Numbers, evaluator


def _source(number: Number) -> Any:
    node, kind = number.node, type(number.value)
    return lambda objects: kind(objects[node])


def first_source(number: Number) -> int:
    """The node of a number that it is computed from."""
    while number.node is None:
        number = next(x for x in number.operands if type(x) is Number)
    return number.node


class Conditions:
    def __init__(self, numbers: Numbers) -> None:
        self._nodes = [x.node for x in numbers.sources if x.node is not None]
        conditions = numbers.conditions.values()
        self._conditions = [(evaluator(x, _source), x.value, first_source(x)) for x in conditions]
        self.tensors = [numbers.as_tensor(x) for x in numbers.inputs]
        self._inputs: list[tuple[Any, type, np.ndarray]] = [
            (evaluator(x, _source), type(x.value), tensor.numpy())
            for x, tensor in zip(numbers.inputs, self.tensors)
        ]
        self._last: list[Any] | None = None
        self.failed_node: int | None = None

    def hold(self, objects: list[Any]) -> bool:
        """If so, `tensors` now have this call's values."""
        given = [objects[node] for node in self._nodes]
        if given == self._last:
            return True
        self._last = None
        try:
            for evaluate, wanted, node in self._conditions:
                if evaluate(objects) != wanted:
                    self.failed_node = node
                    return False
            for evaluate, kind, memory in self._inputs:
                if type(value := evaluate(objects)) is not kind:
                    return False
                memory[()] = value
        except (ArithmeticError, ValueError, TypeError):  # which the plain call will raise
            return False
        self._last = given
        return True
