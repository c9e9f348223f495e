"""TensorFlow's operations and their gradients, against its own kernels."""

import numpy as np
import pytest
import tensorflow as tf

from graphs import assert_close, compiled, numbers

X, Y = numbers(4, 6), numbers(4, 6, seed=1)
IMAGE, CUBE = numbers(2, 9, 8, 4), numbers(3, 4, 5)
WHOLE = (numbers(4, 6) * 50).astype(np.int32)
IDS = np.array([[3, 0], [1, 3]], np.int32)
m, nn = tf.math, tf.nn


def each(*functions):
    return lambda *xs: [f(*xs) for f in functions]


def batch_norm(x, scale, offset):
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset)[0]


def recurrence(x, w):
    return tf.scan(lambda state, row: tf.tanh(state @ w + row), x, tf.zeros_like(x[0]))


def collatz(n):
    def step(n, count):
        return tf.cond(tf.equal(n % 2, 0), lambda: n // 2, lambda: 3 * n + 1), count + 1

    return tf.while_loop(lambda n, _: n > 1, step, [n, 0])


def unsigned(x, dtype):
    a = tf.cast(x, dtype)
    b = a[::-1] % 7 + 1
    results = [a // b, a % b, tf.maximum(a, b), tf.bitwise.right_shift(a, b), a + b, a < b]
    return [*results, tf.cast(a, tf.float64)]


CASES = {
    "activations": (
        each(nn.relu, nn.relu6, nn.elu, nn.selu, nn.softplus, nn.softsign, nn.leaky_relu, nn.gelu),
        X,
    ),
    "curves": (each(m.sigmoid, m.tanh, m.erf, m.exp, m.expm1, m.sin, m.cos, m.atan, m.sinh), X),
    "positive": (each(m.log, m.log1p, m.sqrt, m.rsqrt, m.reciprocal, m.lgamma), abs(X) + 0.1),
    "rounding": (each(m.floor, m.ceil, m.round, m.sign, m.abs, m.is_finite, m.is_nan), X * 3),
    "binary": (each(m.maximum, m.divide_no_nan, m.squared_difference, m.atan2, m.floormod), X, Y),
    "powers": (lambda x, y: [x**2, x**3, abs(x) ** y, tf.cast(x * 2, tf.int32) ** 3], X, Y),
    "integers": (lambda a: [a // 7, a % -5, a & 9, tf.bitwise.left_shift(a, 3), abs(a)], WHOLE),
    "uint32": (lambda a: unsigned(a, tf.uint32), WHOLE),
    "uint64": (lambda a: unsigned(a, tf.uint64), WHOLE),
    "bitcasts": (
        lambda x: [tf.bitcast(x, tf.uint8), tf.bitcast(tf.reshape(x, [-1, 2]), tf.int64)],
        X,
    ),
    "bfloat16": (lambda x: [x, tf.cast(x, tf.float32)], X.astype(tf.bfloat16.as_numpy_dtype)),
    "reductions": (
        lambda x: (
            [f(x, [0, 2]) for f in (m.reduce_sum, m.reduce_max, m.reduce_min, m.reduce_std)]
            + [m.reduce_any(x > 1, 1), m.reduce_all(x > -1, 0), m.reduce_logsumexp(x, 1)]
        ),
        CUBE,
    ),
    "products": (lambda x: m.reduce_prod(x, 1), X),
    "arg extremes": (lambda x, a: [m.argmax(x, 1), m.argmin(x, 0), m.argmin(a % 3, 1)], X, WHOLE),
    "running sums": (
        lambda x: [m.cumsum(x, 1, e, r) for e in (False, True) for r in (False, True)],
        CUBE,
    ),
    "sorting": (lambda x, a: [tf.sort(x), tf.argsort(x, 0), *m.top_k(a % 5, 3)], X, WHOLE),
    "losses": (
        lambda x, y: [
            nn.sparse_softmax_cross_entropy_with_logits([0, 5, 2, 2], x),
            nn.softmax_cross_entropy_with_logits(nn.softmax(y), x),
            nn.sigmoid_cross_entropy_with_logits(m.sigmoid(y), x),
            m.in_top_k([0, 5, 2, 2], x, 2),
        ],
        X,
        Y,
    ),
    "views": (
        lambda x: [x[::-1, 1:4:2], tf.transpose(x), tf.tile(x, [2, 1, 3]), tf.roll(x, 2, 2)],
        CUBE,
    ),
    "joins": (lambda x, y: [tf.concat([x, y[:0], y], 0), tf.stack([x, y], 1)], X, Y),
    "padding": (
        lambda x, y: [
            tf.pad(x, [[1, 2], [0, 3]], constant_values=y[0, 0]),
            tf.pad(x, [[1, 2], [2, 1]], "REFLECT"),
            tf.linalg.band_part(x, 1, 0),
        ],
        X,
        Y,
    ),
    "empty": (lambda x: [x[:0], m.reduce_sum(x[:0], 0), x[:, :0] @ tf.transpose(x[:, :0])], X),
    "gathers": (
        lambda x, i: [
            tf.gather(x, i, axis=1),
            tf.gather(x[:2], i, batch_dims=1),
            tf.gather_nd(tf.transpose(x, [1, 2, 0]), i),
            tf.one_hot(i, 4),
        ],
        CUBE,
        IDS,
    ),
    "scatters": (
        lambda x, i: [
            m.unsorted_segment_sum(x, tf.reshape(i, [-1]) - 1, 3),
            m.unsorted_segment_max(x, tf.reshape(i, [-1]) % 2, 2),
            tf.tensor_scatter_nd_update(x, i, x[0, :2]),
        ],
        X,
        IDS,
    ),
    "slices by data": (lambda x, i: [x[i[0, 0]], tf.slice(x, i[1], [2, 2])], X, IDS),
    "matrices": (lambda x, y: [x @ tf.transpose(y), tf.einsum("ij,kj->jki", x, y)], X, Y),
    "batched matrices": (lambda a, b: tf.matmul(a, b, transpose_b=True), CUBE, numbers(3, 2, 5)),
    "convolutions": (
        lambda x, w: [
            nn.conv2d(x, w, 1, "SAME"),
            nn.conv2d(x, w, 2, "SAME"),
            nn.conv2d(x, w, [3, 2], "VALID"),
            nn.atrous_conv2d(x, w, 2, "SAME"),
            nn.conv2d(x, w[:1, :1], 2, "VALID"),
        ],
        IMAGE,
        numbers(3, 2, 4, 5),
    ),
    "transposed convolution": (
        lambda x, w: nn.conv2d_transpose(x, w, [2, 18, 16, 3], 2),
        IMAGE,
        numbers(3, 3, 3, 4),
    ),
    "depthwise convolution": (
        lambda x, w: nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
        IMAGE,
        numbers(3, 3, 4, 2),
    ),
    "pooling": (
        lambda x: [
            f(x, *a) for f in (nn.max_pool, nn.avg_pool) for a in [(2, 2, "VALID"), (3, 2, "SAME")]
        ],
        IMAGE,
    ),
    "resizing": (
        lambda x: [tf.image.resize(x, [12, 5]), tf.image.resize(x, [18, 16], "nearest")],
        IMAGE,
    ),
    "batch norm": (batch_norm, IMAGE, numbers(4), numbers(4, seed=1)),
    "conditionals": (
        lambda x, y: [
            tf.cond(x[0, 0] > y[0, 0], lambda: x * y, lambda: x + y),
            tf.cond(x[0, 0] < y[0, 0], lambda: x[0] * 2, lambda: y[0]),
            tf.switch_case(tf.cast(x[0, 0] * 0 + 1, tf.int32), [lambda: x, lambda: -y, lambda: y]),
        ],
        X,
        Y,
    ),
    "recurrence": (recurrence, CUBE, numbers(5, 5)),
    "loop of unknown length": (collatz, np.int32(27)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_stock_kernels(name, session):
    function, *arrays = CASES[name]
    inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in arrays]

    def with_gradients(*xs):
        results = tf.nest.flatten(function(*xs))
        floats = [y for y in results if y.dtype == tf.float32]
        loss = sum(tf.reduce_sum(y * numbers(*y.shape, seed=2)) for y in floats)
        gradients = tf.gradients(loss, [x for x in xs if x.dtype == tf.float32]) if floats else []
        return results + [tf.convert_to_tensor(g) for g in gradients if g is not None]

    fetches = compiled(with_gradients, inputs), with_gradients(*inputs)
    actual, expected = session.run(fetches, dict(zip(inputs, arrays)))
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_close(actual, expected)


def test_random_numbers_have_their_distributions(session):
    def draw(seed):
        size = [20000]
        return [
            tf.random.uniform(size, 2, 4),
            tf.random.normal(size, 3, 2),
            tf.random.uniform(size, 0, 7, tf.int32),
            tf.random.stateless_uniform(size, seed, 0, 6),
            tf.random.stateless_normal(size, seed) + 3,
            tf.random.truncated_normal(size, 3),
            tf.random.categorical(m.log([[0.25, 0.25, 0.5]]), size[0]),
        ]

    results = compiled(draw, [tf.compat.v1.placeholder_with_default([1, 2], [2])])
    first, second = session.run(results), session.run(results)
    assert_close([x.mean() for x in first], [3, 3, 3, 3, 3, 3, 1.25], 0.02)
    assert_close([x.std() for x in first], [0.577, 2, 2, 1.732, 1, 0.88, 0.829], 0.02)
    repeats = [(a == b).all() for a, b in zip(first, second)]
    assert repeats == [False, False, False, True, True, False, False]
