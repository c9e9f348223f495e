"""Captures one micro-batch, forward and backward, as an engine program."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tremula._engine as _engine
from poptorch import _graphs
from poptorch._differences import Difference
from poptorch._step import anchors, anomalies, ipu_device, replicas
from poptorch._step.changed_arguments import PassedArguments
from poptorch._step.context import context
from poptorch._step.conventions import Conventions
from poptorch._step.host.changes import Judge
from poptorch._step.host.following import Following
from poptorch._step.host.script import Script
from poptorch._step.host.trees import Followed
from poptorch._step.losses import LossMarkers, is_changed_after
from poptorch._step.places import Key, Place
from poptorch._step.reads import Reads
from poptorch._step.settings import RunSettings
from poptorch._step.side_effects import registries_kept
from tremula.core.values import Graph, Value
from tremula.errors import Error, is_users_module, strict
from tremula.torch import private, structures
from tremula.torch.capture import leftovers
from tremula.torch.capture.active import active
from tremula.torch.capture.origins import Origins
from tremula.torch.capture.random_state import RandomState
from tremula.torch.capture.tracer import Tracer
from tremula.torch.dtypes import TorchGraph, real_form
from tremula.torch.obstacles import Pause
from tremula.torch.state.encoding import placeholder
from tremula.torch.state.export import MicroBatch
from tremula.torch.state.module_copy import named_tensors, variable_name

_CHANGED_LOSS = Difference.LOSS.warning("`forward` goes on to compute with this loss.")
_IGNORED_GENERATOR = (
    "The engine makes this draw, so its generator= has no effect. To repeat it, use "
    "torch.manual_seed() or Options.randomSeed()."
)
_LOST_WRITE = (
    "`forward` writes to a tensor that none of the module's attributes or variables leads to, so "
    "the write lasts only for one micro-batch. Use register_buffer() for it."
)
_MOST_ATTEMPTS = 10


class Captured(NamedTuple):
    micro_batch: MicroBatch
    reads: list[Place]
    unguarded: set[Key]  # of those places, the ones that the script reads
    script: Script | None
    attributes: set[str]  # of mappings among the arguments, that were read
    constants: list[torch.Tensor]  # that are compiled in
    warnings: list[tuple[str, str | None]]  # with their lines


@contextlib.contextmanager
def _own_shards(module: torch.nn.Module, settings: RunSettings) -> Iterator[None]:
    """Shows `forward` just its replica's entry of each grouped parameter."""
    shards = {}
    for name, groups in settings.weight_groups.items():
        whole = module.get_parameter(name)
        shards[id(whole)] = whole.index_select(0, torch.tensor(groups)[replicas.index()[None]])[0]
    places = [
        (private.registries(m)[0], n, p)
        for m in module.modules()
        for n, p in private.registries(m)[0].items()
        if id(p) in shards
    ]
    for registry, name, parameter in places:
        registry[name] = shards[id(parameter)]
    try:
        yield
    finally:
        for registry, name, parameter in places:
            registry[name] = parameter


def _saving_copies() -> contextlib.AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def _input(graph: Graph, example: torch.Tensor, settings: RunSettings) -> Value:
    shape, dtype = settings.micro_batch_shape(example.shape), example.dtype
    given = graph.input(dtype, shape)
    if settings.synthetic_inputs is None:
        return given
    if settings.synthetic_inputs == "noise" and dtype.is_floating_point:
        return graph.normal(shape).to(dtype)
    # Not a constant, or outputs would count as constants too.
    return graph.read("synthetic/zero", torch.int32).to(dtype).broadcast_to(shape)


def _gradients(
    tracer: Tracer, loss: torch.Tensor, weights: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    if not loss.requires_grad or not weights:
        return {}
    scale = tracer.graph.read(_engine.LOSS_SCALE, torch.float32)
    seed = tracer.tensor_for(scale.to(loss.dtype).broadcast_to(loss.shape))
    # Reentrant checkpoints and some hooks work only where gradients go to `.grad`.
    with private.without_function_hooks():
        leaves = {x: x.grad for x in tracer.reals() if x.is_leaf and x.requires_grad}
        for leaf in leaves:
            leaf.grad = None
    try:
        private.backward(loss, seed)
        return {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    finally:
        with private.without_function_hooks():
            for leaf, gradient in leaves.items():
                leaf.grad = gradient


class _UntrackedTracer(Tracer):
    """Its work is no part of `forward`, and would take many times as long if it were tracked."""

    pause: Pause

    def __torch_dispatch__(self, *args: Any, **kwargs: Any) -> Any:
        with self.pause:
            return super().__torch_dispatch__(*args, **kwargs)


class _How(NamedTuple):
    saves_copies: bool = False  # to keep what backward needs safe from later writes in place
    follows_draws: bool = True


class _Capture:
    def __init__(
        self, module: torch.nn.Module, settings: RunSettings, followed: Followed | None, how: _How
    ) -> None:
        self._module, self._settings, self._saves_copies = module, settings, how.saves_copies
        self._repeats_python = followed is not None
        self.examples: list[tuple[torch.Tensor, torch.Tensor]] = []  # each input, fake and real
        self._sparse_parts: list[torch.Tensor] = []
        self.graph = TorchGraph(settings.stochastic_rounding)
        layers = {id(layer): name for name, layer in module.named_modules()}
        self.origins = Origins(layers, settings.placement.current)
        self.origins.is_pipeline = settings.placement.is_pipeline
        if not settings.trap_floating_point:
            # A checkpoint runs again with autograd on, and must give what it gave in `forward`.
            origins = self.origins
            self.graph.saturates = lambda: (
                torch.is_grad_enabled() or (origins.in_forward and private.running_node() is None)
            )
            if not settings.automatic_loss_scaling:  # which needs to see gradients overflow
                self.graph.saturates_everything = lambda: (
                    not origins.in_forward
                    and not (torch.is_grad_enabled() and private.running_node())
                )
        self.tracer = _UntrackedTracer(self.graph, self.origins, settings.trap_floating_point)
        self.tracer.checks_preconditions = not (strict() or settings.synthetic_inputs)
        self.reads = Reads()
        self.tracer.pause = self.reads.pause
        code = getattr(module.forward, "__code__", None)
        is_users = code and is_users_module(module.forward.__module__ or "torch")
        self._line = f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else None
        self._state = {name: x for name, x in named_tensors(module).items() if x.numel()}
        self._initial: dict[str, Value] = {}
        for name, tensor in self._state.items():
            self._initial[name] = self.graph.read(
                variable_name(name), *real_form(tensor.dtype, tensor.shape)
            )
            self.tracer.bind(tensor, self._initial[name])
        self.gradients: dict[str, torch.Tensor] = {}
        names = {id(x): name for name, x in self._state.items()}
        self.python = Following(
            followed or Followed(), names, self.tracer, self.reads, how.follows_draws
        )
        self.warnings: list[tuple[str, str | None]] = []

    def variable(self, name: str) -> int:
        tensor = self._state[name]
        return self.graph.declare(variable_name(name), *real_form(tensor.dtype, tensor.shape))

    def _is_fixed(self, fake: torch.Tensor) -> bool:
        """Whether it is made only of constants, and of state that no call changes."""
        if not fake.numel() or fake not in self.tracer.storages:
            return not fake.numel()
        sources = self.graph.engine.variables_behind(self.tracer.value_of(fake).node)
        unchanged = {
            variable_name(name)
            for name, x in self._state.items()
            if name not in self.gradients and self.tracer.value_of(x) is self._initial[name]
        }
        return sources is not None and unchanged.issuperset(sources)

    def run(self, forward: Callable[..., Any], passed: PassedArguments, training: bool) -> Any:
        module, settings, tracer, losses = self._module, self._settings, self.tracer, LossMarkers()
        weights = {n: x for n, x in self._state.items() if isinstance(x, torch.nn.Parameter)}
        weights = {n: x for n, x in weights.items() if n not in settings.untrained}
        random_state = tracer.random_state = RandomState(self.graph)
        conventions = Conventions(tracer, module, losses, settings, self.reads.pause)
        anomaly_mode = anomalies.Anomalies(settings.automatic_loss_scaling)
        with (
            anomaly_mode.paused(),
            active.set(tracer),
            context.set(losses, settings, self.python.ask if self._repeats_python else None),
            private.without_checks_of_values_or_mkldnn(),
            sdpa_kernel(SDPBackend.MATH),
            torch.jit.optimized_execution(False),
            torch.set_grad_enabled(training),
            random_state.following(tracer.data_of),
            tracer,
            registries_kept(module, self._line),
            _own_shards(module, settings),
            _graphs.fixed_shapes(self.examples, self.warnings),
            ipu_device.pretending(),
            conventions,
            _saving_copies() if self._saves_copies else contextlib.nullcontext(),
            self.python.standing_in(),
            self.reads.recording(module, getattr(forward, "loss", None), passed.mappings),
        ):
            with settings.placement.capturing():
                returned = forward(*passed.arguments)
            self.origins.in_forward = False
            if training:
                with self.reads.pause:
                    loss, line = losses.final(self._line)
                    if is_changed_after(loss, structures.tensors_of(returned)):
                        self.warnings.append((_CHANGED_LOSS, line or self._line))
                with anomaly_mode.checking(loss, self.gradients):
                    self.gradients |= _gradients(tracer, loss, weights)
                self.reads.places.append(anomalies.MODE)
        losses.clear()
        self.warnings += conventions.warnings
        self._sparse_parts = conventions.sparse.parts
        has_drawn, returned = (
            random_state.ignores_a_generator,
            passed.with_changes(returned, settings),
        )
        if has_drawn:
            self.warnings.append((_IGNORED_GENERATOR, self._line))
        with private.without_function_hooks():
            judge = Judge(tracer, self.reads, self._is_fixed)
            if self._repeats_python:
                self.python.conclude(judge, returned, settings.micro_batches > 1, has_drawn)
            else:
                self.python.conclude_once(judge, leaves_changes=strict())
        return returned

    def finish(self) -> list[torch.Tensor]:
        """Gives the real tensors that are compiled in."""
        self.gradients, self.examples = {}, []
        with private.without_function_hooks():
            self.python.undo()
        self.reads.release()
        constants = self.tracer.release_reals()
        leftovers.settle(self.tracer)
        if any(is_written for _, is_written in constants) and self._repeats_python:
            self.warnings.append((_LOST_WRITE, self._line))
        return [*(tensor for tensor, _ in constants), *self._sparse_parts]

    def commit_writes(self) -> list[str]:
        """The tensors that `forward` has written."""
        values = {name: self.tracer.value_of(x) for name, x in self._state.items()}
        written = [name for name, value in values.items() if value is not self._initial[name]]
        may_write = self._settings.replicas == 1 or self._settings.replicas_may_write
        for name in written:
            if name in self.gradients:
                raise Error(
                    f"`forward` writes to '{name}', which the optimizer also updates. Make it a "
                    "buffer, or set its requires_grad to False.",
                    self._line,
                )
            owner = self._module.get_submodule(name.rpartition(".")[0])
            if not may_write and not isinstance(owner, private.NormBase):
                raise Error(
                    f"`forward` writes to the buffer '{name}', so the replicas' copies would drift "
                    "apart. To allow that, call opts.broadcastBuffers(False).",
                    self._line,
                )
            self.graph.engine.write(self.variable(name), values[name].node)
        self._carry_plain_tensors()
        return written

    def _carry_plain_tensors(self) -> None:
        """From one micro-batch to the next. Between calls, the script does that."""
        for name, value in self.python.writer.carried if self._settings.micro_batches > 1 else ():
            if self._settings.replicas > 1:
                raise Error(
                    "`forward` changes a plain tensor that it also reads, so the replicas' copies "
                    "would drift apart. Make it a buffer, and call opts.broadcastBuffers(False).",
                    self._line,
                )
            self.graph.engine.write(self.graph.declare(name, value.dtype, value.shape), value.node)

    def anchors(self) -> tuple[dict[str, torch.Tensor], list[tuple[str, int]]]:
        """The tensors to return, and the variables to return after their update."""
        anchored, watched = {}, []
        for anchor in self._settings.anchors:
            name = anchors.resolve(anchor.name, anchors.tensor_names(self._state, self.gradients))
            if name.startswith(anchors.UPDATED):
                variable = self.variable(name.removeprefix(anchors.UPDATED))
                watched.append((anchor.short_name, variable))
            elif name == anchors.LOSS_SCALE:
                scale = self.graph.read(_engine.LOSS_SCALE, torch.float32)
                anchored[anchor.short_name] = self.tracer.tensor_for(scale)
            elif name in self._state:
                anchored[anchor.short_name] = self._own_shard(name, self._state[name])
            else:
                name = name.removeprefix(anchors.GRADIENT)
                anchored[anchor.short_name] = self._own_shard(name, self.gradients[name])
        return anchored, watched

    def _own_shard(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        if name not in self._settings.weight_groups:
            return whole
        groups = self.graph.literal(torch.tensor(self._settings.weight_groups[name]))
        group = groups.take(0, self.graph.read(_engine.REPLICA, torch.int64))
        return self.tracer.tensor_for(self.tracer.value_of(whole).take(0, group))


def _placeholders(structure: Any) -> Any:
    tensors = structures.tensors_of(structure)
    return structures.rebuild(structure, (placeholder(x.shape, x.dtype) for x in tensors))


def _micro_batch(
    captured: _Capture,
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    settings: RunSettings,
    training: bool,
) -> MicroBatch | None:
    tracer, given = captured.tracer, structures.tensors_of(arguments)
    values = [_input(captured.graph, x, settings) for x in given]
    inputs = [tracer.tensor_for(value) for value in values]
    if settings.synthetic_inputs is None:
        captured.examples = list(zip(inputs, given))
    returned = captured.run(forward, PassedArguments(arguments, inputs), training)
    if captured.python.is_outdated:
        return None

    outputs = structures.tensors_of(returned)
    constants = [tracer.constant_of(x) for x in outputs]
    written_inputs = [i for i, x in enumerate(inputs) if tracer.value_of(x) is not values[i]]
    written_variables = captured.commit_writes()
    anchored, watched = captured.anchors()
    results = [x for x, constant in zip(outputs, constants) if constant is None]
    results += [inputs[i] for i in written_inputs]
    results += captured.python.writer.results
    results += [*anchored.values(), *captured.gradients.values()]
    return MicroBatch(
        program=captured.graph.engine.finish([tracer.value_of(x).node for x in results]),
        arguments=_placeholders(arguments),
        returned=_placeholders(returned),
        constant_outputs=constants,
        written_inputs=written_inputs,
        written_variables=written_variables,
        trained=[(name, captured.variable(name)) for name in captured.gradients],
        anchored=list(anchored),
        watched=watched,
        stages=len(captured.origins.stages),
        host_ops=tracer.host_ops,
    )


@torch.inference_mode(False)
def capture(
    module: torch.nn.Module,
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    settings: RunSettings,
    training: bool,
    followed: Followed | None,
) -> Captured:
    """`arguments` are those of a whole call. Without `followed`, to which it adds, Python's share
    of `forward` is not repeated."""
    how = _How()
    for _ in range(_MOST_ATTEMPTS):
        captured = _Capture(module, settings, followed, how)
        try:
            micro_batch = _micro_batch(captured, forward, arguments, settings, training)
        except RuntimeError as error:
            if how.saves_copies or "modified by an inplace operation" not in str(error):
                raise
            # PopART differentiated a graph without writes in place. The copies cost nothing when
            # it runs, but they slow the capture, and `torch.func` refuses their hooks.
            how, micro_batch = how._replace(saves_copies=True), None
        finally:
            constants = captured.finish()
        python, reads = captured.python, captured.reads
        if micro_batch and how.follows_draws and not python.repeats_all_draws():
            how = how._replace(follows_draws=False)
        elif micro_batch:
            attributes = set().union(*reads.mappings.values())
            parts = python.unguarded, python.script, attributes, constants, captured.warnings
            return Captured(micro_batch, reads.places, *parts)
    raise Error(
        "`forward` changes something new in Python each time that it runs, so it cannot be "
        "compiled. Keep its state in buffers, or change it between calls."
    )
