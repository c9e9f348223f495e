"""Dropout."""

from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow.markers import mark


def dropout(
    x: Any,
    rate: float = 0.5,
    noise_shape: Any = None,
    seed: Any = None,
    name: str | None = None,
    ref: bool = True,
) -> tf.Tensor:
    """The mask differs for each use, replica, iteration and run, unless `seed` fixes it."""
    if not 0 <= rate < 1:
        raise ValueError(located(f"The dropout rate must be at least 0 and below 1, not {rate}."))
    x = tf.convert_to_tensor(x)
    shape = x.shape if noise_shape is None else tf.TensorShape(noise_shape)
    if shape.rank != x.shape.rank or any(
        n not in (1, m) for n, m in zip(shape.as_list(), x.shape.as_list())
    ):
        raise ValueError(
            located(f"Each entry of `noise_shape`, {shape}, must be 1 or as in {x.shape}.")
        )
    seeds = [] if seed is None else [tf.cast(seed, tf.int32)]
    if seeds and seeds[0].shape != [2]:
        raise ValueError(
            located(f"A dropout's seed is two integers, not of shape {seeds[0].shape}.")
        )
    with tf.name_scope(name or "dropout"):
        draws = mark("uniform", seeds, tf.TensorSpec(shape), unique=True)
        return tf.where(draws >= rate, x * (1 / (1 - rate)), tf.zeros_like(x))
