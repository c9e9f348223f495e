"""What became of a model."""

from collections.abc import Callable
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
    """The arena that the programs share, plus any copy of weights, buffers and optimizer state."""


# Each gives the executor behind another package's object, or None.
executor_finders: list[Callable[[Any], Any]] = []


def executor_behind(given: Any, caller: str) -> Any:
    for executor in given, *(find(given) for find in executor_finders):
        if hasattr(type(executor), "_inspect"):
            return executor
    raise TypeError(
        f"tremula.{caller} takes the result of poptorch.trainingModel, poptorch.inferenceModel or "
        f"ipu_compiler.compile, or an IPUStrategy that has run, not a {type(given).__name__}."
    )


def inspect(executor: Any) -> Inspection:
    """Reports on a PopTorch executor, a compiled TensorFlow region, or an IPUStrategy's last."""
    return executor_behind(executor, "inspect")._inspect()
