"""Finds the sizes for which a fitted program does not hold.

Beside the fitter's conditions there are the program's own checks, as for a branch of Python's on a
size. The scalars that they need are computed here, for all sizes at once.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tremula.core.sizes.formulas import Formula, Power, Size, value_at
from tremula.core.sizes.varying import Node, VaryingProgram
from tremula.torch.dtypes import TORCH_DTYPES


def _dividing(function: Callable[..., torch.Tensor], **options: str) -> Callable[..., torch.Tensor]:
    """For integers, the IR gives zero where PyTorch raises."""

    def divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.is_floating_point():
            return function(a, b)
        return function(a, b.where(b != 0, 1), **options) * (b != 0)

    return divide


_AS_IN_PYTORCH = (
    *("neg", "abs", "add", "sub", "mul", "pow", "eq", "ne", "lt", "le"),
    *("floor", "ceil", "round", "trunc", "sqrt", "exp", "log"),
)
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_PYTORCH},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("not", "and", "or", "xor")},
    **dict.fromkeys(("copy", "convert"), lambda x: x),
    "select": torch.where,
    "max": torch.maximum,
    "min": torch.minimum,
    "div": _dividing(torch.div, rounding_mode="trunc"),
    "rem": _dividing(torch.fmod),
}


class Failure(NamedTuple):
    where: torch.Tensor  # true for each point at which it fails
    line: str


class Evaluation:
    """Of a program at many points. What depends on the data has the value None."""

    def __init__(self, varying: VaryingProgram, given: torch.Tensor) -> None:
        """`given` has a row for each symbol that a call brings, and a column for each point."""
        self._conditions, self._points = varying.fitter.conditions, given.shape[1]
        self.symbols: list[Any] = list(given)
        self._values: dict[int, torch.Tensor | None] = {}  # by the node's id
        self._computed: dict[Hashable, torch.Tensor | None] = {}  # layers repeat their arithmetic
        self._checks = list(self._block(varying.nodes))

    def first_failure(self) -> Failure | None:
        values = map(self.value_of, self._conditions)
        broken = (Failure(x < 0, "") for x in values if x is not None)
        return next((x for x in (*self._checks, *broken) if x.where.any()), None)

    def value_of(self, size: Size) -> torch.Tensor | None:
        if isinstance(size, Formula) and any(self.symbols[k] is None for k in size.symbols):
            return None
        return torch.as_tensor(value_at(size, self.symbols)).expand(self._points)

    def _block(self, nodes: Sequence[Node]) -> Iterator[Failure]:
        for node in nodes:
            if node.op == "size":
                yield from self._size(node)
            elif node.op == "check":
                yield from self._check(node)
            elif node.op == "loop":
                yield from self._block(node.body)
            elif node.shape == ():
                self._values[id(node)] = self._scalar(node)

    def _size(self, node: Node) -> Iterator[Failure]:
        count = self._values.get(id(node.operands[0]))
        if node.limit == Formula.symbol(len(self.symbols)):
            self.symbols.append(count)
        elif count is not None and (wanted := self.value_of(node.limit)) is not None:
            yield Failure(count != wanted, node.model.line)

    def _check(self, node: Node) -> Iterator[Failure]:
        """Assumptions are checked together, and only some of them may be about sizes."""
        size = node.limit if node.varies else node.model.limits[-1]
        pending, limit = [node.operands[0]], self.value_of(size)
        while pending and limit is not None:
            part = pending.pop()
            if part.op == "elementwise" and part.model.function == "or" and size == 1:
                pending += part.operands[::-1]
            elif (value := self._values.get(id(part))) is not None:
                yield Failure((value < 0) | (value >= limit), part.model.line)

    def _scalar(self, node: Node) -> torch.Tensor | None:
        model, dtype = node.model, TORCH_DTYPES[node.model.dtype]
        operands = [self._values.get(id(x)) for x in node.operands]
        key: Hashable
        compute: Callable[[], torch.Tensor | None]
        if any(x is None for x in operands):
            return None
        if node.op == "constant":
            key = node.scalar if node.varies else model.scalars[-1]
            compute = functools.partial(self._constant, key)
        elif node.op == "elementwise" and model.function in _FUNCTIONS:
            key = model.function, *map(id, operands)
            compute = functools.partial(_FUNCTIONS[model.function], *operands)
        else:
            is_copy = node.op in ("reshape", "broadcast", "transpose")
            return operands[0] if is_copy or (node.op, model.reducer) == ("reduce", "max") else None
        if (key, dtype) not in self._computed:
            value = compute()
            self._computed[key, dtype] = None if value is None else value.to(dtype)
        return self._computed[key, dtype]

    def _constant(self, scalar: Any) -> torch.Tensor | None:
        if isinstance(scalar, Power):
            base = self.value_of(scalar.base)
            return None if base is None else scalar.factor * base.double() ** scalar.exponent
        if isinstance(scalar, Formula):
            return self.value_of(scalar)
        return torch.tensor([scalar], dtype=torch.float64 if type(scalar) is float else None)
