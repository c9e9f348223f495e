"""Nested arguments, results and options as JSON."""

import enum
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch.fallback import TensorSpec

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}


def torch_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def encode(value: Any, other: Callable[[Any], int]) -> Any:
    """A tensor keeps just its shape and type. `other` numbers an object that JSON cannot hold."""
    kind = type(value)
    if isinstance(value, enum.IntEnum):
        return int(value)
    if value is None or kind in (bool, int, str):
        return value
    if value is ...:
        return {"omitted": None}
    if kind in (float, complex):  # as text, since JSON has no infinity
        return {kind.__name__: repr(value)}
    if isinstance(value, torch.Tensor | TensorSpec):
        return {"tensor": [torch_name(value.dtype), list(value.shape)]}
    if kind in _SEQUENCES.values():
        return {kind.__name__: [encode(item, other) for item in value]}
    if kind is dict:
        return {"dict": [[encode(key, other), encode(item, other)] for key, item in value.items()]}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": torch_name(value)}
    return {"device": str(value)} if kind is torch.device else {"object": other(value)}


def placeholder(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """A tensor of this shape and type that takes no memory."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def decode(
    data: Any, other: Callable[[int], Any], tensor: Callable[[Any, torch.dtype], Any] = placeholder
) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([decode(item, other, tensor) for item in content])
    if kind == "dict":
        return {decode(key, other, tensor): decode(item, other, tensor) for key, item in content}
    if kind == "tensor":
        return tensor(tuple(content[1]), getattr(torch, content[0]))
    readers: dict[str, Callable[[Any], Any]] = {
        "omitted": lambda _: ...,
        "float": float,
        "complex": complex,
        "torch": lambda name: getattr(torch, name),
        "device": torch.device,
        "object": other,
    }
    return readers[kind](content)
