"""Layout and recomputation hints, and a pipeline's counter."""

from typing import Any

import tensorflow as tf

from tremula.errors import located

from . import pipelining_ops


def remap(x: Any, name: str | None = None) -> tf.Tensor:
    return tf.identity(x, name)


remap_deduce = recompute = block_recompute = remap


def get_current_iteration_counter(name: str | None = None, **hints: Any) -> tf.Tensor:
    """The micro-batch's place among those of one update."""
    counter = pipelining_ops._tracing.micro_batch
    if counter is None:
        raise ValueError(located("The iteration counter exists only in a pipeline's stages."))
    return counter
