"""`torch.compile(backend="tremula")`, which PyTorch finds through its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula.errors import located, user_line
from tremula.inspection import Inspection
from tremula.log import logger
from tremula.torch import private
from tremula.torch.compile.function import CompiledFunction
from tremula.torch.compile.graphs import PlainGraph


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **_: Any
) -> Callable[..., Any]:
    """Dynamo has dealt with Python's effects, and what is left compiles like any other function.

    So a graph with symbolic sizes gets programs for the exact ones while those are few, and shared
    programs once they keep changing. Its floats are constants until they change.
    """
    _hide_backward_passes()
    plain = PlainGraph(graph)
    if plain.operators:
        return UncompiledGraph(plain)
    return CompiledGraph(plain)


def _hide_backward_passes() -> None:
    """Dynamo is still watching when a step calls `backward()`, and would trace Tremula's own."""
    for kind in torch.autograd.Function.__subclasses__():
        if kind.__module__.startswith("tremula."):
            private.hide_from_dynamo(kind.backward)


class CompiledGraph(CompiledFunction):
    def __init__(self, graph: PlainGraph) -> None:
        # It is recorded on views of its parameters, which would take such changes in their place.
        super().__init__(graph.function, strict=False, is_graph=not graph.rebinds_inputs)
        self._operands = graph.operands

    def __call__(self, /, *args: Any) -> Any:  # type: ignore[override]
        return super().__call__(*(self._operands.of(args) if self._operands else args))


class UncompiledGraph:
    """Runs in PyTorch, since it has an operator such as `cond`, whose work cannot be recorded."""

    def __init__(self, graph: PlainGraph) -> None:
        self._function, self._operator = graph.function, graph.operators[0]
        self._operands, self._calls = graph.operands, 0

    def __call__(self, *args: Any) -> Any:
        if self._calls == 0:
            message = (
                f"A graph runs in PyTorch, uncompiled. It has the higher-order operator "
                f"{self._operator}. To compile the rest, call that in a function under "
                "torch.compiler.disable."
            )
            logger.warning(located(message, user_line()))
        self._calls += 1
        return self._function(*(self._operands.of(args) if self._operands else args))

    def _inspect(self) -> Inspection:
        return Inspection([], compilations=0, kernels=0, memory_bytes=0, eager_calls=self._calls)
