"""PyTorch's fused attention for CPUs, spelled out."""

import math
from typing import Any

import torch
from torch import Tensor

from tremula.torch import private
from tremula.torch.capture.ops.decompositions import decomposes
from tremula.torch.dtypes import arithmetic_dtype


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """Query heads that share a key head become further rows of that head."""
    return x.to(arithmetic_dtype(x.dtype)).reshape(*key.shape[:2], -1, x.shape[-1])


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    scores = _grouped(query, key) @ _grouped(key, key).mT * scale
    scores = scores.reshape(*query.shape[:-1], -1)
    if mask is not None:
        scores = scores + mask
    if is_causal:
        rows, columns = (torch.arange(n) for n in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    return scores


@decomposes("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, key, is_causal, attn_mask, scale)
    weights = _grouped(private.safe_softmax(scores, -1), key)
    return weights @ _grouped(value, key), scores.logsumexp(-1)


@decomposes("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Any,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    # As in the forward pass, so that a program that has both computes them once.
    weights = _grouped(
        private.safe_softmax(_scores(query, key, is_causal, attn_mask, scale), -1), key
    )
    gradient, query, key, value, result = (
        _grouped(x, key) for x in (gradient, query, key, value, result)
    )
    to_scores = weights * (gradient @ value.mT - (gradient * result).sum(-1, keepdim=True)) * scale
    return to_scores @ key, to_scores.mT @ query, weights.mT @ gradient
