"""Pooling: a reduction over sliding windows, and its transpose."""

import math
from typing import Any

import torch

from tremula.core.values import Shape, Value, where
from tremula.core.windows import Window, overlap_add, sliding_windows
from tremula.torch.capture.ops.contractions import per_axis
from tremula.torch.capture.ops.registry import Call, lowers
from tremula.torch.capture.ops.taps import at_most, widest_share
from tremula.torch.dtypes import lowest


def _windows(
    call: Call, x: Shape, y: Shape, taps: Shape, stride: Shape, padding: Any, dilation: Any = 1
) -> list[Window]:
    count = 3 if "3d" in call.name else 2
    axes = range(len(x) - count, len(x))
    settings = (per_axis(s, count) for s in (taps, stride or taps, padding, dilation))
    return [Window(a, x[a], y[a], *rest) for a, *rest in zip(axes, *settings)]


def _starts(call: Call, w: Window, rank: int) -> Value:
    return (call.graph.arange(w.places) * w.stride - w.padding).along(w.axis, rank)


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: Call,
    x: Value,
    taps: Shape,
    stride: Shape = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    windows = _windows(call, x.shape, call.shape, taps, stride, padding, dilation)
    windowed = sliding_windows(x, windows, lowest(x.dtype), ceil_mode)
    axes = range(x.rank, windowed.rank)
    span = math.prod(w.taps for w in windows)
    # The taps of a global pooling follow the extent, which may grow.
    is_short = span <= 256 and any(w.places > 1 for w in windows)
    if is_short:
        call.graph.assume(call.graph.size(span) <= 256)
    winner = windowed.reduce("argmax", axes).to(torch.uint8 if is_short else torch.int32)
    indices, rest = call.graph.full((), 0, torch.int64), winner.to(torch.int64)
    for w in windows:
        span //= w.taps
        tap = rest / span
        rest -= tap * span
        indices = indices * w.extent + (_starts(call, w, x.rank) + tap * w.dilation).at_least(0)
    indices.taps = winner
    return [windowed.reduce("max", axes), indices]


@lowers("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(
    call: Call,
    grad: Value,
    x: Value,
    taps: Shape,
    stride: Shape,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: Value,
) -> Value:
    if indices.taps is None:
        return scatter_to_winners(call, grad, x, indices)
    windows = _windows(call, x.shape, grad.shape, taps, stride, padding, dilation)
    tap_shape = [w.taps for w in windows]
    numbers = call.graph.arange(math.prod(tap_shape), indices.taps.dtype).reshape(tap_shape)
    spread = (*grad.shape, *[1] * len(windows))
    return overlap_add(
        where(indices.taps.reshape(spread).eq(numbers), grad.widened().reshape(spread), 0), windows
    )


def _max_over_ranges(
    call: Call, x: Value, starts: list[Value], ends: list[Value], taps: Shape
) -> list[Value]:
    """Each of the last axes has its windows' bounds, shaped to broadcast with the result."""
    count = len(taps)
    places, inside = call.graph.full((), 0, torch.int64), call.graph.full((), True, torch.bool)
    for k, extent in enumerate(x.shape[-count:]):
        start, end = (bound.reshape([*bound.shape, *[1] * count]) for bound in (starts[k], ends[k]))
        at = start + call.graph.arange(taps[k]).along(k, count)
        places, inside = places * extent + at, inside & (at < end)
    planes = x.reshape([*x.shape[:-count], -1])
    places = places.broadcast_to((*call.shape, *taps))
    candidates = planes.gather(-1, places.reshape(planes.with_extent(-1, -1))).reshape(places.shape)
    candidates = where(inside, candidates, lowest(x.dtype)).reshape([*call.shape, -1])
    winner = candidates.reduce("argmax", [-1], keep=True)
    return [candidates.reduce("max", [-1]), places.reshape(candidates.shape).gather(-1, winner)]


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, size: Shape) -> list[Value]:
    if math.prod(size) == 1:
        axes = range(-len(size), 0)
        return [x.reduce("max", axes), x.reduce("argmax", axes)]
    starts, ends, taps = [], [], []
    for axis in range(-len(size), 0):
        extent, count = x.shape[axis], call.shape[axis]
        numbers = call.graph.arange(count).along(axis, x.rank)
        starts.append(numbers * extent / count)
        ends.append((numbers * extent + (extent + count - 1)) / count)
        taps.append(at_most(widest_share(call.graph, extent, count)))
    return _max_over_ranges(call, x, starts, ends, taps)


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    call: Call, x: Value, taps: Shape, size: Shape, draws: Value
) -> list[Value]:
    count, starts = len(size), []
    # PyTorch takes the draws of a larger batch than there is, and leaves the rest unused.
    draws = draws.narrow(0, 0, math.prod(x.shape[: -count - 1]))
    for k, (extent, places) in enumerate(zip(x.shape[-count:], size)):
        # In two dimensions, the width's draw comes first.
        draw = (
            draws.widened()
            .narrow(-1, k if count == 3 else 1 - k, 1)
            .reshape([*x.shape[:-count], *[1] * count])
        )
        numbers = call.graph.arange(places).along(k, count)
        step = (extent - taps[k]) / max(places - 1, 1)
        start = ((numbers.to(draw.dtype) + draw) * step).to(torch.int64) - (draw * step).to(
            torch.int64
        )
        starts.append(where(numbers.eq(places - 1), extent - taps[k], start))
    return _max_over_ranges(call, x, starts, [s + n for s, n in zip(starts, taps)], taps)


@lowers(*(f"{kind}_max_pool{n}d_backward" for kind in ("adaptive", "fractional") for n in "23"))
def scatter_to_winners(call: Call, grad: Value, x: Value, *rest: Any) -> Value:
    planes = [math.prod(x.shape[: -3 if "3d" in call.name else -2]), -1]
    grad = grad.widened().reshape(planes)
    zeros = call.graph.full(x.shape, 0, grad.dtype).reshape(planes)
    return zeros.scatter(1, rest[-1].reshape(planes), grad, "sum")


def _divisors(
    call: Call, windows: list[Window], rank: int, with_padding: bool, override: int | None
) -> Value:
    divisor = call.graph.full((), override or 1, torch.int64)
    for w in () if override else windows:
        margin, starts = w.padding if with_padding else 0, _starts(call, w, rank)
        counted = (starts + w.taps).at_most(w.extent + margin) - starts.at_least(-margin)
        if w.padding == margin:
            reach = (call.graph.size(w.places) - 1) * w.stride + w.taps
            counted = where(reach <= w.extent + 2 * margin, w.taps, counted)
        divisor *= counted
    return call.operand(divisor)


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(
    call: Call,
    x: Value,
    taps: Shape,
    stride: Shape = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    windows = _windows(call, x.shape, call.shape, taps, stride, padding)
    sums = sliding_windows(x, windows, 0, ceil_mode).sum(range(-len(windows), 0))
    return sums / _divisors(call, windows, x.rank, count_include_pad, divisor_override)


@lowers("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(
    call: Call,
    grad: Value,
    x: Value,
    taps: Shape,
    stride: Shape,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    windows = _windows(call, x.shape, grad.shape, taps, stride, padding)
    share = grad.widened() / _divisors(call, windows, x.rank, count_include_pad, divisor_override)
    spread = share.reshape((*grad.shape, *[1] * len(windows)))
    return overlap_add(spread.broadcast_to((*grad.shape, *(w.taps for w in windows))), windows)
