"""NumPy arrays that are data: those that change between calls, and only ever become tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula.torch.private import pytree

_METADATA = ("shape", "dtype", "ndim", "size")


def as_tensor(array: np.ndarray) -> torch.Tensor | None:
    """On the same memory, if PyTorch can do that."""
    is_usable = (
        array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    )
    return torch.from_numpy(array) if is_usable and array.dtype.char in "?bBhilqefd" else None


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.exposed(), name)(*args)


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for one in a recorded call. It is no ndarray, which C code would read unseen."""

    def __init__(self, array: np.ndarray, tensor: torch.Tensor, on_use: Callable[[], None]) -> None:
        self.array, self.tensor, self._on_use = array, tensor, on_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def exposed(self) -> np.ndarray:
        self._on_use()
        return self.array

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.array, name)
        return found if name in _METADATA else getattr(self.exposed(), name)

    def __len__(self) -> int:
        return len(self.array)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map(
            lambda x: x.exposed() if type(x) is Array else x, (args, kwargs)
        )
        return function(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return Array.__array_function__(None, function, types, args, kwargs or {})  # type: ignore[arg-type]

    __getitem__, __setitem__, __iter__ = map(_forwarded, ("__getitem__", "__setitem__", "__iter__"))
    __bool__, __float__, __int__, __index__ = map(
        _forwarded, ("__bool__", "__float__", "__int__", "__index__")
    )
    __repr__, __str__, __format__ = map(_forwarded, ("__repr__", "__str__", "__format__"))
    __reduce_ex__ = _forwarded("__reduce_ex__")


def from_numpy(array: Any, real: Callable[[Any], torch.Tensor] = torch.from_numpy) -> torch.Tensor:
    return array.tensor.detach() if type(array) is Array else real(array)
