"""Makes, after a program, a tensor that prints as one of the recorded call did."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from tremula.torch import private
from tremula.torch.effects.steps import Step, Unfollowed
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.recorder import Recorder


@functools.cache
def _with_node(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """A tensor's text has the name of its `grad_fn`'s class."""

    class Shown(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, data: torch.Tensor) -> torch.Tensor:
            return data.clone()

    def make(data: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            shown = Shown.apply(data.clone().requires_grad_())
        type(shown.grad_fn).__name__ = name
        return shown

    return make


def _leaf(is_parameter: bool, requires_grad: bool, data: torch.Tensor) -> torch.Tensor:
    copy = data.clone().requires_grad_(requires_grad)
    return torch.nn.Parameter(copy, requires_grad) if is_parameter else copy


def step_to_show(tensor: torch.Tensor, snapshot: Snapshot, recorder: Recorder) -> Step:
    """Raises Unfollowed."""
    with private.unrecorded():
        if not is_plain(tensor) or private.is_transformed():
            raise Unfollowed
        make: Callable[[torch.Tensor], torch.Tensor]
        if (node := tensor.grad_fn) is None:
            is_parameter = type(tensor) is torch.nn.Parameter
            make = functools.partial(_leaf, is_parameter, tensor.requires_grad)
        # No guard checks an older tensor's node, and one in Python may be the recording's own.
        elif snapshot.tensors.get(tensor) or isinstance(node, BackwardCFunction):
            raise Unfollowed
        else:
            make = _with_node(type(node).__name__)
        buffers = frozenset([recorder.view_of(tensor).buffer])
        return Step(tensor, None, make, tensor=tensor.detach(), buffers=buffers)
