"""Finds the loss in the graph, whatever `forward` returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional as F

from tremula.errors import Error, user_line

LOSS_FUNCTIONS = {
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.cross_entropy,
    F.ctc_loss,
    F.gaussian_nll_loss,
    F.hinge_embedding_loss,
    F.huber_loss,
    F.kl_div,
    F.l1_loss,
    F.margin_ranking_loss,
    F.mse_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
    F.nll_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
}


_ONLY_COPIES = ("Clone", "View", "Alias", "ToCopy", "Squeeze", "Unsqueeze", "Reshape")


def upstream(nodes: Iterable[Any], stop: Any = None) -> set[Any]:
    """The autograd nodes that these depend on, other than through `stop`."""
    found, pending = set(), list(nodes)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending += [] if node is stop else [node]
    return found


def is_changed_after(loss: torch.Tensor, outputs: Iterable[torch.Tensor]) -> bool:
    """Whether `forward` returns what looks like another loss, which is made from this one."""
    marker, has_loss, has_function_of_it = loss.grad_fn, False, False
    for node in (x.grad_fn for x in outputs if x.grad_fn and marker):
        nodes = {node} | upstream([node], marker)
        if marker in nodes:
            if any(hasattr(each, "variable") for each in nodes):  # a term with weights of its own
                return True
            only_copies = all(each.name().startswith(_ONLY_COPIES) for each in nodes)
            has_loss, has_function_of_it = has_loss or only_copies, True
    return has_function_of_it and not has_loss


class LossMarkers:
    def __init__(self) -> None:
        self._marked: list[tuple[torch.Tensor, str]] = []

    def mark(self, loss: torch.Tensor) -> torch.Tensor:
        # Two copies: a node of the marker's own, and a tensor that the caller may change in place.
        self._marked.append((loss.clone(), user_line()))
        return self._marked[-1][0].clone()

    def declare(self, loss: torch.Tensor) -> None:
        """This is the loss, whatever has been marked."""
        self._marked = [(loss.clone(), user_line())]

    def clear(self) -> None:
        self._marked = []

    def final(self, forward_line: str | None) -> tuple[torch.Tensor, str]:
        """The one marked value that flows into no other, and its line."""
        if not self._marked:
            raise Error(
                "No loss was found in `forward`. Compute one there, with a loss from torch.nn or "
                "by "
                "wrapping your own in poptorch.identity_loss(loss, reduction).",
                forward_line,
            )
        trainable = [(loss, line) for loss, line in self._marked if loss.grad_fn] or self._marked[
            -1:
        ]
        earlier_nodes = upstream(loss.grad_fn for loss, _ in trainable if loss.grad_fn)
        finals = [(loss, line) for loss, line in trainable if loss.grad_fn not in earlier_nodes]
        if len(finals) > 1:
            earlier = ", ".join(line for _, line in finals[:-1])
            raise Error(
                f"`forward` has {len(finals)} separate losses, this one and those at {earlier}. "
                "Combine them and mark the total: poptorch.identity_loss(a + b, 'none').",
                finals[-1][1],
            )
        return finals[0]
