"""`grid_sample` in two and three dimensions.

PyTorch's own decomposition reads the first pixel for each tap outside the image, and multiplies it
by zero. A NaN there would reach every such result, so this one masks the pixel instead.
"""

import functools
import itertools
import math
import operator
from typing import Any

from torch import Tensor

from tremula.torch.capture.ops.composites import pull_back
from tremula.torch.capture.ops.decompositions import decomposes
from tremula.torch.dtypes import arithmetic_dtype

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75  # of the kernel at a distance of one pixel
_FEW_CHANNELS = 4


def _folded(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Brings positions into the image, unless it is padded with zeros."""
    start, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span:
        phase = (x - start).abs().fmod(2 * span)
        x = phase.where(phase < span, 2 * span - phase) + start
    return x if padding == _ZEROS else x.clamp(0, size - 1)


def _cubic_weights(fraction: Tensor) -> list[Tensor]:
    def near(distance: Tensor) -> Tensor:
        return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE

    return [far(1 + fraction), near(fraction), near(1 - fraction), far(2 - fraction)]


def _taps(
    coordinates: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor | float]]:
    """Whole positions along one axis, with their weights."""
    x = coordinates * ((size - align_corners) / 2) + (size - 1) / 2
    if mode != _BICUBIC:
        x = _folded(x, size, padding, align_corners)
    if mode == _NEAREST:
        return [(x.detach().round(), 1.0)]
    below = x.detach().floor()
    fraction = x - below
    if mode == _BILINEAR:
        return [(below, 1 - fraction), (below + 1, fraction)]
    return [
        (_folded(below + offset, size, padding, align_corners), weight)
        for offset, weight in enumerate(_cubic_weights(fraction), -1)
    ]


@decomposes("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    samples, channels, *sizes = image.shape
    # With the channels last, the gradient adds to a pixel as a vector.
    axis = 2 if channels <= _FEW_CHANNELS else 1
    pixels = image.to(arithmetic_dtype(image.dtype)).flatten(2).movedim(2, axis)
    points = grid.to(pixels.dtype).flatten(1, -2).unsqueeze(3 - axis)
    taps = [
        _taps(points[..., -1 - k], size, mode, padding, align_corners)
        for k, size in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        inside = functools.reduce(
            operator.and_, ((x >= 0) & (x < n) for x, n in zip(places, sizes))
        )
        index = places[0].where(inside, 0).long()
        for x, size in zip(places[1:], sizes[1:]):
            index = index * size + x.where(inside, 0).long()
        index = index.movedim(axis, 2).expand(-1, channels, -1).movedim(2, axis)
        terms.append(pixels.gather(axis, index).where(inside, 0) * math.prod(weights))
    total = functools.reduce(operator.add, terms).movedim(axis, 2)
    return total.reshape(samples, channels, *grid.shape[1:-1]).to(image.dtype)


@decomposes("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(gradient: Tensor, image: Tensor, grid: Tensor, *settings: Any) -> Any:
    return pull_back(lambda x, y: grid_sample(x, y, *settings[:3]), gradient, image, grid)
