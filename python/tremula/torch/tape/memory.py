"""The values of a tape's views, while it is replayed."""

import math

import torch

from tremula.core.values import Graph, Value
from tremula.torch.capture.aliasing import Contents, Storages
from tremula.torch.capture.geometry import Geometry
from tremula.torch.dtypes import as_real
from tremula.torch.tape.entries import Buffer, Constant, View


def key_of(buffer: Buffer) -> int:
    """Among the storages."""
    return -3 - 2 * buffer.number - buffer.is_old


def _geometry(view: View) -> Geometry:
    real = view.as_real
    return Geometry(real.shape, real.strides, real.offset)


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.storages = Storages()
        self._graph = graph
        self._meta_storages: dict[int, torch.UntypedStorage] = {}

    def literal(self, constant: Constant) -> Value:
        return self._graph.literal(as_real(constant.tensor()))

    def contents_of(self, buffer: Buffer) -> Contents | None:
        key = key_of(buffer)
        contents = self.storages.contents_at(key)
        if contents is None and buffer.constant and buffer.first_layout:
            geometry = _geometry(View(buffer, *buffer.first_layout))
            self.storages.write_at(key, buffer.nbytes, geometry, self.literal(buffer.constant))
            self.storages.keep_everywhere(key)
            return self.storages.contents_at(key)
        return contents

    def bind(self, buffer: Buffer, value: Value) -> Contents:
        """Gives an old buffer its first value, whose axes are in the order of memory."""
        strides = tuple(math.prod(value.shape[a + 1 :]) for a in range(value.rank))
        contents = Contents(value, Geometry(value.shape, strides, 0))
        self.storages.put(key_of(buffer), contents)
        self.storages.keep_everywhere(key_of(buffer))
        return contents

    def read_as(self, buffer: Buffer, earlier: Contents) -> Value:
        """All of it, in the shape and the type that it had."""
        return self.storages.read_at(key_of(buffer), earlier.geometry, earlier.value.dtype)

    def _nbytes(self, view: View) -> int:
        contents = self.contents_of(view.buffer)
        return contents.nbytes if contents else max(view.buffer.nbytes, view.span)

    def read(self, view: View) -> Value:
        self.contents_of(view.buffer)
        return self.storages.read_at(key_of(view.buffer), _geometry(view), view.dtype.to_real())

    def write(self, view: View, value: Value) -> None:
        self.storages.write_at(key_of(view.buffer), self._nbytes(view), _geometry(view), value)

    def meta_tensor(self, view: View) -> torch.Tensor:
        """The storages take it for the view."""
        tensor, key = torch.empty(0, dtype=view.dtype, device="meta"), key_of(view.buffer)
        if view.is_empty:
            return tensor.set_(tensor.untyped_storage(), view.offset, view.shape, view.strides)
        if key not in self._meta_storages:
            self._meta_storages[key] = torch.UntypedStorage(self._nbytes(view), device="meta")
        tensor.set_(self._meta_storages[key], view.offset, view.shape, view.strides)
        self.storages.give_key(tensor, key)
        return tensor
