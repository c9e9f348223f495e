"""Comparing results."""

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """Whether both have the same nesting of tuples and lists, and close tensors in it."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.allclose(other, ref)
    return type(ref) is type(other) and len(ref) == len(other) and all(map(allclose, ref, other))
