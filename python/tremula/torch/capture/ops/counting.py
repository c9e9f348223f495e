"""Distinct values, bins and repeats. There are as many as there were in the recorded call."""

import torch

from tremula.core.values import Value
from tremula.torch.capture.ops.masks import count_of, places_of, ranks_of
from tremula.torch.capture.ops.registry import Call, lowers_recorded

_MOST_SORTED_COLUMNS = 32  # each takes a sort of its own


def _runs(call: Call, rows: Value, count: int) -> list[Value]:
    """Of equal rows of a matrix: the first row of each run, each row's run, and the runs' lengths.

    A NaN differs from every value, itself included.
    """
    steps = call.graph.arange(rows.shape[0])
    before = rows.pad_axis(0, 1, rows.shape[0])
    starts = rows.ne(before).reduce("max", [1]) | steps.eq(0)
    call.graph.assume_size(count_of(starts), count)
    runs, ones = ranks_of(starts), call.graph.full(steps.shape, 1, torch.int64)
    lengths = call.graph.full([count], 0, torch.int64).scatter(0, runs, ones, "sum")
    return [rows.take(0, places_of(starts, count)), runs, lengths]


def _sorted_runs(call: Call, rows: Value, count: int) -> list[Value]:
    order = call.graph.arange(rows.shape[0])
    for column in reversed(range(rows.shape[1])):
        keys = rows.narrow(1, column, 1).reshape([-1])
        is_first = column == rows.shape[1] - 1
        order = keys.argsort(0) if is_first else order.take(0, keys.take(0, order).argsort(0))
    distinct, runs, lengths = _runs(call, rows.take(0, order), count)
    inverse = call.graph.full(runs.shape, 0, torch.int64).scatter(0, order, runs, "replace")
    return [distinct, inverse, lengths]


@lowers_recorded("_unique", "_unique2")
def unique(call: Call, x: Value | None, *_: bool, **__: bool) -> list[Value]:
    """On a CPU, PyTorch sorts whether it is asked to or not."""
    return _sorted_runs(call, x.reshape([-1, 1]), call.shape[0]) if x else []


@lowers_recorded("unique_dim", "unique_dim_consecutive")
def unique_slices(call: Call, x: Value | None, dim: int, *_: bool, **__: bool) -> list[Value]:
    if x is None or not x.rank:
        return NotImplemented
    moved, count = x.move_axis(dim, 0), call.shape[dim]
    rows = moved.reshape([moved.shape[0], -1])
    if call.name != "unique_dim":
        distinct, *rest = _runs(call, rows, count)
    elif rows.shape[1] <= _MOST_SORTED_COLUMNS:
        rows.ne(rows).check_range(1, "unique: slices with a NaN have no order.")
        distinct, *rest = _sorted_runs(call, rows, count)
    else:
        return NotImplemented
    return [distinct.reshape(moved.with_extent(0, count)).move_axis(0, dim), *rest]


@lowers_recorded("unique_consecutive")
def unique_consecutive(
    call: Call,
    x: Value | None,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Value]:
    if dim is not None:
        return unique_slices(call, x, dim)
    return _runs(call, x.reshape([-1, 1]), call.shape[0]) if x else []


@lowers_recorded("bincount")
def bincount(
    call: Call, x: Value | None, weights: Value | None = None, minlength: int = 0
) -> Value:
    if x is None:
        return call.operand(0)
    x, count = x.to(torch.int64), call.shape[0]
    call.graph.assume_size((x.reduce("max", [0]) + 1).at_least(minlength), count)
    x.check_range(count, "bincount: the value {} is negative.")
    terms = call.operand(weights or 1).broadcast_to(x.shape)
    return call.graph.full([count], 0, terms.dtype).scatter(0, x, terms, "sum")


@lowers_recorded("repeat_interleave.Tensor")
def repeat_interleave(
    call: Call, repeats: Value | None, output_size: int | None = None
) -> list[Value]:
    if repeats is None:
        return []
    repeats, count = repeats.to(torch.int64), call.shape[0]
    if output_size is None:
        call.graph.assume_size(repeats.sum(), count)
    else:
        message = "repeat_interleave: the repeats do not add up to output_size."
        (repeats.sum() - count).check_range(1, message)
    repeats.check_range(count + 1, "repeat_interleave: {} is no possible number of repeats.")
    if not count:
        return []
    # The number goes up wherever a run ends.
    ends = repeats.scan("sum", 0)
    zeros, steps = call.graph.full([count], 0, torch.int64), (ends < count).to(torch.int64)
    return [zeros.scatter(0, ends.at_most(count - 1), steps, "sum").scan("sum", 0)]
