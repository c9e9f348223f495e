"""Embeddings."""

from typing import Any

import tensorflow as tf

from .._absent import refusing

__getattr__ = refusing("embedding_ops", "Keep the table in a variable, and use embedding_lookup.")


def embedding_lookup(
    params: Any, ids: Any, *hints: Any, name: str | None = None, **more_hints: Any
) -> tf.Tensor:
    """Its gradient is dense, as an IPU's was."""

    @tf.custom_gradient
    def look_up(table: tf.Tensor) -> Any:
        def gradient(of_rows: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(of_rows, ids, tf.shape(table)[0])

        return tf.gather(table, ids, name=name), gradient

    return look_up(tf.convert_to_tensor(params))
