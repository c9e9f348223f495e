"""What a call did to tensors. It holds no data, but for constants.

A view operator leaves no entry: each operand says which elements of which buffer it is.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from tremula.torch.capture.aliasing import Geometry
from tremula.torch.capture.origins import Origin
from tremula.torch.private import OpOverload


@dataclass(eq=False, slots=True)
class Buffer:
    """One storage."""

    nbytes: int
    address: int | None = None  # if it is older than the call
    constant: torch.Tensor | None = None  # if it came from Python's data
    is_borrowed: bool = False  # from NumPy
    writes: int = 0
    first_view: "View | None" = None


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def address(self) -> int:
        assert self.buffer.address is not None
        return self.buffer.address + self.offset * self.dtype.itemsize

    @property
    def span(self) -> int:
        """In bytes, from its first element to the end of its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides))
        return 0 if self.is_empty else (last + 1) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it has each element of its span exactly once."""
        return Geometry(self.shape, self.strides, 0).covers(self.span // self.dtype.itemsize)

    @property
    def as_real(self) -> "View":
        """As the engine holds it: a complex one has a last axis of two."""
        if not self.dtype.is_complex:
            return self
        strides = (*(2 * stride for stride in self.strides), 1)
        return View(self.buffer, (*self.shape, 2), strides, 2 * self.offset, self.dtype.to_real())

    @property
    def memory_order(self) -> list[int]:
        """Its axes, by falling stride."""
        moving = Geometry(self.shape, self.strides, 0).moving_axes()
        in_turn = iter(moving)
        return [next(in_turn) if a in moving else a for a in range(len(self.shape))]


def whole(buffer: Buffer, dtype: torch.dtype) -> View:
    """A view of each of its elements, in its first shape if that has them all."""
    first = buffer.first_view
    if first and first.dtype == dtype and first.is_dense and first.span == buffer.nbytes:
        return first
    return View(buffer, (buffer.nbytes // dtype.itemsize,), (1,), 0, dtype)


def views_in(structure: Any) -> list[View]:
    if isinstance(structure, View):
        return [structure]
    items = structure.values() if isinstance(structure, dict) else structure
    is_nested = isinstance(structure, list | tuple | dict)
    return [view for item in items for view in views_in(item)] if is_nested else []


@dataclass(slots=True)
class Operation:
    op: OpOverload
    args: Any  # with views for tensors
    kwargs: Any
    results: list[View | None]
    written: list[View]
    origin: Origin
    generator: torch.Generator | None = None  # that it drew from

    @property
    def operands(self) -> list[View]:
        return views_in((self.args, self.kwargs))


@dataclass(slots=True)
class Assumption:
    """Python read these values, so the rest of the tape holds only if they are the same."""

    view: View
    values: torch.Tensor
    origin: Origin

    @property
    def operands(self) -> list[View]:
        return [self.view]


@dataclass(slots=True)
class Scan:
    """See `capture.control.scan`. The body is that of one iteration."""

    inputs: list[View]  # the carries, and then the rows
    carries: int
    reverse: bool
    body_inputs: list[View]
    body: "list[Entry]"
    body_results: list[View]  # the next carries, and then what is stacked
    results: list[View]

    @property
    def operands(self) -> list[View]:
        return self.inputs + [view for entry in self.body for view in entry.operands]


@dataclass(eq=False, slots=True)
class Mark:
    """A state of a generator, which is kept if the call comes back to it."""

    generator: torch.Generator
    is_needed: bool = False
    operands: list[View] = field(default_factory=list)


@dataclass(slots=True)
class Rewind:
    mark: Mark
    operands: list[View] = field(default_factory=list)


Entry = Operation | Assumption | Scan | Mark | Rewind


def assumes_random_values(tape: list[Entry]) -> bool:
    random: set[Buffer] = set()
    for entry in tape:
        is_random = getattr(entry, "generator", None) or any(
            x.buffer in random for x in entry.operands
        )
        if is_random and isinstance(entry, Assumption):
            return True
        if is_random and isinstance(entry, Operation | Scan):
            random |= {x.buffer for x in (*entry.results, *getattr(entry, "written", ())) if x}
    return False
