"""The operators that round or clamp a size, so that no fit to samples can be trusted for them.

A rule gives extents of the operator's last result. It works on ints and on formulas, and asks
`at_most` wherever PyTorch's own code compares sizes. Each answer becomes a condition.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tremula.core.sizes.fitting import Fitter, Misfit
from tremula.core.sizes.formulas import Formula, Size
from tremula.torch.tape.entries import Assumption, Entry, Operation, map_views, views_in

Shape = tuple[Size, ...]
Extents = dict[int, Size]  # by axis


class Shaping(NamedTuple):
    """One use of such an operator, with shapes in place of its tensors."""

    name: str
    args: tuple[Any, ...]
    results: tuple[tuple[int, ...], ...]
    line: str


class Asker(NamedTuple):
    at_most: Callable[[Size, Size], bool]
    results: int  # how many the operator gave


def shaping_of(name: str, args: Any, results: Any, line: str) -> Shaping:
    args, results = map_views(lambda view: view.shape, (args, tuple(views_in(results))))
    return Shaping(name, args, results, line)


def takes_size_from_data(entry: Entry) -> bool:
    """Whether other data could give what follows it other shapes."""
    if isinstance(entry, Assumption):
        return entry.view.dtype != torch.bool
    if not isinstance(entry, Operation):
        return False
    if entry.op.overloadpacket.__name__ in ("index", "_unsafe_index"):
        return any(x.dtype in (torch.bool, torch.uint8) for x in views_in(entry.args[1]))
    return torch.Tag.dynamic_output_shape in entry.op.tags


def _steps(span: Size, step: Size) -> Size:
    """How many begin within the span."""
    if isinstance(step, Formula):
        raise Misfit("A step or a stride varies.")
    return (span + step - 1) // step


def _slice(
    ask: Asker, x: Shape, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> Extents:
    def place(index: Size, least: Size) -> Size:
        index = index if ask.at_most(0, index) else index + x[dim]
        if not ask.at_most(least, index):
            return least
        return index if ask.at_most(index, x[dim]) else x[dim]

    start = place(start or 0, 0)
    return {dim: _steps(place(x[dim] if end is None else end, start) - start, step)}


def _select(ask: Asker, x: Shape, dim: int, index: Size) -> Extents:
    ask.at_most(index + 1 if ask.at_most(0, index) else -index, x[dim])
    return {}


def _split(ask: Asker, x: Shape, size: Size, dim: int = 0) -> Extents:
    last = x[dim] - (ask.results - 1) * size
    ask.at_most(1, last)
    ask.at_most(last, size)
    ask.at_most(size - ask.results + 1, last)  # where this fails, `chunk` takes another size
    return {dim: last}


def _split_with_sizes(ask: Asker, x: Shape, sizes: Shape, dim: int = 0) -> Extents:
    return {dim: x[dim] - sum(sizes[:-1])}


def _view(ask: Asker, x: Shape, sizes: Shape) -> Extents:
    if -1 in sizes:  # which has no meaning beside an empty axis
        ask.at_most(1, -math.prod(sizes))
    return {}


def _squeeze(ask: Asker, x: Shape, dims: Any = None) -> Extents:
    for dim in range(len(x)) if dims is None else [dims] if type(dims) is int else dims:
        if x:
            ask.at_most(2, x[dim])
    return {}


def _unfold(ask: Asker, x: Shape, dim: int, size: Size, step: int) -> Extents:
    return {dim % len(x): _steps(x[dim] - size + 1, step)} if x else {}


def _diagonal(ask: Asker, x: Shape, offset: Size = 0, first: int = 0, second: int = 1) -> Extents:
    is_above = ask.at_most(0, offset)
    rows, columns = (x[first], x[second] - offset) if is_above else (x[first] + offset, x[second])
    least = rows if ask.at_most(rows, columns) else columns
    return {-1: least if ask.at_most(0, least) else 0}


def _shorter_side(ask: Asker, x: Shape, *_: Any) -> Extents:
    ask.at_most(x[-2], x[-1])
    return {}


def _triangle_indices(ask: Asker, *numbers: Size) -> Extents:
    if any(isinstance(x, Formula) for x in numbers):
        raise Misfit("The size of a triangle's indices follows no simple formula.")
    return {}


def _arange(ask: Asker, *numbers: Any) -> Extents:
    if len(numbers) < 3 or any(isinstance(x, float) and not x.is_integer() for x in numbers):
        return {}
    start, end, step = (int(x) if isinstance(x, float) else x for x in numbers)
    return {0: _steps(end - start, step) if ask.at_most(0, step) else _steps(start - end, -step)}


def _for_each_axis(value: Any, count: int) -> Shape:
    values = tuple(value) if isinstance(value, tuple) else (value,)
    return values * count if len(values) == 1 else values


def _require_places(ask: Asker, before: Size, after: Size) -> None:
    """PyTorch slides no window over an empty axis, or one that is too short."""
    ask.at_most(1, before)
    ask.at_most(1, after)


def _convolution(ask: Asker, x: Shape, weight: Shape, bias: Any, *settings: Any) -> Extents:
    stride, padding, dilation, is_transposed, extra, _ = settings
    count, extents = len(weight) - 2, {}
    columns = (_for_each_axis(each, count) for each in (stride, padding, dilation, extra))
    for axis, (step, border, gap, more) in enumerate(zip(*columns), -count):
        reach = (weight[axis] - 1) * gap + 1
        if is_transposed:
            extents[axis] = (x[axis] - 1) * step - 2 * border + reach + more
        else:
            extents[axis] = _steps(x[axis] + 2 * border - reach + 1, step)
        _require_places(ask, x[axis], extents[axis])
    return extents


def _patches(ask: Asker, x: Shape, *settings: Any) -> Extents:
    columns = (_for_each_axis(each, 2) for each in settings)
    places = [
        _steps(extent + 2 * border - (size - 1) * gap, step)
        for extent, size, gap, border, step in zip(x[-2:], *columns)
    ]
    return {-1: math.prod(places)}


def _max_pool(count: int) -> Callable[..., Extents]:
    def rule(
        ask: Asker,
        x: Shape,
        taps: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Extents:
        extents = {}
        columns = (
            _for_each_axis(each, count) for each in (taps, stride or taps, padding, dilation)
        )
        for axis, (size, step, border, gap) in enumerate(zip(*columns), -count):
            room = x[axis] + 2 * border - (size - 1) * gap - 1
            if room == 0:  # a global pool, whose stride may vary
                continue
            extents[axis] = _steps(room, step) + 1 if ceil_mode else _steps(room + 1, step)
            if ceil_mode and ask.at_most(x[axis] + border, (extents[axis] - 1) * step):
                extents[axis] -= 1
            _require_places(ask, x[axis], extents[axis])
        return extents

    return rule


def _average_pool(count: int) -> Callable[..., Extents]:
    def rule(
        ask: Asker, x: Shape, taps: Any, stride: Any = (), padding: Any = 0, *rest: Any
    ) -> Extents:
        return _max_pool(count)(ask, x, taps, stride, padding, 1, *rest[:1])

    return rule


def _batch_norm(ask: Asker, x: Shape, *rest: Any) -> Extents:
    if rest[4]:  # in training, PyTorch refuses a single value for each channel
        ask.at_most(2, math.prod((x[0], *x[2:])))
    return {}


RULES: dict[str, Callable[..., Extents]] = {
    "aten.slice.Tensor": _slice,
    "aten.select.int": _select,
    "aten.view.default": _view,
    **dict.fromkeys(("aten.split.Tensor", "aten.unsafe_split.Tensor"), _split),
    "aten.split_with_sizes.default": _split_with_sizes,
    **{
        f"aten.{op}.{form}": _squeeze
        for op in ("squeeze", "squeeze_")
        for form in ("default", "dim", "dims")
    },
    "aten.unfold.default": _unfold,
    **dict.fromkeys(("aten.diagonal.default", "aten.diagonal_copy.default"), _diagonal),
    **{
        f"aten.{op}.default": _shorter_side
        for op in ("trace", "linalg_lu_factor_ex", "linalg_lu", "lu_unpack")
    },
    **{f"aten.{op}_indices.default": _triangle_indices for op in ("tril", "triu")},
    "aten.arange.start_step": _arange,
    "aten.convolution.default": _convolution,
    "aten.im2col.default": _patches,
    **{f"aten.max_pool{n}d_with_indices.default": _max_pool(n) for n in (2, 3)},
    **{f"aten.avg_pool{n}d.default": _average_pool(n) for n in (2, 3)},
    "aten.native_batch_norm.default": _batch_norm,
}


def answers_of(shapings: Sequence[Shaping]) -> tuple[int, ...]:
    """The counts of results, and the answers to the rules. A family's calls agree in all."""
    answers = [len(x.results) for x in shapings]

    def at_most(a: Any, b: Any) -> bool:
        answers.append(a <= b)
        return a <= b

    for name, args, results, _ in shapings:
        RULES[name](Asker(at_most, len(results)), *args)
    return tuple(answers)


class _Unknown(Exception):
    """A size has no formula yet."""


class Rules:
    """Tells a fitter what the rules know of the same shapings in each sample."""

    def __init__(self, samples: Sequence[Sequence[Shaping]], fitter: Fitter) -> None:
        self._fitter = fitter
        self._waiting = [row for row in dict.fromkeys(zip(*samples)) if len(set(row)) > 1]

    def apply_known(self) -> None:
        """The others may have sizes that the program has yet to compute."""
        self._waiting = [row for row in self._waiting if not self._apply(row, self._fitter.find)]

    def apply_all(self) -> None:
        for row in self._waiting:
            self._apply(row, self._fitter.fit)

    def _apply(self, row: Sequence[Shaping], fit: Callable[..., Size | None]) -> bool:
        last = row[-1]
        try:
            if RULES[last.name] is _split:
                self._note_chunks(row)
            args = self._fitted([x.args for x in row], fit)
            extents = RULES[last.name](Asker(self._at_most, len(last.results)), *args)
            for axis, size in extents.items():
                self._fitter.state([x.results[-1][axis] for x in row], size)
        except _Unknown:
            return False
        except Misfit as error:
            raise Misfit(error.message, last.line) from None
        return True

    def _note_chunks(self, row: Sequence[Shaping]) -> None:
        """`chunk` reaches the tape as a split, with a size that it has worked out."""
        dim, count = (*row[-1].args, 0)[2], len(row[-1].results)
        sizes = tuple(x.args[1] for x in row)
        whole = self._fitter.find([x.args[0][dim] for x in row])
        if isinstance(whole, Formula) and self._fitter.find(sizes) is None:
            size = _steps(whole, count)
            if isinstance(size, Formula) and self._fitter.series_of(size) == sizes:
                self._fitter.state(sizes, size)

    def _fitted(self, values: Sequence[Any], fit: Callable[..., Size | None]) -> Any:
        if type(values[-1]) is tuple:
            return tuple(self._fitted(column, fit) for column in zip(*values))
        if type(values[-1]) is not int:
            return values[-1]
        if (size := fit(values)) is None:
            raise _Unknown
        return size

    def _at_most(self, a: Size, b: Size) -> bool:
        holds = bool(self._fitter.holds(a, b))
        self._fitter.require(*((a, b) if holds else (b + 1, a)))
        return holds
