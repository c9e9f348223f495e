"""Captures one micro-batch, forward and backward, as an engine program."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _NormBase

import tremula._engine as _engine
from tremula.errors import Error
from tremula.torch import structures
from tremula.torch.capture import anchors, replicas
from tremula.torch.capture.active import active
from tremula.torch.capture.conventions import Conventions
from tremula.torch.capture.losses import LossMarkers
from tremula.torch.capture.origins import Origins
from tremula.torch.capture.tracer import Tracer
from tremula.torch.dtypes import TorchGraph
from tremula.torch.fallback import HostOp, tensors_in
from tremula.torch.settings import RunSettings
from tremula.values import Graph, Value


@dataclass
class MicroBatch:
    """Its results: computed outputs, overwritten inputs, anchored tensors, then gradients."""

    program: _engine.Program
    arguments: tuple[Any, ...]  # of a call, with placeholders for tensors
    returned: Any  # what `forward` gave back
    constant_outputs: list[torch.Tensor | None]  # for each of its tensors; None if it is computed
    written_inputs: list[int]
    written_variables: list[str]
    trained: list[tuple[str, int]]  # a parameter's name and its variable
    anchored: list[str]
    watched: list[tuple[str, int]]  # anchors of variables after their update
    stages: int
    host_ops: list[HostOp]


def is_capturing() -> bool:
    return active.losses is not None


def mark_loss(loss: torch.Tensor) -> torch.Tensor:
    return active.losses.mark(loss) if active.losses else loss


def declare_loss(loss: torch.Tensor) -> None:
    assert active.losses
    active.losses.declare(loss)


def variable_name(tensor_name: str) -> str:
    return f"model/{tensor_name}"


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers; tied ones once."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


@contextlib.contextmanager
def _module_protected(module: torch.nn.Module, line: str | None) -> Iterator[None]:
    """Leaves no fake tensor behind in the module, and refuses to rebind its state."""
    layers = list(module.named_modules())
    saved = [(dict(vars(m)), dict(m._parameters), dict(m._buffers)) for _, m in layers]
    rebound = []
    try:
        yield
    finally:
        for (path, layer), (attributes, *registries) in zip(layers, saved):
            for now, before in zip((layer._parameters, layer._buffers), registries):
                changed = [
                    n for n, old in before.items() if old is not None and now.get(n) is not old
                ]
                rebound += [f"{path}.{name}".lstrip(".") for name in changed]
                now.clear()
                now.update(before)  # type: ignore[arg-type]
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
def _portable_operators() -> Iterator[None]:
    """Keeps PyTorch from picking its fused CPU kernels, and from checking values it cannot see."""
    validated = torch.distributions.Distribution._validate_args
    used_mkldnn = torch._C._get_mkldnn_enabled()
    detect_causal = transformer._detect_is_causal_mask
    # That a mask is causal is only a hint; the mask is applied either way.
    transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    torch.distributions.Distribution.set_default_validate_args(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        transformer._detect_is_causal_mask = detect_causal
        torch._C._set_mkldnn_enabled(used_mkldnn)
        torch.distributions.Distribution.set_default_validate_args(validated)


@contextlib.contextmanager
def _own_shards(module: torch.nn.Module, settings: RunSettings) -> Iterator[None]:
    """Shows `forward` just its replica's entry of each grouped parameter."""
    shards = {}
    for name, groups in settings.weight_groups.items():
        whole = module.get_parameter(name)
        shards[id(whole)] = whole.index_select(0, torch.tensor(groups)[replicas.index()[None]])[0]
    places = [
        (m._parameters, n, p)
        for m in module.modules()
        for n, p in m._parameters.items()
        if id(p) in shards
    ]
    for registry, name, parameter in places:
        registry[name] = shards[id(parameter)]  # type: ignore[assignment]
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


@torch.inference_mode(False)
def capture(
    module: torch.nn.Module,
    forward: Callable[..., Any],
    arguments: tuple[Any, ...],
    settings: RunSettings,
    training: bool,
) -> MicroBatch:
    """`arguments` are those of a whole call; only their shapes and types are used."""
    graph = TorchGraph(settings.stochastic_rounding)
    origins = Origins(module, settings.placement.current)
    tracer = Tracer(graph, origins, settings.trap_floating_point)
    code = getattr(module.forward, "__code__", None)
    is_users = code and not module.forward.__module__.startswith("torch.")
    forward_line = f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else None

    state = {name: x for name, x in named_tensors(module).items() if x.numel()}
    initial = {name: graph.read(variable_name(name), x.dtype, x.shape) for name, x in state.items()}
    for name, tensor in state.items():
        tracer.bind(tensor, initial[name])
    given: list[torch.Tensor] = []
    structures.flatten(arguments, given)
    values = [_input(graph, x, settings) for x in given]
    inputs = [tracer.tensor_for(value) for value in values]
    traced_arguments = structures.rebuild(arguments, iter(inputs))

    losses, gradients = LossMarkers(), {}
    with (
        active.set(tracer, losses, settings),
        _module_protected(module, forward_line),
        _portable_operators(),
        torch.set_grad_enabled(training),
        tracer,
    ):
        with (
            settings.placement.capturing(),
            _own_shards(module, settings),
            Conventions(tracer, losses, settings),
        ):
            returned = forward(*traced_arguments)
        origins.in_forward = False
        if training:
            weights = {n: p for n, p in module.named_parameters() if p.requires_grad and n in state}
            gradients = _gradients(tracer, losses.final(forward_line), weights)

    outputs: list[torch.Tensor] = []
    structures.flatten(returned, outputs)
    constants = [tracer.constant_of(x) for x in outputs]
    written_inputs = [i for i, x in enumerate(inputs) if tracer.value_of(x) is not values[i]]
    written = [name for name, x in state.items() if tracer.value_of(x) is not initial[name]]

    def variable(name: str) -> int:
        return graph.declare(variable_name(name), state[name].dtype, state[name].shape)

    for name in written:
        if name in gradients:
            raise Error(
                f"`forward` writes to '{name}', which the optimizer also updates. Make it a "
                "buffer, or set its requires_grad to False.",
                forward_line,
            )
        owner = module.get_submodule(name.rpartition(".")[0])
        if (
            settings.replicas > 1
            and not settings.replicas_may_write
            and not isinstance(owner, _NormBase)
        ):
            raise Error(
                f"`forward` writes to the buffer '{name}', so the replicas' copies would drift "
                "apart. To allow that, call opts.broadcastBuffers(False).",
                forward_line,
            )
        graph.engine.write(variable(name), tracer.value_of(state[name]).node)
    anchored, watched = {}, []
    for anchor in settings.anchors:
        name = anchors.resolve(anchor.name, anchors.tensor_names(state, gradients))
        if name.startswith(anchors.UPDATED):
            watched.append((anchor.short_name, variable(name.removeprefix(anchors.UPDATED))))
        elif name == anchors.LOSS_SCALE:
            anchored[anchor.short_name] = tracer.tensor_for(
                graph.read(_engine.LOSS_SCALE, torch.float32)
            )
        else:
            anchored[anchor.short_name] = (
                state[name] if name in state else gradients[name.removeprefix(anchors.GRADIENT)]
            )

    results = [x for x, constant in zip(outputs, constants) if constant is None]
    results += [*(inputs[i] for i in written_inputs), *anchored.values(), *gradients.values()]
    return MicroBatch(
        program=graph.engine.finish([tracer.value_of(x).node for x in results]),
        arguments=structures.rebuild(arguments, (tracer.blank_like(x) for x in given)),
        returned=returned,
        constant_outputs=constants,
        written_inputs=written_inputs,
        written_variables=written,
        trained=[(name, variable(name)) for name in gradients],
        anchored=list(anchored),
        watched=watched,
        stages=len(origins.stages),
        host_ops=tracer.host_ops,
    )
