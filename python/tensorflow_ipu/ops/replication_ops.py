"""The replica's number."""

import tensorflow as tf

from tremula.tensorflow.markers import mark


def replication_index(name: str | None = None) -> tf.Tensor:
    return mark("replica", [], tf.TensorSpec([], tf.int32))
