"""The tape: what a call did to tensors, as immutable data that can be hashed and pickled.

It holds no tensor and no address. A view operator leaves no entry, since each operand says which
elements of which buffer it is.
"""

import functools
import hashlib
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tremula.torch.capture.geometry import Geometry
from tremula.torch.capture.origins import Origin
from tremula.torch.private import OpOverload


@dataclass(frozen=True, slots=True)
class Constant:
    """A tensor's elements, in row-major order."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: bytes = field(repr=False)
    checksum: str  # stands for the data in the tape's digest

    @staticmethod
    def of(tensor: torch.Tensor) -> "Constant":
        dense = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        data = dense.view(torch.uint8).numpy().tobytes()
        return Constant(tuple(tensor.shape), tensor.dtype, data, hashlib.sha256(data).hexdigest())

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


# A call makes many thousands of buffers, views and operations, and frozen ones take five times as
# long to make. Nothing assigns to their fields.
@dataclass(slots=True)
class Buffer:
    """One stretch of memory. Old ones and new ones are numbered apart."""

    number: int
    nbytes: int
    is_old: bool = False  # than the call
    first_layout: Layout | None = None  # of the tensor that a new one was made for
    constant: Constant | None = None  # that tensor's elements, if they came from Python's data
    is_borrowed: bool = False  # from NumPy

    def __hash__(self) -> int:
        return self.number


NO_BUFFER = Buffer(-1, 0)  # for empty views, and those that only describe a layout


class _Extent(NamedTuple):
    elements: int  # from the first to the last
    is_dense: bool
    order: tuple[int, ...]
    shape_in_memory: tuple[int, ...]


@functools.lru_cache(maxsize=4096)  # a model has many tensors, and few layouts
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> _Extent:
    last = sum((n - 1) * stride for n, stride in zip(shape, strides))
    elements, geometry = 0 if 0 in shape else last + 1, Geometry(shape, strides, 0)
    moving = geometry.moving_axes()
    in_turn = iter(moving)
    order = tuple(next(in_turn) if a in moving else a for a in range(len(shape)))
    return _Extent(elements, geometry.covers(elements), order, tuple(shape[a] for a in order))


@dataclass(slots=True, unsafe_hash=True)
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
    def start(self) -> int:
        """In bytes, from the start of its buffer."""
        return self.offset * self.dtype.itemsize

    @property
    def span(self) -> int:
        """In bytes, from its first element to the end of its last."""
        return _extent(self.shape, self.strides).elements * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it has each element of its span exactly once."""
        return _extent(self.shape, self.strides).is_dense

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
        return list(_extent(self.shape, self.strides).order)


def whole(buffer: Buffer, dtype: torch.dtype) -> View:
    """A view of each of its elements, in its first shape if that has them all."""
    first = buffer.first_layout and View(buffer, *buffer.first_layout)
    if first and first.dtype == dtype and first.is_dense and first.span == buffer.nbytes:
        return first
    return View(buffer, (buffer.nbytes // dtype.itemsize,), (1,), 0, dtype)


def views_in(structure: Any) -> list[View]:
    if type(structure) is View:
        return [structure]
    views = []
    for item in structure if isinstance(structure, (list, tuple)) else ():
        if type(item) is View:
            views.append(item)
        elif isinstance(item, (list, tuple)):
            views += views_in(item)
    return views


def map_views(change: Callable[[View], Any], structure: Any) -> Any:
    if type(structure) is View:
        return change(structure)
    is_nested = type(structure) is tuple
    return tuple([map_views(change, item) for item in structure]) if is_nested else structure


@dataclass(frozen=True, slots=True)
class GeneratorArgument:
    """An operator's `generator=`, by its place among the call's generators."""

    number: int


@functools.cache
def operator_named(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)


@dataclass(slots=True, unsafe_hash=True)
class Operation:
    name: str  # as in "aten.add.Tensor"
    args: tuple[Any, ...]  # with views for tensors, and tuples for lists
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[View | None, ...]
    written: tuple[View, ...]
    default_dtype: torch.dtype
    generator: int | None  # that it drew from
    origin: Origin = field(repr=False, compare=False)

    @property
    def op(self) -> OpOverload:
        return operator_named(self.name)

    @property
    def operands(self) -> list[View]:
        return views_in(self.args) + views_in(self.kwargs) if self.kwargs else views_in(self.args)


@dataclass(frozen=True, slots=True)
class Assumption:
    """Python read these values, so the rest of the tape holds only if they are the same."""

    view: View
    values: Constant
    origin: Origin = field(repr=False, compare=False)
    is_size: bool = False  # it only went to operators, so it may differ where their integers do

    @property
    def operands(self) -> list[View]:
        return [self.view]


@dataclass(frozen=True, slots=True)
class Finite:
    """These scalars must be finite. Where one is not, Python's arithmetic may have raised."""

    views: tuple[View, ...]
    origin: Origin = field(repr=False, compare=False)

    @property
    def operands(self) -> list[View]:
        return list(self.views)


@dataclass(frozen=True, slots=True)
class Scan:
    """See `capture.control.scan`. The body is that of one iteration."""

    inputs: tuple[View, ...]  # the carries, and then the rows
    carries: int
    reverse: bool
    body_inputs: tuple[View, ...]
    body: "tuple[Entry, ...]"
    body_results: tuple[View, ...]  # the next carries, and then what is stacked
    results: tuple[View, ...]
    origin: Origin = field(repr=False, compare=False)

    @property
    def operands(self) -> list[View]:
        return [*self.inputs, *(view for entry in self.body for view in entry.operands)]


@dataclass(frozen=True, slots=True)
class Mark:
    """A state of a generator, which the call comes back to."""

    number: int
    generator: int

    @property
    def operands(self) -> list[View]:
        return []


@dataclass(frozen=True, slots=True)
class Rewind:
    mark: Mark

    @property
    def operands(self) -> list[View]:
        return []


Entry = Operation | Assumption | Finite | Scan | Mark | Rewind


def made_by(entry: Entry) -> list[View]:
    """Those that it gives new values."""
    if isinstance(entry, Scan):
        return [*entry.results, *entry.body_inputs, *(v for e in entry.body for v in made_by(e))]
    return [*filter(None, entry.results), *entry.written] if isinstance(entry, Operation) else []


class Owner(NamedTuple):
    """A tensor that each call finds anew, at this place in its list of objects."""

    place: int
    view: View
    is_input: bool = False


@dataclass(frozen=True, slots=True)
class Region:
    """An old buffer. Tensors that overlap share one, so a write to one shows in the others."""

    buffer: Buffer
    owners: tuple[Owner, ...]

    def __hash__(self) -> int:
        return self.buffer.number

    @property
    def dtype(self) -> torch.dtype:
        return self.owners[0].view.as_real.dtype

    @property
    def whole_owner(self) -> Owner | None:
        """The first tensor that has each of its elements."""
        size = self.buffer.nbytes
        for owner in self.owners:
            view = owner.view
            extent = _extent(view.shape, view.strides)
            if extent.is_dense and extent.elements * view.dtype.itemsize == size:
                return owner
        return None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its elements in the order of memory."""
        if (owner := self.whole_owner) is None:
            return (self.buffer.nbytes // self.dtype.itemsize,)
        view = owner.view.as_real
        return _extent(view.shape, view.strides).shape_in_memory


@dataclass(frozen=True, slots=True)
class Tape:
    entries: tuple[Entry, ...]
    regions: tuple[Region, ...]  # by their buffers' numbers
    is_sample: bool = False  # of varying sizes, so its IR should have the same form at all of them

    def region_of(self, view: View) -> Region:
        assert view.buffer.is_old
        return self.regions[view.buffer.number]
