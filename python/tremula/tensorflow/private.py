"""TensorFlow's private names. Any release can change them, so other files get them here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.client.session import BaseSession
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context as eager
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, func_graph, ops
from tensorflow.python.ops import (
    control_flow_ops,
    control_flow_util,
    gen_dataset_ops,
    gen_nn_ops,
    handle_data_util,
    resource_variable_ops,
)
from tensorflow.python.ops.rnn_cell_impl import LSTMStateTuple

__all__ = [
    "LSTMStateTuple",
    "atomic_function",
    "auto_control_deps_utils",
    "control_flow_ops",
    "control_flow_util",
    "distribute_lib",
    "eager",
    "func_graph",
    "gen_dataset_ops",
    "gen_nn_ops",
    "gen_xla_ops",
    "hlo_pb2",
    "ops",
    "xla_data_pb2",
]


EagerTensor = ops.EagerTensor
dtype_number = EagerTensor._datatype_enum
is_under_a_tape = record.could_possibly_record
_execute_fast = pywrap_tfe.TFE_Py_FastPathExecute


def wrap_eager_operations(wrapper: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """It gets the name and inputs of each operation or function, and a way to execute that."""

    def wrapped(execute: Any, name: int, inputs: int | slice) -> Any:
        return lambda *args: wrapper(args[name], args[inputs], lambda: execute(*args))

    pywrap_tfe.TFE_Py_FastPathExecute = wrapped(_execute_fast, 1, slice(3, None))
    for entry in "TFE_Py_Execute", "TFE_Py_ExecuteCancelable":
        setattr(pywrap_tfe, entry, wrapped(getattr(pywrap_tfe, entry), 2, 3))


def on_eager_context(action: Callable[[Any], None]) -> None:
    """Now, or when it is made. Making it early would defeat a later `disable_eager_execution`."""
    if eager.context_safe():
        return action(eager.context())
    initialise = eager.Context.__init__

    def initialise_and_act(context: Any, *args: Any, **kwargs: Any) -> None:
        initialise(context, *args, **kwargs)
        action(context)

    eager.Context.__init__ = initialise_and_act


def assign_unwatched(handle: tf.Tensor, value: tf.Tensor) -> None:
    with eager.eager_mode(), record.stop_recording():
        _execute_fast(eager.context(), "AssignVariableOp", None, handle, value)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in a `tf.function` of its own."""
    return tf.__internal__.autograph.tf_convert(
        function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    )


def handle_data(resource: tf.Tensor) -> Any:
    if tf.is_symbolic_tensor(resource):
        return handle_data_util.get_resource_handle_data(resource)
    return resource._handle_data


def resource_name(handle: tf.Tensor) -> str:
    """Equal for all eager handles of one resource."""
    return str(handle._summarize_value())


def is_iterator(handle: tf.Tensor) -> bool:
    return "IteratorResource" in resource_name(handle)


def eager_handle_of(x: Any) -> tf.Tensor | None:
    """None unless it is an eager variable."""
    if not isinstance(x, resource_variable_ops.BaseResourceVariable):
        return None
    handle = getattr(x, "_handle", None)
    return handle if type(handle) is EagerTensor else None


def is_reference(dtype: tf.DType) -> bool:
    return bool(dtype._is_ref_dtype)


def numpy_view(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(tensor._numpy())


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def collections_of(graph: tf.Graph) -> dict[Any, list[Any]]:
    return graph._collections


def function_named(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name)


def functions_of(dataset: tf.data.Dataset) -> list[Any]:
    return dataset._functions()


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return dataset._inputs()


def options_of(dataset: tf.data.Dataset) -> tf.data.Options:
    """Unlike `options()`, it works in a graph too."""
    return dataset._options_attr


def with_spec(dataset: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    """The same elements, of which less may be known."""
    return dataset_ops._RestructuredDataset(dataset, spec)


def resource_of(iterator: Any) -> tf.Tensor:
    return iterator._iterator_resource


def start_anew(iterator: Any, dataset: tf.data.Dataset) -> None:
    gen_dataset_ops.make_iterator(dataset._variant_tensor, resource_of(iterator))


def wrap_session_runs(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    BaseSession._do_call = wrap(BaseSession._do_call)


@contextlib.contextmanager
def in_strategy(strategy: Any) -> Iterator[None]:
    """Its cross-replica context, inside any other. None stands for the default strategy."""
    own = strategy and distribute_lib._CrossReplicaThreadMode(strategy)
    distribute_lib._push_per_thread_mode(own or distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def default_strategy_class() -> Any:
    distribute_lib._get_default_replica_mode()  # made at its first use, under a lock
    return distribute_lib._DefaultDistributionStrategy
