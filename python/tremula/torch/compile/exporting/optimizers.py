"""RAdam and ASGD branch on their count of steps in Python, which one program cannot follow."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tremula.torch import private


def _branch_free(update: Callable[..., None]) -> Callable[..., None]:
    def branch_free_update(*args: Any, **options: Any) -> None:
        *tensors, steps = args
        # The plain form counts in Python's floats. In float32, RAdam's test can fall the other way.
        wide = [step.to(torch.float64, copy=True) for step in steps]
        update(*tensors, wide, **options | {"capturable": True, "foreach": False})
        for step, new in zip(steps, wide):
            step.copy_(new)

    return branch_free_update


@contextlib.contextmanager
def _replacing_update(kind: type, name: str) -> Iterator[None]:
    module = sys.modules[kind.__module__]
    update = getattr(module, name)
    setattr(module, name, _branch_free(update))
    try:
        with private.capturable_on_cpu(kind):
            yield
    finally:
        setattr(module, name, update)


@contextlib.contextmanager
def without_branches() -> Iterator[None]:
    """They take the form that PyTorch keeps for CUDA's graphs, which has the same state."""
    with _replacing_update(torch.optim.RAdam, "radam"), _replacing_update(torch.optim.ASGD, "asgd"):
        yield
