"""Sums over the replicas, or over groups of consecutive ones."""

from typing import Any

import tensorflow as tf

from tremula.tensorflow.markers import mark


def _over_replicas(x: Any, group: int | None, mean: bool) -> tf.Tensor:
    @tf.custom_gradient
    def combine(value: tf.Tensor) -> Any:
        result = tf.TensorSpec(value.shape, value.dtype)
        total = mark("replica_sum", [value], result, group=group, mean=mean)
        return total, lambda gradient: _over_replicas(gradient, group, mean)

    return combine(tf.convert_to_tensor(x))


def cross_replica_sum(x: Any, replica_group_size: Any = None, name: str | None = None) -> tf.Tensor:
    is_name = isinstance(replica_group_size, str)  # which came second, before there were groups
    return _over_replicas(x, None if is_name else replica_group_size, mean=False)


def cross_replica_mean(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> tf.Tensor:
    return _over_replicas(x, replica_group_size, mean=True)


def assume_equal_across_replicas(tensors: Any, inplace: bool = False) -> Any:
    """Where it matters, a run checks that they are."""
    return tensors
