"""What some of PyTorch's functions work out from sizes, where neither Python nor an operator shows.

A fit to a few samples cannot tell such a quotient from a constant, or see a comparison at all. So
each entry repeats that work on stand-ins. It gets the input's shape, and then the other arguments.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Found = Iterator[Any]  # sizes, and the outcomes of comparisons


def _stft(
    shape: Sequence[Any],
    n_fft: int,
    hop_length: int | None = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    *_: Any,
    **__: Any,
) -> Found:
    length = shape[-1] + (n_fft // 2 * 2 if center else 0)
    yield length >= n_fft
    yield (length - n_fft) // (hop_length or n_fft // 4) + 1


def _scaled(shape: Sequence[Any], scales: Any) -> Found:
    scales = scales if isinstance(scales, list | tuple) else [scales] * len(shape)
    for extent, scale in zip(shape, scales):
        if scale is not None and scale % 1:
            yield math.floor(extent * scale)


def _interpolate(
    shape: Sequence[Any], size: Any = None, scale_factor: Any = None, *_: Any, **__: Any
) -> Found:
    return _scaled(shape[2:], scale_factor)


def _fractional_pool(count: int) -> Callable[..., Found]:
    def found(
        shape: Sequence[Any],
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        *_: Any,
        **__: Any,
    ) -> Found:
        return _scaled(shape[-count:], output_ratio)

    return found


def _split_evenly(shape: Sequence[Any], sections: Any = None, dim: int = 0, **_: Any) -> Found:
    if isinstance(sections, int):
        yield shape[dim] // sections
        for part in range(sections - 1):
            yield part < shape[dim] % sections  # the first parts are one longer


def _fill_diagonal(shape: Sequence[Any], fill_value: Any, wrap: bool = False) -> Found:
    yield shape[0] <= shape[1]
    if wrap:
        yield (math.prod(shape) + shape[1]) // (shape[1] + 1)


def _pad(shape: Sequence[Any], pad: Any, mode: str = "constant", value: Any = None) -> Found:
    for place, margin in enumerate(pad if mode == "circular" else ()):
        yield margin <= shape[-1 - place // 2]


HIDDEN_SIZES: dict[str, Callable[..., Found]] = {  # by the function's name
    "stft": _stft,
    "interpolate": _interpolate,
    **{
        f"fractional_max_pool{count}d{suffix}": _fractional_pool(count)
        for count in (2, 3)
        for suffix in ("", "_with_indices")
    },
    "tensor_split": _split_evenly,
    "vsplit": _split_evenly,
    "hsplit": lambda shape, *args, **kwargs: _split_evenly(shape[:2][-1:], *args, **kwargs),
    "dsplit": lambda shape, *args, **kwargs: _split_evenly(shape[2:], *args, **kwargs),
    "fill_diagonal_": _fill_diagonal,
    "pad": _pad,
}
