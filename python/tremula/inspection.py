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
    eager_calls: int = 0
    """How many calls of a `tremula.compile` function ran in PyTorch."""


# Each gives the executor behind another package's object, or None.
executor_finders: list[Callable[[Any], Any]] = []


def executor_behind(given: Any, caller: str) -> Any:
    inner = getattr(given, "__func__", None), getattr(given, "_compiled_call_impl", None)
    for executor in given, *inner, *(find(given) for find in executor_finders):
        if hasattr(type(executor), "_inspect"):
            return executor
    raise TypeError(
        f"tremula.{caller} takes the result of tremula.compile, poptorch.trainingModel, "
        "poptorch.inferenceModel or "
        f"ipu_compiler.compile, or an IPUStrategy that has run, not a {type(given).__name__}."
    )


def inspect(executor: Any) -> Inspection:
    """Reports on a compiled function, PopTorch executor or TensorFlow region."""
    return executor_behind(executor, "inspect")._inspect()
