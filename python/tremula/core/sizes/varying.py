"""A program whose extents, offsets and constants are formulas, fitted to its samples."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tremula._engine as _engine
from tremula.core.sizes.fitting import Fitter, Misfit
from tremula.core.sizes.formulas import Formula, Power, Size
from tremula.core.values import SIZE_MESSAGE

Shape = tuple[Size, ...]

_ROUNDING = {
    _engine.DType.f64: 2.0**-51,
    _engine.DType.f32: 2.0**-23,
    _engine.DType.f16: 2.0**-10,
    _engine.DType.bf16: 2.0**-7,
}
# In picoseconds: for an element of a kernel's own, one that is fused, and a term of a product.
# They price padding, and products skip most of theirs.
_FOR_AN_ELEMENT, _FOR_A_FUSED_ELEMENT, _FOR_A_TERM = 150, 30, 10
_FREE = "reshape", "transpose", "broadcast", "slice", "window", "piece", "iota", "constant", "read"


@dataclass(slots=True)
class Node:
    """Beside the engine's ops there is `size`: its operand must equal `limit`, or else defines it
    if that is a new symbol."""

    model: _engine.AlignedNode
    op: str
    operands: list["Node"]
    shape: Shape
    varies: bool  # in its shape or attributes, or in an operand's shape
    offsets: Shape = ()
    steps: Shape = ()
    limit: Size = 0
    scalar: Size | Power = 0  # of a constant
    body: list["Node"] = field(default_factory=list)
    results: list["Node"] = field(default_factory=list)  # of the body
    host_shapes: Sequence[Shape] = ()  # of a host call's results


class Count(NamedTuple):
    """What is known of a symbol that the program computes."""

    among: Size  # the elements of the tensor that it was counted in, or 1
    line: str


def has_formulas(shape: Shape) -> bool:
    return any(isinstance(extent, Formula) for extent in shape)


def first_difference(a: _engine.Program, b: _engine.Program) -> str | None:
    """The line at which they first differ in more than sizes, which may be empty, or None."""
    for program in (a, b):
        _engine.remove_dead_nodes(program)
    return _engine.first_difference(a, b)


class VaryingProgram:
    """Its conditions are the fitter's. They include all that makes each node well formed."""

    def __init__(
        self,
        samples: Sequence[_engine.Program],
        fitter: Fitter,
        on_symbol: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises Misfit. The fitter has the symbols that a call brings, and gets the others."""
        for sample in samples[:-1]:
            if (line := first_difference(samples[-1], sample)) is not None:
                raise Misfit("Its work at one size is not the same as at another.", line)
        self.samples, self.fitter, self._on_symbol = samples, fitter, on_symbol
        self.counts: dict[int, Count] = {}  # by symbol
        self.extents: set[Formula] = set()
        self._work = collections.Counter[Shape]()  # the price of each element of such a shape
        self.inputs = [self._shape_of(x) for x in zip(*(p.inputs for p in samples))]
        variables = zip(*(p.variables for p in samples))
        self.variables = [self._shape_of([v.type for v in row]) for row in variables]
        self._nodes: dict[int, Node] = {}
        self._repeats: Size = 1  # of the block that is being fitted
        aligned, results = _engine.align(samples)
        self.nodes = self._block(aligned)
        self.results = [self._nodes[number] for number in results]
        self.work = sum(price * math.prod(shape) for shape, price in self._work.items())

    def unmerged(self, shape: Shape) -> Shape:
        """With the axes that the program has merged split again, since each has its own padding."""
        return tuple(part for extent in shape for part in self._merged.get(extent, (extent,)))

    @functools.cached_property
    def _merged(self) -> dict[Size, Shape]:
        """The first reshape that makes an extent decides."""
        merged: dict[Size, Shape] = {}
        for node in self.nodes:
            if node.op == "reshape" and node.varies:
                source = [p for n in node.operands[0].shape for p in merged.get(n, (n,)) if p != 1]
                for first, last in itertools.combinations(range(len(source) + 1), 2):
                    parts = tuple(source[first:last])
                    if has_formulas(parts[1:]) and math.prod(parts) in node.shape:
                        merged.setdefault(math.prod(parts), parts)
        return merged

    def _shape_of(self, types: Sequence[_engine.Type]) -> Shape:
        return self._shape(list(zip(*(x.shape for x in types))))

    def _shape(self, extents: Sequence[Sequence[int]]) -> Shape:
        shape = tuple(map(self.fitter.fit_extent, extents))
        for extent in shape:
            if isinstance(extent, Formula) and extent not in self.extents:
                self.extents.add(extent)
                # PyTorch treats axes of none or one specially, in ways that the samples hide.
                least = self.fitter.least_extent
                least = self.fitter.least_count if self.fitter.is_computed(extent) else least
                self.fitter.require(least, extent)
        return shape

    def _block(self, models: list[_engine.AlignedNode]) -> list[Node]:
        """A check of a size takes the place of its `count - recorded`."""
        by_number = {model.number: model for model in models}
        sizes, skipped = {}, set()
        for model in models:
            if model.op == "check" and model.message == SIZE_MESSAGE:
                difference = by_number[model.operands[0]]
                if len(difference.operands) == 2:
                    count, recorded = difference.operands
                    sizes[model.number] = count, by_number[recorded].scalars
                    skipped |= {difference.number, recorded}
        nodes = []
        for model in models:
            try:
                if model.number in sizes:
                    nodes.append(self._size_check(model, *sizes[model.number]))
                elif model.number not in skipped:
                    nodes.append(self._node(model))
            except Misfit as error:
                raise Misfit(error.message, error.location or model.line) from None
        return nodes

    def _size_check(self, model: _engine.AlignedNode, number: int, series: list[int]) -> Node:
        count, fitter = self._nodes[number], self.fitter
        size, source = fitter.find(series), _source_of(count)
        if size is None and source is None:  # it is arithmetic on other sizes
            with contextlib.suppress(Misfit):
                size = fitter.fit(series, is_checked=True)
        if size is None:
            self.counts[len(fitter.symbols)] = Count(math.prod(source or ()), model.line)
            size = fitter.add_symbol(tuple(series), is_computed=True)
            self._on_symbol()
        return Node(model, "size", [count], (), True, limit=size)

    def _node(self, model: _engine.AlignedNode) -> Node:
        operands = [self._nodes[number] for number in model.operands]
        op = model.op
        varies = model.varies or op in ("loop", "result")
        varies = varies or any(x.varies and has_formulas(x.shape) for x in operands)
        node = self._nodes[model.number] = Node(model, op, operands, (), varies)
        if varies:
            self._fit(node)
        else:
            node.shape = tuple(model.shape)
        self._count_work(node)
        return node

    def _fit(self, node: Node) -> None:
        model, fitter = node.model, self.fitter
        if node.op == "concat":
            parts = (x.shape[model.axes[0]] for x in node.operands)
            fitter.state(model.extents[model.axes[0]], sum(parts))
        node.shape, node.limit = self._shape(model.extents), fitter.fit(model.limits)
        node.offsets = tuple(map(fitter.fit, model.offsets))
        node.steps = tuple(map(fitter.fit, model.steps))
        if node.op == "constant":
            series, rounding = model.scalars, _ROUNDING.get(model.dtype)
            node.scalar = fitter.fit_real(series, rounding) if rounding else fitter.fit(series)
        elif node.op == "host_call":
            count = len(model.result_types)
            node.host_shapes = [self._shape(model.result_extents(k)) for k in range(count)]
        elif node.op == "loop":
            self._shape([model.limits])
            outer, self._repeats = self._repeats, self._repeats * node.limit
            node.body = self._block(model.body)
            node.results = [self._nodes[number] for number in model.body_results]
            self._repeats = outer
        for low, high in _inequalities(node):
            fitter.require(low, high)

    def _count_work(self, node: Node) -> None:
        if node.op == "contract":
            tensors = zip(node.model.subscripts, (*node.operands[:2], node))
            axes = (pair for subscripts, x in tensors for pair in zip(subscripts, x.shape))
            extents = {s.label: n for s, n in axes if s.tap < 0 and not s.indices}
            self._add_work(_FOR_A_TERM, tuple(extents.values()))
        elif node.op in ("reduce", "scatter"):
            self._add_work(_FOR_AN_ELEMENT, node.operands[-1].shape)
        elif node.op in ("cholesky", "solve_triangular"):
            self._add_work(_FOR_A_TERM, (*node.shape, node.shape[-2]))
        elif node.op == "elementwise":
            self._add_work(_FOR_A_FUSED_ELEMENT, node.shape)
        elif node.op not in _FREE:
            self._add_work(_FOR_AN_ELEMENT, node.shape)

    def _add_work(self, price: int, shape: Shape) -> None:
        self._work[(self._repeats, *shape)] += price


def _source_of(count: Node) -> Shape | None:
    """The shape of the data that a scalar is computed from. None if it needs only constants."""
    found, seen, pending = None, set[int](), [count]
    while pending:
        node = pending.pop()
        if node.shape and math.prod(node.shape) != 1:
            return node.shape
        if node.op in ("input", "read", "result"):
            found = ()
        pending += [x for x in node.operands if id(x) not in seen]
        seen.update(map(id, node.operands))
    return found


def _inequalities(node: Node) -> Iterator[tuple[Size, Size]]:
    """Pairs of which the first must not exceed the second, beyond the equality of like extents."""
    model, op = node.model, node.op
    source = node.operands[0].shape if node.operands else ()
    if op == "reshape":
        yield math.prod(source), math.prod(node.shape)
        yield math.prod(node.shape), math.prod(source)
    elif op in ("slice", "update"):
        part = node.shape if op == "slice" else node.operands[1].shape
        for whole, count, first, step in zip(source, part, node.offsets, node.steps):
            if (first, step, count) != (0, 1, whole):
                for end in (first, first + (count - 1) * step):
                    yield from ((0, end), (end, whole - 1))
    elif op == "window":
        reach = (node.shape[model.axes[0]] - 1) * model.stride
        yield reach + (node.shape[-1] - 1) * model.dilation + 1, source[model.axes[0]]
    elif op == "argsort":
        yield node.shape[model.axes[0]], source[model.axes[0]]
    elif op == "reduce" and model.reducer not in ("sum", "product"):
        yield from ((1, source[axis]) for axis in model.axes if model.dtype != _engine.DType.bool)
    elif op == "host_call":  # it gets no address for an empty tensor
        for shape in (*(x.shape for x in node.operands), *node.host_shapes):
            yield from ((1, extent) for extent in shape)
    elif op == "loop":
        yield 1, node.limit
