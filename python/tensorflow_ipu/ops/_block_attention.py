"""Attention with a fixed mask of blocks. `spec` is the op's JSON attribute.

A sparse matrix is its non-zero blocks, one in each row, in the mask's order.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

_ZERO_ABOVE_DIAGONAL, _ZERO_BELOW_DIAGONAL = 1, 2


class _Mask:
    """Over a batch of matrices."""

    def __init__(self, spec: Any, batch: Any, rows: int) -> None:
        flags = np.array(list(spec["sparsity_mask"])) == "1"
        self.matrices, self.rows, self.columns = flags.reshape(math.prod(batch), rows, -1).shape
        self.matrix, self.row, self.column = np.nonzero(flags.reshape(self.matrices, rows, -1))
        self.all_rows = (self.matrix * self.rows + self.row).astype(np.int32)
        self.all_columns = (self.matrix * self.columns + self.column).astype(np.int32)


def _strips(x: tf.Tensor, width: int) -> tf.Tensor:
    """Cuts each matrix into strips of columns: (strip, row, column)."""
    rows, columns = x.shape.as_list()[-2:]
    cut = tf.transpose(tf.reshape(x, [-1, rows, columns // width, width]), [0, 2, 1, 3])
    return tf.reshape(cut, [-1, rows, width])


def sampled_product(spec: Any, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The mask's blocks of `a @ b`."""
    *batch, rows, depth = a.shape.as_list()
    height, _, width = spec["block_size"]
    mask = _Mask(spec, batch, rows // height)
    left = tf.gather(tf.reshape(a, [-1, height, depth]), mask.all_rows)
    return tf.reshape(left @ tf.gather(_strips(b, width), mask.all_columns), [-1, height * width])


def product(spec: Any, dense: tf.Tensor, blocks: tf.Tensor) -> tf.Tensor:
    """`dense @ sparse`, or with the transpose of the sparse matrix."""
    *batch, rows, depth = dense.shape.as_list()
    inner, outer = spec["block_size"][1:]
    if spec["transposed_rhs"]:
        mask = _Mask(spec, batch, spec["dim"][2] // outer)
        reads, writes, count = mask.all_columns, mask.all_rows, mask.rows
        blocks = tf.transpose(tf.reshape(blocks, [-1, outer, inner]), [0, 2, 1])
    else:
        mask = _Mask(spec, batch, depth // inner)
        reads, writes, count = mask.all_rows, mask.all_columns, mask.columns
    terms = tf.gather(_strips(dense, inner), reads) @ tf.reshape(blocks, [-1, inner, outer])
    strips = tf.math.unsorted_segment_sum(terms, writes, mask.matrices * count)
    joined = tf.transpose(tf.reshape(strips, [-1, count, rows, outer]), [0, 2, 1, 3])
    return tf.reshape(joined, [*batch, rows, count * outer])


def softmax(spec: Any, blocks: tf.Tensor) -> tf.Tensor:
    """Along each row, over its non-zero elements."""
    *batch, rows, _ = spec["dim_dense"]
    height, width = spec["block_size"]
    mask = _Mask(spec, batch, rows // height)
    row = (mask.row[:, None] * height + np.arange(height))[:, :, None]
    column = (mask.column[:, None] * width + np.arange(width))[:, None, :]
    kind = np.array(spec["subblock_mask_type"])[mask.matrix, None, None]
    hidden = (kind == _ZERO_ABOVE_DIAGONAL) & (column > row) | (kind == _ZERO_BELOW_DIAGONAL) & (
        column < row
    )
    logits = tf.where(
        hidden, tf.float32.min, tf.cast(tf.reshape(blocks, [-1, height, width]), tf.float32)
    )

    def of_whole_rows(within_blocks: tf.Tensor, join: Any) -> tf.Tensor:
        joined = join(within_blocks, mask.all_rows, mask.matrices * mask.rows)
        return tf.gather(joined, mask.all_rows)[:, :, None]

    largest = tf.stop_gradient(
        of_whole_rows(tf.reduce_max(logits, 2), tf.math.unsorted_segment_max)
    )
    powers = tf.exp(logits - largest)
    shares = powers / of_whole_rows(tf.reduce_sum(powers, 2), tf.math.unsorted_segment_sum)
    return tf.reshape(tf.cast(tf.where(hidden, 0.0, shares), blocks.dtype), blocks.shape)
