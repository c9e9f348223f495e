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


class _Storage:
    def __init__(self, tensor: torch.Tensor, value: Value, geometry: Geometry) -> None:
        self.memory = tensor.untyped_storage()  # keeps its address from being used again
        self.value = value
        self.geometry = geometry  # covers the storage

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

    def write(self, view: Geometry, value: Value) -> None:
        if view.covers(self.value.size):
            self.value, self.geometry = value, view
            return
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
        self.value = new.reshape(memory.shape)
        strides = [math.prod(memory.shape[a + 1 :]) for a in range(memory.rank)]
        self.geometry = Geometry(memory.shape, tuple(strides), 0)


_key = private.storage_id


class Storages:
    """The current value of each fake tensor."""

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._outer: set[int] = set()  # those from before the innermost scope
        self._constants: set[int] = set()
        self._expired: list[_Storage] = []  # kept, so that their addresses are not used again

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For the body of a loop: its tensors end with it, and it may not write to others."""
        enclosing, self._outer = self._outer, set(self._storages)
        try:
            yield
        finally:
            own = self._storages.keys() - self._outer - self._constants
            self._expired += [self._storages.pop(key) for key in own]
            self._outer = enclosing

    def define_everywhere(self, tensor: torch.Tensor, value: Value) -> None:
        """For a value that belongs to no loop, wherever it is first met."""
        self.write(tensor, value)
        self._constants.add(_key(tensor))
        if self._outer:
            self._outer.add(_key(tensor))

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return _key(tensor) in self._storages

    def whole(self, tensor: torch.Tensor) -> Value:
        """That of its storage, which each write replaces."""
        return self._storages[_key(tensor)].value

    def read(self, tensor: torch.Tensor) -> Value:
        storage = self._storages.get(_key(tensor))
        if storage is None:
            raise Error(
                "This tensor was left behind by a loop's body or by an earlier compilation, and "
                "has no data. "
                "Return it from the body, or keep it in a registered buffer."
            )
        dtype = tensor.dtype.to_real() if tensor.dtype.is_complex else tensor.dtype
        if dtype.itemsize != storage.value.dtype.itemsize:
            raise Error("A view as a type of another size is not supported. Use .to(dtype).")
        return storage.read(Geometry.of(tensor)).bitcast(dtype)

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        if _key(tensor) in self._outer:
            raise Error(
                "A loop's body writes in place to a tensor from outside. Pass that tensor to the "
                "loop as an input."
            )
        geometry = Geometry.of(tensor)
        elements = tensor.untyped_storage().nbytes() // value.dtype.itemsize
        storage = self._storages.get(_key(tensor))
        if geometry.covers(elements):
            self._storages[_key(tensor)] = _Storage(tensor, value, geometry)
            return
        if storage is None:
            blank = value.graph.full([elements], 0, value.dtype)
            storage = _Storage(tensor, blank, Geometry((elements,), (1,), 0))
            self._storages[_key(tensor)] = storage
        storage.write(geometry, value)
