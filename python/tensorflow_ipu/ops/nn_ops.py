"""Activations."""

from typing import Any

import tensorflow as tf

from .functional_ops import outlined_function

multi_conv = outlined_function


def gelu(x: Any, approximate: bool = True, name: str | None = None) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    # The cube of a float16 overflows from 41.
    wide = tf.cast(x, tf.float32) if x.dtype == tf.float16 else x
    return tf.cast(tf.nn.gelu(wide, approximate=bool(approximate), name=name), x.dtype)
