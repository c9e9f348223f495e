"""Which inputs each output of a resampling reads along one axis, as arithmetic on the sizes.

Where those are fixed, a program's prologue works the tables out once.
"""

import abc
from typing import NamedTuple

import numpy as np
import torch

from tremula.core.values import Graph, Value, where

_TINY = 1e-9  # a weight that only rounding has made


class Reach(NamedTuple):
    first: Value
    last: Value
    most: Value | None  # a scalar bound on their number. None stands for one, of weight one


class Rule(abc.ABC):
    """`i` are outputs and `j` inputs. `step` goes from one output to the next, in inputs."""

    copies_equal_extents = True

    def __init__(self, graph: Graph, inputs: int, outputs: int, scale: float | None = None) -> None:
        self.inputs, self.outputs = graph.size(inputs), graph.size(outputs)
        graph.assume((self.inputs > 0) & (self.outputs > 0))
        self.step = _real(self.inputs) / _real(self.outputs)
        if scale:
            self.step = graph.full((), 1 / scale, torch.float64)
            if int(inputs * scale) == outputs:  # as many extents may give
                graph.assume_size(_floor(_real(self.inputs) * scale), outputs)

    @abc.abstractmethod
    def inputs_of(self, i: Value) -> Reach: ...

    @abc.abstractmethod
    def outputs_of(self, j: Value) -> Reach: ...

    def weight(self, i: Value, j: Value) -> Value | None:
        """Of an input in an output that reads it. None stands for one."""
        return None


def at_most(count: Value) -> int:
    """The present value of a scalar that follows from sizes, which it must never exceed."""
    count.node.evaluate_into(present := np.zeros((), np.int64))
    count.graph.assume(count <= int(present))
    return int(present)


def widest_share(graph: Graph, whole: int, parts: int) -> Value:
    """A bound on the elements that one of so many equal parts touches."""
    share = graph.size(whole) / parts
    if whole % parts or graph.is_sample:
        return share + 2
    graph.assume((share * parts).eq(whole))
    return share


def _real(x: Value) -> Value:
    return x.to(torch.float64)


def _floor(x: Value) -> Value:
    return x.map("floor").to(torch.int64)


def _ceil(x: Value) -> Value:
    return x.map("ceil").to(torch.int64)


class Average(Rule):
    def __init__(self, graph: Graph, inputs: int, outputs: int) -> None:
        super().__init__(graph, inputs, outputs)
        self._extents = inputs, outputs

    @staticmethod
    def _overlapping(part: Value, parts: Value, others: Value) -> tuple[Value, Value]:
        return part * others / parts, ((part + 1) * others - 1) / parts

    def inputs_of(self, i: Value) -> Reach:
        first, last = self._overlapping(i, self.outputs, self.inputs)
        return Reach(first, last, widest_share(i.graph, *self._extents))

    def outputs_of(self, j: Value) -> Reach:
        (inputs, outputs), graph = self._extents, j.graph
        first, last = self._overlapping(j, self.inputs, self.outputs)
        if inputs % outputs or graph.is_sample:
            return Reach(first, last, widest_share(graph, outputs, inputs))
        graph.assume((self.inputs / self.outputs * self.outputs).eq(self.inputs))
        return Reach(first, last, graph.size(1))

    def weight(self, i: Value, j: Value) -> Value:
        first, last = self._overlapping(i, self.outputs, self.inputs)
        return 1 / _real(last - first + 1)


class Nearest(Rule):
    """It rounds as PyTorch's kernels do, whose gradients work in float32 whatever the type."""

    def __init__(
        self,
        graph: Graph,
        inputs: int,
        outputs: int,
        scale: float | None,
        is_exact: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(graph, inputs, outputs, scale)
        self.copies_equal_extents = scale in (None, 1)
        self._centre, self._dtype = is_exact / 2, dtype
        self._step = self.step.to(torch.float32)

    def _unlimited(self, i: Value) -> Value:
        return _floor((i.to(torch.float32) + self._centre) * self._step)

    def inputs_of(self, i: Value) -> Reach:
        place = (_real(i) + self._centre) * _real(self.step.to(self._dtype)) - self._centre
        j = _floor((place.to(self._dtype) + self._centre).to(torch.float32))
        j = j.at_most(self.inputs - 1)
        return Reach(j, j, None)

    def _first_from(self, j: Value) -> Value:
        """The first output that reads input `j` or a later one."""
        first = (_ceil(_real(j) / _real(self._step) - self._centre) - 1).at_least(0)
        for _ in range(2):
            first += (self._unlimited(first) < j).to(torch.int64)
        return where(j < self.inputs, first.at_most(self.outputs), self.outputs)

    def outputs_of(self, j: Value) -> Reach:
        period, outputs = 1 / _real(self._step), _real(self.outputs)
        # Rounding moves no boundary at a whole period, unless the step was rounded down.
        is_whole = (period.map("ceil") - period < period * 2.0**-23) & (outputs < 2**21)
        most = _ceil(period + where(is_whole, 0, outputs * 2.0**-22))
        return Reach(self._first_from(j), self._first_from(j + 1) - 1, most)


class Linear(Rule):
    def __init__(
        self, graph: Graph, inputs: int, outputs: int, scale: float | None, aligns: bool
    ) -> None:
        super().__init__(graph, inputs, outputs, scale)
        self._aligns, self._start = aligns, self.step / 2 - 0.5
        if aligns:
            self.step = where(self.outputs > 1, _real(self.inputs - 1) / _real(self.outputs - 1), 0)
            self._start = graph.real_size(0)

    def _place(self, i: Value) -> Value:
        return (_real(i) * self.step + self._start).at_least(0).at_most(_real(self.inputs - 1))

    def inputs_of(self, i: Value) -> Reach:
        place = self._place(i)
        return Reach(_floor(place + _TINY), _ceil(place - _TINY), i.graph.size(2))

    def outputs_of(self, j: Value) -> Reach:
        outputs = _real(self.outputs)
        period = (1 / self.step).at_most(outputs)
        low, high = ((_real(j) - self._start + side) * period for side in (_TINY - 1, 1 - _TINY))
        first = where(j > 0, _ceil(low), 0).at_least(0)
        last = where(j < self.inputs - 1, _floor(high), self.outputs).at_most(self.outputs - 1)
        most = _ceil(period * (2 - _TINY)).at_most(self.outputs)
        if self._aligns:  # a little more than four periods never hold five outputs here
            most = where(self.outputs.eq(self.inputs * 2), 4, most)
        return Reach(first, last, most)

    def weight(self, i: Value, j: Value) -> Value:
        return (1 - (self._place(i) - _real(j)).map("abs")).at_least(0)
