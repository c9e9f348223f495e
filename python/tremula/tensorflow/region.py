"""A traced computation that runs on the engine, as one operation of the graph around it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tremula.tensorflow.hlo  # noqa: F401
from tremula import ctrl_c, inspection
from tremula.core.function import Function
from tremula.core.progress import CompileProgress
from tremula.core.store import Store
from tremula.errors import located, user_line
from tremula.tensorflow import private, replicas, sessions, system, tracing
from tremula.tensorflow.feeds import Outfeed
from tremula.tensorflow.lowering import Lowerer
from tremula.tensorflow.private import auto_control_deps_utils
from tremula.tensorflow.program import Program, explaining_failures, new_state
from tremula.tensorflow.sources import Sources, note, notes_of


class _Context(threading.local):
    device = 0
    is_tracing = False
    latest: "Region | None" = None


context = _Context()


def _value_of(capture: tf.Tensor) -> tf.Tensor:
    if capture.dtype == tf.resource:
        described = private.handle_data(capture)
        if described and len(described.shape_and_type) == 1:
            dtype = tf.as_dtype(described.shape_and_type[0].dtype)
            return _value_of(tf.raw_ops.ReadVariableOp(resource=capture, dtype=dtype))
    elif private.is_reference(capture.dtype):
        raise ValueError(
            located("A region cannot write an old-style variable. Make it with use_resource=True.")
        )
    elif capture.dtype.is_numeric or capture.dtype.is_bool:
        return capture
    raise ValueError(
        located(
            f"A region can use numbers and variables, but '{getattr(capture, 'name', '')}' is a "
            f"{capture.dtype.name}. Give a dataset to an IPUInfeedQueue; use tables and strings "
            "outside."
        )
    )


def _without_gradient(results: list[tf.Tensor], sources: list[tf.Tensor], line: str) -> Any:
    """A tape would silently leave the region out. This fails only if a gradient is computed."""
    floats = [x for x in sources if x.dtype.is_floating]
    message = "A gradient cannot pass through a region. Put the GradientTape inside the function."

    def refuse(*_: Any) -> list[tf.Tensor]:
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=False, data=[located(message, line)])]
        ):
            return [tf.identity(tf.zeros_like(x)) for x in floats]

    if not floats or not results:
        return results
    return tf.custom_gradient(lambda *_: (results, refuse))(*floats)


class Region:
    """TensorFlow's variables stay the truth: a run reads them, and assigns them if it succeeds."""

    def __init__(self, graph: Any) -> None:
        self._graph, self._device, self._line = graph, context.device, user_line()
        self._sources = Sources(graph)
        self._lowerer = Lowerer(graph, self._sources, self._line)
        captures = graph.external_captures
        self._copies = {
            k: replicas.copies_of(x) for k, x in enumerate(captures) if x.dtype == tf.resource
        }
        only_read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
        self._assigned = [k for k in self._copies if k not in only_read]
        self._function: Function[Program] = Function(Store(new_state))
        self._constants: set[int] = set()  # the arguments whose values a program depends on

    def add_to_graph(self) -> tuple[list[tf.Tensor], tf.Operation]:
        """The results, and an operation that runs it all."""
        captures, outputs = self._graph.external_captures, self._graph.outputs
        values = [_value_of(x) for x in captures]
        dtypes = [x.dtype for x in outputs] + [values[k].dtype for k in self._assigned]
        # A scalar would arrive as a copy, whose address says nothing.
        wrapped = [tf.expand_dims(x, 0) for x in values]
        given = sessions.call_back(self._run, wrapped, [*dtypes, tf.bool], "ipu_region")
        returned = given[: len(outputs)]
        if tf.compat.v1.executing_eagerly_outside_functions():
            returned = _without_gradient(returned, values, self._line)
        finished = [given[-1]] + [
            tf.raw_ops.AssignVariableOp(resource=captures[k], value=value)
            for k, value in zip(self._assigned, given[len(outputs) :])
        ]
        with tf.control_dependencies(finished):
            results, operation = [tf.identity(x) for x in returned], tf.no_op()
        if not tf.executing_eagerly():
            for result, output in zip(results, outputs):
                result.set_shape(output.shape)
            for op in operation, *(x.op for x in results):
                note(op, region=self)
        return results, operation

    def _replica_count(self) -> int:
        queues = self._sources.queues
        declared = {queue.replication_factor for queue in queues} - {None}
        try:
            count = system.settings.replicas(self._device, self._sources.shards, declared)
        except ValueError as error:
            raise ValueError(located(str(error), self._line)) from None
        for queue in queues:
            if isinstance(queue, Outfeed):
                queue.replicas = count
        return count

    def _program_for(self, arguments: list[np.ndarray], count: int, own: set[int]) -> Program:
        def key() -> Any:
            constants = tuple((k, arguments[k].tobytes()) for k in sorted(self._constants))
            return system.settings, count, tuple(x.shape for x in arguments), constants

        alike = key()
        for (signature, _), program in self._function.programs.items():
            if signature == alike and own & program.arguments <= program.own_arguments:
                return program
        with CompileProgress(show_bar=True) as progress, explaining_failures(self._line):
            progress("capture")
            lowered = self._lowerer.lower(arguments)
            program = Program(lowered, self._sources, count, own, self._function, progress)
        self._constants.update(lowered.constants)
        self._function.add((key(), frozenset(program.own_arguments)), program)
        return program

    def _run(self, *given: np.ndarray) -> list[Any]:
        arguments, is_interrupted = [x[0, ...] for x in given], ctrl_c.watch()
        with self._function.store.lock, contextlib.ExitStack() as stack:
            for queue in sorted(self._sources.queues, key=lambda queue: queue.number):
                stack.enter_context(queue.in_use())
            count = self._replica_count()
            kept = {k: c.unless_overwritten(arguments[k]) for k, c in self._copies.items()}
            own = {k: x for k, x in kept.items() if x is not None and len(x) == count}
            program = self._function.latest = self._program_for(arguments, count, set(own))
            if system.settings.compile_only:
                cause = (
                    "The region has compiled, but the device is configured for compilation only."
                )
                raise ValueError(located(cause, self._line))
            inputs = list(arguments)
            for k in program.own_arguments:
                inputs[k] = own[k] if k in own else np.stack([arguments[k]] * count)
            if system.settings.precompile:
                results = [np.zeros_like(x) for x in program.empty_results()]
                written: dict[int, int] = {}
            else:
                random = system.random_states.setdefault(self._device, system.RandomState())
                results = program.run(random.next_run(), inputs, is_interrupted)
                written = program.written
            for k, result in written.items():
                self._copies[k].keep(results[result] if result in program.own_results else None)
        first = [x[0, ...] if k in program.own_results else x for k, x in enumerate(results)]
        assigned = [first[written[k]] if k in written else arguments[k] for k in self._assigned]
        return [*first[: len(self._graph.outputs)], *assigned, True]

    def _inspect(self) -> inspection.Inspection:
        return self._function.inspect()

    def _programs(self, caller: str) -> Function[Any]:
        return self._function


def compile_region(computation: Callable[[], Any]) -> Any:
    """What the function returns, with each tensor and operation replaced by the region's."""
    if context.is_tracing:
        return computation()
    context.is_tracing = True
    try:
        graph, returned = tracing.trace(computation)
    finally:
        context.is_tracing = False
    context.latest = Region(graph)
    results, operation = context.latest.add_to_graph()
    tensors = iter(results)

    def replaced(x: Any) -> Any:
        return x if x is None else operation if isinstance(x, tf.Operation) else next(tensors)

    return operation if returned is None else tf.nest.map_structure(replaced, returned)


def within_region(build: Callable[[], Any]) -> Any:
    """What cannot run outside a region becomes one of its own there. A function that is being
    traced is taken to be bound for one."""
    return build() if tf.inside_function() else compile_region(build)


def _region_behind(result: Any) -> Region | None:
    for x in tf.nest.flatten(result):
        if isinstance(x, tf.Operation) or tf.is_symbolic_tensor(x):
            return notes_of(x.graph).get(getattr(x, "op", x).name, {}).get("region")
    return getattr(result, "_latest_region", None)


inspection.executor_finders.append(_region_behind)
