"""Python's and NumPy's calls that each later call repeats, before its program or after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tremula.torch.effects.formulas import Number
from tremula.torch.reads import disguises
from tremula.torch.tape.entries import Buffer

_CONSTANTS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.device),
)
_ELEMENT_TYPES = bool, int, float, complex, np.number, np.bool_


@dataclass(eq=False, slots=True)
class Step:
    """An early one is a node of the guard. A late one needs the program's results."""

    value: Any  # in the recorded call
    node: int | None = None
    function: Callable[..., Any] | None = None  # of a late one. It gets the operands' values
    operands: tuple["Step | Number", ...] = ()
    tensor: torch.Tensor | None = None  # that it is the array of, or that `function` gets
    buffers: frozenset[Buffer] = frozenset()  # the tensors' memory that it shows
    is_drawn: bool = False  # from a random generator
    is_steady: bool = False  # it has not been seen to change


Operand = Step | Number


class Unfollowed(Exception):
    """No step can stand for the call."""


def is_late(operand: Operand) -> bool:
    return operand.is_computed if isinstance(operand, Number) else operand.node is None


def is_constant(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _CONSTANTS) or (kind is type and issubclass(value, _ELEMENT_TYPES))


def _parts_of(value: Any) -> tuple[Callable[[list[Any]], Any], Sequence[Any]] | None:
    """Of one of Python's own containers, with what makes another."""
    kind = disguises.real_type(value)
    if kind in (tuple, list, torch.Size):
        return kind, list(value)
    if kind is dict:
        return dict, list(value.items())
    if kind is slice:
        return lambda parts: slice(*parts), (value.start, value.stop, value.step)
    return None


def leaves_of(value: Any) -> Iterator[Any]:
    if (found := _parts_of(value)) is None:
        yield value
        return
    for part in found[1]:
        yield from leaves_of(part)


def _builder(
    value: Any, operand_of: Callable[[Any], Any], operands: list[Operand]
) -> Callable[[Sequence[Any]], Any]:
    if found := _parts_of(value):
        make, parts = found[0], [_builder(x, operand_of, operands) for x in found[1]]
        return lambda given: make([part(given) for part in parts])
    if type(operand := operand_of(value)) not in (Step, Number):
        return lambda _: operand
    place = len(operands)
    operands.append(operand)
    return lambda given: given[place]


def bind(
    function: Callable[..., Any], args: Any, kwargs: Any, operand_of: Callable[[Any], Any]
) -> tuple[Callable[..., Any], tuple[Operand, ...]]:
    """Gives the call as a function of its operands, and those.

    `operand_of` gives a leaf's operand, or else a constant. Containers count as they are now.
    """
    operands: list[Operand] = []
    positional = [_builder(x, operand_of, operands) for x in args]
    keywords = [(name, _builder(x, operand_of, operands)) for name, x in kwargs.items()]

    def run(*given: Any) -> Any:
        return function(*[x(given) for x in positional], **{k: x(given) for k, x in keywords})

    return run, tuple(operands)
