"""PyTorch's fused attention for CPUs, spelled out. Axes are samples, heads, positions, features."""

import math
from typing import Any

from tremula.core.values import Value, contract, where
from tremula.torch.capture.ops.reductions import safe_softmax
from tremula.torch.capture.ops.registry import Call, lowers


def _for_each_head(x: Value, query: Value) -> Value:
    """Query heads that share a key head each get it."""
    shared = x.widened().unsqueeze(2)
    shared = shared.broadcast_to(shared.with_extent(2, query.shape[1] // x.shape[1]))
    return shared.reshape(x.with_extent(1, query.shape[1]))


def _summed_over_groups(gradient: Value, key: Value) -> Value:
    return gradient.reshape([*key.shape[:2], -1, *key.shape[2:]]).sum([2])


def _transposed(x: Value) -> Value:
    return x.permute([0, 1, 3, 2])


def _product(a: Value, b: Value) -> Value:
    """As `matmul` makes it: one product for each head of each sample."""
    shape = a.with_extent(3, b.shape[3])
    a, b = (x.reshape([-1, *x.shape[2:]]) for x in (a, b))
    subscripts = [[0, 1, 2], [0, 2, 3], [0, 1, 3]]
    return contract(a, b, subscripts, [a.shape[0], *shape[2:]]).reshape(shape)


def _scores(query: Value, key: Value, is_causal: bool, mask: Value | None, scale: float) -> Value:
    scores = _product(query.widened(), _transposed(_for_each_head(key, query))) * scale
    if mask is not None:
        scores += mask.to(scores.dtype)
    if is_causal:
        rows, columns = (query.graph.positions(scores.shape[2:], axis) for axis in (0, 1))
        scores = where(columns > rows, -math.inf, scores)
    return scores


def _log_sum_exp(scores: Value) -> Value:
    peak = scores.reduce("max", [-1], keep=True)
    peak = where(peak.map("abs").eq(math.inf), 0, peak)
    return (scores - peak).map("exp").sum([-1], keep=True).map("log") + peak


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, key, is_causal, attn_mask, scale)
    result = _product(safe_softmax(scores, -1), _for_each_head(value, query))
    return [result, _log_sum_exp(scores)]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call,
    gradient: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    logsumexp: Any,
    dropout: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    # As in the forward pass, so that a program that has both computes them once.
    weights = safe_softmax(_scores(query, key, is_causal, attn_mask, scale), -1)
    gradient, queries, keys, values, result = (
        _for_each_head(x, query) for x in (gradient, query, key, value, result)
    )
    to_weights = _product(gradient, _transposed(values))
    to_scores = weights * (to_weights - (gradient * result).sum([-1], keep=True)) * scale
    to_key = _summed_over_groups(_product(_transposed(to_scores), queries), key)
    to_value = _summed_over_groups(_product(_transposed(weights), gradient), key)
    return [_product(to_scores, keys), to_key, to_value]
