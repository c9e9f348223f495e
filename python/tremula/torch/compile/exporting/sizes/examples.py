"""Makes inputs of other sizes from the user's example."""

from collections.abc import Iterator
from typing import Any

import torch

from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.sizes.declared import Axis, Declared, Point

_INDICES = torch.int32, torch.int64


def _spread(positions: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """From a range of `old` positions to one of `new`. It keeps their order, and both ends."""
    steps = max(old - 1, 1)
    return (positions * (new - 1) + steps // 2) // steps


def _resized(
    tensor: torch.Tensor, axes: dict[int, Axis], point: Point, takes_last: bool
) -> torch.Tensor:
    """It repeats or skips rows, so that sorted values and padding at the end stay so."""
    for place, axis in axes.items():
        old, new = tensor.shape[place], axis.at(point)
        rows = _spread(torch.arange(new, device="cpu"), new, old)
        tensor = tensor.index_select(place, rows + old - 1 if takes_last and new == 1 else rows)
    return tensor


def _as_indices(tensor: torch.Tensor, extents: dict[int, int]) -> torch.Tensor | None:
    """Scaled with the shortest axis that they could index. `extents` has each old one's new one."""
    if tensor.dtype not in _INDICES or tensor.min() < 0:
        return None
    old = min((x for x in extents if x > tensor.max()), default=None)
    return None if old is None else _spread(tensor.long(), old, extents[old]).to(tensor.dtype)


def examples_at(
    point: Point, function: Any, example: Arguments, declared: Declared
) -> Iterator[Arguments]:
    """Each later one is for a function that cannot use the earlier ones."""
    tensors = [tensor for _, tensor in example.inputs]

    def made(values: list[torch.Tensor], takes_last: bool = False) -> Arguments:
        new = {
            id(tensor): _resized(value.detach(), axes, point, takes_last)
            for tensor, value, axes in zip(tensors, values, declared.axes)
        }
        return Arguments(function, example.args, example.kwargs, new)

    yield made(tensors)
    all_axes = [axis for axes in declared.axes for axis in axes.values()]
    if any(axis.at(point) == 1 for axis in all_axes):
        yield made(tensors, takes_last=True)
    extents = {axis.at(declared.example): axis.at(point) for axis in all_axes}
    scaled = [_as_indices(tensor, extents) for tensor in tensors]
    if any(x is not None for x in scaled):
        yield made([tensor if x is None else x for tensor, x in zip(tensors, scaled)])
