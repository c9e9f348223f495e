"""IR values with NumPy's manners, in which the front ends lower their operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Union

import tremula._engine as _engine
from tremula import environment

# An element type is whatever the front end calls it; the graph translates.
DType = Any
Shape = Sequence[int]
Operand = Union["Value", float]

SIZE_MESSAGE = "A size differs from the recorded one."

_Kind = _engine.DType
_SEARCHED_BITS = 16  # tables have a multiple of so many rounds, so that most have the same


def common_shape(shapes: Iterable[Shape]) -> tuple[int, ...]:
    common: tuple[int, ...] = ()
    for shape in shapes:
        a, b = sorted((common, tuple(shape)), key=len)
        common = tuple(map(max, (1,) * (len(b) - len(a)) + a, b))
    return common


class Graph:
    """A program, while it is built. A subclass may have its own names for the element types."""

    def __init__(self, stochastic_rounding: bool = False) -> None:
        self.engine = _engine.Graph(environment.max_operations(_engine.MAX_NODES))
        self.stochastic_rounding = stochastic_rounding
        self.is_sample = False  # of varying sizes, so that no choice for speed may look at one
        self.random_streams = 0  # counts the draws
        self.fixed_key: Value | None = None  # takes the place of each call's own
        self._counters: list[Value] = []  # of the loops that are open

    def engine_dtype(self, dtype: DType) -> _engine.DType:
        return dtype

    def dtype(self, engine_dtype: _engine.DType) -> DType:
        return engine_dtype

    def before_conversion(self, x: Value, dtype: DType) -> Value:
        """A front end may limit `x` to the range of `dtype`."""
        return x

    def declare(
        self,
        name: str,
        dtype: DType,
        shape: Shape = (),
        role: _engine.Role = _engine.Role.other,
        is_bound: bool = False,
    ) -> int:
        kind = _engine.Type(self.engine_dtype(dtype), shape)
        return self.engine.declare(_engine.Variable(name, kind, role, is_bound))

    def check(self, x: Value, limit: int, message: str) -> None:
        self.engine.check(x.node, limit, message)

    def assume_size(self, count: Value, size: int) -> None:
        """The nodes that follow may have `size` in their shapes, in place of `count`."""
        self.check(count - size, 1, SIZE_MESSAGE)

    def assume(self, holds: Value) -> None:
        """The nodes that follow are right only at sizes for which this scalar is true."""
        self.assume_size(holds.to(self.dtype(_Kind.i64)), 1)

    def size(self, number: int) -> Value:
        """A number that follows from shapes.

        Arithmetic and choices on it, unlike those in Python, still hold where the sizes vary.
        Where they are fixed, the engine folds them away.
        """
        return self.full((), number, self.dtype(_Kind.i64))

    def real_size(self, number: int) -> Value:
        return self.size(number).to(self.dtype(_Kind.f64))

    def host_call(
        self, function: int, name: str, operands: list[_engine.Node], results: list[_engine.Type]
    ) -> list[_engine.Node]:
        return self.engine.host_call(function, name, operands, results)

    def read(self, name: str, dtype: DType, shape: Shape = ()) -> Value:
        return Value(self, self.engine.read(self.declare(name, dtype, shape)))

    def input(self, dtype: DType, shape: Shape) -> Value:
        return Value(self, self.engine.input(_engine.Type(self.engine_dtype(dtype), shape)))

    def full(self, shape: Shape, number: float, dtype: DType) -> Value:
        return Value(self, self.engine.scalar(self.engine_dtype(dtype), number)).broadcast_to(shape)

    def literal(self, dense_array: Any) -> Value:
        return Value(self, self.engine.literal(dense_array))

    def arange(self, count: int, dtype: DType = None) -> Value:
        """Of int64 by default."""
        dtype = self.dtype(_Kind.i64) if dtype is None else dtype
        is_wide = self.engine_dtype(dtype) == _Kind.i64 or count >= 2**31
        return Value(self, self.engine.iota(_Kind.i64 if is_wide else _Kind.i32, count)).to(dtype)

    def positions(self, shape: Shape, axis: int, dtype: DType = None) -> Value:
        """Each element's index along `axis`."""
        return self.arange(shape[axis], dtype).along(axis, len(shape)).broadcast_to(shape)

    @property
    def in_loop(self) -> bool:
        return bool(self._counters)

    def random_key(self) -> Value:
        return self.fixed_key or self.read(_engine.RANDOM_KEY, self.dtype(_Kind.i64))

    def random_bits(self, shape: Shape, key: Value | None = None) -> Value:
        """int32 noise that differs for each element, use, iteration of a loop and key."""
        self.random_streams += 1
        key = key or self.random_key()
        for stream in self.full((), self.random_streams, key.dtype), *self._counters:
            key = key.derive_key(stream)
        return key.random_bits(shape)

    def when(
        self, condition: Value, otherwise: list[Value], body: Callable[[], list[Value]]
    ) -> list[Value]:
        nodes = self.engine.when(
            condition.node, [x.node for x in otherwise], lambda: [x.node for x in body()]
        )
        return [Value(self, x) for x in nodes]

    def loop(
        self,
        iterations: int,
        carries: list[Value],
        body: Callable[[Value, list[Value]], list[Value]],
        yields: Sequence[_engine.Yield] = (),
    ) -> list[Value]:
        """`body(counter, carries)` gives the next carries, then the values that `yields` describes,
        then values to concatenate on axis 0."""

        def iteration(counter: _engine.Node, carried: list[_engine.Node]) -> list[_engine.Node]:
            self._counters.append(Value(self, counter))
            try:
                return [x.node for x in body(self._counters[-1], [Value(self, x) for x in carried])]
            finally:
                self._counters.pop()

        nodes = self.engine.loop(iterations, [x.node for x in carries], yields, iteration)
        return [Value(self, x) for x in nodes]

    def uniform(self, shape: Shape) -> Value:
        """float32 in [0, 1)."""
        return self.random_bits(shape).as_fraction()

    def positive_uniform(self, shape: Shape) -> Value:
        """In (0, 1), so that its logarithm is finite and not zero."""
        return ((self.random_bits(shape) & 0x7FFFFF).to(self.dtype(_Kind.f32)) + 0.5) * 2.0**-23

    def normal(self, shape: Shape) -> Value:
        radius = (self.positive_uniform(shape).map("log") * -2).map("sqrt")
        return radius * (self.uniform(shape) * (2 * math.pi)).map("cos")


def apply(name: str, *operands: Operand) -> Value:
    """Broadcasts the operands together. Numbers take the type of the last value."""
    values = [x for x in operands if isinstance(x, Value)]
    graph, dtype, shape = values[-1].graph, values[-1].dtype, values[-1].shape
    for x in values:
        if x.shape != shape:
            shape = common_shape((shape, x.shape))
    nodes = [
        (x.broadcast_to(shape) if isinstance(x, Value) else graph.full((), x, dtype)).node
        for x in operands
    ]
    return Value(graph, graph.engine.apply(name, nodes))


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return apply("select", condition, yes, no)


def concat(parts: Sequence[Value], axis: int) -> Value:
    graph = parts[0].graph
    return Value(graph, graph.engine.concat([x.node for x in parts], axis % parts[0].rank))


class Lookup(NamedTuple):
    """The subscript `indices[label]`."""

    label: int
    indices: Value


def contract(a: Value, b: Value, subscripts: Sequence[Sequence[Any]], shape: Shape) -> Value:
    """A subscript is a label, a lookup, or (label, tap, stride, dilation, padding). Halves give
    float32."""
    indices: list[_engine.Node] = []

    def typed(s: Any) -> _engine.Subscript:
        if isinstance(s, Lookup):
            indices.append(s.indices.node)
            return _engine.Subscript(s.label, indices=len(indices) + 1)
        return _engine.Subscript(*s) if isinstance(s, tuple) else _engine.Subscript(s)

    tensors = [[typed(s) for s in tensor] for tensor in subscripts]
    return Value(a.graph, a.graph.engine.contract(a.node, b.node, tensors, shape, indices))


def _binary(name: str, swap: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: apply(name, b, a) if swap else apply(name, a, b)


class Value:
    """Operands of one operation must have one type: nothing is promoted silently."""

    __slots__ = ("dtype", "graph", "node", "rank", "shape", "taps")

    def __init__(self, graph: Graph, node: _engine.Node) -> None:
        self.graph = graph
        self.node = node
        self.shape: tuple[int, ...] = tuple(node.shape)
        self.dtype = graph.dtype(node.dtype)
        self.rank = len(self.shape)
        # For the indices of a max pooling: the winner's place in its window, which is cheaper.
        self.taps: Value | None = None

    def with_node(self, node: _engine.Node) -> Value:
        """For a node of the same type. It is quicker than asking the engine for that type."""
        new = object.__new__(Value)
        new.graph, new.node, new.taps = self.graph, node, None
        new.shape, new.dtype, new.rank = self.shape, self.dtype, self.rank
        return new

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = _binary("xor")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)  # integers truncate
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    eq, ne = _binary("eq"), _binary("ne")
    at_least, at_most = _binary("max"), _binary("min")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def map(self, name: str) -> Value:
        return apply(name, self)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _call(self, method: str, *arguments: Any) -> Value:
        return Value(self.graph, getattr(self.graph.engine, method)(self.node, *arguments))

    def _retype(self, name: str, dtype: DType, *more: Value) -> Value:
        nodes = [x.node for x in (self, *more)]
        return Value(
            self.graph, self.graph.engine.apply(name, nodes, self.graph.engine_dtype(dtype))
        )

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.graph.before_conversion(self, dtype)._retype("convert", dtype)

    @property
    def is_half(self) -> bool:
        return self.node.dtype in (_Kind.f16, _Kind.bf16)

    def widened(self) -> Value:
        return self.to(self.graph.dtype(_Kind.f32)) if self.is_half else self

    def rounded(self, dtype: DType) -> Value:
        """As `to`, but stochastic on the way to a half type if that is switched on."""
        nearest = self.to(dtype)
        if self.graph.stochastic_rounding and nearest.is_half and self.node.dtype == _Kind.f32:
            return self.rounded_by(self.graph.random_bits(self.shape), dtype)
        return nearest

    def rounded_by(self, noise: Value, dtype: DType) -> Value:
        return self.graph.before_conversion(self, dtype)._retype("round_stochastic", dtype, noise)

    def derive_key(self, stream: Value) -> Value:
        return self._call("derive_key", stream.node)

    def random_bits(self, shape: Shape) -> Value:
        """Of this key."""
        return self._call("random_bits", shape)

    def as_fraction(self) -> Value:
        """Random bits as a float32 in [0, 1)."""
        return (self & 0xFFFFFF).to(self.graph.dtype(_Kind.f32)) * 2.0**-24

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self._retype("bitcast", dtype)

    def reshape(self, shape: Shape) -> Value:
        shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        return self if shape == self.shape else self._call("reshape", shape)

    def unsqueeze(self, axis: int) -> Value:
        axis %= self.rank + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def along(self, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape([self.size if a == axis % rank else 1 for a in range(rank)])

    def permute(self, axes: Sequence[int]) -> Value:
        return self._call("transpose", axes)

    def move_axis(self, source: int, target: int) -> Value:
        axes = list(range(self.rank))
        axes.insert(target % self.rank, axes.pop(source))
        return self.permute(axes)

    def broadcast_to(self, shape: Shape) -> Value:
        if tuple(shape) == self.shape:
            return self
        added = len(shape) - self.rank
        axes = [a + added for a, n in enumerate(self.shape) if n != 1]
        return self.reshape([shape[a] for a in axes])._call("broadcast", shape, axes)

    def with_extent(self, axis: int, extent: int) -> list[int]:
        shape = list(self.shape)
        shape[axis] = extent
        return shape

    def _on_axis(self, axis: int, value: int, elsewhere: int) -> list[int]:
        return [value if a == axis % self.rank else elsewhere for a in range(self.rank)]

    def slice(self, offsets: Shape, steps: Shape, shape: Shape) -> Value:
        return self._call("slice", offsets, steps, shape)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Value:
        offsets, steps = self._on_axis(axis, start, 0), self._on_axis(axis, step, 1)
        return self.slice(offsets, steps, self.with_extent(axis, count))

    def pad(self, offsets: Shape, steps: Shape, shape: Shape, fill: float = 0) -> Value:
        """The inverse of `slice`. It crops what falls outside `shape`."""
        return self._call("pad", offsets, steps, shape, fill)

    def pad_axis(self, axis: int, start: int, extent: int, step: int = 1, fill: float = 0) -> Value:
        offsets, steps = self._on_axis(axis, start, 0), self._on_axis(axis, step, 1)
        return self.pad(offsets, steps, self.with_extent(axis, extent), fill)

    def update(self, part: Value, offsets: Shape, steps: Shape) -> Value:
        """With `part` in the place of that slice."""
        return self._call("update", part.node, offsets, steps)

    def all_gather(self, replicas: int) -> Value:
        return self._call("all_gather", replicas)

    def piece(self, counter: Value) -> Value:
        """This iteration's part of axis 0."""
        return self._call("piece", counter.node)

    def window(self, axis: int, taps: int, stride: int, dilation: int) -> Value:
        return self._call("window", axis, taps, stride, dilation)

    def gather(self, axis: int, indices: Value) -> Value:
        return self._call("gather", indices.node, axis % self.rank)

    def scatter(self, axis: int, indices: Value, updates: Value, reducer: str) -> Value:
        return self._call("scatter", indices.node, updates.node, axis % self.rank, reducer)

    def take(self, axis: int, indices: Value) -> Value:
        """Replaces `axis` by the axes of `indices`."""
        axis %= self.rank
        spread = indices.along(axis, self.rank).broadcast_to(self.with_extent(axis, indices.size))
        shape = self.shape[:axis] + indices.shape + self.shape[axis + 1 :]
        return self.gather(axis, spread).reshape(shape)

    def reduce(self, reducer: str, axes: Iterable[int], keep: bool = False) -> Value:
        axes = sorted(a % self.rank for a in axes if self.rank)
        result = self._call("reduce", axes, reducer)
        kept = [1 if a in axes else n for a, n in enumerate(self.shape)]
        return result.reshape(kept) if keep else result

    def sum(self, axes: Iterable[int] | None = None, keep: bool = False) -> Value:
        return self.widened().reduce("sum", range(self.rank) if axes is None else axes, keep)

    def mean(self, axes: Iterable[int] | None = None, keep: bool = False) -> Value:
        total = self.sum(axes, keep)
        return total * (1 / self.graph.real_size(self.size // total.size)).to(total.dtype)

    def scan(self, reducer: str, axis: int) -> Value:
        return self._call("scan", axis % self.rank, reducer)

    def argsort(self, axis: int, count: int | None = None, descending: bool = False) -> Value:
        """The first `count` of the stable order, in which NaN is the largest."""
        return self._call("argsort", axis % self.rank, count or self.shape[axis], descending)

    def cholesky(self) -> Value:
        """The upper factor, from the upper triangle. As LAPACK's, it stops at a pivot that is not
        positive, and leaves that on the diagonal."""
        return self._call("cholesky")

    def solve_triangular(self, b: Value, is_upper: bool) -> Value:
        return self._call("solve_triangular", b.node, is_upper)

    def search(self, keys: Value, side: str = "left") -> Value:
        """Where each key belongs along the last axis, which is sorted."""
        bits = min(math.ceil(self.shape[-1].bit_length() / _SEARCHED_BITS) * _SEARCHED_BITS, 62)
        self.graph.assume((count := self.graph.size(self.shape[-1])) < 2**bits)
        below = self.graph.full(keys.shape, 0, count.dtype)
        for bit in reversed(range(bits)):
            further = (below + 2**bit).at_most(count)
            entry = self.gather(-1, further - 1)
            better = where(entry > keys if side == "right" else entry >= keys, below, further)
            below = where(count >= 2**bit, better, below)
        return below

    def check_range(self, limit: int, message: str) -> None:
        """Fails the call unless 0 <= self < limit. `{}` in the message stands for the culprit."""
        self.graph.check(self, limit, message)
