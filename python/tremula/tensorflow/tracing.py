"""Traces a Python function into a graph of its own, whose variables live in the graph around it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow import private
from tremula.tensorflow.private import control_flow_ops, control_flow_util, func_graph, ops
from tremula.tensorflow.sources import notes_of


@contextlib.contextmanager
def functional_control_flow() -> Iterator[None]:
    """XLA needs loops and conditionals as functions, which TensorFlow 1's were not."""
    before, control_flow_util.ENABLE_CONTROL_FLOW_V2 = (
        control_flow_util.ENABLE_CONTROL_FLOW_V2,
        True,
    )
    try:
        yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def _lifted(tensor: Any, copies: dict[Any, Any]) -> Any:
    """Computes the tensor again in the outermost graph, which is the default one."""
    graph = tf.compat.v1.get_default_graph()
    if not isinstance(tensor, ops.SymbolicTensor) or tensor.graph is graph:
        return tensor
    op = tensor.op
    if op.type in ("Placeholder", "XlaCustomCallV2"):
        for outer, inner in tensor.graph.captures:
            if inner is tensor:
                return _lifted(outer, copies)
        raise ValueError(
            located("A variable's initial value depends on a loop's data. Give it an initializer.")
        )
    if op not in copies:
        inputs = [_lifted(x, copies) for x in op.inputs]
        attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
        copies[op] = graph.create_op(op.type, inputs, attrs=attributes)
    return copies[op].outputs[tensor.value_index]


def _create_outside(create: Callable[..., Any], **arguments: Any) -> Any:
    with tf.init_scope():
        arguments["initial_value"] = _lifted(arguments.get("initial_value"), {})
        return create(**arguments | {"use_resource": True})


def drop_unreturned(returned: Iterable[Any]) -> None:
    """In TensorFlow 1, an assignment that no result depends on does not run. In a function it
    would, so this hides such operations from the function that is being traced."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return
    graph = tf.compat.v1.get_default_graph()
    all_operations = graph.get_operations
    needed = {getattr(x, "op", x) for x in returned}
    for op in reversed(all_operations()):
        if op in needed or "always_runs" in notes_of(graph).get(op.name, ()):
            needed.update([op], op.control_inputs, (x.op for x in op.inputs))
    dropped: set[Any] = set()
    for op in all_operations():
        if op not in needed and (
            private.is_stateful(op)
            or dropped.intersection([*op.control_inputs, *(x.op for x in op.inputs)])
        ):
            dropped.add(op)
    graph.get_operations = lambda: [op for op in all_operations() if op not in dropped]


def _forget_inner_tensors(collections: dict[str, list[Any]], before: dict[str, int]) -> None:
    """Another region, or a summary, could not use them."""
    for name, items in collections.items():
        known = before.get(name, 0)
        items[known:] = [
            x
            for x in items[known:]
            if not (isinstance(x, (tf.Tensor, tf.Operation)) and x.graph.building_function)
        ]


def trace(computation: Callable[[], Any]) -> tuple[func_graph.FuncGraph, Any]:
    """The graph, whose outputs are the returned tensors, and what the function returned."""
    returned: list[Any] = []

    def tensors_only() -> list[tf.Tensor]:
        # In this context, the gradients of loops and conditionals take a form that XLA knows.
        for_xla = control_flow_ops.XLAControlFlowContext()
        for_xla.Enter()
        try:
            returned.append(computation())
        finally:
            for_xla.Exit()
        flat = [x for x in tf.nest.flatten(returned, expand_composites=False) if x is not None]
        operations = [x for x in flat if isinstance(x, tf.Operation)]
        tensors = [
            tf.identity(tf.convert_to_tensor(x)) for x in flat if not isinstance(x, tf.Operation)
        ]
        tf.compat.v1.get_default_graph().control_outputs.append(tf.group(operations))
        drop_unreturned(tensors + operations)
        return tensors

    with contextlib.ExitStack() as stack:
        stack.enter_context(functional_control_flow())
        collections = None
        if not tf.compat.v1.executing_eagerly_outside_functions():
            collections = private.collections_of(tf.compat.v1.get_default_graph())
            stack.callback(
                _forget_inner_tensors, collections, {k: len(v) for k, v in collections.items()}
            )
            stack.enter_context(tf.variable_creator_scope(_create_outside))
        graph = func_graph.FuncGraph("region", collections=collections)
        func_graph.func_graph_from_py_func("region", tensors_only, [], {}, func_graph=graph)
    return graph, returned[0]
