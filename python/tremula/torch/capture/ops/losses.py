"""The losses that are not left to PyTorch's decompositions."""

import torch

from tremula.core.values import Value, where
from tremula.torch.capture.ops.pointwise import formula
from tremula.torch.capture.ops.registry import Call, lowers

NO_REDUCTION, MEAN, SUM = range(3)


@formula("mse_loss")
def squared_error(x: Value, target: Value, reduction: int = MEAN) -> Value:
    losses = (difference := x - target) * difference
    if reduction == NO_REDUCTION:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@formula("mse_loss_backward")
def squared_error_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    count = x.graph.real_size(x.size if reduction == MEAN else 1)
    return (x - target) * (2 / count).to(x.dtype) * grad


def _chosen(call: Call, x: Value, target: Value) -> tuple[Value, int]:
    """A one-hot mask, which fuses and vectorises better than a gather, and the classes' axis."""
    axis = min(x.rank - 1, 1)
    labels = target.to(torch.int32).reshape(x.with_extent(axis, 1))
    return labels.eq(call.graph.positions(x.shape, axis, torch.int32)), axis


def _sample_weights(call: Call, target: Value, weight: Value | None, ignored: int) -> Value:
    counts = target.to(torch.int64).ne(ignored)
    return (
        call.operand(counts)
        if weight is None
        else where(counts, call.operand(weight).take(0, target), 0)
    )


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value]:
    chosen, axis = _chosen(call, x, target)
    counts, classes = target.to(torch.int64).ne(ignored), x.shape[axis]
    where(counts, target, 0).check_range(
        classes,
        f"Label {{}} is out of range for {classes} classes. Use 0 to {classes - 1}, or the loss's "
        "ignore_index.",
    )
    weights = _sample_weights(call, target, weight, ignored)
    picked = where(chosen, call.operand(x), 0).sum([axis]).reshape(target.shape)
    losses, total = where(counts, -picked * weights, 0), weights.sum()
    if reduction == NO_REDUCTION:
        return [losses, total]
    return [losses.sum() / total if reduction == MEAN else losses.sum(), total]


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total: Value,
) -> Value:
    chosen, axis = _chosen(call, x, target)
    weights = _sample_weights(call, target, weight, ignored)
    # Summed again, since a half `total` overflows or rounds for large batches.
    grad = call.operand(grad) / weights.sum() if reduction == MEAN else call.operand(grad)
    slopes = where(target.to(torch.int64).ne(ignored), -grad * weights, 0)
    return where(chosen, slopes.reshape(x.with_extent(axis, 1)), 0)
