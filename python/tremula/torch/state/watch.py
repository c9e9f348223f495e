"""Notices that a tensor has been written, without reading all of it."""

import torch

from tremula._engine import Check, Guard, Load
from tremula.torch import private


def reach(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class TensorWatch:
    """Use it with function hooks off.

    A write through `.data` or NumPy counts no new version, so a few values are compared as well.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._guard = guard = Guard(private.tensor_reader, 0)  # an inference tensor has no version
        node = guard.add(Load.Constant, 0, tensor)
        guard.expect_sample(node, tensor, reach(tensor) if tensor.is_cpu else 0)
        version = guard.add(Load.Attribute, node, private.VERSION)
        guard.expect(version, Check.Equal, private.version(tensor))

    def has_changed(self) -> bool:
        return self._guard.match(()) is None
