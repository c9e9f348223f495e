"""Checks for hooks on the autograd nodes that accumulate gradients, which no attribute shows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from tremula.torch import collectives, private
from tremula.torch.obstacles import Kind, Obstacle

_SKIPPED = Obstacle(
    Kind.AUTOGRAD,
    "A weight's AccumulateGrad node has a hook.",
    "Use the weight's register_post_accumulate_grad_hook() instead.",
    "",
)
_REORDERED = Obstacle(
    Kind.AUTOGRAD,
    "Its weights have hooks, which may talk to other processes, and so must keep their order.",
    "Use DistributedDataParallel, or do their work after backward().",
    "",
)
_REDUCED = Obstacle(
    Kind.AUTOGRAD,
    "Its backward() may have to set off the exchange of DistributedDataParallel.",
    "Compile the forward pass alone.",
    "",
)
_own_handles = 0  # that were made only to look


def _registrations() -> int:
    return RemovableHandle.next_id - _own_handles


def _node_has_hooks(leaf: torch.Tensor) -> bool:
    """A handle leads to the dict that all of a node's hooks share."""
    global _own_handles
    with torch.inference_mode(False), torch.enable_grad():
        node = get_gradient_edge(leaf).node
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            _own_handles += 1
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


def _has_any_hooks(leaf: torch.Tensor) -> bool:
    return any(getattr(leaf, name) for name in private.TENSOR_HOOKS) or _node_has_hooks(leaf)


class Accumulators:
    def __init__(
        self, leaves: Iterable[int] = (), accumulates: bool = False, joined: Iterable[int] = ()
    ) -> None:
        """The program finds the gradients of the `leaves` itself. Those of the `joined` reach
        autograd all at once, in a later backward pass. Both are nodes of the guard."""
        self._leaves, self._accumulates, self._joined = tuple(leaves), accumulates, tuple(joined)
        self._checked_at = -1, False
        self._reduced: set[int] | None = None

    def _may_be_reduced(self, objects: list[Any]) -> bool:
        """Under `no_sync`, a recording sees nothing of DDP's hooks."""
        if private.running_node() is not None:  # the outer pass may be that of any wrapper
            return True
        if self._reduced is None:
            self._reduced = collectives.reduced_weights()
        return bool(self._reduced) and any(id(objects[k]) in self._reduced for k in self._leaves)

    def obstacle(self, objects: list[Any]) -> Obstacle | None:
        """It looks for hooks only if one has been registered since it last found none."""
        has_group = (self._accumulates or bool(self._joined)) and collectives.has_group()
        if has_group and self._accumulates and self._may_be_reduced(objects):
            return _REDUCED
        if (now := (_registrations(), has_group)) == self._checked_at:
            return None
        if any(objects[k].requires_grad and _node_has_hooks(objects[k]) for k in self._leaves):
            return _SKIPPED
        joined = (objects[k] for k in self._joined if has_group)
        if any(x.is_leaf and x.requires_grad and _has_any_hooks(x) for x in joined):
            return _REORDERED
        self._checked_at = now
        return None
