"""Reads `dynamic_shapes`, which has the form that `torch.export` takes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tremula.errors import Error
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.dtypes import as_real

Point = tuple[int, ...]  # a value for each size
Box = tuple[range, ...]  # a range for each

_LARGEST = 2**31  # src/export/sizes.cpp has the same limit
_EXAMPLE = 'torch.export.Dim("batch", max=64)'


class Axis(NamedTuple):
    """It is `factor * size + offset`."""

    size: int  # by its number
    factor: int
    offset: int

    def at(self, point: Any) -> Any:
        return self.factor * point[self.size] + self.offset


def _entries(spec: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(spec, Mapping | tuple | list):
        raise Error(f"dynamic_shapes has {spec!r} where a dict belongs, such as {{0: {_EXAMPLE}}}.")
    pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
    return ((key, value) for key, value in pairs if value is not None)


class Declared:
    def __init__(self, dynamic_shapes: Any, arguments: Arguments) -> None:
        """Raises Error, also if the arguments are not within what is declared."""
        self.sizes: dict[str, range] = {}
        self.axes: list[dict[int, Axis]] = [{} for _ in arguments.inputs]  # by input, and by axis
        self._inputs = arguments.inputs
        self._limits: dict[str, tuple[int, int]] = {}  # as the user gave them
        for key, spec in _entries({} if dynamic_shapes is None else dynamic_shapes):
            is_position = type(key) is int and 0 <= key < len(arguments.names)
            self._read(arguments.names[key] if is_position else str(key), spec)
        self.box: Box = tuple(self.sizes.values())
        self.example = self._example()

    def _read(self, path: str, spec: Any) -> None:
        names = [name for name, _ in self._inputs]
        if not any(f"{name}.".startswith(f"{path}.") for name in names):
            raise Error(f"dynamic_shapes names '{path}', but the inputs are {names}.")
        for key, item in _entries(spec):
            if path in names:
                self._read_axis(names.index(path), key, item)
            else:
                self._read(f"{path}.{key}", item)

    def _read_axis(self, place: int, axis: Any, dim: Any) -> None:
        path, tensor = self._inputs[place]
        if type(axis) is not int or not -tensor.dim() <= axis < tensor.dim():
            raise Error(
                f"dynamic_shapes names axis {axis!r} of '{path}', which has {tensor.dim()}."
            )
        if dim == torch.export.Dim.STATIC or (type(dim) is int and dim == tensor.shape[axis]):
            return
        root = getattr(dim, "root", dim)  # of one such as `batch + 1`
        is_bounded = isinstance(root, torch.export.Dim) and type(root.max) is int
        if not is_bounded or root.max > _LARGEST:
            raise Error(
                f"Axis {axis} of '{path}' needs a name and a max up to 2**31, as in {_EXAMPLE}."
            )
        name, limits = root.__name__, (root.min, root.max)
        if self._limits.setdefault(name, limits) != limits:
            raise Error(f"dynamic_shapes gives '{name}' two ranges. Give it one, or use two names.")
        offset, factor = (0, 1) if dim is root else (dim.fn(0), dim.fn(1) - dim.fn(0))
        least = max(1, root.min, -((offset - 1) // factor))  # no input is empty
        earlier = self.sizes.get(name, range(0))
        self.sizes[name] = range(max(least, earlier.start), root.max + 1)
        self.axes[place][axis % tensor.dim()] = Axis(list(self.sizes).index(name), factor, offset)

    def _example(self) -> Point:
        values: dict[int, tuple[int, str]] = {}
        for (path, tensor), axes in zip(self._inputs, self.axes):
            for place, axis in axes.items():
                name, extent = list(self.sizes)[axis.size], tensor.shape[place]
                value, rest = divmod(extent - axis.offset, axis.factor)
                first, source = values.setdefault(axis.size, (value, path))
                start = f"Axis {place} of '{path}' has {extent}, which does not fit '{name}'"
                if value not in (allowed := self.sizes[name]) or rest:
                    raise Error(f"{start} from {allowed.start} to {allowed.stop - 1}.")
                if value != first:
                    raise Error(f"{start}, since '{source}' has {name} = {first}.")
        return tuple(values[size][0] for size in range(len(self.sizes)))

    def shapes(self) -> list[list[int | Axis]]:
        """Of the inputs, as the engine holds them."""
        return [
            [axes.get(axis, extent) for axis, extent in enumerate(as_real(tensor.detach()).shape)]
            for (_, tensor), axes in zip(self._inputs, self.axes)
        ]

    def words_for(self, point: Point) -> str:
        return ", ".join(f"{name} = {value}" for name, value in zip(self.sizes, point))
