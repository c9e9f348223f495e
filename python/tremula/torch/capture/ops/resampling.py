"""Interpolation, adaptive averages and edge padding: along each axis, a fixed sum of a few taps.

A gradient uses the same taps turned round, and so gathers too. The common modes compute their taps
from the sizes. Those of the others are read off PyTorch's own operator at compile time.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tremula.core.values import Graph, Shape, Value, where
from tremula.torch.capture.ops.registry import Call, lowers
from tremula.torch.capture.ops.taps import Average, Linear, Nearest, Rule, at_most
from tremula.torch.private import concrete

aten = torch.ops.aten
Line = Callable[[torch.Tensor], torch.Tensor]  # the operator on [1, channels, length]

_MAX_UNROLLED_TAPS = 4
_NONE = None, None, None  # scales that are not given


class _Taps(NamedTuple):
    """result[targets] += weights * source[sources]"""

    targets: torch.Tensor
    sources: torch.Tensor
    weights: torch.Tensor


def _measure(line: Line, extent: int, count: int) -> _Taps:
    # Combs whose teeth lie further apart than any result reaches; then each tooth tells its place.
    period = min(extent, 4 * math.ceil(extent / count) + 8)
    places = torch.arange(extent, dtype=torch.float64)
    combs = (places % period == torch.arange(period)[:, None]).double()[None]
    weights, moments = line(combs)[0].T, line(combs * places)[0].T
    used = weights.abs() > 1e-12
    return _Taps(
        used.nonzero()[:, 0], (moments[used] / weights[used]).round().long(), weights[used]
    )


def _table(taps: _Taps, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sources and weights as [tap, target], filled up with zero weights."""
    targets, order = taps.targets.sort(stable=True)
    slots = torch.arange(len(targets)) - torch.searchsorted(targets, targets)
    sources = torch.zeros(int(slots.max()) + 1, count, dtype=torch.int32)
    weights = torch.zeros(sources.shape, dtype=torch.float64)
    sources[slots, targets], weights[slots, targets] = (
        taps.sources[order].int(),
        taps.weights[order],
    )
    return sources, weights


def _measured(x: Value, axis: int, count: int, line: Line, backward: bool) -> Value:
    with concrete():
        taps = _measure(line, *((count, x.shape[axis]) if backward else (x.shape[axis], count)))
        sources, weights = _table(
            _Taps(taps.sources, taps.targets, taps.weights) if backward else taps, count
        )
        has_gaps = bool((weights == 0).any())
        index, factors = (x.graph.literal(t.contiguous()) for t in (sources, weights))
    return _weighted_sum(x, axis, index, factors, factors.ne(0) if has_gaps else None)


def _computed(x: Value, axis: int, count: int, rule: Rule, backward: bool) -> Value:
    if count == x.shape[axis] and rule.copies_equal_extents:
        x.graph.assume(rule.inputs.eq(rule.outputs))
        return x
    own = x.graph.arange(count)
    first, last, most = rule.outputs_of(own) if backward else rule.inputs_of(own)
    if most is None:
        return x.take(axis, first.to(torch.int32))
    others = first + x.graph.arange(at_most(most)).unsqueeze(1)
    weights = rule.weight(*((others, own) if backward else (own, others)))
    index = others.at_most(x.shape[axis] - 1).to(torch.int32)
    return _weighted_sum(x, axis, index, weights, others <= last)


def _weighted_sum(
    x: Value, axis: int, index: Value, weights: Value | None, is_used: Value | None
) -> Value:
    """The last three are [tap, result]."""
    x = x.widened() if x.dtype.is_floating_point else x.to(torch.float32)
    (taps, count), shape = index.shape, [*index.shape, *[1] * (x.rank - axis - 1)]
    terms = x.take(axis, index)
    if weights:
        terms *= weights.to(x.dtype).broadcast_to(index.shape).reshape(shape)
    if is_used:
        terms = where(is_used.reshape(shape), terms, 0)
    if taps > _MAX_UNROLLED_TAPS:
        return terms.sum([axis])
    parts = (terms.narrow(axis, t, 1) for t in range(taps))
    return functools.reduce(operator.add, parts).reshape(x.with_extent(axis, count))


def _resample(call: Call, x: Value, along: Callable[..., Value], lines: Sequence[Any]) -> Value:
    exact = x.dtype
    for axis, line in enumerate(lines, x.rank - len(lines)):
        x = along(x, axis, call.shape[axis], line, call.name.endswith("backward"))
    return x if exact.is_floating_point or x.dtype == exact else NotImplemented


def _extents(call: Call, x: Value, count: int) -> list[tuple[Graph, int, int]]:
    """Of the forward operator's input and output, along the last axes."""
    shapes = (call.shape, x.shape) if call.name.endswith("backward") else (x.shape, call.shape)
    return [(call.graph, shapes[0][axis], shapes[1][axis]) for axis in range(-count, 0)]


def _with_backward(*names: str) -> list[str]:
    return [f"{name}{suffix}.default" for name in names for suffix in ("", "_backward")]


def _upsampler(name: str, count: int, aligns: bool, scale: float | None) -> Line:
    """These exist in two dimensions only."""
    return lambda x: getattr(aten, name)(x[:, :, None], [1, count], aligns, None, scale)[:, :, 0]


@lowers(
    *_with_backward(
        *(f"upsample_nearest{n}d" for n in "123"), *(f"_upsample_nearest_exact{n}d" for n in "123")
    ),
    *_with_backward(
        "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"
    ),
    *_with_backward("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
def upsample(call: Call, x: Value, size: Shape, *rest: Any) -> Value:
    name = call.name.removesuffix("_backward")
    rest = rest[name != call.name :]  # backward has the input's shape here
    extents = _extents(call, x, len(size))
    if "nearest" in name:
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        rules = [Nearest(*n, s, "exact" in name, dtype) for n, s in zip(extents, [*rest, *_NONE])]
        return _resample(call, x, _computed, rules)
    aligns, scales = rest[0], [*rest[1:], *_NONE]
    if "cubic" in name or "_aa" in name:
        lines = [_upsampler(name, n, aligns, scale) for n, scale in zip(size, scales)]
        return _resample(call, x, _measured, lines)
    return _resample(call, x, _computed, [Linear(*n, s, aligns) for n, s in zip(extents, scales)])


@lowers(*_with_backward("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"))
def adaptive_average(call: Call, x: Value, _: Any) -> Value:
    extents = _extents(call, x, 3 if "3d" in call.name else 2)
    return _resample(call, x, _computed, [Average(*pair) for pair in extents])


_EDGE_PADS = [f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in "123"]


def _margins(x: Value, padding: Shape) -> list[tuple[int, int, int]]:
    """Each padded axis, with what is added before and after it."""
    axes = reversed(range(x.rank))
    return list(zip(axes, padding[::2], padding[1::2]))[::-1]


@lowers(*(f"{name}.default" for name in _EDGE_PADS))
def edge_pad(call: Call, x: Value, padding: Shape) -> Value:
    """The middle is a plain copy, and only the margins are gathered."""
    sources, offsets = {}, [0] * x.rank
    for axis, before, after in _margins(x, padding):
        places = call.graph.arange(call.shape[axis]) - before
        last = call.graph.size(x.shape[axis]) - 1
        if "reflection" in call.name:
            call.graph.assume((last >= before) & (last >= after))
            places = last - (last - places.map("abs")).map("abs")
        else:
            call.graph.assume(last >= 0)
        sources[axis], offsets[axis] = places.at_least(0).at_most(last).to(torch.int32), before
    steps = [1] * x.rank
    padded = x.pad(offsets, steps, call.shape)
    for axis, before, after in _margins(x, padding):
        extent = call.shape[axis]
        for count, is_first in (min(before, extent), True), (min(after, extent), False):
            if count <= 0:
                continue
            start = 0 if is_first else extent - count
            margin = x.take(axis, sources[axis].narrow(0, start, count))
            for other in sources:
                margin = margin if other == axis else margin.take(other, sources[other])
            padded = padded.update(margin, [start * (a == axis) for a in range(x.rank)], steps)
    return padded


@lowers(*(f"{name}_backward.default" for name in _EDGE_PADS))
def edge_pad_backward(call: Call, grad: Value, x: Value, padding: Shape) -> Value:
    grad = grad.widened()
    for axis, before, after in _margins(x, padding):
        extent = x.shape[axis]
        total = grad.pad_axis(axis, -before, extent)
        for count, start, is_first in (before, 0, True), (after, before + extent, False):
            if count <= 0:
                continue
            margin = grad.pad_axis(axis, -start, count)
            if "reflection" in call.name:
                margin, place = margin.narrow(axis, count - 1, count, -1), extent - 1 - count
                total += margin.pad_axis(axis, 1 if is_first else place, extent)
            else:
                place = 0 if is_first else extent - 1
                total += margin.sum([axis], keep=True).pad_axis(axis, place, extent)
        grad = total
    return grad
