"""Builds a varying program at static bounds. The engine's pass then makes the padding neutral.

A tensor whose shape varies enters and leaves in its *dense form*: its elements lie at the start of
a buffer with room for the bounds, as they would in a buffer of their own. One that only passes to
another program with the same bounds may be *kept*: each of its axes is then padded.
"""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import tremula._engine as _engine
from tremula.core.sizes.fitting import Misfit
from tremula.core.sizes.formulas import Formula, Power, Quotient, Size
from tremula.core.sizes.varying import Node, Shape, VaryingProgram, has_formulas
from tremula.core.values import SIZE_MESSAGE, Graph, Value, concat, where

_I64, _F64 = _engine.DType.i64, _engine.DType.f64


def _matrix_axes(node: Node) -> Sequence[int]:
    return range(len(node.shape))[-2:]


def _dense_rank(shape: Shape) -> int:
    """How many leading axes the dense form merges."""
    return max(axis + 1 for axis, extent in enumerate(shape) if isinstance(extent, Formula))


class PaddedProgram:
    """Its last input has the symbols that a call brings, and its last output has all symbols."""

    def __init__(
        self,
        varying: VaryingProgram,
        bounds: Sequence[int],
        sized_hosts: Container[int] = (),
        kept_inputs: Mapping[int, Shape] = {},
        kept_outputs: Mapping[int, Shape] = {},
    ) -> None:
        """`bounds` has one for each symbol. The host functions with the numbers in `sized_hosts`
        get the symbols as a last operand. What is kept has the shape that is given for its number,
        which may split its axes. Raises Misfit."""
        self._varying, self._bounds, self._graph = varying, bounds, Graph()
        self._engine = self._graph.engine
        self._bound_of = functools.cache(lambda x: max(x.largest(bounds), 1))
        self._made: dict[int, Any] = {}  # by the node's id: one of the engine's, or a list of them
        self._scalars: dict[Size | Quotient, Value] = {}
        self._whole: dict[int, Value] = {}  # without a bound on its rows, for a loop to cut up
        self._sized_hosts, self._kept_inputs = sized_hosts, kept_inputs
        fitter, model = varying.fitter, varying.samples[-1]
        self._inputs = [
            self._graph.input(
                kind.dtype,
                self._padded(kept_inputs[k]) if k in kept_inputs else self._dense_shape(shape),
            )
            for k, (kind, shape) in enumerate(zip(model.inputs, varying.inputs))
        ]
        for variable, shape in zip(model.variables, varying.variables):
            kind = _engine.Type(variable.type.dtype, self._dense_shape(shape))
            self._engine.declare(
                _engine.Variable(variable.name, kind, variable.role, variable.is_bound)
            )
        count = sum(not x.is_computed for x in fitter.symbols)
        given = self._graph.input(_I64, [max(count, 1)])
        self._symbols = [given.narrow(0, k, 1).reshape(()) for k in range(count)]
        extents = (x for x in varying.extents if fitter.is_computed(x) or not x.is_rising)
        gaps = (self._bound_of(x) - x for x in sorted(extents, key=str))
        limits = [gap for gap in gaps if isinstance(gap, Formula)]
        # The caller sees to these, the bounds, and the fitter's conditions that it can evaluate.
        self.conditions = [x for x in limits if not fitter.is_computed(x)]
        self._unchecked = [x for x in (*fitter.conditions, *limits) if fitter.is_computed(x)]
        self._define_extents()
        self._block(varying.nodes)
        results = [
            self._to_kept(x, kept_outputs[k]) if k in kept_outputs else self._to_dense(x)
            for k, x in enumerate(varying.results)
        ]
        self.program = self._engine.finish([x.node for x in (*results, self._last_output())])

    def capacity(self, shape: Shape) -> int:
        """The elements of its dense form."""
        return math.prod(self._padded(shape))

    # Sizes.

    def _padded(self, shape: Shape) -> list[int]:
        return [self._bound_of(x) if isinstance(x, Formula) else x for x in shape]

    def _dense_shape(self, shape: Shape) -> list[int]:
        padded = self._padded(shape)
        if not has_formulas(shape):
            return padded
        return [math.prod(padded[: _dense_rank(shape)]), *padded[_dense_rank(shape) :]]

    def _scalar(self, size: Size) -> Value:
        """Equal sizes are one node, by which the engine tells that two axes agree."""
        if size not in self._scalars:
            if isinstance(size, Formula):
                terms = [self._term(*x) for x in sorted(size.terms.items(), key=str)]
                self._scalars[size] = functools.reduce(Value.__add__, terms)
            else:
                self._scalars[size] = self._graph.full((), size, _I64)
        return self._scalars[size]

    def _term(self, factors: tuple[int | Quotient, ...], times: int) -> Value:
        values = [self._symbols[x] if isinstance(x, int) else self._quotient(x) for x in factors]
        if times != 1 or not values:
            values.append(self._scalar(times))
        return functools.reduce(Value.__mul__, values)

    def _quotient(self, quotient: Quotient) -> Value:
        dividend = self._scalar(quotient.dividend)
        truncated = dividend / quotient.divisor
        return truncated - (truncated * quotient.divisor > dividend).to(_I64)

    def _all_symbols(self) -> Value:
        """Zeros stand for those that are yet to be computed."""
        rest = [self._scalar(0)] * (max(len(self._bounds), 1) - len(self._symbols))
        return concat([x.reshape([1]) for x in (*self._symbols, *rest)], 0)

    def _last_output(self) -> Value:
        return self._all_symbols()

    def _define_extents(self) -> None:
        """Those that the symbols so far give. They must come before any loop that uses them."""
        for extent in sorted(self._varying.extents, key=str):
            if max(extent.symbols) < len(self._symbols):
                self._scalar(extent)

    def _size(self, node: Node) -> None:
        count, size = self._value(node.operands[0]), node.limit
        if size != Formula.symbol(len(self._symbols)):
            (count - self._scalar(size)).check_range(1, SIZE_MESSAGE)
            return
        if self._graph.in_loop:
            raise Misfit("A size inside a loop depends on the data.")
        self._symbols.append(count)
        for condition in self._unchecked:
            if max(condition.symbols) == len(self._symbols) - 1:
                (self._scalar(condition) < 0).check_range(1, SIZE_MESSAGE)
        self._define_extents()

    # Bounded axes.

    def _value(self, node: Node) -> Value:
        return Value(self._graph, self._made[id(node)])

    def _bound(self, x: Value, shape: Shape, axes: Sequence[int] | None = None) -> Value:
        for axis in range(len(shape)) if axes is None else axes:
            if isinstance(shape[axis], Formula):
                x = x.with_node(self._engine.bound(x.node, self._scalar(shape[axis]).node, axis))
        return x

    def _unbound(self, node: Node, axes: Sequence[int] | None = None, fill: float = 0) -> Value:
        x = self._value(node)
        for axis in range(x.rank) if axes is None else axes:
            if isinstance(node.shape[axis], Formula):
                x = x.with_node(self._engine.unbound(x.node, axis, fill))
        return x

    def _regroup(self, x: Value, shape: Shape, padded: Sequence[int]) -> Value:
        lengths = [self._scalar(extent).node for extent in shape]
        return Value(self._graph, self._engine.regroup(x.node, lengths, padded))

    def _to_dense(self, node: Node) -> Value:
        x, shape = self._value(node), node.shape
        if not has_formulas(shape):
            return x
        if (rank := _dense_rank(shape)) > 1:
            merged = math.prod(shape[:rank]), *shape[rank:]
            x = self._regroup(x, merged, self._dense_shape(shape))
        return x.with_node(self._engine.unbound(x.node, 0, 0))

    def _from_dense(self, x: Value, shape: Shape) -> Value:
        if not has_formulas(shape):
            return x
        rank = _dense_rank(shape)
        x = self._bound(x, (math.prod(shape[:rank]),))
        return self._regroup(x, shape, self._padded(shape)) if rank > 1 else x

    def _to_kept(self, node: Node, shape: Shape) -> Value:
        x = self._regroup(self._value(node), shape, self._padded(shape))
        for axis, extent in enumerate(shape):
            if isinstance(extent, Formula):
                x = x.with_node(self._engine.unbound(x.node, axis, 0))
        return x

    def _input(self, node: Node) -> Value:
        given, kept = self._inputs[node.model.id], self._kept_inputs.get(node.model.id)
        if kept is None:
            return self._from_dense(given, node.shape)
        return self._regroup(self._bound(given, kept), node.shape, self._padded(node.shape))

    def _like(self, node: Node, operands: Sequence[Value], shape: Sequence[int]) -> Value:
        return Value(self._graph, self._engine.like(node.model, [x.node for x in operands], shape))

    # Nodes.

    def _block(self, nodes: Sequence[Node]) -> None:
        made, engine = self._made, self._engine
        for node in nodes:
            if node.op == "input":
                made[id(node)] = self._input(node).node
            elif node.op == "result":
                made[id(node)] = made[id(node.operands[0])][node.model.id].node
            elif node.varies or node.op == "host_call":
                engine.take_origin(node.model)
                try:
                    result = getattr(self, f"_{node.op}", self._unchanged)(node)
                except Misfit as error:
                    raise Misfit(error.message, error.location or node.model.line) from None
                made[id(node)] = result.node if isinstance(result, Value) else result
            else:
                operands = [made[id(x)] for x in node.operands]
                made[id(node)] = engine.like(node.model, operands, node.model.shape)

    def _unchanged(self, node: Node) -> Value:
        """An op whose result has its operands' axes."""
        return self._like(node, list(map(self._value, node.operands)), self._padded(node.shape))

    def _constant(self, node: Node) -> Value:
        if not isinstance(power := node.scalar, Power):
            return self._scalar(power).to(node.model.dtype)
        base = self._scalar(power.base).to(_F64)
        base = {0.5: base.map("sqrt"), 1: base, 2: base * base}[abs(power.exponent)]
        value = power.factor * base if power.exponent > 0 else power.factor / base
        return value.to(node.model.dtype)

    def _iota(self, node: Node) -> Value:
        return self._bound(self._unchanged(node), node.shape)

    _carry = _iota

    def _read(self, node: Node) -> Value:
        return self._from_dense(self._like(node, [], self._dense_shape(node.shape)), node.shape)

    def _write(self, node: Node) -> None:
        self._engine.write(node.model.id, self._to_dense(node.operands[0]).node)

    def _broadcast(self, node: Node) -> Value:
        new = [axis for axis in range(len(node.shape)) if axis not in node.model.axes]
        return self._bound(self._unchanged(node), node.shape, new)

    def _reshape(self, node: Node) -> Value:
        return self._regroup(self._value(node.operands[0]), node.shape, self._padded(node.shape))

    def _concat(self, node: Node) -> Value:
        axis = node.model.axes[0]
        joined = concat(list(map(self._value, node.operands)), axis)
        if joined.shape[axis] != (extent := self._padded(node.shape)[axis]):
            joined = joined.with_node(self._engine.unbound(joined.node, axis, 0))
            joined = joined.pad_axis(axis, 0, extent)
        elif not isinstance(node.shape[axis], Formula):
            return joined
        return self._bound(joined, node.shape, [axis])

    def _argsort(self, node: Node) -> Value:
        source, axis = node.operands[0], node.model.axes[0]
        if node.shape == source.shape:
            return self._unchanged(node)
        x, padded = self._value(source), self._padded(node.shape)
        order = self._like(node, [x], x.with_extent(axis, min(padded[axis], x.shape[axis])))
        if order.shape == x.shape and isinstance(source.shape[axis], Formula):
            order = order.with_node(self._engine.unbound(order.node, axis, 0))
        return self._bound(order.pad_axis(axis, 0, padded[axis]), node.shape, [axis])

    def _triangle(self, node: Node) -> Value:
        """The padding is the identity's, so its unknowns do not touch the others."""
        x = self._unbound(node, _matrix_axes(node))
        if not has_formulas(node.shape[-2:]):
            return x
        rows, columns = (self._graph.positions(x.shape[-2:], axis) for axis in (0, 1))
        is_one = rows.eq(columns) & (rows >= self._scalar(node.shape[-1]))
        return where(self._bound(is_one.broadcast_to(x.shape), node.shape[:-2]), 1, x)

    def _cholesky(self, node: Node) -> Value:
        factor = self._triangle(node.operands[0]).cholesky()
        return self._bound(factor, node.shape, _matrix_axes(node))

    def _solve_triangular(self, node: Node) -> Value:
        a, b, rows = *node.operands, node.model.axes
        x = self._like(node, [self._triangle(a), self._unbound(b, rows)], self._padded(node.shape))
        return self._bound(x, node.shape, rows)

    def _check(self, node: Node) -> None:
        x = self._value(node.operands[0])
        if isinstance(node.limit, Formula):
            x = x.to(_I64)
            limit = self._filled(self._scalar(node.limit), node.operands[0].shape)
            x = ((x < 0) | (x >= limit)).to(_I64)
        self._engine.like(node.model, [x.node], [], 1 if isinstance(node.limit, Formula) else None)

    def _filled(self, scalar: Value, shape: Shape) -> Value:
        return self._bound(scalar.broadcast_to(self._padded(shape)), shape)

    def _spread(self, vector: Value, axis: int, shape: Shape) -> Value:
        """Along one axis of that shape, on which it is bounded already."""
        spread = Value(
            self._graph, self._engine.broadcast(vector.node, self._padded(shape), [axis])
        )
        return self._bound(spread, shape, [a for a in range(len(shape)) if a != axis])

    def _positions(self, extent: Size) -> Value:
        return self._graph.arange(self._padded((extent,))[0])

    def _slice(self, node: Node) -> Value:
        x, shape = self._value(node.operands[0]), list(node.operands[0].shape)
        for axis, (count, first, step) in enumerate(zip(node.shape, node.offsets, node.steps)):
            if (first, step, count) != (0, 1, shape[axis]):
                is_bounded, shape[axis] = isinstance(shape[axis], Formula), count
                x = self._slice_axis(x, tuple(shape), axis, first, step, is_bounded)
        return x

    def _slice_axis(
        self, x: Value, shape: Shape, axis: int, first: Size, step: Size, is_bounded: bool
    ) -> Value:
        count = self._padded(shape)[axis]
        if isinstance(first, int) and isinstance(step, int) and first + (count - 1) * step >= 0:
            if is_bounded:
                x = x.with_node(self._engine.unbound(x.node, axis, 0))
            if (reach := max(first, first + (count - 1) * step) + 1) > x.shape[axis]:
                x = x.pad_axis(axis, 0, reach)
            return self._bound(x.narrow(axis, first, count, step), shape, [axis])
        indices = self._positions(shape[axis]) * self._scalar(step) + self._scalar(first)
        return x.gather(axis, self._spread(self._bound(indices, (shape[axis],)), axis, shape))

    def _pad(self, node: Node) -> Value:
        source = node.operands[0]
        return self._placed(self._value(source), source.shape, node, node.model.scalars[-1])

    def _placed(self, x: Value, part: Shape, node: Node, fill: float) -> Value:
        """At the node's offsets and steps, in its shape."""
        shape = list(part)
        for axis, (extent, first, step) in enumerate(zip(node.shape, node.offsets, node.steps)):
            if (first, step, extent) == (0, 1, part[axis]):
                continue
            shape[axis] = extent
            if isinstance(first, int) and isinstance(step, int):
                if isinstance(part[axis], Formula):
                    x = x.with_node(self._engine.unbound(x.node, axis, fill))
                x = x.pad_axis(axis, first, self._padded((extent,))[0], step, fill)
                x = self._bound(x, tuple(shape), [axis])
                continue
            distance = self._positions(extent) - self._scalar(first)
            indices = distance / self._scalar(step)
            is_hit = (indices * self._scalar(step)).eq(distance)
            is_hit &= (distance >= 0) & (indices < self._scalar(part[axis]))
            indices, is_hit = (
                self._spread(self._bound(vector, (extent,)), axis, tuple(shape))
                for vector in (indices, is_hit)
            )
            elsewhere = self._filled(self._graph.full((), fill, x.dtype), tuple(shape))
            x = where(is_hit, x.gather(axis, indices), elsewhere)
        return x

    def _update(self, node: Node) -> Value:
        whole, part = node.operands
        changed = [a for a, n in enumerate(part.shape) if n != node.shape[a] or node.steps[a] != 1]
        sizes = (*node.offsets, *node.steps, *(x.shape[a] for x in (whole, part) for a in changed))
        if not has_formulas(sizes):
            return self._unchanged(node)
        marks = self._filled(self._graph.full((), True, _engine.DType.bool), part.shape)
        is_new, new = (self._placed(x, part.shape, node, 0) for x in (marks, self._value(part)))
        return where(is_new, new, self._value(whole))

    def _window(self, node: Node) -> Value:
        model, padded = node.model, self._padded(node.shape)
        axis = model.axes[0]
        x = self._unbound(node.operands[0], [axis])
        reach = (padded[axis] - 1) * model.stride + (padded[-1] - 1) * model.dilation + 1
        if reach > x.shape[axis]:
            x = x.pad_axis(axis, 0, reach)
        return self._bound(self._like(node, [x], padded), node.shape, [axis, len(padded) - 1])

    def _contract(self, node: Node) -> Value:
        """A window sees zeros past the end of its axis, as it would at the exact size."""
        subscripts = node.model.subscripts
        every = [s for tensor in subscripts for s in tensor]
        sliding = {label for s in every if s.tap >= 0 for label in (s.label, s.tap)}
        looked_up = {s.label for s in every if s.indices}
        axes = []
        for tensor, x in zip(subscripts, (*node.operands[:2], node)):
            axes.append([a for a, s in enumerate(tensor) if s.label in sliding])
            if has_formulas(tuple(n for s, n in zip(tensor, x.shape) if s.label in looked_up)):
                raise Misfit("The size of a sparse product's pattern varies.")
        factors = [self._unbound(x, own) for x, own in zip(node.operands[:2], axes)]
        operands = [*factors, *map(self._value, node.operands[2:])]
        result = self._like(node, operands, self._padded(node.shape))
        return self._bound(result, node.shape, axes[2])

    def _host_call(self, node: Node) -> list[Value]:
        model = node.model
        operands = [self._to_dense(x) for x in node.operands]
        shapes = node.host_shapes or [tuple(kind.shape) for kind in model.result_types]
        if model.id in self._sized_hosts:
            operands.append(self._all_symbols())
        types = [
            _engine.Type(kind.dtype, self._dense_shape(shape))
            for kind, shape in zip(model.result_types, shapes)
        ]
        results = self._graph.host_call(model.id, model.message, [x.node for x in operands], types)
        return [self._from_dense(Value(self._graph, x), shape) for x, shape in zip(results, shapes)]

    # Loops. All that crosses their edge does so without bounds.

    def _loop(self, node: Node) -> list[Value]:
        limit, yields = self._padded((node.limit,))[0], node.model.yields
        inside = set(map(id, node.body))
        for inner in node.body:
            if inner.op == "piece" and id(inner.operands[0]) not in inside:
                self._whole[id(inner.operands[0])] = self._unbound(inner.operands[0], [0])
        initial = [self._unbound(x).node for x in node.operands]
        made = self._engine.loop_like(node.model, initial, limit, lambda: self._iteration(node))
        results = []
        for result, kind, yielded in zip(made, yields, node.results):
            shape = yielded.shape
            if kind == _engine.Yield.Stack:
                if isinstance(shape[0], Formula):
                    raise Misfit("A loop stacks rows whose number varies.")
                shape = (shape[0] * node.limit, *shape[1:])
            results.append(self._bound(Value(self._graph, result), shape))
        return results

    def _iteration(self, node: Node) -> list[_engine.Node]:
        outer = dict(self._scalars)
        self._block(node.body)
        results = [self._unbound(x) for x in node.results]
        if isinstance(node.limit, Formula):
            results = self._only_real_iterations(node, results)
        self._scalars = outer
        return [x.node for x in results]

    def _only_real_iterations(self, node: Node, results: list[Value]) -> list[Value]:
        carries = {x.model.id: x for x in node.body if x.op == "carry"}
        counter = next((x for x in node.body if x.op == "counter"), None)
        kinds = {*node.model.yields} - {_engine.Yield.Carry, _engine.Yield.Stack}
        has_effects = any(x.op in ("host_call", "write", "loop") for x in node.body)
        if counter is None or kinds or has_effects or len(carries) < len(node.operands):
            raise Misfit("The number of a loop's iterations varies.")
        is_real = self._value(counter) < self._scalar(node.limit)
        for k, carry in carries.items():
            results[k] = where(is_real, results[k], self._unbound(carry))
        return results

    def _counter(self, node: Node) -> Value:
        limit = self._padded((node.limit,))[0]
        return Value(self._graph, self._engine.like(node.model, [], [], limit))

    def _piece(self, node: Node) -> Value:
        whole, counter = node.operands
        if isinstance(node.shape[0], Formula):
            raise Misfit("A loop cuts a varying axis into equal parts.")
        rows = self._whole.get(id(whole)) or self._unbound(whole, [0])
        return rows.piece(self._value(counter))
