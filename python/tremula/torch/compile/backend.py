"""`torch.compile(backend="tremula")`, which PyTorch finds through its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula.torch.compile.function import CompiledFunction


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **_: Any
) -> Callable[..., Any]:
    """Dynamo has dealt with Python's effects, and what is left compiles like any other function.

    Sizes that Dynamo made symbolic arrive as numbers, so each that recurs gets its own program.
    """
    return CompiledFunction(graph.forward, strict=False, is_graph=True)
