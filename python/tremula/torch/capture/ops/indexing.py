"""Reading and writing at computed positions. Every index is checked."""

import math
from typing import Any

import torch

from tremula.core.values import Operand, Value, common_shape, where
from tremula.torch.capture.ops.registry import Call, lowers

_REDUCERS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "product", "multiply": "product"}
_REDUCERS |= {"amax": "max", "amin": "min"}


def _checked(index: Value, extent: int, wraps: bool = False) -> Value:
    index = index.to(torch.int64)
    if wraps:
        index = where((index < 0) & (index >= -extent), index + extent, index)
    index.check_range(extent, f"Index {{}} is out of range for a dimension of size {extent}.")
    return index


def _at_least_1d(x: Value) -> Value:
    return x.reshape(x.shape or [1])


def _corner(x: Value, shape: Any) -> Value:
    return x.slice([0] * x.rank, [1] * x.rank, shape)


@lowers("embedding")
def embedding(call: Call, table: Value, index: Value, *_: Any) -> Value:
    rows = table.shape[0]
    index.check_range(
        rows, f"Index {{}} is out of range for an embedding of {rows} rows. Use 0 to {rows - 1}."
    )
    return table.take(0, index)


def _scatter_slices(x: Value, axis: int, index: Value, updates: Value, reducer: str) -> Value:
    shape = x.with_extent(axis, index.size)
    spread = index.along(axis, x.rank).broadcast_to(shape)
    return x.scatter(axis, spread, updates.to(x.dtype).reshape(shape), reducer)


@lowers("embedding_dense_backward")
def embedding_backward(
    call: Call, grad: Value, index: Value, rows: int, padding_row: int, by_frequency: bool
) -> Value:
    if by_frequency:
        return NotImplemented
    grad = grad.widened()
    if padding_row >= 0:
        grad = where(index.unsqueeze(-1).eq(padding_row), 0, grad)
    return _scatter_slices(call.graph.full(call.shape, 0, grad.dtype), 0, index, grad, "sum")


@lowers("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x = _at_least_1d(x)
    return x.take(dim, _checked(index, x.shape[dim]))


@lowers("index_add")
def index_add(
    call: Call, x: Value, dim: int, index: Value, source: Value, alpha: float = 1
) -> Value:
    if x.dtype == torch.bool:
        return NotImplemented
    x = _at_least_1d(x).widened()
    return _scatter_slices(x, dim, _checked(index, x.shape[dim]), source.widened() * alpha, "sum")


@lowers("gather")
def gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index = _at_least_1d(x), _at_least_1d(index)
    return _corner(x, index.with_extent(dim, x.shape[dim])).gather(
        dim, _checked(index, x.shape[dim])
    )


def _scatter(x: Value, dim: int, index: Value, source: Operand, reducer: str) -> Value:
    """The index may be smaller than the other two."""
    if isinstance(source, Value):
        updates = _corner(_at_least_1d(source), index.shape).to(x.dtype)
    else:
        updates = x.graph.full(index.shape, source, x.dtype)
    if x.dtype == torch.bool:
        reducer = {"sum": "max", "product": "min"}.get(reducer, reducer)
    part = _corner(x, index.with_extent(dim, x.shape[dim])).scatter(dim, index, updates, reducer)
    return x.update(part, [0] * x.rank, [1] * x.rank)


@lowers("scatter", "scatter_add")
def scatter(
    call: Call, x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None
) -> Value:
    reducer = _REDUCERS[reduce] if reduce else "replace"
    if call.name == "scatter_add":
        reducer = "sum"
    x = _at_least_1d(x if reducer == "replace" else x.widened())
    return _scatter(x, dim, _checked(_at_least_1d(index), x.shape[dim]), source, reducer)


@lowers("scatter_reduce")
def scatter_reduce(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    x = _at_least_1d(x).widened()
    index, reducer = _checked(_at_least_1d(index), x.shape[dim]), _REDUCERS[reduce]
    if not include_self:
        # Any of the sources is a neutral start for an extreme.
        x = _scatter(x, dim, index, {"sum": 0, "product": 1}.get(reducer, source), "replace")
    result = _scatter(x, dim, index, source, reducer)
    if reduce != "mean":
        return result
    counts = _scatter(
        x.graph.full(x.shape, include_self, torch.float64), dim, index, 1, "sum"
    ).at_least(1)
    mean = result.to(torch.float64) / counts
    return mean if x.dtype.is_floating_point else mean.map("floor")


@lowers("index_reduce")
def index_reduce(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    source = _at_least_1d(source)
    spread = index.along(dim, source.rank).broadcast_to(source.shape)
    return scatter_reduce(call, x, dim, spread, source, reduce, include_self)


class _AdvancedIndex:
    """Sees a tensor as [before, indexed, after], with one index into the middle."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        others = [a for a in range(x.rank) if a not in given]
        # Indexed axes that are not adjacent move to the front, as in NumPy.
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.index = x.graph.full(common_shape(i.shape for i in given.values()), 0, torch.int64)
        for axis, index in given.items():
            self.index = self.index * x.shape[axis] + _checked(index, x.shape[axis], wraps=True)
        before, after = (
            [x.shape[a] for a in part] for part in (others[: self.axis], others[self.axis :])
        )
        self.moved = x.permute(self.order)
        self.merged = self.moved.reshape([*before, math.prod(x.shape[a] for a in given), *after])
        self.selection_shape = [*before, *self.index.shape, *after]

    def restore(self, merged: Value) -> Value:
        return merged.reshape(self.moved.shape).permute(
            [self.order.index(a) for a in range(len(self.order))]
        )


@lowers("index", "_unsafe_index")
def index(call: Call, x: Value, indices: list[Value | None]) -> Value:
    selection = _AdvancedIndex(x, indices)
    return selection.merged.take(selection.axis, selection.index)


@lowers("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    call: Call,
    x: Value,
    indices: list[Value | None],
    values: Value,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Value:
    x, values = x.widened() if accumulate else x, values.to(x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for _, index in given):
        if len(given) > 1 or values.size > 1 or accumulate:
            return NotImplemented
        axis, mask = given[0]
        mask = mask.to(torch.bool).reshape([*mask.shape, *[1] * (x.rank - axis - mask.rank)])
        return where(mask, values.reshape(()), x)
    return put(x, indices, values, accumulate)


def put(
    x: Value,
    indices: list[Value | None],
    values: Value,
    accumulate: bool,
    is_used: Value | None = None,
) -> Value:
    """At integer indices, of which only those count where `is_used` holds."""
    selection = _AdvancedIndex(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(selection.selection_shape), 0) :])
    reducer = "replace"
    if accumulate:
        reducer = "max" if x.dtype == torch.bool else "sum"
    updates = values.broadcast_to(selection.selection_shape)
    merged, axis, index = selection.merged, selection.axis, selection.index
    if is_used is None:
        return selection.restore(_scatter_slices(merged, axis, index, updates, reducer))
    spare = merged.shape[axis]
    merged, index = merged.pad_axis(axis, 0, spare + 1), where(is_used, index, spare)
    written = _scatter_slices(merged, axis, index, updates, reducer)
    return selection.restore(written.narrow(axis, 0, spare))


@lowers("searchsorted")
def searchsorted(
    call: Call,
    table: Value,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = call.promoted_dtype
    if sorter is not None:
        table = table.gather(-1, _checked(sorter, table.shape[-1]))
    keys = call.operand(x, dtype)
    keys = keys.reshape([-1]) if table.rank == 1 else keys
    return table.to(dtype).search(keys, "right" if right else side or "left")


@lowers("index_copy")
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    x = _at_least_1d(x)
    return _scatter_slices(x, dim, _checked(index, x.shape[dim]), source, "replace")
