"""Sparse gradients in a recorded call, as operators on their dense indices and values.

Coalescing would give a shape that depends on the data. So in an optimizer's step all rows stay,
and each has the sum for its index. Such rows are written, and not added, so they count once.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tremula.torch import private
from tremula.torch.private import OpOverload

_ON_VALUES = ("clone", "neg", "mul", "div", "_to_copy")


def is_sparse_rows(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.is_sparse and value.is_cpu and value.sparse_dim() == 1
    )


def _in_stock_optimizer() -> bool:
    """Those treat each row by itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("tremula."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.optim.")


class SparseRows:
    def __init__(self, write_count: Callable[[Tensor], int]) -> None:
        self._write_count = write_count
        self._summed: dict[int, Tensor] = {}  # the indices of such rows, by their storage
        # By table and indices. Reading the rows back would need a second table.
        self._last_written: dict[tuple[int, int], tuple[int, Tensor]] = {}

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """NotImplemented, if it has no such form."""
        name, first = op.overloadpacket.__name__, args[0]
        stem, alpha = name.removesuffix("_"), kwargs.get("alpha", 1)
        if name == "_coalesce" and _in_stock_optimizer():
            return self._with_sums(first)
        if name == "sparse_mask" and not first.is_sparse and self._has_sums(args[1]):
            indices = private.sparse_parts(args[1])[0]
            return private.sparse_tensor(indices, self._rows(first, indices), first.shape)
        if name == "add_" and not first.is_sparse:
            return self._add_to_table(first, args[1], alpha)
        if stem == "add" and all(is_sparse_rows(x) and not self._has_sums(x) for x in args):
            (indices, values), (more_indices, more) = map(private.sparse_parts, args)
            indices, values = (
                torch.cat([indices, more_indices], 1),
                torch.cat([values, more * alpha]),
            )
        elif (
            stem in _ON_VALUES
            and is_sparse_rows(first)
            and not any(torch.is_tensor(x) and x.dim() for x in args[1:])
        ):
            indices, values = private.sparse_parts(first)
            options = {key: x for key, x in kwargs.items() if key != "layout"}
            values = getattr(torch.ops.aten, stem)(values, *args[1:], **options)
            indices = indices if self._has_sums(first) else indices.clone()
        else:
            return NotImplemented
        result = private.sparse_tensor(indices, values, first.shape)
        if name == stem:
            return result
        first.data = result
        return first

    def _has_sums(self, tensor: Tensor) -> bool:
        return private.storage_id(private.sparse_parts(tensor)[0]) in self._summed

    def _with_sums(self, tensor: Tensor) -> Tensor:
        indices, values = private.sparse_parts(tensor)
        indices, order = indices.sort(stable=True)
        starts = torch.cat([indices[0, :1] * 0, indices[0, 1:] != indices[0, :-1]])
        runs = starts.cumsum(0)
        sums = torch.zeros_like(values).index_add_(0, runs, values.index_select(0, order[0]))
        self._summed[private.storage_id(indices)] = indices
        return private.sparse_tensor(indices, sums.index_select(0, runs), tensor.shape)

    def _rows(self, table: Tensor, indices: Tensor) -> Tensor:
        count, rows = self._last_written.get((id(table), private.storage_id(indices)), (-1, table))
        return (
            rows.clone() if count == self._write_count(table) else table.index_select(0, indices[0])
        )

    def _add_to_table(self, table: Tensor, addend: Tensor, alpha: float) -> Tensor:
        indices, values = private.sparse_parts(addend)
        if not self._has_sums(addend):
            return table.index_add_(0, indices[0], values.to(table.dtype), alpha=alpha)
        rows = self._rows(table, indices).add_(values, alpha=alpha)
        table.index_put_((indices[0],), rows)
        self._last_written[id(table), private.storage_id(indices)] = self._write_count(table), rows
        return table
