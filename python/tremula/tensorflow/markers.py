"""Puts what only an IPU's TensorFlow had into a graph, as custom calls that the importer knows."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow import region, tracing
from tremula.tensorflow.private import gen_xla_ops

_numbers = itertools.count()


def _stateful_op() -> tf.Tensor:
    """It computes nothing, but TensorFlow keeps it, and keeps it in order."""
    return tf.raw_ops.Empty(shape=tf.constant([], tf.int32), dtype=tf.int32)


def _custom_call(
    target: str, operands: Sequence[Any], results: Sequence[Any], effect: bool, config: Any
) -> Any:
    return gen_xla_ops.xla_custom_call_v2(
        operands=operands,
        call_target_name=target,
        backend_config=json.dumps(config),
        has_side_effect=effect,
        result_dtypes=[spec.dtype for spec in results],
        result_shapes=[spec.shape for spec in results],
        name=target,
    )


def mark(
    target: str, operands: Sequence[Any], result: tf.TensorSpec, unique: bool = False, **config: Any
) -> tf.Tensor:
    """A `unique` one is not merged with its like."""
    if not result.shape.is_fully_defined():
        raise ValueError(
            located(f"This needs a known shape, not {result.shape}. Use tf.ensure_shape.")
        )
    config["number"] = next(_numbers) if unique else 0
    return region.within_region(lambda: _custom_call(target, operands, [result], False, config)[0])


def mark_effect(
    target: str, operands: Sequence[Any], results: Sequence[tf.TensorSpec], **config: Any
) -> tuple[list[tf.Tensor], tf.Operation]:
    """The results, and an operation that stands for the effect."""
    with tf.control_dependencies([_stateful_op()]):
        # An operation with no results cannot be depended on.
        given = _custom_call(target, operands, results or [tf.TensorSpec([])], True, config)
    with tf.control_dependencies(given):
        return list(given[: len(results)]), _stateful_op().op


def every_nth_step(
    count: int, terms: Sequence[Any], use_sums: Callable[[list[Any]], Any]
) -> tf.Operation:
    """Sums `terms` over `count` steps, and runs what `use_sums` builds on the last of them.

    The sums of half types are float32. A term may be None.
    """
    is_due = mark("update_is_due", [], tf.TensorSpec([], tf.bool), unique=True, count=count)

    def summed(term: Any) -> Any:
        term = tf.convert_to_tensor(term)
        is_half = term.dtype in (tf.float16, tf.bfloat16)
        total = tf.TensorSpec(term.shape, tf.float32 if is_half else term.dtype)
        return mark("accumulate", [term, is_due], total, unique=True)

    sums = [None if term is None else summed(term) for term in terms]
    with tracing.functional_control_flow():
        return tf.group(tf.cond(is_due, lambda: tf.group(use_sums(sums)), tf.no_op))
