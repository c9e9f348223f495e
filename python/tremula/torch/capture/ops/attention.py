"""PyTorch's fused attention for CPUs, spelled out."""

import math
from typing import Any

import torch
from torch import Tensor

from tremula.torch import private
from tremula.torch.capture.ops.decompositions import decomposes
from tremula.torch.dtypes import arithmetic_dtype


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Query heads that share a key head each get it."""
    shared = x.to(arithmetic_dtype(x.dtype)).unsqueeze(2)
    return shared.expand(-1, -1, query.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def _summed_over_groups(gradient: Tensor, key: Tensor) -> Tensor:
    return gradient.unflatten(1, (key.shape[1], -1)).sum(2)


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    scores = _for_each_head(query, query) @ _for_each_head(key, query).mT * scale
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
    weights = private.safe_softmax(scores, -1)
    return weights @ _for_each_head(value, query), scores.logsumexp(-1)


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
    weights = private.safe_softmax(_scores(query, key, is_causal, attn_mask, scale), -1)
    gradient, queries, keys, values, result = (
        _for_each_head(x, query) for x in (gradient, query, key, value, result)
    )
    to_scores = weights * (gradient @ values.mT - (gradient * result).sum(-1, keepdim=True)) * scale
    to_key, to_value = to_scores.mT @ queries, weights.mT @ gradient
    return to_scores @ keys, _summed_over_groups(to_key, key), _summed_over_groups(to_value, key)
