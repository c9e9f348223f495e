"""Varying programs for a front end that makes the exact program at each size that it meets.

That program is compared with the formulas, so nothing rests on the samples. It also has the
constants and the messages of its sizes, so those need no formulas.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tremula._engine as _engine
from tremula.core.sizes.fitting import Fitter, all_hold
from tremula.core.sizes.formulas import Formula, Size, value_at
from tremula.core.sizes.padding import PaddedProgram
from tremula.core.sizes.varying import Node, Shape, VaryingProgram, first_difference
from tremula.core.values import Value, where
from tremula.errors import Error

_FAILURE = re.compile(r"Check (\d+) failed for (.*)")


class Instance(NamedTuple):
    """All that an exact program has beyond its template."""

    symbols: tuple[int, ...]
    constants: list[float]
    checks: list[tuple[str, str]]  # each one's message and line

    def explained(self, failure: Error) -> Error:
        """As the exact program would have failed."""
        if not (found := _FAILURE.fullmatch(failure.message)):
            return failure
        message, line = self.checks[int(found[1])]
        return Error(message.replace("{}", found[2], 1), line or None)


def _walk(models: Sequence[_engine.AlignedNode]) -> Iterator[_engine.AlignedNode]:
    for model in models:
        yield model
        if model.op == "loop":
            yield from _walk(model.body)


class Template(VaryingProgram):
    """Each of its symbols is an extent of an input."""

    def __init__(self, samples: Sequence[_engine.Program]) -> None:
        """Raises Misfit."""
        # These have numbers, by which an instance has them. Equal constants get one.
        self.constants: dict[int, int] = {}
        self.checks: dict[int, int] = {}
        self._series: dict[tuple[_engine.DType, str], int] = {}
        fitter = Fitter(least_extent=1)  # where PyTorch treats 1 specially, the programs differ
        series = {
            (place, axis): extents
            for place, kinds in enumerate(zip(*(x.inputs for x in samples)))
            for axis, extents in enumerate(zip(*(kind.shape for kind in kinds)))
        }
        self.axes: list[tuple[int, int]] = []  # for each symbol: an input, and its axis
        for at in sorted(series, key=lambda at: sum(series[at])):  # the rest may be multiples
            if fitter.find(series[at]) is None:
                fitter.add_symbol(series[at], is_computed=False)
                self.axes.append(at)
        super().__init__(samples, fitter)

    def __len__(self) -> int:
        return len(self._nodes)

    def _block(self, models: list[_engine.AlignedNode]) -> list[Node]:
        """A check of a size is like any other, since the exact program has made that choice."""
        return list(map(self._node, models))

    def _node(self, model: _engine.AlignedNode) -> Node:
        node = super()._node(model)
        if node.op == "check":
            self.checks[model.number] = len(self.checks)
            node.varies, node.limit = True, self.fitter.fit(model.limits)
            if isinstance(node.limit, Formula):
                self.fitter.require(1, node.limit)  # so that zero is never the culprit
        return node

    def _fit(self, node: Node) -> None:
        if node.op != "constant":
            return super()._fit(node)
        key = node.model.dtype, repr(node.model.scalars)
        self.constants[node.model.number] = self._series.setdefault(key, len(self._series))

    def instance(self, program: _engine.Program) -> Instance | None:
        """None unless `program` is what the formulas give at its sizes."""
        sample = self.samples[-1]
        if len(program.inputs) != len(self.inputs) or len(program.variables) != len(self.variables):
            return None
        kinds = [*program.inputs, *(x.type for x in program.variables)]
        shapes = [*self.inputs, *self.variables]
        if any(len(kind.shape) != len(shape) for kind, shape in zip(kinds, shapes)):
            return None
        symbols = tuple(kinds[place].shape[axis] for place, axis in self.axes)
        if any(kind.shape != sizes_at(shape, symbols) for kind, shape in zip(kinds, shapes)):
            return None
        if not all_hold(self.fitter.conditions, symbols):
            return None
        if first_difference(sample, program) is not None:
            return None
        constants: dict[int, float] = {}
        checks = []
        for exact in _walk(_engine.align([sample, program])[0]):
            node = self._nodes[exact.number]
            if exact.number in self.constants:
                value = exact.scalars[-1]
                if repr(constants.setdefault(self.constants[exact.number], value)) != repr(value):
                    return None
            elif not _agrees(node, exact, symbols):
                return None
            if node.op == "check":
                checks.append((exact.message, exact.line))
        return Instance(symbols, list(constants.values()), checks)


def sizes_at(shape: Shape, symbols: Sequence[int]) -> list[int]:
    return [value_at(size, symbols) for size in shape]


def _agrees(node: Node, exact: _engine.AlignedNode, symbols: Sequence[int]) -> bool:
    """`exact` has the last sample's node, and then the one in question."""
    if not node.varies:
        return not exact.varies
    sizes: list[Size] = [*node.shape, *node.offsets, *node.steps, node.limit]
    series = [*exact.extents, *exact.offsets, *exact.steps, exact.limits]
    for number, shape in enumerate(node.host_shapes):
        sizes += shape
        series += exact.result_extents(number)
    return sizes_at(tuple(sizes), symbols) == [x[-1] for x in series]


class PaddedTemplate(PaddedProgram):
    """Its last inputs are an instance's symbols, and then each of its constants."""

    def __init__(self, template: Template, bounds: Sequence[int]) -> None:
        """Raises Misfit."""
        self._template, self.bounds = template, bounds
        self._constants: dict[int, Value] = {}
        super().__init__(template, bounds)
        # No symbol is computed, so none is an output.
        self.program = self._engine.finish([self._to_dense(x).node for x in template.results])

    def _constant(self, node: Node) -> Value:
        number = self._template.constants[node.model.number]
        if number not in self._constants:
            self._constants[number] = self._graph.input(node.model.dtype, ())
        return self._constants[number]

    def _check(self, node: Node) -> None:
        x, limit = self._value(node.operands[0]), node.limit
        if isinstance(limit, Formula):
            x = x.to(_engine.DType.i64)
            is_wrong = (x < 0) | (x >= self._filled(self._scalar(limit), node.operands[0].shape))
            x, limit = where(is_wrong, x, 0), 1
        x.check_range(limit, f"Check {self._template.checks[node.model.number]} failed for {{}}")
