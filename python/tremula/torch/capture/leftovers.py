"""Settles the fake tensors that outlive their capture, in a cache, a hook's list or a global."""

from typing import Any

import torch

from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture.fakes import Capture

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
    torch.Tensor.__hash__,
}


class _Leftover(private.FakeTensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _METADATA:
            raise Error(
                "This tensor has no data. It was kept from `forward`, whose Python runs only once, "
                "to compile it. Return the tensor instead, or copy it to a registered buffer."
            )
        with private.without_function_hooks():
            return function(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(no data, size={tuple(self.shape)}, dtype={self.dtype})"


def settle(capture: Capture) -> None:
    """A constant becomes a real tensor. Any use of another is an error."""
    fakes = capture.living_fakes()
    constants = [capture.constant_of(x) if x in capture.storages else None for x in fakes]
    for fake, data in zip(fakes, constants):
        if data is None:
            fake.__class__ = _Leftover
        else:
            private.swap(fake, data)
