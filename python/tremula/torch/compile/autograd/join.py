"""Gives the tensors that outlive a compiled call their histories."""

from collections.abc import Sequence
from typing import Any

import torch

from tremula.core.function import Function
from tremula.core.sizes.fitting import Misfit
from tremula.core.sizes.patterns import Pattern
from tremula.torch import private
from tremula.torch.compile.autograd.backward import Backward
from tremula.torch.compile.autograd.compiled_node import CompiledStretch, Passes
from tremula.torch.compile.autograd.graph import Graph, Link, OperatorCall, Restride, Slot
from tremula.torch.compile.autograd.saving import Blank, Fit, Layouts, Sizes
from tremula.torch.compile.forward import Forward
from tremula.torch.compile.outputs import form_of
from tremula.torch.compile.program import Program
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.tape.entries import operator_named

_FEWEST_SLOW_PASSES = 3  # for each stretch, before they count as the caller's habit
_USUALLY_IN_PYTORCH = Obstacle(
    Kind.AUTOGRAD,
    "Its result is usually differentiated twice, in batches or under a mode.",
    "Compile the function that calls backward() instead.",
    "",
)


class _RealView:
    """PyTorch's own operator makes it, so that autograd follows a write to it or to its base."""

    def __init__(self, samples: Sequence[Link], fit: Fit) -> None:
        self.inputs, self.outputs = samples[-1].inputs, samples[-1].outputs
        self._maker = Pattern([_without_buffers(x.maker) for x in samples], fit)

    def __call__(
        self, _: list[Any], inputs: list[torch.Tensor], sizes: Sizes
    ) -> Sequence[torch.Tensor]:
        maker = self._maker.at(sizes.symbols)
        if isinstance(maker, Restride):
            return [maker.of(inputs[0])]
        result = operator_named(maker.name)(inputs[0], *maker.args, **dict(maker.kwargs))
        return [result] if isinstance(result, torch.Tensor) else result


def _without_buffers(maker: Any) -> Restride | OperatorCall:
    if isinstance(maker, Restride):
        return maker._replace(base=Slot(form_of(maker.base.view)))
    return OperatorCall(maker.name, maker.args[1:], maker.kwargs)


def _outline(graph: Graph) -> tuple[Any, ...]:
    """What is the same at all sizes, apart from the stretches' insides."""
    steps = [(x.inputs, x.outputs) if isinstance(x, Link) else None for x in graph.steps]
    placeholders = [(x.edge, x.failure) for x in graph.placeholders]
    ends = graph.held, graph.new_ends, graph.results, graph.failures, graph.switched_on
    return steps, placeholders, ends


class FittedGraph:
    """A graph for all sizes that fit its samples. One with fixed sizes has a single sample."""

    def __init__(self, samples: Sequence[Forward], fit: Fit = lambda _: None) -> None:
        """Raises Misfit."""
        graphs = [x.outcome.backward for x in samples if x.outcome.backward]
        self.graph = graphs[-1]
        if [*map(_outline, graphs)] != [_outline(self.graph)] * len(samples):
            raise Misfit("Its backward pass at one size is not the same as at another.")
        ends = [[Blank(x.layout.shape, x.layout.dtype) for x in g.placeholders] for g in graphs]
        self.placeholders = Pattern(ends, fit)
        self.stretches = [Layouts(row, fit) for row in zip(*(x.savings for x in samples))]
        links = ([x for x in graph.steps if isinstance(x, Link)] for graph in graphs)
        self.views = [_RealView(row, fit) for row in zip(*links)]


class Join:
    def __init__(
        self, function: Function[Program], fitted: FittedGraph, backwards: Sequence[Backward]
    ) -> None:
        """There is one of the `backwards` for each stretch."""
        self._graph, self._placeholders, self._passes = fitted.graph, fitted.placeholders, Passes()
        self._stretches = [
            CompiledStretch(function, self._graph, x, self._passes) for x in backwards
        ]
        views, stretches = iter(fitted.views), iter(self._stretches)
        self._steps: list[_RealView | CompiledStretch] = [
            next(views) if isinstance(x, Link) else next(stretches) for x in self._graph.steps
        ]

    @staticmethod
    def exact(function: Function[Program], forward: Forward) -> "Join":
        fitted = FittedGraph([forward])
        return Join(function, fitted, [Backward(function, x) for x in fitted.stretches])

    @property
    def programs(self) -> list[Program]:
        return [program for stretch in self._stretches for program in stretch.backward.programs]

    @property
    def obstacle(self) -> Obstacle | None:
        """Rebuilding PyTorch's nodes costs more than the plain forward pass that makes them."""
        passes = self._passes
        limit = max(_FEWEST_SLOW_PASSES * len(self._stretches), passes.compiled // 2)
        return passes.failure or (_USUALLY_IN_PYTORCH if passes.in_pytorch > limit else None)

    def __call__(
        self,
        objects: list[Any],
        tensors: list[Any],
        symbols: Sequence[int],
        bounds: tuple[int, ...],
    ) -> None:
        """Fills in the new `tensors` that are the graph's results."""
        graph, sizes = self._graph, Sizes(symbols, bounds)
        for place in graph.switched_on:
            objects[place].requires_grad_()
        edges = {edge: objects[place] for edge, place in graph.held}
        for edge, place in graph.new_ends:
            edges[edge] = tensors[place]
        for (edge, _, failure), make in zip(graph.placeholders, self._placeholders.at(symbols)):
            leaf = make(objects).requires_grad_()
            edges[edge] = private.failing_in_backward(leaf, failure) if failure else leaf
        for step in self._steps:
            made = step(objects, [edges[edge] for edge in step.inputs], sizes)
            edges.update(zip(step.outputs, made))
        for place, edge in graph.results:
            tensors[place] = edges[edge]
