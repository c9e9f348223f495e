"""Constants, and instructions that move elements to places that are known beforehand."""

from typing import Any

import numpy as np

from tremula._engine import DType
from tremula.core.values import Value, concat, where
from tremula.tensorflow.hlo.counting import known_integer
from tremula.tensorflow.hlo.importer import Importer, as_plain_array, lowers
from tremula.tensorflow.hlo.module import Instruction
from tremula.tensorflow.hlo.pointwise import constant_of


@lowers("constant")
def constant(importer: Importer, op: Instruction) -> Value:
    if not op.element:
        raise importer.refusal(op, "a constant tuple")
    array = as_plain_array(np.array(op.literal(), order="C"))
    return importer.literal(array).bitcast(importer.dtype_of(op))


@lowers("iota")
def iota(importer: Importer, op: Instruction) -> Value:
    return importer.positions(op.shape, op.proto.dimensions[0], DType.i32)


@lowers("reshape")
def reshape(importer: Importer, op: Instruction, x: Value) -> Value:
    return x.reshape(op.shape)


@lowers("transpose")
def transpose(importer: Importer, op: Instruction, x: Value) -> Value:
    return x.permute(list(op.proto.dimensions))


@lowers("broadcast")
def broadcast(importer: Importer, op: Instruction, x: Value) -> Value:
    extents = dict(zip(op.proto.dimensions, x.shape))
    x = x.permute(np.argsort(list(extents)).tolist())
    return x.reshape([extents.get(a, 1) for a in range(len(op.shape))]).broadcast_to(op.shape)


@lowers("slice")
def static_slice(importer: Importer, op: Instruction, x: Value) -> Value:
    ranges = op.proto.slice_dimensions
    return x.slice([r.start for r in ranges], [r.stride for r in ranges], op.shape)


def reversed_along(x: Value, axes: Any) -> Value:
    for axis in axes:
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("reverse")
def reverse(importer: Importer, op: Instruction, x: Value) -> Value:
    return reversed_along(x, op.proto.dimensions)


@lowers("concatenate")
def concatenate(importer: Importer, op: Instruction, *parts: Value | None) -> Value:
    return concat([x for x in parts if x], op.proto.dimensions[0])


@lowers("pad")
def pad(importer: Importer, op: Instruction, x: Value | None, fill: Value) -> Value:
    if x is None:
        return fill
    edges = op.proto.padding_config.dimensions
    placing = [e.edge_padding_low for e in edges], [e.interior_padding + 1 for e in edges], op.shape
    known = constant_of(op.operands[1])
    if known is not None and (op.element[0] in "FB" or abs(known) < 2**31):
        return x.pad(*placing, known)
    return where(importer.full(x.shape, 1, DType.bool).pad(*placing), x.pad(*placing), fill)


@lowers("get-dimension-size")
def extent(importer: Importer, op: Instruction, _: Any) -> Value:
    return importer.full((), op.operands[0].shape[op.proto.dimensions[0]], DType.i32)


@lowers("set-dimension-size")
def set_extent(importer: Importer, op: Instruction, x: Value, _: Value) -> Value:
    if known_integer(op.operands[1]) != op.shape[op.proto.dimensions[0]]:
        raise importer.refusal(op, "a shape that depends on data")
    return x
