"""Matrix products and convolutions, which are all the IR's one contraction."""

from collections.abc import Sequence
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.values import Shape, Value, contract
from tremula.torch import private
from tremula.torch.capture.ops.registry import Call, lowers

_EQUATIONS = {"mm": "ik kj ij", "bmm": "bik bkj bij", "mv": "ik k i", "dot": "k k "}
_EQUATIONS |= {"addmm": "ik kj ij", "baddbmm": "bik bkj bij", "addbmm": "bik bkj ij"}
_EQUATIONS |= {"addmv": "ik k i", "vdot": "k k "}
_LEAST_ROUNDED_EXTENT = 16  # a thinner product gains nothing from a dot instruction


def _rounds_factors(call: Call, a: Value, b: Value) -> bool:
    """Batched products keep their factors, so that attention is still known by its form."""
    return (
        call.name in ("mm", "addmm")
        and call.dtype == torch.float32
        and min(*a.shape, *b.shape) >= _LEAST_ROUNDED_EXTENT
        and private.allows_bfloat16_products()
        and _engine.dot_instruction() != ""
    )


@lowers("mm", "bmm", "mv", "dot", "vdot")
def product(call: Call, a: Value, b: Value) -> Value:
    subscripts = [["bikj".index(c) for c in term] for term in _EQUATIONS[call.name].split(" ")]
    dtype = torch.bfloat16 if _rounds_factors(call, a, b) else call.dtype
    return contract(a.to(dtype), b.to(dtype), subscripts, call.shape)


@lowers("addmm", "baddbmm", "addbmm", "addmv")
def add_product(
    call: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1
) -> Value:
    # A zero factor also drops any NaN, as in BLAS.
    scaled = product(call, a, b) * alpha if alpha else call.operand(0)
    return scaled if beta == 0 else scaled + call.operand(bias) * beta


@lowers("_weight_int8pack_mm")
def quantized_product(call: Call, x: Value, weight: Value, scales: Value) -> Value:
    return contract(
        x.widened(), call.operand(weight), [[0, 1], [2, 1], [0, 2]], call.shape
    ) * call.operand(scales)


def per_axis(setting: int | Sequence[int], count: int) -> list[int]:
    settings = [setting] if isinstance(setting, int) else list(setting)
    return settings * count if len(settings) == 1 else settings


class _Convolution:
    """Relates an image, a weight and a feature map. Any two give the third."""

    def __init__(
        self, rank: int, stride: Shape, padding: Shape, dilation: Shape, groups: int
    ) -> None:
        count = rank - 2
        sample, group, feature, channel = range(4)
        places, taps = range(4, 4 + count), range(4 + count, 4 + 2 * count)
        windows = zip(places, taps, *(per_axis(s, count) for s in (stride, dilation, padding)))
        grouped = [group] if groups > 1 else []
        self._groups = groups
        self._subscripts: dict[str, list[Any]] = {
            "image": [sample, *grouped, channel, *windows],
            "weight": [*grouped, feature, channel, *taps],
            "features": [sample, *grouped, feature, *places],
        }

    def _split(self, role: str, shape: Shape) -> Shape:
        if self._groups == 1:
            return shape
        axis = 0 if role == "weight" else 1
        return [*shape[:axis], self._groups, shape[axis] // self._groups, *shape[axis + 1 :]]

    def solve(self, wanted: str, shape: Shape, given: dict[str, Value]) -> Value:
        a, b = (x.reshape(self._split(role, x.shape)) for role, x in given.items())
        subscripts = [self._subscripts[role] for role in (*given, wanted)]
        return contract(a, b, subscripts, self._split(wanted, shape)).reshape(shape)


def _roles(transposed: bool) -> tuple[str, str]:
    """Of the input and the output."""
    return ("features", "image") if transposed else ("image", "features")


@lowers("convolution", "_convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    *_: Any,
) -> Value:
    source, target = _roles(transposed)
    relation = _Convolution(x.rank, stride, padding, dilation, groups)
    y = relation.solve(target, call.shape, {source: x, "weight": weight})
    return y if bias is None else y + call.operand(bias).along(1, y.rank)


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    grad: Value,
    x: Value,
    weight: Value,
    bias_shape: Any,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    wanted: list[bool],
) -> list[Value]:
    source, target = _roles(transposed)
    relation = _Convolution(x.rank, stride, padding, dilation, groups)
    return [
        relation.solve(source, x.shape, {target: grad, "weight": weight}),
        relation.solve("weight", weight.shape, {source: x, target: grad}),
        grad.sum([0, *range(2, grad.rank)]),
    ]
