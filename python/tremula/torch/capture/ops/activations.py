"""The usual activation functions, and their gradients."""

import math

from tremula.core.values import Value, where
from tremula.torch.capture.ops.pointwise import clamp, div, formula, sigmoid
from tremula.torch.capture.ops.registry import Call, lowers

_ROOT_HALF = math.sqrt(0.5)
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@formula("silu")
def silu(x: Value) -> Value:
    return x / (1 + (-x).map("exp"))


@formula("silu_backward")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * (gate * (x * (1 - gate) + 1))


@formula("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    """It multiplies, since a division would take longer than all the rest."""
    return where(x + 3 < 0, 0, x + 3).at_most(6) * (1 / 6)


@formula("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@formula("hardswish_backward")
def hardswish_backward(grad: Value, x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x * (1 / 3) + 0.5)))


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)).map("tanh")
    return (x * _ROOT_HALF).map("erf")


@formula("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@formula("gelu_backward")
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x))
    else:
        slope = (-0.5 * x * x).map("exp") * _GELU_SCALE
    return grad * (0.5 * (1 + gate + x * slope))


@formula("hardsigmoid_backward")
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return where((x > -3) & (x < 3), grad * (1 / 6), 0)


@lowers("hardtanh")
def hardtanh(call: Call, x: Value, low: float = -1, high: float = 1) -> Value:
    return clamp(call, x, low, high) if x.dtype.is_floating_point else NotImplemented


@formula("hardtanh_backward")
def hardtanh_backward(grad: Value, x: Value, low: float, high: float) -> Value:
    return where((x <= low) | (x >= high), 0, grad)


@formula("leaky_relu")
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return where(x > 0, x, x * slope)


@formula("leaky_relu_backward")
def leaky_relu_backward(grad: Value, x: Value, slope: float, is_result: bool) -> Value:
    return where(x > 0, grad, grad * slope)


@formula("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, (x * input_scale).map("expm1") * (alpha * scale))


@formula("elu_backward")
def elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    if is_result:
        below = grad * input_scale * (x + alpha * scale)
    else:
        below = grad * input_scale * (alpha * scale) * (x * input_scale).map("exp")
    return where(x <= 0, below, grad * scale)


@formula("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return where(scaled > threshold, x, div(scaled.map("exp").map("log1p"), beta))


@formula("softplus_backward")
def softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    power = (scaled := x * beta).map("exp")
    return where(scaled > threshold, grad, grad * power / (power + 1))


@formula("mish")
def mish(x: Value) -> Value:
    return x * softplus(x).map("tanh")
