"""Products with a matrix of few non-zero blocks, whose places are data.

A *pattern* is a float16 vector, as the metainfo of Graphcore's sparse layers is. It has four runs
of equal length: each block's row and column, divided by 2048 and modulo 2048. float16 holds such
numbers exactly. An unused entry's row is negative. The *values* have each block column by column.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow.markers import mark

__all__ = ["decode", "encode", "matmul"]

_BASE = 2048
_PATCH = 48


def encode(
    rows: Any, columns: Any, values: Any, capacity: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The pattern and the values, with room for `capacity` blocks. Equal places give equal
    patterns, in whatever order they come."""
    rows, columns = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
    count = len(rows)
    capacity = count if capacity is None else capacity
    if len(columns) != count or not count or np.size(values) % count:
        raise ValueError(
            located(
                f"{count} rows, {len(columns)} columns and {np.size(values)} values do not match."
            )
        )
    if count > capacity:
        raise ValueError(located(f"{count} blocks do not fit where there is room for {capacity}."))
    if min(rows.min(), columns.min()) < 0 or max(rows.max(), columns.max()) >= _BASE**2:
        raise ValueError(located(f"A block's row and column must be from 0 to {_BASE**2 - 1}."))
    blocks = np.reshape(values, (count, -1))
    order = np.lexsort((rows, columns))
    if blocks.shape[1] == 1:
        # In patches, whose rows and columns stay in the nearest cache; and within each along the
        # diagonals, so that no sum waits for the one before it.
        order = np.lexsort((rows, columns - rows, rows // _PATCH, columns // _PATCH))
    places = np.zeros((2, capacity), np.int64)
    places[0, count:] = -1
    places[:, :count] = rows[order], columns[order]
    padded = np.pad(blocks[order], ((0, capacity - count), (0, 0)))
    return np.stack(np.divmod(places, _BASE), axis=1).astype(np.float16).ravel(), padded.ravel()


def decode(pattern: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the blocks in use, row by row."""
    digits = np.reshape(pattern, (2, 2, -1)).astype(np.int64)
    rows, columns = digits[:, 0] * _BASE + digits[:, 1]
    order = np.lexsort((columns, rows))
    order = order[rows[order] >= 0]
    return rows[order], columns[order], np.reshape(values, (len(rows), -1))[order].ravel()


def matmul(
    x: Any, pattern: Any, values: Any, width: int, block_size: int = 1, transposed: bool = False
) -> tf.Tensor:
    """`x @ W`, or `x @ transpose(W)`, for a matrix `x` and a result that is `width` wide."""
    size = block_size
    x, pattern, values = (tf.convert_to_tensor(t) for t in (x, pattern, values))
    if x.shape.rank != 2 or not x.shape.is_fully_defined():
        raise ValueError(located(f"A sparse product needs a matrix of known shape, not {x.shape}."))
    (samples, depth), capacity = x.shape.as_list(), pattern.shape.num_elements() // 4
    if depth % size or width % size:
        raise ValueError(located(f"Blocks of {size} do not tile {depth} by {width}."))
    if values.shape.num_elements() != capacity * size**2 or values.dtype != x.dtype:
        raise ValueError(
            located(
                f"The pattern has {capacity} blocks of {size}, so it needs {capacity * size**2} "
                f"values of {x.dtype.name}, not {values.shape} of {values.dtype.name}."
            )
        )
    source, target = ("outputs", "inputs") if transposed else ("inputs", "outputs")
    shapes = {
        source: (samples, depth // size, size),
        "values": (capacity, size, size),
        target: (samples, width // size, size),
    }
    digits = tf.cast(tf.reshape(pattern, (2, 2, -1)), tf.int32)
    rows, columns = (digits[k, 0] * _BASE + digits[k, 1] for k in range(2))

    def solve(wanted: str, given: dict[str, tf.Tensor]) -> tf.Tensor:
        known = [role for role in ("inputs", "values", "outputs") if role != wanted]
        operands = [*(tf.reshape(given[role], shapes[role]) for role in known), rows, columns]
        return mark(
            "sparse_product", operands, tf.TensorSpec(shapes[wanted], x.dtype), wanted=wanted
        )

    @tf.custom_gradient
    def multiply(dense: tf.Tensor, weights: tf.Tensor) -> Any:
        def gradients(of_result: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            given = {source: dense, "values": weights, target: of_result}
            of_values = tf.where(rows[:, None, None] >= 0, solve("values", given), 0)
            return tf.reshape(solve(source, given), x.shape), tf.reshape(of_values, values.shape)

        result = solve(target, {source: dense, "values": weights})
        return tf.reshape(result, (samples, width)), gradients

    return multiply(x, values)
