"""Operators that copy elements to new places. True views need no lowering: see aliasing.py."""

import itertools
from typing import Any

import torch

from tremula.core.values import Value, concat, where
from tremula.torch.capture.ops.registry import Call, lowers

aten = torch.ops.aten

# RNN cells write in place to the parts of an unsafe split, and never read the whole again. The
# other two only set a flag on a view, which strides cannot express.
COPYING_VIEWS = (aten.unsafe_split, aten.unsafe_split_with_sizes, aten._conj, aten._neg_view)


@lowers("clone", "lift_fresh_copy", "prims::clone", takes_complex=True)
def clone(call: Call, x: Value) -> Value:
    return x


@lowers("prims::copy_strided", takes_complex=True)
def copy_strided(call: Call, x: Value, strides: list[int]) -> Value:
    return x


@lowers("_neg_view", takes_complex=True)
def negated(call: Call, x: Value) -> Value:
    return -x


@lowers("unsafe_split", "unsafe_split_with_sizes")
def split(call: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    counts = [part.shape[dim] for part in call.outputs]
    return [x.narrow(dim, end - n, n) for n, end in zip(counts, itertools.accumulate(counts))]


@lowers("cat", "prims::cat", takes_empty=True)
def cat(call: Call, parts: list[Value | None], dim: int = 0) -> Value:
    return concat([x.to(call.dtype) for x in parts if x is not None], dim)


@lowers("stack")
def stack(call: Call, parts: list[Value], dim: int = 0) -> Value:
    return concat([x.to(call.dtype).unsqueeze(dim) for x in parts], dim)


@lowers("flip", "prims::rev")
def flip(call: Call, x: Value, dims: list[int]) -> Value:
    for dim in dims if x.rank else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers("tril", "triu")
def triangle(call: Call, x: Value, diagonal: int = 0) -> Value:
    rows, columns = (call.graph.positions(x.shape[-2:], axis) for axis in (0, 1))
    above = columns - rows
    return where(above <= diagonal if call.name == "tril" else above >= diagonal, x, 0)


@lowers("repeat")
def repeat(call: Call, x: Value, repeats: list[int]) -> Value:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    spread = x.reshape([n for extent in shape for n in (1, extent)])
    return spread.broadcast_to([n for pair in zip(repeats, shape) for n in pair])


@lowers("constant_pad_nd")
def constant_pad(call: Call, x: Value, padding: list[int], value: float = 0) -> Value:
    offsets = [0] * (x.rank - len(padding) // 2) + padding[::2][::-1]
    return x.pad(offsets, [1] * x.rank, call.shape, value)


@lowers("slice_scatter")
def slice_scatter(
    call: Call,
    x: Value,
    part: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    if call.graph.is_sample:  # where the slice starts may depend on a clamp
        return NotImplemented
    offsets, steps = [0] * x.rank, [1] * x.rank
    offsets[dim], steps[dim] = range(x.shape[dim])[start:end:step].start, step
    return x.update(part.to(x.dtype), offsets, steps)


@lowers("slice_backward")
def slice_backward(
    call: Call, grad: Value, shape: list[int], dim: int, start: int, end: int, step: int
) -> Value:
    return grad.pad_axis(dim, range(shape[dim])[start:end:step].start, shape[dim], step)


@lowers("select_backward")
def select_backward(call: Call, grad: Value, shape: list[int], dim: int, index: int) -> Value:
    return grad.unsqueeze(dim).pad_axis(dim, index % shape[dim], shape[dim])
