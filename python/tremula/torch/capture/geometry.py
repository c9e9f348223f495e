"""Which elements of its storage a tensor has, and the operators that change only that."""

import functools
import math
from typing import NamedTuple

import torch

from tremula.torch.private import OpOverload

aten = torch.ops.aten


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        """A complex tensor counts as a real one with a last axis of two."""
        shape, strides, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        if tensor.dtype.is_complex:
            return Geometry((*shape, 2), (*(2 * s for s in strides), 1), 2 * offset)
        return Geometry(shape, strides, offset)

    def moving_axes(self) -> list[int]:
        """The axes that step through memory, by falling stride."""
        axes = [a for a, n in enumerate(self.shape) if n > 1 and self.strides[a]]
        return sorted(axes, key=lambda a: -self.strides[a])

    def covers(self, elements: int) -> bool:
        """Whether it has each of so many elements exactly once."""
        reach = 1
        for axis in reversed(self.moving_axes()):
            if self.strides[axis] != reach:
                return False
            reach *= self.shape[axis]
        return self.offset == 0 and reach == elements == math.prod(self.shape)


@functools.cache
def only_aliases(op: OpOverload) -> bool:
    if op.overloadpacket in (aten._conj, aten._neg_view, aten.resize_, aten.resize_as_):
        return False
    return op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default
