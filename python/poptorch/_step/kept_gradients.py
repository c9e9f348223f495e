"""The update of a program whose optimizer steps on the host: it only keeps the gradients."""

from typing import Any

import torch

from tremula.core.store import Role
from tremula.torch.dtypes import TorchGraph, arithmetic_dtype, real_form
from tremula.torch.state.variables import Variables

_ARE_NEW = "gradients/are new"  # automatic loss scaling skips an update that overflows


def _variable(weight: str) -> str:
    return f"gradients/of {weight}"


class KeptGradients:
    """It stands in for a `TracedUpdate`, so the engine still sums, unscales and clips them."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        """`weights` have gradients, in this order."""
        self._is_complex = {name: weight.is_complex() for name, weight in weights.items()}
        graph = TorchGraph()
        for name, weight in weights.items():
            dtype, shape = real_form(arithmetic_dtype(weight.dtype), weight.shape)
            variable = graph.declare(_variable(name), dtype, shape)
            graph.engine.write(variable, graph.input(dtype, shape).node)
        flag = graph.declare(_ARE_NEW, torch.float32)
        graph.engine.write(flag, graph.full((), 1, torch.float32).node)
        self.program = graph.engine.finish([])

    def settings(self, _: Any) -> dict[str, torch.Tensor]:
        return {}

    def take(self, variables: Variables) -> dict[str, torch.Tensor] | None:
        """Those of the last run, or None if its update was skipped."""
        if not variables.read(_ARE_NEW):
            return None
        variables.write(_ARE_NEW, torch.zeros((), device="cpu"), Role.other)
        gradients = {name: variables.read(_variable(name)) for name in self._is_complex}
        return {
            name: torch.view_as_complex(x) if self._is_complex[name] else x
            for name, x in gradients.items()
        }
