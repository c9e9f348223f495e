"""Stands in for functions whose C++ reads values or drops checks, before any tracer sees them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tremula.torch import private
from tremula.torch.capture.active import active


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Stands in for F.one_hot, whose C++ reads the least and the largest class as numbers."""
    is_recorded = active.tracer is None  # so that its values are known
    if num_classes == -1 and is_recorded and tensor.dtype == torch.int64 and tensor.numel():
        num_classes = len(tensor.flatten().bincount())  # a size, where `max` would give a number
    if num_classes <= 0 or tensor.dtype != torch.int64:
        return NotImplemented
    private.assert_async(
        ((tensor >= 0) & (tensor < num_classes)).all(),
        f"Class values must be non-negative, and smaller than num_classes, {num_classes}.",
    )
    return (tensor[..., None] == torch.arange(num_classes)).long().contiguous()


def check_quantiles(input: Tensor, q: Any, *_: Any, **__: Any) -> Any:
    """Comes before `quantile`, which skips this check under a dispatch mode."""
    if isinstance(q, Tensor):
        private.assert_async(
            ((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]"
        )
    return NotImplemented


# PyTorch decomposes these before any tracer sees them, and drops their checks.
CHECKED: dict[Any, Any] = {torch.nn.functional.one_hot: one_hot} | dict.fromkeys(
    (torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile), check_quantiles
)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    may_be_sparse: bool = False,
) -> Tensor:
    """Stands in for F.embedding_bag, above autograd."""
    sparse = sparse and may_be_sparse
    if (
        (sparse and (padding_idx is not None or mode == "max"))
        or max_norm is not None
        or scale_grad_by_freq
        or input.is_floating_point()
        or (offsets is None) != (input.dim() == 2)
        or (offsets is None and not input.shape[1])  # which PyTorch refuses
    ):
        return NotImplemented
    rows = F.embedding(input.flatten(), weight, sparse=sparse).to(
        torch.promote_types(weight.dtype, torch.float32)
    )
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    places = torch.arange(len(rows))
    if offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        private.assert_async(
            ((offsets >= 0) & (offsets <= len(rows))).all() & (offsets[:1] == 0).all(),
            f"embedding_bag: the offsets must start at 0, and be from 0 to {len(rows)}.",
        )
        count = len(offsets) - include_last_offset
        bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    if padding_idx is not None:  # to a spare bag
        bags = bags.masked_fill(input.flatten() == padding_idx % len(weight), count)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == "max":
        return empty.scatter_reduce(
            0, bags[:, None].expand_as(rows), rows, "amax", include_self=False
        )[:count].to(weight.dtype)
    sums = empty.index_add(0, bags, rows)
    if mode == "mean":
        sums = sums / empty[:, :1].index_add(0, bags, torch.ones_like(rows[:, :1])).clamp(min=1)
    return sums[:count].to(weight.dtype)
