"""Normalisation within each sample."""

from typing import Any

import tensorflow as tf

from tremula.errors import located

_EPSILON = 1.53e-5


def _normalized(x: tf.Tensor, axis: int, groups: int, strided: bool, epsilon: float) -> tf.Tensor:
    """A strided group has every `groups`th channel."""
    shape = [-1 if n is None else n for n in x.shape.as_list()]
    split = [shape[axis] // groups, groups] if strided else [groups, shape[axis] // groups]
    grouped = tf.reshape(x, shape[:axis] + split + shape[axis + 1 :])
    within = [a for a in range(1, len(shape) + 1) if a != axis + strided]
    centred = grouped - tf.reduce_mean(grouped, within, keepdims=True)
    variance = tf.reduce_mean(centred * centred, within, keepdims=True)
    return tf.reshape(centred * tf.math.rsqrt(variance + epsilon), shape)


def group_norm(
    inputs: Any,
    groups: int = 2,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Any = None,
    reuse: Any = None,
    variables_collections: Any = None,
    training: bool = True,
    trainable: bool = True,
    scope: Any = None,
    strided_channel_grouping: bool = True,
    _kind: str = "GroupNorm",
) -> tf.Tensor:
    x = tf.convert_to_tensor(inputs)
    rank = x.shape.rank or 0
    if rank < 2 or channels_axis not in (1, -1, rank - 1, 1 - rank):
        raise ValueError(located(f"The channels must be axis 1 or the last of {x.shape}."))
    axis = channels_axis % rank
    channels = x.shape.as_list()[axis]
    if not channels or channels % groups:
        raise ValueError(located(f"{channels} channels do not divide into {groups} groups."))
    wide = tf.float32 if x.dtype == tf.float16 else x.dtype

    def parameter(name: str, default: Any) -> tf.Tensor:
        collections = variables_collections
        variable = tf.compat.v1.get_variable(
            name,
            [channels],
            x.dtype,
            (param_initializers or {}).get(name, default),
            trainable=trainable,
            collections=collections.get(name) if isinstance(collections, dict) else collections,
        )
        return tf.reshape(tf.cast(variable, wide), [channels] + [1] * (rank - 1 - axis))

    with tf.compat.v1.variable_scope(scope, _kind, reuse=reuse):
        beta = parameter("beta", tf.compat.v1.zeros_initializer()) if center else 0
        gamma = parameter("gamma", tf.compat.v1.ones_initializer()) if scale else 1
        normal = _normalized(
            tf.cast(x, wide), axis, groups, bool(strided_channel_grouping), epsilon
        )
        return tf.cast(normal * gamma + beta, x.dtype)


def layer_norm(inputs: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    return group_norm(inputs, 1, *args, **kwargs, _kind="LayerNorm")  # type: ignore[misc]


def instance_norm(inputs: Any, channels_axis: int = -1, *args: Any, **kwargs: Any) -> tf.Tensor:
    groups = tf.convert_to_tensor(inputs).shape.as_list()[channels_axis]
    return group_norm(inputs, groups, channels_axis, *args, **kwargs, _kind="InstanceNorm")  # type: ignore[misc]
