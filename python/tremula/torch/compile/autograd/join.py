"""Gives the tensors that outlive a compiled call their histories."""

from collections.abc import Sequence
from typing import Any

import torch

from tremula.core.function import Function
from tremula.torch import private
from tremula.torch.compile.autograd.compiled_node import CompiledStretch, Passes, placeholder
from tremula.torch.compile.autograd.graph import Graph, Link, OperatorCall, Restride, Stretch
from tremula.torch.compile.outputs import Outputs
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

    def __init__(self, link: Link) -> None:
        self.inputs, self.outputs, self._maker = link.inputs, link.outputs, link.maker

    def __call__(self, _: list[Any], inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if isinstance(self._maker, Restride):
            return [self._maker.of(inputs[0])]
        assert isinstance(self._maker, OperatorCall)
        name, args, kwargs, *_ = self._maker
        result = operator_named(name)(inputs[0], *args[1:], **dict(kwargs))
        return [result] if isinstance(result, torch.Tensor) else result


class Join:
    def __init__(self, function: Function[Program], graph: Graph, outputs: Outputs) -> None:
        """Adds what the backward passes need to the forward program's `outputs`."""
        self._graph, self._passes = graph, Passes()
        self._steps = [
            CompiledStretch(function, graph, step, outputs, self._passes)
            if isinstance(step, Stretch)
            else _RealView(step)
            for step in graph.steps
        ]
        self._stretches = [step for step in self._steps if isinstance(step, CompiledStretch)]

    @property
    def programs(self) -> list[Program]:
        return [program for stretch in self._stretches for program in stretch.backward.programs]

    @property
    def obstacle(self) -> Obstacle | None:
        """Rebuilding PyTorch's nodes costs more than the plain forward pass that makes them."""
        passes = self._passes
        limit = max(_FEWEST_SLOW_PASSES * len(self._stretches), passes.compiled // 2)
        return passes.failure or (_USUALLY_IN_PYTORCH if passes.in_pytorch > limit else None)

    def __call__(self, objects: list[Any], tensors: list[Any]) -> None:
        """Fills in the new `tensors` that are the graph's results."""
        graph = self._graph
        for place in graph.switched_on:
            objects[place].requires_grad_()
        edges = {edge: objects[place] for edge, place in graph.held}
        for edge, place in graph.new_ends:
            edges[edge] = tensors[place]
        for edge, layout, failure in graph.placeholders:
            leaf = placeholder(layout).requires_grad_()
            edges[edge] = private.failing_in_backward(leaf, failure) if failure else leaf
        for step in self._steps:
            edges.update(zip(step.outputs, step(objects, [edges[edge] for edge in step.inputs])))
        for place, edge in graph.results:
            tensors[place] = edges[edge]
