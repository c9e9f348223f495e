"""Has TensorFlow lower a traced graph to HLO."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow.hlo.module import Computation, read_module
from tremula.tensorflow.private import atomic_function, gen_xla_ops, ops
from tremula.tensorflow.sources import Sources


@dataclass
class Lowered:
    entry: Computation
    parameters: list[int]  # the argument that each is
    constants: list[int]  # arguments that decide a shape, and so are part of the program
    written: dict[int, int]  # for an argument, the result that is its new value


def _explained(error: Exception, sources: Sources, line: str) -> Exception:
    """TensorFlow's message buries the cause among stack traces."""
    text = str(error)
    kind = tf.errors.InvalidArgumentError
    node = re.search(r"\{\{node (\S+)\}\}", text)
    if node:
        line = sources.named("", node[1]).line or line
    if unsupported := re.search(r"on XLA_CPU_JIT: (\w+)", text):
        kind = tf.errors.UnimplementedError
        cause = (
            f"{unsupported[1]} cannot be compiled with these types. Compute it outside the region."
        )
    else:
        cause = "The region cannot be compiled: " + text.strip().partition("\n")[0]
    return kind(None, None, located(cause, line))


class Lowerer:
    def __init__(self, graph: Any, sources: Sources, line: str) -> None:
        self._graph, self._sources, self._line = graph, sources, line
        self._function = atomic_function.from_func_graph(f"region_{ops.uid()}", graph, {})

    def lower(self, arguments: Sequence[np.ndarray]) -> Lowered:
        """The arguments are the graph's captures, with values in place of variables."""
        with tf.__internal__.eager_context.eager_mode(), tf.device("/device:CPU:0"):
            given = [
                tf.compat.v1.Variable(x, use_resource=True, collections=[])
                if capture.dtype == tf.resource
                else tf.constant(x)
                for x, capture in zip(arguments, self._graph.inputs)
            ]
            is_variable = [isinstance(x, tf.Variable) for x in given]

            @tf.function(jit_compile=True, autograph=False)
            def region(*tensors: tf.Tensor) -> Any:
                passed = iter(tensors)
                inputs = [x if kept else next(passed) for x, kept in zip(given, is_variable)]
                # This shows what became of each argument: a parameter, or a constant.
                listed = gen_xla_ops.xla_custom_call_v2(
                    [tf.convert_to_tensor(x) for x in inputs],
                    "arguments",
                    "",
                    True,
                    [tf.int32],
                    [[]],
                )
                with tf.control_dependencies(listed):
                    results = self._function.call_flat(*(getattr(x, "handle", x) for x in inputs))
                return [*(results or []), *listed]

            try:
                tensors = [x for x, kept in zip(given, is_variable) if not kept]
                hlo = region.experimental_get_compiler_ir(*tensors)(stage="hlo_serialized")
            except (ValueError, tf.errors.OpError) as error:
                raise _explained(error, self._sources, self._line) from None

        entry, written = read_module(hlo)
        became = next(op for op in entry.instructions if op.target == "arguments").operands
        # A variable that decides a shape is both, and then nothing reads its parameter.
        parameters = [became.index(x) if x in became else -1 for x in entry.parameters]
        constants = [k for k, x in enumerate(became) if x not in entry.parameters]
        if any(parameters[number] < 0 for number in written):
            cause = "A variable decides a shape in a region that also writes it. Use a constant."
            raise ValueError(located(cause, self._line))
        return Lowered(entry, parameters, constants, {parameters[p]: r for p, r in written.items()})
