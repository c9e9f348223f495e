"""Captures one micro-batch, forward and backward, as an engine program."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tremula._engine as _engine
from poptorch._step import anchors, replicas
from poptorch._step.context import context
from poptorch._step.conventions import Conventions
from poptorch._step.losses import LossMarkers
from poptorch._step.settings import RunSettings
from tremula.core.values import Graph, Value
from tremula.errors import Error
from tremula.torch import private, structures
from tremula.torch.capture.active import active
from tremula.torch.capture.origins import Origins
from tremula.torch.capture.tracer import Tracer
from tremula.torch.dtypes import TorchGraph
from tremula.torch.fallback import tensors_in
from tremula.torch.private import FakeTensor
from tremula.torch.state.export import MicroBatch
from tremula.torch.state.module_copy import named_tensors, variable_name


@contextlib.contextmanager
def _module_protected(module: torch.nn.Module, line: str | None) -> Iterator[None]:
    """Leaves no fake tensor behind in the module, and refuses to rebind its state."""
    layers = list(module.named_modules())
    saved = [(dict(vars(m)), *map(dict, private.registries(m))) for _, m in layers]
    rebound = []
    try:
        yield
    finally:
        for (path, layer), (attributes, *registries) in zip(layers, saved):
            for now, before in zip(private.registries(layer), registries):
                changed = [
                    n for n, old in before.items() if old is not None and now.get(n) is not old
                ]
                rebound += [f"{path}.{name}".lstrip(".") for name in changed]
                now.clear()
                now.update(before)
            for name, value in list(vars(layer).items()):
                if value is attributes.get(name) or not any(
                    isinstance(x, FakeTensor) for x in tensors_in(value)
                ):
                    continue
                del vars(layer)[name]
                if name in attributes:
                    vars(layer)[name] = attributes[name]
    if rebound:
        raise Error(
            f"`forward` rebinds or deletes '{rebound[0]}', which a compiled program cannot follow. "
            "Change it in place instead, with += or .copy_().",
            line,
        )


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
    found = torch.autograd.grad(loss, list(weights.values()), seed, allow_unused=True)
    return {name: gradient for name, gradient in zip(weights, found) if gradient is not None}


class _Capture:
    def __init__(self, module: torch.nn.Module, settings: RunSettings) -> None:
        self._module, self._settings = module, settings
        self.graph = TorchGraph(settings.stochastic_rounding)
        layers = {id(layer): name for name, layer in module.named_modules()}
        self.origins = Origins(layers, settings.placement.current)
        self.tracer = Tracer(self.graph, self.origins, settings.trap_floating_point)
        code = getattr(module.forward, "__code__", None)
        is_users = code and not module.forward.__module__.startswith("torch.")
        self._line = f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else None
        self._state = {name: x for name, x in named_tensors(module).items() if x.numel()}
        self._initial: dict[str, Value] = {}
        for name, tensor in self._state.items():
            self._initial[name] = self.graph.read(variable_name(name), tensor.dtype, tensor.shape)
            self.tracer.bind(tensor, self._initial[name])
        self.gradients: dict[str, torch.Tensor] = {}

    def variable(self, name: str) -> int:
        tensor = self._state[name]
        return self.graph.declare(variable_name(name), tensor.dtype, tensor.shape)

    def run(self, forward: Callable[..., Any], arguments: tuple[Any, ...], training: bool) -> Any:
        module, settings, tracer, losses = self._module, self._settings, self.tracer, LossMarkers()
        with (
            active.set(tracer),
            context.set(losses, settings),
            _module_protected(module, self._line),
            private.without_checks_of_values_or_mkldnn(),
            sdpa_kernel(SDPBackend.MATH),
            torch.set_grad_enabled(training),
            tracer,
        ):
            with (
                settings.placement.capturing(),
                _own_shards(module, settings),
                Conventions(tracer, losses, settings),
            ):
                returned = forward(*arguments)
            self.origins.in_forward = False
            if training:
                weights = {
                    n: p for n, p in module.named_parameters() if p.requires_grad and p.numel()
                }
                self.gradients = _gradients(tracer, losses.final(self._line), weights)
        return returned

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
        return written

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
                anchored[anchor.short_name] = self._state[name]
            else:
                anchored[anchor.short_name] = self.gradients[name.removeprefix(anchors.GRADIENT)]
        return anchored, watched


@torch.inference_mode(False)
def capture(
    module: torch.nn.Module,
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    settings: RunSettings,
    training: bool,
) -> MicroBatch:
    """`arguments` are those of a whole call; only their shapes and types are used."""
    captured = _Capture(module, settings)
    tracer, given = captured.tracer, structures.tensors_of(arguments)
    values = [_input(captured.graph, x, settings) for x in given]
    inputs = [tracer.tensor_for(value) for value in values]
    returned = captured.run(forward, structures.rebuild(arguments, iter(inputs)), training)

    outputs = structures.tensors_of(returned)
    constants = [tracer.constant_of(x) for x in outputs]
    written_inputs = [i for i, x in enumerate(inputs) if tracer.value_of(x) is not values[i]]
    written_variables = captured.commit_writes()
    anchored, watched = captured.anchors()
    results = [x for x, constant in zip(outputs, constants) if constant is None]
    results += [inputs[i] for i in written_inputs]
    results += [*anchored.values(), *captured.gradients.values()]
    return MicroBatch(
        program=captured.graph.engine.finish([tracer.value_of(x).node for x in results]),
        arguments=structures.rebuild(arguments, (tracer.blank_like(x) for x in given)),
        returned=returned,
        constant_outputs=constants,
        written_inputs=written_inputs,
        written_variables=written_variables,
        trained=[(name, captured.variable(name)) for name in captured.gradients],
        anchored=list(anchored),
        watched=watched,
        stages=len(captured.origins.stages),
        host_ops=tracer.host_ops,
    )
