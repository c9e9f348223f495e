"""Interpolation, adaptive averages and edge padding: along each axis, a fixed sum of a few taps.

The taps are read off PyTorch's own operator at compile time, so every mode and corner rule agrees
with it. A gradient uses the same taps turned round, and so gathers too.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tremula.core.values import Shape, Value, where
from tremula.torch.capture.ops.registry import Call, lowers
from tremula.torch.private import concrete

aten = torch.ops.aten
Line = Callable[[torch.Tensor], torch.Tensor]  # the operator on [1, channels, length]

_MAX_UNROLLED_TAPS = 4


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


def _along(x: Value, axis: int, count: int, line: Line, backward: bool) -> Value:
    with concrete():
        taps = _measure(line, *((count, x.shape[axis]) if backward else (x.shape[axis], count)))
        sources, weights = _table(
            _Taps(taps.sources, taps.targets, taps.weights) if backward else taps, count
        )
        only_copies, has_gaps = (
            len(weights) == 1 and bool((weights == 1).all()),
            bool((weights == 0).any()),
        )
        index, factors = (x.graph.literal(t.contiguous()) for t in (sources, weights))
    if only_copies:
        return x.take(axis, index.reshape([count]))
    x = x.widened() if x.dtype.is_floating_point else x.to(torch.float32)
    factors = factors.to(x.dtype).reshape([*factors.shape, *[1] * (x.rank - axis - 1)])
    terms = x.take(axis, index) * factors
    if has_gaps:
        terms = where(factors.eq(0), 0, terms)
    if len(sources) > _MAX_UNROLLED_TAPS:
        return terms.sum([axis])
    return functools.reduce(
        operator.add, (terms.narrow(axis, t, 1) for t in range(len(sources)))
    ).reshape(x.with_extent(axis, count))


def _resample(call: Call, x: Value, lines: list[Line]) -> Value:
    exact = x.dtype
    for axis, line in enumerate(lines, x.rank - len(lines)):
        x = _along(x, axis, call.shape[axis], line, call.name.endswith("backward"))
    return x if exact.is_floating_point or x.dtype == exact else NotImplemented


def _with_backward(*names: str) -> list[str]:
    return [f"{name}{suffix}.default" for name in names for suffix in ("", "_backward")]


def _upsampler(name: str, count: int, settings: tuple[Any, ...], scale: float | None) -> Line:
    if "cubic" in name or "_aa" in name:  # these exist in two dimensions only
        return lambda x: getattr(aten, name)(x[:, :, None], [1, count], *settings, None, scale)[
            :, :, 0
        ]
    if "linear" in name:
        return lambda x: aten.upsample_linear1d(x, [count], *settings, scale)
    return lambda x: getattr(aten, name[:-2] + "1d")(x, [count], scale)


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
    settings = () if "nearest" in name else rest[:1]
    scales = [*rest[len(settings) :], None, None, None]
    return _resample(call, x, [_upsampler(name, n, settings, s) for n, s in zip(size, scales)])


@lowers(*_with_backward("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"))
def adaptive_average(call: Call, x: Value, _: Any) -> Value:
    counts = (x.shape if call.name.endswith("backward") else call.shape)[
        -3 if "3d" in call.name else -2 :
    ]
    return _resample(
        call, x, [functools.partial(torch.adaptive_avg_pool1d, output_size=[n]) for n in counts]
    )


@lowers(
    *_with_backward(*(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in "123"))
)
def edge_pad(call: Call, x: Value, *rest: Any) -> Value:
    pad, padding = getattr(aten, call.name.partition("_")[0] + "_pad1d"), rest[-1]
    pairs = [padding[i : i + 2] for i in reversed(range(0, len(padding), 2))]
    return _resample(call, x, [functools.partial(pad, padding=pair) for pair in pairs])
