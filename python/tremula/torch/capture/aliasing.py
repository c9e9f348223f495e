"""Views and in-place writes, settled by sizes and strides alone.

Each storage has one current value. Reading a tensor selects its elements from that value, and
writing one makes a new value. So no view operator needs a lowering, and none is ever replayed.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from tremula.core.values import Value, where
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture.geometry import Geometry

# A write to one in so many elements or more chooses between old and new for each, which fuses.
_LARGE_SHARE = 4


class _Box(NamedTuple):
    """A view as a strided slice of its storage, when that is given the shape `digits`."""

    digits: list[int]
    offsets: list[int]
    steps: list[int]
    counts: list[int]

    def reshaped(self, shape: tuple[int, ...]) -> "_Box":
        """With the storage's own axes, if its digits differ from those only in axes of one."""
        columns = [column for column in zip(*self) if column[0] > 1]
        if not columns or [column[0] for column in columns] != [n for n in shape if n > 1]:
            return self
        return _Box(*map(list, zip(*(columns.pop(0) if n > 1 else (1, 0, 1, 1) for n in shape))))


def _find_box(view: Geometry, radices: list[int], elements: int) -> _Box | None:
    radices = sorted({*radices, 1}, reverse=True)
    above = [elements, *radices[:-1]]
    if any(a % r for a, r in zip(above, radices)):
        return None
    digits = [a // r for a, r in zip(above, radices)]
    offsets = [view.offset % a // r for a, r in zip(above, radices)]
    box = _Box(digits, offsets, [1] * len(digits), [1] * len(digits))
    for axis in view.moving_axes():
        stride, count = view.strides[axis], view.shape[axis]
        d = next(d for d, radix in enumerate(radices) if radix <= stride)
        step, rest = divmod(stride, radices[d])
        if rest or box.counts[d] > 1 or offsets[d] + (count - 1) * step >= digits[d]:
            return None
        box.steps[d], box.counts[d] = step, count
    return box


def _in_memory_order(value: Value, geometry: Geometry) -> Value:
    axes = geometry.moving_axes()
    if axes == sorted(axes):
        return value
    moving = iter(axes)
    return value.permute([next(moving) if a in axes else a for a in range(value.rank)])


class Contents(NamedTuple):
    """What a storage holds at one time."""

    value: Value
    geometry: Geometry  # covers the storage

    @property
    def nbytes(self) -> int:
        return self.value.size * self.value.dtype.itemsize

    def _box(self, view: Geometry) -> _Box | None:
        for geometry in (self.geometry, view):
            radices = [geometry.strides[a] for a in geometry.moving_axes()]
            if box := _find_box(view, radices, self.value.size):
                return box.reshaped(_in_memory_order(self.value, self.geometry).shape)
        return None

    def _addresses(self, view: Geometry) -> Value:
        graph, axes = self.value.graph, view.moving_axes()
        shape = [view.shape[a] for a in axes]
        addresses = graph.full(shape, view.offset, torch.int64)
        for k, axis in enumerate(axes):
            addresses += graph.positions(shape, k) * view.strides[axis]
        return addresses

    def read(self, view: Geometry) -> Value:
        if view == self.geometry:
            return self.value
        memory = _in_memory_order(self.value, self.geometry)
        if view.covers(memory.size):
            chosen = memory
        elif box := self._box(view):
            chosen = memory.reshape(box.digits).slice(box.offsets, box.steps, box.counts)
        else:
            chosen = memory.reshape([-1]).take(0, self._addresses(view))
        axes = view.moving_axes()
        moving = iter(axes)
        order = [next(moving) if a in axes else a for a in range(len(view.shape))]
        chosen = chosen.reshape([view.shape[a] if a in axes else 1 for a in order])
        return chosen.permute([order.index(a) for a in range(len(order))]).broadcast_to(view.shape)

    def written(self, view: Geometry, value: Value) -> "Contents":
        if view.covers(self.value.size):
            return Contents(value, view)
        # Where a view repeats an element, all its copies are taken to be equal.
        distinct = [n if stride else 1 for n, stride in zip(view.shape, view.strides)]
        value = value.slice([0] * value.rank, [1] * value.rank, distinct)
        value = _in_memory_order(value, view).bitcast(self.value.dtype)
        memory = _in_memory_order(self.value, self.geometry)
        box = self._box(view)
        if box and value.size * _LARGE_SHARE < memory.size:
            new = memory.reshape(box.digits).update(
                value.reshape(box.counts), box.offsets, box.steps
            )
        elif box:
            where_to = (box.offsets, box.steps, box.digits)
            written = value.graph.full(box.counts, True, torch.bool).pad(*where_to)
            new = where(
                written, value.reshape(box.counts).pad(*where_to), memory.reshape(box.digits)
            )
        else:
            addresses = self._addresses(view).reshape([-1])
            new = memory.reshape([-1]).scatter(0, addresses, value.reshape([-1]), "replace")
        strides = [math.prod(memory.shape[a + 1 :]) for a in range(memory.rank)]
        return Contents(new.reshape(memory.shape), Geometry(memory.shape, tuple(strides), 0))


class Storages:
    """The current contents of each storage. A fake tensor's storage has its address as its key,
    unless it was given another."""

    def __init__(self) -> None:
        self._contents: dict[int, Contents] = {}
        self._outer: set[int] = set()  # those from before the innermost scope
        self._constants: set[int] = set()
        self._given_keys: dict[int, int] = {}  # by address
        self._kept: list[torch.UntypedStorage] = []  # so that no address is used again
        self.contents_at = self._contents.get

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For the body of a loop: its tensors end with it, and it may not write to others."""
        enclosing, self._outer = self._outer, set(self._contents)
        try:
            yield
        finally:
            for key in self._contents.keys() - self._outer - self._constants:
                del self._contents[key]
            self._outer = enclosing

    def put(self, key: int, contents: Contents) -> None:
        if key in self._outer:
            raise Error(
                "A loop's body writes in place to a tensor from outside. Pass that tensor to the "
                "loop as an input."
            )
        self._contents[key] = contents

    def keep_everywhere(self, key: int) -> None:
        """For a value that belongs to no loop, wherever it is first met."""
        self._constants.add(key)
        if self._outer:
            self._outer.add(key)

    def read_at(self, key: int, geometry: Geometry, dtype: torch.dtype) -> Value:
        contents = self._contents.get(key)
        if contents is None:
            raise Error(
                "This tensor was left behind by a loop's body or by an earlier compilation, and "
                "has no data. "
                "Return it from the body, or keep it in a registered buffer."
            )
        if dtype.itemsize != contents.value.dtype.itemsize:
            raise Error("A view as a type of another size is not supported. Use .to(dtype).")
        return contents.read(geometry).bitcast(dtype)

    def write_at(self, key: int, nbytes: int, geometry: Geometry, value: Value) -> None:
        """`nbytes` is the size of the whole storage."""
        elements = nbytes // value.dtype.itemsize
        if geometry.covers(elements):
            self.put(key, Contents(value, geometry))
            return
        contents = self._contents.get(key)
        if contents is None:
            blank = value.graph.full([elements], 0, value.dtype)
            contents = Contents(blank, Geometry((elements,), (1,), 0))
        self.put(key, contents.written(geometry, value))

    def give_key(self, tensor: torch.Tensor, key: int) -> None:
        """It must be negative, to differ from all addresses."""
        self._kept.append(tensor.untyped_storage())
        self._given_keys[private.storage_id(tensor)] = key

    def _key(self, tensor: torch.Tensor) -> int:
        address = private.storage_id(tensor)
        return self._given_keys.get(address, address)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return self._key(tensor) in self._contents

    def whole(self, tensor: torch.Tensor) -> Value:
        """That of its storage, which each write replaces."""
        return self._contents[self._key(tensor)].value

    def read(self, tensor: torch.Tensor) -> Value:
        return self.read_at(self._key(tensor), Geometry.of(tensor), tensor.dtype.to_real())

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        self._kept.append(memory := tensor.untyped_storage())
        self.write_at(self._key(tensor), memory.nbytes(), Geometry.of(tensor), value)

    def define_everywhere(self, tensor: torch.Tensor, value: Value) -> None:
        self.write(tensor, value)
        self.keep_everywhere(self._key(tensor))
