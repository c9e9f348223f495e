"""Batch, layer and group normalisation. Instance normalisation reaches here as the first."""

from collections.abc import Callable, Sequence

import torch

from tremula.core.values import Shape, Value, apply
from tremula.torch.capture.ops.registry import Call, lowers

_LARGE = 1 << 18  # elements
_Average = Callable[[Value], Value]  # its result broadcasts to its argument


def _over(axes: Sequence[int]) -> _Average:
    return lambda x: x.mean(axes, keep=True)


def _moments(x: Value, average: _Average) -> tuple[Value, Value]:
    # Two passes, since the mean of squares loses a small variance under a large mean.
    mean = average(x)
    centred = x - mean
    return mean, average(centred * centred)


def _moments_in_one_pass(x: Value, average: _Average) -> tuple[Value, Value]:
    """For tensors that outgrow the caches. Sums in float64 keep the digits that cancel."""
    if x.dtype == torch.float64 or x.size < _LARGE or x.graph.is_sample:
        return _moments(x, average)
    wide = x.to(torch.float64)
    mean, mean_square = average(wide), average(wide * wide)
    return mean.to(x.dtype), apply("max", mean_square - mean * mean, 0).to(x.dtype)


def _inverse_deviation(variance: Value, eps: float) -> Value:
    return 1 / (variance + eps).map("sqrt")


def _affine(y: Value, weight: Value | None, bias: Value | None, shape: Shape) -> Value:
    y = y if weight is None else y * weight.to(y.dtype).reshape(shape)
    return y if bias is None else y + bias.to(y.dtype).reshape(shape)


def _input_gradient(grad: Value, normal: Value, scale: Value, axes: Sequence[int]) -> Value:
    return (
        grad - grad.mean(axes, keep=True) - normal * (grad * normal).mean(axes, keep=True)
    ) * scale


def _channel_shape(x: Value) -> list[int]:
    return [1, x.shape[1], *[1] * (x.rank - 2)]


@lowers("native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    x, shape = x.widened(), _channel_shape(x)
    if training or running_mean is None or running_var is None:
        mean, variance = _moments_in_one_pass(x, _over([0, *range(2, x.rank)]))
        count = call.graph.real_size(x.size // x.shape[1])
        correction = (count / (count - 1).at_least(1)).to(variance.dtype)
        updates = [(running_mean, mean), (running_var, variance * correction)]
        for tensor, (old, new) in zip(call.args[3:5], updates):
            if old is not None:
                blend = (
                    old.widened() * (1 - momentum)
                    + new.to(old.widened().dtype).reshape(old.shape) * momentum
                )
                call.assign(tensor, blend.rounded(old.dtype))
    else:
        mean, variance = (s.to(x.dtype).reshape(shape) for s in (running_mean, running_var))
        # One factor and one term for each channel, which an inference model works out once.
        scale = _inverse_deviation(variance, eps)
        factor = _affine(scale, weight, None, shape)
        return [x * factor + _affine(-mean * factor, None, bias, shape), mean, scale]
    scale = _inverse_deviation(variance, eps)
    return [
        _affine((x - mean) * _affine(scale, weight, None, shape), None, bias, shape),
        mean,
        scale,
    ]


@lowers("native_batch_norm_backward", takes_empty=True)
def batch_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    scale: Value,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> list[Value]:
    grad, x, shape, axes = grad.widened(), x.widened(), _channel_shape(x), [0, *range(2, x.rank)]
    if not training:
        mean, scale = running_mean, _inverse_deviation(running_var.widened(), eps)
    mean, scale = (s.to(x.dtype).reshape(shape) for s in (mean, scale))
    normal = (x - mean) * scale
    factor = _affine(scale, weight, None, shape)
    to_input = _input_gradient(grad, normal, factor, axes) if training else grad * factor
    return [to_input, (grad * normal).sum(axes), grad.sum(axes)]


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    x = x.widened()
    mean, variance = _moments(x, _over(range(-len(shape), 0)))
    scale = _inverse_deviation(variance, eps)
    return [_affine((x - mean) * scale, weight, bias, shape), mean, scale]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: list[bool],
) -> list[Value]:
    grad, scale, outer = grad.widened(), scale.widened(), range(x.rank - len(shape))
    normal = (x.widened() - mean.widened()) * scale
    to_input = _input_gradient(
        _affine(grad, weight, None, shape), normal, scale, range(-len(shape), 0)
    )
    return [to_input, (grad * normal).sum(outer), grad.sum(outer)]


# Group normalisation sums each channel first. So no large tensor has an axis of groups, and the
# channels can stay contiguous for the convolutions around it.


def _channel_means(x: Value) -> Value:
    return x.mean(range(2, x.rank), keep=True) if x.rank > 2 else x


def _for_each_channel(of_groups: Value, x: Value) -> Value:
    samples, channels = x.shape[:2]
    groups = of_groups.size // samples
    repeated = of_groups.reshape([samples, groups, 1]).broadcast_to(
        [samples, groups, channels // groups]
    )
    return repeated.reshape([samples, *_channel_shape(x)[1:]])


def _group_means(of_channels: Value, groups: int) -> Value:
    means = of_channels.reshape([of_channels.shape[0], groups, -1]).mean([2])
    return _for_each_channel(means, of_channels)


@lowers("native_group_norm")
def group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    samples: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Value]:
    x, shape = x.widened(), _channel_shape(x)
    mean, variance = _moments_in_one_pass(x, lambda y: _group_means(_channel_means(y), groups))
    scale = _inverse_deviation(variance, eps)
    result = _affine((x - mean) * _affine(scale, weight, None, shape), None, bias, shape)
    return [result, *(s.reshape([samples, groups, -1]).narrow(2, 0, 1) for s in (mean, scale))]


@lowers("native_group_norm_backward")
def group_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    samples: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: list[bool],
) -> list[Value]:
    grad, x, shape = grad.widened(), x.widened(), _channel_shape(x)
    mean, scale = (_for_each_channel(s.widened(), x) for s in (mean, scale))
    normal = (x - mean) * scale
    means = [_channel_means(grad * normal), _channel_means(grad)]
    slope, shift = (_group_means(_affine(s, weight, None, shape), groups) for s in means)
    to_input = (_affine(grad, weight, None, shape) - shift - normal * slope) * scale
    count = call.graph.real_size(pixels).to(x.dtype)
    return [to_input, *(s.sum([0, *range(2, x.rank)]) * count for s in means)]
