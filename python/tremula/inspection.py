"""What became of a model."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Inspection:
    fallback_ops: list[str]
    """The operators that run in PyTorch because the engine has no lowering for them."""
    compilations: int
    """How many programs were compiled: one for each input signature and optimizer structure."""
    kernels: int
    """How many different kernels the program last used has."""
    memory_bytes: int
    """Its arena, plus the weights, buffers and optimizer state."""


def inspect(executor: Any) -> Inspection:
    """Reports on the result of `poptorch.trainingModel` or `poptorch.inferenceModel`."""
    if not hasattr(type(executor), "_inspect"):
        raise TypeError(
            "tremula.inspect takes the result of poptorch.trainingModel or "
            f"poptorch.inferenceModel, not a {type(executor).__name__}."
        )
    return executor._inspect()
