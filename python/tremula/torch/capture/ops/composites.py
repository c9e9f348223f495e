"""Operators written in other PyTorch operators, where PyTorch has no decomposition that serves."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula.torch import private
from tremula.torch.capture.control import Tensors, scan
from tremula.torch.capture.ops.decompositions import decomposes
from tremula.torch.capture.ops.losses import MEAN
from tremula.torch.dtypes import arithmetic_dtype
from tremula.torch.private import decomposition_table

aten = torch.ops.aten


def pull_back(function: Callable[..., Tensor], gradient: Tensor, *sources: Tensor) -> Any:
    """The gradients of `function(*sources)`. Its forward part merges with the real forward pass."""
    with private.with_autograd(), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in sources]
        found = torch.autograd.grad(function(*leaves), leaves, gradient, materialize_grads=True)
    return found if len(found) > 1 else found[0]


@decomposes("softshrink_backward", "hardshrink_backward")
def shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= threshold, 0)


@decomposes("smooth_l1_loss_backward.default")
def smooth_l1_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """PyTorch's own decomposition takes the sign of a NaN, which is 0, and so hides it."""
    dtype = arithmetic_dtype(x.dtype)
    error = x.to(dtype) - target.to(dtype)
    slope = (error / beta).clamp(-1, 1) if beta else error.where(error.isnan(), error.sign())
    return slope * gradient.to(dtype) / (error.numel() if reduction == MEAN else 1)


@decomposes("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    for gradient in gradients:
        found.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(factor.reshape(()))


@decomposes("_amp_update_scale_")
def update_scale(
    scale: Tensor, clean_steps: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> None:
    overflowed, is_due = found.reshape(()) != 0, clean_steps + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    scale.copy_(torch.where(overflowed, scale * backoff, grown))
    clean_steps.copy_(torch.where(overflowed | is_due, 0, clean_steps + 1))


@decomposes("angle")
def angle(x: Tensor) -> Tensor:
    return (
        NotImplemented if x.is_complex() else torch.where(x.isnan(), x, (x < 0).double() * math.pi)
    )


@decomposes("special_spherical_bessel_j0")
def spherical_bessel(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, (x.sin() / x).masked_fill(x.isinf(), 0))


@decomposes("linspace")
def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    if (dtype := options.get("dtype")) and not dtype.is_floating_point and not dtype.is_complex:
        start, end = (x.to(dtype) if isinstance(x, Tensor) else int(x) for x in (start, end))
    return decomposition_table[aten.linspace.default](start, end, steps, **options)


@decomposes("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    if x.dim() == 0 or x.is_complex():
        return NotImplemented if x.dim() else x.clone()

    def step(total: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        return ([torch.logaddexp(*total, *row)],) * 2

    rows = x.movedim(dim, 0).to(torch.promote_types(x.dtype, torch.float32))
    return scan(step, [torch.full_like(rows[0], -math.inf)], [rows])[1][0].movedim(0, dim)


# Searching and counting.


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """As on an IPU, `minlength` is the length. A larger value is an error when the program runs."""
    if not minlength:
        return NotImplemented
    private.assert_async(
        (input < minlength).all(),
        "bincount: a compiled program has fixed shapes, so minlength must exceed every value.",
    )
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).index_add(0, input.long(), weights)


@decomposes("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int) -> Tensor:
    private.assert_async(
        (repeats >= 0).all() & (repeats.sum() == output_size),
        "repeat_interleave: the repeats do not add up to output_size.",
    )
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True)


@decomposes("nonzero_static")
def nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    positions = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size), right=True)
    places = [
        positions // max(math.prod(x.shape[a + 1 :]), 1) % max(n, 1) for a, n in enumerate(x.shape)
    ]
    return torch.stack(places, 1).masked_fill(positions[:, None] >= x.numel(), fill_value)


@decomposes("histc")
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    low, high = (
        (x.min(), x.max()) if min == max and len(x) else (x.new_full((), min), x.new_full((), max))
    )
    low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    slots = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, slots, ((x >= low) & (x <= high)).to(x.dtype))


@decomposes("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, at its last place."""
    values, places = torch.atleast_1d(x.movedim(dim, -1)).sort(stable=True)
    steps = torch.arange(values.shape[-1])
    run_starts = steps.where(values != values.roll(1, -1), 0).cummax(-1).values
    best = (steps - run_starts).argmax(-1, keepdim=True)
    return values.gather(-1, best), places.gather(-1, best)


# Writing through indices and strides.


@decomposes("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return (
        x.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
        if index.numel()
        else x.clone()
    )


@decomposes("index_fill")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """PyTorch's decomposition refuses negative indices, which its kernel takes."""
    extent = x.shape[dim] if x.dim() else 1
    index = index.where((index >= 0) | (index < -extent), index + extent)
    if isinstance(value, Tensor):
        return decomposition_table[aten.index_fill.int_Tensor](x, dim, index, value.to(x.dtype))
    return decomposition_table[aten.index_fill.int_Scalar](x, dim, index, value)


@decomposes("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Any, stride: Any, storage_offset: int | None = None
) -> Tensor:
    if x.storage_offset() or not x.is_contiguous():
        return NotImplemented
    x = x.clone()
    x.as_strided(size, stride, storage_offset).copy_(source)
    return x


# Layers and losses.


@decomposes("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`axes` are those that each factor lacks, then those that are summed."""
    labels = range(a.dim() + len(axes[0]))
    of_a, of_b, of_c, kept = ([n for n in labels if n not in lacking] for lacking in axes[:4])
    between = [n for n in labels if n in of_a + of_b and n in of_c + kept]
    return torch.einsum(torch.einsum(a, of_a, b, of_b, between), between, c, of_c, kept)


@decomposes("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    if a.numel() == 0 or b.numel() == 0:
        return a @ b.mT
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)


@decomposes("_cdist_backward")
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    a = a.expand(*gradient.shape[:-2], -1, -1)
    return pull_back(lambda x: cdist(x, b, p), gradient, a) if p else torch.zeros_like(a)


@decomposes("_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)


@decomposes("_pdist_backward")
def pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    return (
        pull_back(lambda x: pdist(x, p), gradient, x) if p and len(x) > 1 else torch.zeros_like(x)
    )


@decomposes("_weight_norm_interface_backward")
def weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    return pull_back(lambda v, g: v * (g / torch.norm_except_dim(v, 2, dim)), gradient, v, g)


@decomposes("multi_margin_loss_backward")
def multi_margin_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    loss = decomposition_table[aten.multi_margin_loss.default]
    return pull_back(lambda x: loss(x, *rest).view(gradient.shape), gradient, x)


@decomposes("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    loss = decomposition_table[aten.multilabel_margin_loss_forward.default]
    return pull_back(lambda x: loss(x, target, reduction)[0].view(gradient.shape), gradient, x)


@decomposes("bucketize")
def bucketize(x: Any, table: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return torch.searchsorted(table, x, right=right)
