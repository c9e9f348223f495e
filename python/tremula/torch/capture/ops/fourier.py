"""The three transforms behind `torch.fft`."""

import math
from collections.abc import Sequence

from tremula.core import fourier
from tremula.core.values import Value
from tremula.torch.capture.ops.registry import Call, lowers


def _scale(lengths: Sequence[int], normalization: int) -> float:
    return math.prod(lengths) ** (0, -0.5, -1)[normalization]


def _along(x: Value, dims: Sequence[int], sign: int) -> Value:
    for dim in dims:
        x = fourier.transform(x, dim + 1, sign)
    return x


@lowers("_fft_c2c", takes_complex=True)
def of_complex(call: Call, x: Value, dims: list[int], normalization: int, forward: bool) -> Value:
    y = _along(x.widened().move_axis(-1, 0), dims, -1 if forward else 1)
    return (y * _scale([x.shape[d] for d in dims], normalization)).move_axis(0, -1)


@lowers("_fft_r2c", takes_complex=True)
def of_real(call: Call, x: Value, dims: list[int], normalization: int, onesided: bool) -> Value:
    half = fourier.transform(x.widened().unsqueeze(0), dims[-1] + 1, -1, call.shape[dims[-1]])
    y = _along(half, dims[:-1], -1)
    return (y * _scale([x.shape[d] for d in dims], normalization)).move_axis(0, -1)


@lowers("_fft_c2r", takes_complex=True)
def to_real(call: Call, x: Value, dims: list[int], normalization: int, length: int) -> Value:
    y = fourier.real_signal(
        _along(x.widened().move_axis(-1, 0), dims[:-1], 1), dims[-1] + 1, length
    )
    return y * _scale([y.shape[d] for d in dims], normalization)
