"""The ops behind `ipu_sparse_ops`'s layers. `spec` is their JSON attribute."""

from typing import Any

import tensorflow as tf

from tremula.tensorflow import sparse

_POOLINGS = {"SUM": tf.reduce_sum, "AVG": tf.reduce_mean, "MAX": tf.reduce_max}


def _dense_gradient(spec: Any, x: tf.Tensor, of_result: tf.Tensor) -> tf.Tensor:
    dense, size = tf.matmul(x, of_result, transpose_a=True), spec["block_size"]
    if spec["pooling_type"] == "NONE" or size == 1:
        return dense
    blocks = tf.reshape(dense, [-1, size, spec["output_size"] // size, size])
    return _POOLINGS[spec["pooling_type"]](tf.abs(blocks), [1, 3])


def matmul(
    spec: Any, x: Any, metainfo: Any, values: Any, wants_dense: Any, dummy: Any
) -> tf.Tensor:
    """The dummy's gradient is the dense one. The compiler computes it only where it is used, so
    `wants_dense` matters only if it is known to be false."""
    x = tf.convert_to_tensor(x)
    result = sparse.matmul(x, metainfo, values, spec["output_size"], spec["block_size"])
    known = tf.get_static_value(wants_dense)

    @tf.custom_gradient
    def tie(passed: tf.Tensor, weights: tf.Tensor) -> Any:
        def gradients(of_result: tf.Tensor) -> Any:
            if known is not None and not known:
                return of_result, tf.zeros(weights.shape, weights.dtype)
            return of_result, _dense_gradient(spec, x, of_result)

        return tf.identity(passed), gradients

    return tie(result, tf.convert_to_tensor(dummy))


def embedding(spec: Any, ids: Any, metainfo: Any, values: Any) -> tf.Tensor:
    """A token's vector is its column of the projection's matrix."""
    size, scale = spec["block_size"], float(spec["embedding_grad_scale"])
    # The ids arrive converted to float32.
    chosen = tf.one_hot(tf.cast(ids, tf.int32), spec["output_size"], dtype=values.dtype.base_dtype)

    @tf.custom_gradient
    def scaled(weights: tf.Tensor) -> Any:
        return tf.identity(weights), lambda gradient: gradient * scale

    weights = scaled(tf.convert_to_tensor(values))
    return sparse.matmul(chosen, metainfo, weights, spec["input_size"], size, transposed=True)
