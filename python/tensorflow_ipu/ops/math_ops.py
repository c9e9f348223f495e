"""Matrix products."""

from typing import Any

import tensorflow as tf


def serialized_matmul(
    a: Any,
    b: Any,
    serialization_factor: int,
    serialization_dimension: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Cutting it up saved memory on an IPU, and would save none here."""
    return tf.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b, name=name)
