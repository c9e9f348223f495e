"""Graphcore's own operations, against plain formulas."""

import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import ipu

import tremula
from graphs import (
    assert_close,
    compiled,
    configure,
    infeed_of,
    new_outfeed,
    numbers,
    start,
    variable,
)
from tremula.tensorflow import sparse

v1 = tf.compat.v1


def with_gradients(result, *inputs):
    weights = numbers(*result.shape, seed=3)
    gradients = tf.gradients(result * tf.cast(weights, result.dtype), list(inputs))
    return [result, *map(tf.convert_to_tensor, gradients)]


def agree(session, ours, plain, *arrays):
    inputs = [v1.placeholder_with_default(x, x.shape) for x in arrays]
    results = compiled(lambda *xs: with_gradients(ours(*xs), *xs), inputs)
    start(session)
    assert_close(*session.run([results, with_gradients(plain(*inputs), *inputs)]))


def user_op(library, inputs, op_name="Build", **spec):
    path, attributes = f"/anywhere/lib{library}.so", json.dumps(spec)
    return ipu.custom_ops.precompiled_user_op(inputs, path, op_name=op_name, attributes=attributes)[
        0
    ]


class Pattern:
    def __init__(self, depth, width, size, count):
        self.shape, self.size = (depth, width), size
        places = np.random.default_rng(0).choice(depth * width // size**2, count, replace=False)
        rows, columns = np.divmod(places, width // size)
        self.pattern, self.values = sparse.encode(
            rows, columns, numbers(count * size**2), count + 2
        )
        rows, columns, positions = sparse.decode(self.pattern, np.arange(self.values.size))
        self.positions = positions
        within = np.arange(size)
        down, across = (
            rows[:, None, None] * size + within,
            columns[:, None, None] * size + within[:, None],
        )
        self.elements = np.stack(np.broadcast_arrays(down, across), -1).reshape(-1, 2)
        self.spec = {"input_size": depth, "output_size": width, "block_size": size}

    def dense(self, values):
        return tf.scatter_nd(self.elements, tf.gather(values, self.positions), self.shape)


@pytest.mark.parametrize(
    ("samples", "depth", "width", "size", "count"),
    [
        (5, 7, 3, 1, 9),
        (70, 30, 2100, 1, 4000),
        (33, 24, 12, 4, 7),
        (128, 256, 128, 16, 40),
        (1, 16, 8, 8, 1),
    ],
)
def test_sparse_products(samples, depth, width, size, count, session):
    p = Pattern(depth, width, size, count)
    agree(
        session,
        lambda x, values: sparse.matmul(x, p.pattern, values, width, size),
        lambda x, values: x @ p.dense(values),
        numbers(samples, depth),
        p.values,
    )


def test_the_pattern_format_stays():
    pattern, values = sparse.encode([2050, 1], [3, 2], np.arange(8), 3)
    assert pattern.dtype == np.float16
    assert pattern.tolist() == [0, 1, -1, 1, 2, 2047, 0, 0, 0, 2, 3, 0]
    assert values.tolist() == [4, 5, 6, 7, 0, 1, 2, 3, 0, 0, 0, 0]


def test_a_pattern_outside_the_matrix_is_refused(session):
    pattern, values = sparse.encode([0], [4], np.ones(1, "f"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="column 4, but the matrix has 4"):
        session.run(compiled(lambda: sparse.matmul(tf.ones([1, 2]), pattern, values, 4)))


@pytest.mark.parametrize(
    ("count", "replicas", "pooling"), [(1, 1, "NONE"), (2, 1, "SUM"), (2, 2, "MAX")]
)
@pytest.mark.engine_only
def test_the_dense_gradient_is_computed_only_on_request(count, replicas, pooling, session):
    configure(replicas)
    p, data = Pattern(64, 32, 4, 9), numbers(8 * replicas, 2, 64)
    infeed, outfeed = infeed_of(data), new_outfeed()
    dummy = variable("dummy", np.zeros((64, 32) if pooling == "NONE" else (16, 8), "f"))
    values = variable("values", p.values)

    def body(step, x):
        wanted = tf.equal(step, 7)
        y = user_op(
            "sparse_matmul", [x, p.pattern, values, wanted, dummy], **p.spec, pooling_type=pooling
        )
        gradient, dense = tf.gradients(tf.nn.l2_loss(y), [values, dummy])

        class Reporting(v1.train.GradientDescentOptimizer):
            def apply_gradients(self, pairs):
                sent = tf.cond(wanted, lambda: outfeed.enqueue(dense), tf.no_op)
                return tf.group(sent, super().apply_gradients(pairs))

        optimizer = ipu.optimizers.CrossReplicaGradientAccumulationOptimizerV2(
            Reporting(0.0), count
        )
        return step + 1, optimizer.apply_gradients([(gradient, values)])

    region = compiled(lambda: ipu.loops.repeat(8, body, [0], infeed))
    start(session, infeed)
    session.run(region)
    x = data[-replicas:]
    expected = x.transpose(0, 2, 1) @ x @ session.run(p.dense(p.values))
    if pooling != "NONE":
        expected = getattr(np, pooling.lower())(abs(expected).reshape(-1, 16, 4, 8, 4), (2, 4))
    assert_close(session.run(outfeed.dequeue()).reshape(expected.shape), expected)
    start(session, infeed)
    with tremula.profile(region) as profile:
        session.run(region)
    dense_flops = 2 * 2 * 64 * 32 * replicas
    assert sum(k.flops for k in profile.kernels) == dense_flops + 8 * 2 * 2 * 2 * replicas * 11 * 16


def test_sparse_embedding(session):
    p, ids = Pattern(6, 10, 1, 25), np.array([3, 9, 3, 0])
    agree(
        session,
        lambda v: user_op(
            "sparse_embedding", [ids.astype("f"), p.pattern, v], **p.spec, embedding_grad_scale="1"
        ),
        lambda v: tf.gather(tf.transpose(p.dense(v)), ids),
        p.values,
    )


def test_block_sparse_attention(session):
    blocks = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 1]])
    mask = {"sparsity_mask": "".join(map(str, blocks.ravel())) * 2}

    def ours(q, k, v):
        def op(name, inputs, **spec):
            return user_op("static_block_sparse", inputs, name, **mask, **spec)

        scores = op("BuildDDS", [q, k], block_size=[4, 5, 4])
        shares = op(
            "BuildSoftmax",
            [scores],
            dim_dense=[2, 12, 12],
            block_size=[4, 4],
            subblock_mask_type=[1, 1],
        )
        shapes = {"dim": [5, 12, 12], "block_size": [5, 4, 4]}
        return sum(op("BuildDSD", [v, shares], **shapes, transposed_rhs=t) for t in (True, False))

    def plain(q, k, v):
        shares = tf.nn.softmax(tf.where(np.tril(np.kron(blocks, np.ones((4, 4)))) > 0, q @ k, -1e9))
        return tf.matmul(v, shares, transpose_b=True) + v @ shares

    agree(session, ours, plain, numbers(2, 12, 5), numbers(2, 5, 12), numbers(2, 5, 12, seed=1))


def test_embedding_lookup(session):
    ids = np.array([[1, 4], [1, 0]])
    agree(
        session,
        lambda t: ipu.embedding_ops.embedding_lookup(t, ids),
        lambda t: tf.gather(t, ids),
        numbers(5, 3),
    )


@pytest.mark.parametrize(
    ("norm", "groups"),
    [
        (ipu.normalization_ops.group_norm, [0, 1, 0, 1, 0, 1]),
        (
            lambda x: ipu.normalization_ops.group_norm(x, strided_channel_grouping=False),
            [0, 0, 0, 1, 1, 1],
        ),
        (ipu.normalization_ops.layer_norm, [0] * 6),
        (ipu.normalization_ops.instance_norm, range(6)),
    ],
)
def test_normalization(norm, groups, session):
    def plain(x):
        def channel(c):
            group = tf.gather(x, [k for k in range(6) if groups[k] == groups[c]], axis=2)
            mean, variance = tf.nn.moments(group, [1, 2], keepdims=True)
            return (x[..., c : c + 1] - mean) / tf.sqrt(variance + 1.53e-5)

        return tf.concat([channel(c) for c in range(6)], 2)

    agree(session, norm, plain, numbers(2, 5, 6))
    assert [v.name.partition("Norm")[2] for v in v1.trainable_variables()] == [
        "/beta:0",
        "/gamma:0",
    ]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {}), ("GRU", {"reset_after": False}), ("GRU", {"reset_after": True})],
)
def test_recurrent_layers_match_keras(kind, options):
    x = numbers(4, 2, 3)
    layer = getattr(ipu.rnn_ops, f"Popnn{kind}")(
        5, bias_initializer=v1.random_normal_initializer(), **options
    )
    with tf.Graph().as_default(), v1.Session() as session:
        result = compiled(lambda: layer(x)[0])
        start(session)
        [actual], (kernel, biases) = session.run([result, layer.trainable_variables])
    reference = getattr(tf.keras.layers, kind)(5, return_sequences=True, **options)
    reference.build((2, 4, 3))
    biases = biases.swapaxes(0, 1).reshape(2, -1) if biases.ndim == 3 else biases.ravel()
    reference.set_weights([kernel[:3], kernel[3:], biases])
    assert_close(actual.swapaxes(0, 1), reference(x.swapaxes(0, 1)))
