"""Sliding windows over a value, and their transpose: the parts of any pooling."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from tremula.core.values import Value


class Window(NamedTuple):
    axis: int
    extent: int  # of the input
    places: int  # of the window
    taps: int
    stride: int
    padding: int
    dilation: int


def sliding_windows(x: Value, windows: list[Window], fill: float, rounds_up: bool = False) -> Value:
    """Appends an axis of taps for each window. With `rounds_up`, it pads alike at all extents."""
    offsets, shape = [0] * x.rank, list(x.shape)
    for w in windows:
        offsets[w.axis] = w.padding
        reach = (w.places - 1) * w.stride + (w.taps - 1) * w.dilation + 1
        shape[w.axis] = reach
    if rounds_up or any(offsets) or any(map(operator.gt, shape, x.shape)):
        x = x.pad(offsets, [1] * x.rank, shape, fill)
    for w in windows:
        stride = w.stride if w.places > 1 else 1  # that of a global pooling follows the extent
        x = x.window(w.axis, w.taps, stride, w.dilation).narrow(w.axis, 0, w.places)
    return x


def _disjoint_runs(x: Value, w: Window) -> Iterator[Value]:
    """Lays the last axis's taps along the window's axis, as many at a time as cannot overlap."""
    run = w.stride if w.dilation == 1 else 1
    for first in range(0, w.taps, run):
        taps = x.narrow(-1, first, min(run, w.taps - first)).pad_axis(-1, 0, w.stride)
        shape = x.with_extent(w.axis, w.places * w.stride)[:-1]
        laid = taps.move_axis(-1, w.axis + 1).reshape(shape)
        yield laid.pad_axis(w.axis, first * w.dilation - w.padding, w.extent)


def overlap_add(x: Value, windows: list[Window]) -> Value:
    """The transpose of `sliding_windows`: adds each tap back to where it came from."""
    for w in reversed(windows):
        x = functools.reduce(operator.add, _disjoint_runs(x, w))
    return x
