"""Runs an operator that has no lowering in PyTorch, from inside the program."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tremula.errors import Error
from tremula.torch.values import HALVES


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorSpec":
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    def at(self, address: int) -> torch.Tensor:
        memory = (ctypes.c_byte * (math.prod(self.shape) * self.dtype.itemsize)).from_address(
            address
        )
        return torch.frombuffer(memory, dtype=self.dtype).view(self.shape)


def tensors_in(structure: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def written_arguments(
    op: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    given = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


class HostOp:
    """Its operands are the non-empty tensor arguments. Its results are the non-empty tensors that
    the operator returns, then those that it writes to."""

    def __init__(
        self, op: torch._ops.OpOverload, args: Any, kwargs: Any, results: list[Any], line: str
    ) -> None:
        self.op = op
        self.line = line
        leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self._leaves = [TensorSpec.of(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        self._results = [TensorSpec.of(x) if x is not None else None for x in results]

    def __call__(self, operands: list[int], results: list[int]) -> None:
        addresses = iter(operands)

        def argument(leaf: Any) -> Any:
            if not isinstance(leaf, TensorSpec):
                return leaf
            # Always a copy, which the operator may keep or overwrite. Many lack half kernels.
            dtype = torch.float32 if leaf.dtype in HALVES else leaf.dtype
            if 0 in leaf.shape:
                return torch.empty(leaf.shape, dtype=dtype)
            return leaf.at(next(addresses)).to(dtype, copy=True)

        args, kwargs = pytree.tree_unflatten([argument(x) for x in self._leaves], self._structure)
        try:
            returned = pytree.tree_leaves(self.op(*args, **kwargs))
        except Exception as error:
            raise Error(f"{self.op} failed: {error}", self.line) from error
        targets = iter(results)
        for spec, tensor in zip(self._results, returned + written_arguments(self.op, args, kwargs)):
            if spec is None or 0 in spec.shape:
                continue
            target = spec.at(next(targets))
            if tensor is None:  # a gradient that was not asked for
                target.zero_()
            else:
                target.copy_(tensor.reshape(spec.shape))
