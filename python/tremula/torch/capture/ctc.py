"""The CTC loss with lengths as data. PyTorch's own needs their values to know its shapes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tremula.torch import private
from tremula.torch.capture.control import Recurrence

# Stands for log 0, which would make gradients NaN.
_IMPOSSIBLE = -1e30


def _check(condition: Tensor, message: str) -> None:
    private.assert_async(condition.all(), f"ctc_loss: {message}.")


def _padded(targets: Tensor, lengths: Tensor, steps: int) -> Tensor:
    """One row for each sample, also if they came concatenated."""
    if targets.dim() == 2:
        _check(lengths <= targets.shape[1], "a target length is larger than its row of targets")
        return targets
    _check(lengths.sum() == len(targets), "the target lengths do not add up to the targets' count")
    positions = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(min(len(targets), steps))
    return targets[positions.clamp(max=len(targets) - 1)]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    dtype, batched = log_probs.dtype, log_probs.dim() == 3
    log_probs = (log_probs if batched else log_probs[:, None]).to(
        torch.promote_types(dtype, torch.float32)
    )
    steps, samples, _ = log_probs.shape
    frames, lengths = (
        torch.as_tensor(n).reshape(samples).long() for n in (input_lengths, target_lengths)
    )
    _check(
        (frames >= 0) & (frames <= steps) & (lengths >= 0),
        f"an input length is not from 0 to {steps}, or a target length is negative",
    )
    targets = _padded(targets.long(), lengths, steps)
    targets = targets.where(torch.arange(targets.shape[1]) < lengths[:, None], blank)

    # The states are the labels, with a blank before, between and after them.
    states = torch.stack([torch.full_like(targets, blank), targets], -1).flatten(1)
    states = F.pad(states, (0, 1), value=blank)
    may_skip = states != F.pad(states, (2, -2), value=blank)

    def step(paths: Tensor, emitted: Tensor, running: Tensor) -> Tensor:
        advanced, skipped = (F.pad(paths, (n, -n), value=_IMPOSSIBLE) for n in (1, 2))
        skipped = skipped.where(may_skip, _IMPOSSIBLE)
        most = paths.maximum(advanced).maximum(skipped).detach()
        total = ((paths - most).exp() + (advanced - most).exp() + (skipped - most).exp()).log()
        return (most + total + emitted).where(running, paths)

    positions = torch.arange(states.shape[1]).expand_as(states)
    running = (torch.arange(steps)[:, None] < frames)[..., None]
    emitted = log_probs.gather(2, states.expand(steps, -1, -1)).clamp(min=_IMPOSSIBLE)
    paths = Recurrence.apply(
        step, torch.where(positions == 0, 0, _IMPOSSIBLE).to(log_probs.dtype), emitted, running
    )
    ends = (positions == 2 * lengths[:, None]) | (positions == 2 * lengths[:, None] - 1)
    losses = -paths.where(ends, _IMPOSSIBLE).logsumexp(1)

    # PyTorch's gradient has this term too. It vanishes on the way back through log_softmax.
    mass = log_probs.exp().where(running, 0).sum((0, 2))
    possible = (losses < -_IMPOSSIBLE / 2) & (lengths <= frames)
    losses = (losses + (mass - mass.detach())).where(possible, 0 if zero_infinity else math.inf)
    if reduction == "none":
        return (losses if batched else losses[0]).to(dtype)
    return (losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()).to(
        dtype
    )
