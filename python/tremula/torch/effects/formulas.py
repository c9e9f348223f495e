"""Numbers that are data, as a graph of Python's own arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(eq=False, slots=True)
class Number:
    value: Any  # in the recorded call
    function: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()  # numbers of this kind, and constants
    node: int | None = None  # of the guard, if it is read from Python's state
    is_computed: bool = False  # from a tensor, so that only the program knows it
    is_mixed: bool = False  # an int or a float, as the data decides
    is_optimizers: bool = False  # computed from nothing but PyTorch's counts of steps
    is_drawn: bool = False  # it follows from a draw of NumPy's or Python's
    is_pinned: bool = False
    tensor: torch.Tensor | None = None
    stand_in: Any = None
    idle_references: int = 1  # others to the stand-in, while no code is at work with it


def value_of(operand: Any) -> Any:
    return operand.value if type(operand) is Number else operand


def in_order(root: Number, is_done: Callable[[Number], bool]) -> Iterator[Number]:
    """Operands come first. The caller makes each one done. Chains can be too long to recurse."""
    pending = [root]
    while pending:
        number = pending[-1]
        if is_done(number):
            pending.pop()
        elif waiting := [x for x in number.operands if type(x) is Number and not is_done(x)]:
            pending += waiting
        else:
            yield pending.pop()


def are_same(a: Any, b: Any) -> bool:
    """A NaN is the same as itself, and the two zeros differ."""
    return a is b or (
        type(a) is type(b) and (repr(a) == repr(b) if isinstance(a, float) else a == b)
    )


class Formulas:
    """Computes numbers anew in a later call, each one once."""

    def __init__(self) -> None:
        self.steps: list[tuple[Callable[..., Any], tuple[int, ...] | None]] = []

    def evaluate(self, *given: Any) -> list[Any]:
        """Gives each slot's value. The leaves' functions get what is `given`."""
        values: list[Any] = []
        for function, slots in self.steps:
            values.append(function(*(given if slots is None else [values[k] for k in slots])))
        return values


class FormulaBuilder:
    def __init__(self, leaf: Callable[[Number], Callable[..., Any]]) -> None:
        self.formulas, self._leaf = Formulas(), leaf
        self._slots: dict[Number, int] = {}

    def slot_of(self, root: Number) -> int:
        for number in in_order(root, self._slots.__contains__):
            if number.function is None:
                self._slots[number] = self._add(self._leaf(number), None)
            else:
                slots = tuple(map(self._slot_of_operand, number.operands))
                self._slots[number] = self._add(number.function, slots)
        return self._slots[root]

    def _slot_of_operand(self, operand: Any) -> int:
        return self._slots[operand] if type(operand) is Number else self._add(lambda: operand, ())

    def _add(self, function: Callable[..., Any], slots: tuple[int, ...] | None) -> int:
        self.formulas.steps.append((function, slots))
        return len(self.formulas.steps) - 1
