"""Compiled regions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow.region import compile_region

from ._calling import as_list, call, split_results


def compile(computation: Callable[..., Any], inputs: Any = None) -> Any:
    """Builds a region from one call. Fetching any of its results runs all of it."""
    if not isinstance(inputs, (list, tuple, type(None))):
        raise TypeError(located(f"`inputs` must be a list, not a {type(inputs).__name__}."))
    given = tf.nest.map_structure(tf.convert_to_tensor, as_list(inputs))
    returned = compile_region(lambda: call(computation, tf.nest.map_structure(tf.identity, given)))
    if isinstance(returned, dict) or any(map(tf.nest.is_nested, as_list(returned))):
        return returned
    tensors, operations = split_results(returned)
    return tensors or operations[0]
