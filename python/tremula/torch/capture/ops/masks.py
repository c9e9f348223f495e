"""Reading and writing through masks. A read has as many results as it had when it was recorded."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tremula.core.values import Value, common_shape, concat, where
from tremula.torch.capture.ops import indexing
from tremula.torch.capture.ops.registry import Call, Typed, lowers, lowers_recorded
from tremula.torch.dtypes import real_form

_MISMATCH = "The mask selects another number of elements than there are values or indices."


def _flat(mask: Value) -> Value:
    return mask.to(torch.bool).reshape([-1])


def count_of(flags: Value) -> Value:
    return flags.to(torch.int64).sum()


def ranks_of(flags: Value) -> Value:
    """For each element of a vector, the number of the last true one so far, or else 0."""
    return (flags.to(torch.int64).scan("sum", 0) - 1).at_least(0)


def places_of(flags: Value, count: int) -> Value:
    """Where the `count` true elements of a vector are. If it has fewer, the rest is 0."""
    places = where(flags, flags.graph.arange(flags.size), 0)
    return flags.graph.full([count], 0, torch.int64).scatter(0, ranks_of(flags), places, "max")


def _coordinates(places: Value, shape: Sequence[int]) -> list[Value]:
    inner = []
    for extent in reversed(shape[1:]):
        outer = places / extent
        inner.append(places - outer * extent)
        places = outer
    return [places, *reversed(inner)]


@lowers_recorded("nonzero")
def nonzero(call: Call, x: Value | None) -> list[Value]:
    if x is None:
        return []
    call.graph.assume_size(count_of(flags := _flat(x)), call.shape[0])
    if 0 in call.shape:
        return []
    columns = _coordinates(places_of(flags, call.shape[0]), x.shape)
    return [concat([column.unsqueeze(1) for column in columns], 1)]


@lowers_recorded("masked_select")
def masked_select(call: Call, x: Value | None, mask: Value | None) -> list[Value]:
    if x is None or mask is None:
        return []
    shape, count = common_shape([x.shape, mask.shape]), call.shape[0]
    call.graph.assume_size(count_of(flags := _flat(mask.broadcast_to(shape))), count)
    return [x.broadcast_to(shape).reshape([-1]).take(0, places_of(flags, count))] if count else []


@lowers("masked_scatter", takes_empty=True)
def masked_scatter(call: Call, x: Value, mask: Value, source: Value | None) -> Value:
    flags = _flat(mask.broadcast_to(call.shape))
    count_of(flags).check_range(
        (source.size if source else 0) + 1,
        "The mask selects more elements than there are values to write.",
    )
    if source is None:
        return x
    taken = source.reshape([-1]).take(0, ranks_of(flags).reshape(call.shape))
    return where(mask.to(torch.bool), taken, x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(call: Call, grad: Value, mask: Value, shape: Any) -> Value:
    flags, grad = _flat(mask.broadcast_to(grad.shape)), grad.widened().reshape([-1])
    zeros = call.graph.full([math.prod(shape)], 0, grad.dtype)
    return zeros.scatter(0, ranks_of(flags), where(flags, grad, 0), "sum")


def is_mask(index: Typed | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _MaskedIndex:
    """Indices among which are masks. A mask stands for a vector of positions on each of its axes.

    Those vectors broadcast with the last axis of the other indices: the *counted* axis.
    """

    def __init__(self, call: Call, indices: list[Value | None]) -> None:
        self._graph, self._given = call.graph, list(zip(call.args[1], indices))
        self.rank = self.fixed_count = 1  # of the other indices, and of their last axis
        self.counts: list[Value] = []
        axes: list[int] = []
        axis = 0
        for typed, index in self._given:
            width = len(typed.shape) if is_mask(typed) else 1
            if is_mask(typed):
                self.counts.append(
                    count_of(_flat(index)) if index else call.operand(0, torch.int64)
                )
            elif typed is not None:
                self.rank = max(self.rank, len(typed.shape))
                if typed.shape and typed.shape[-1] != 1:
                    self.fixed_count = typed.shape[-1]
            axes += [] if typed is None else range(axis, axis + width)
            axis += width
        self.width = len(axes)
        self.first_axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.counted_axis = self.first_axis + self.rank - 1  # of the selection
        given = [index for typed, index in self._given if typed is not None]
        self.only_mask = given[0] if len(given) == 1 else None

    def count(self) -> Value:
        """The extent of the counted axis. A single hit broadcasts, as any extent of one does."""
        if self.fixed_count == 1:
            count = functools.reduce(lambda a, b: where(a.eq(1), b, a), self.counts)
        else:
            count = self._graph.full((), self.fixed_count, torch.int64)
        for own in self.counts if len(self.counts) > 1 or self.fixed_count != 1 else ():
            (own.ne(count) & own.ne(1)).check_range(1, _MISMATCH)
        return count

    def most_hits(self) -> int:
        return sum(index.size for typed, index in self._given if index and is_mask(typed))

    def as_integers(self, count: int) -> list[Value | None]:
        indices: list[Value | None] = []
        hits = iter(self.counts)
        for typed, index in self._given:
            if index is None or not is_mask(typed):
                indices.append(index)
                continue
            places = places_of(_flat(index), count)
            if self.only_mask is None:
                places = where(next(hits).eq(1), places.narrow(0, 0, 1), places)
            indices += _coordinates(places, index.shape)
        return indices


def _has_masks(call: Call) -> bool:
    """PyTorch turns a subscript's 0-d mask into a new axis before any operator sees it."""
    masks = list(filter(is_mask, call.args[1]))
    return bool(masks) and all(mask.shape for mask in masks)


def _merged(x: Value, axis: int, width: int) -> Value:
    return x.reshape([*x.shape[:axis], -1, *x.shape[axis + width :]])


@lowers_recorded("index", "_unsafe_index", takes_complex=True)
def index(call: Call, x: Value | None, indices: list[Value | None]) -> list[Value]:
    if not _has_masks(call):
        return NotImplemented
    masked = _MaskedIndex(call, indices)
    hits, count = masked.count(), call.shape[masked.counted_axis]
    if masked.fixed_count == 1:
        call.graph.assume_size(hits, count)
    if x is None or 0 in call.shape:
        return []
    if mask := masked.only_mask:
        axis = masked.first_axis
        return [_merged(x, axis, mask.rank).take(axis, places_of(_flat(mask), count))]
    return [indexing.index(call, x, masked.as_integers(count))]


@lowers_recorded("index_put", "_unsafe_index_put", "_index_put_impl", takes_complex=True)
def index_put(
    call: Call,
    x: Value | None,
    indices: list[Value | None],
    values: Value | None,
    accumulate: bool = False,
    unsafe: bool = False,
) -> list[Value]:
    if not _has_masks(call):
        return NotImplemented
    masked = _MaskedIndex(call, indices)
    shape, given = (real_form(t.dtype, t.shape)[1] for t in (call.args[0], call.args[2]))
    rank = len(shape) - masked.width + masked.rank  # of the selection
    given = ((1,) * rank + tuple(given))[-rank:]
    hits, count = masked.count(), given[masked.counted_axis]
    if count != 1:
        (hits - count).check_range(1, _MISMATCH)
    if x is None:
        return []
    if values is None or any(typed and not index for typed, index in zip(call.args[1], indices)):
        return [x]
    x = x.widened() if accumulate else x
    values = values.to(x.dtype).reshape(given)
    if masked.only_mask:
        return [_through_mask(x, masked.first_axis, masked.only_mask, values, accumulate)]
    count = masked.fixed_count if count == 1 else count
    if count != 1:
        return [indexing.put(x, masked.as_integers(count), values, accumulate)]
    # No shape tells the count, so the indices have room for any.
    count = masked.most_hits()
    is_used = call.graph.arange(count) < hits
    return [indexing.put(x, masked.as_integers(count), values, accumulate, is_used)]


def _through_mask(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """Each element looks up its own value, which fuses as no scatter does."""
    if values.shape[axis] == 1:
        values = values.reshape([*values.shape[:axis], *[1] * mask.rank, *values.shape[axis + 1 :]])
    else:
        values = values.take(axis, ranks_of(_flat(mask)).reshape(mask.shape))
    if accumulate:
        values = x | values if x.dtype == torch.bool else x + values
    mask = mask.to(torch.bool).reshape([*mask.shape, *[1] * (x.rank - axis - mask.rank)])
    return where(mask, values, x)
