"""Checks for hooks on the autograd nodes that accumulate gradients, which no attribute shows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle


def _has_hooks(leaf: torch.Tensor) -> bool:
    """A handle leads to the dict that all of a node's hooks share."""
    with torch.inference_mode(False), torch.enable_grad():
        node = get_gradient_edge(leaf).node
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


class Accumulators:
    def __init__(self, leaves: Iterable[int]) -> None:
        """`leaves` are nodes of the guard."""
        self._leaves = tuple(leaves)
        self._checked_at = -1

    def have_hooks(self, objects: list[Any]) -> bool:
        """It looks only if a hook of any kind has been registered since it last found none."""
        if RemovableHandle.next_id == self._checked_at:
            return False
        if any(objects[k].requires_grad and _has_hooks(objects[k]) for k in self._leaves):
            return True
        self._checked_at = RemovableHandle.next_id
        return False
