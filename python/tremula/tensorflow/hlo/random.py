"""Random numbers. They are the engine's own, whichever algorithm the program names."""

from tremula._engine import DType
from tremula.core.values import Value, apply
from tremula.tensorflow.hlo.importer import Importer, lowers
from tremula.tensorflow.hlo.module import Instruction
from tremula.tensorflow.private import xla_data_pb2

_HALF_STEPS = {"F16": 2**11, "BF16": 2**8}


def _joined(upper: Value, lower: Value) -> Value:
    return upper.to(DType.i64) * 2**32 + (lower.to(DType.i64) & 0xFFFFFFFF)


@lowers("rng")
def draw(importer: Importer, op: Instruction, a: Value, b: Value) -> Value:
    a, b = a.widened(), b.widened()
    if op.proto.distribution == xla_data_pb2.RNG_NORMAL:
        return importer.normal(op.shape).to(a.dtype) * b + a
    if op.element[0] not in "FB":
        bits = _joined(importer.random_bits(op.shape), importer.random_bits(op.shape))
        low = a.to(DType.i64)
        return apply("rem", bits & (2**63 - 1), b.to(DType.i64) - low) + low
    fraction = importer.uniform(op.shape)
    if steps := _HALF_STEPS.get(op.element):  # rounding must not reach 1
        fraction = (fraction * steps).map("floor") / steps
    return fraction.to(a.dtype) * (b - a) + a


@lowers("rng-bit-generator")
def draw_bits(importer: Importer, op: Instruction, state: Value) -> list[Value | None]:
    key, shape = importer.full((), 0, DType.i64), op.results[1].shape
    for k in range(state.size):
        key = key.derive_key(state.narrow(0, k, 1).reshape([]).to(DType.i64))
    following = state + (importer.arange(state.size, state.dtype)).eq(1).to(state.dtype)
    if 0 in shape:
        return [following, None]
    bits = key.random_bits(shape)
    if op.results[1].element.endswith("64"):
        bits = _joined(bits, key.derive_key(key).random_bits(shape))
    return [following, bits]
