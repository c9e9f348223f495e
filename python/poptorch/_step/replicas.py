"""What replicas know of each other inside `forward`. Outside a capture there is just one."""

from typing import Any

import torch

import tremula._engine as _engine
from poptorch._step.context import context
from tremula.errors import Error
from tremula.torch.capture.active import active


def count() -> int:
    if context.settings and context.settings.processes > 1:
        raise Error(
            "A collective in `forward` cannot span processes. Run all replicas in one process."
        )
    return context.settings.replicas if context.settings else 1


def index() -> torch.Tensor:
    if not active.tracer:
        return torch.tensor(0)
    return active.tracer.tensor_for(active.tracer.graph.read(_engine.REPLICA, torch.int64))


def gathered(x: torch.Tensor) -> torch.Tensor:
    """Each replica's `x`, on a new first axis. Autograd does not see through it."""
    if not active.tracer:
        return x.detach()[None].clone()
    return active.tracer.tensor_for(active.tracer.value_of(x).all_gather(count()))


class Exchange(torch.autograd.Function):
    """A collective: one function of a tensor on the way forward, and another on the way back."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, forward: Any, backward: Any) -> torch.Tensor:
        context.way_back = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.way_back(gradient), None, None
