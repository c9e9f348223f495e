"""What a session needs to know, free of the options' spellings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import tremula._engine as _engine
from tremula.core.devices import NO_STREAMING, Streaming
from tremula.torch.dtypes import DTYPES


class Placement:
    """Says which stage each captured operation belongs to. This one has a single stage."""

    is_pipeline = False  # whether data may only flow to later stages

    def capturing(self) -> contextlib.AbstractContextManager[None]:
        """Encloses `forward`."""
        return contextlib.nullcontext()

    def current(self) -> tuple[int, int]:
        """The stage and the IPU."""
        return 0, 0

    def in_flight(self, stages: int) -> int:
        """How many micro-batches the stages work on at once; 0 leaves that to the engine."""
        return 0


class Anchor(NamedTuple):
    short_name: str
    name: str
    outputs: str
    period: int


@dataclass(frozen=True)
class RunSettings:
    iterations: int = 1
    accumulation: int = 1
    replicas: int = 1
    process: int = 0
    processes: int = 1
    outputs: str = "All"  # or Final, Sum, EveryN
    period: int = 1
    anchors: tuple[Anchor, ...] = ()
    mean_gradients: bool = True
    seed: int | None = None  # without one, PyTorch's generator gives it
    stochastic_rounding: bool = False
    automatic_loss_scaling: bool = False
    trap_floating_point: bool = False
    replicas_may_write: bool = False  # each to its own buffers; BatchNorm always may
    updates_statistics: bool = True  # of BatchNorm and its kin
    strided_group_norm: bool = False
    cast_rules: dict[Any, str] = field(default_factory=dict)  # for functions, under autocast
    synthetic_inputs: str | None = None  # "zeros" or "noise"
    input_groups: tuple[int, ...] | None = None  # each replica's
    weight_groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    recompute: bool = False
    streaming: Streaming = NO_STREAMING
    cache_directory: str | None = None
    show_progress: bool = True
    report_directory: str | None = None
    name: str = ""  # in that report
    placement: Placement = field(default_factory=Placement)
    untrained: frozenset[str] = frozenset()  # weights that get no gradient

    @property
    def micro_batches(self) -> int:
        return self.iterations * self.accumulation * self.replicas

    @property
    def input_pieces(self) -> int:
        groups = max(self.input_groups) + 1 if self.input_groups else self.replicas
        return self.iterations * self.accumulation * groups

    @property
    def returned_micro_batches(self) -> int:
        return (
            self.replicas if self.outputs in ("Final", "Sum") else self.micro_batches // self.period
        )

    def for_one_iteration(self) -> "RunSettings":
        """Its outputs and anchors are what the loop over iterations would combine."""

        def mode(outputs: str) -> str:
            return "All" if outputs == "EveryN" else outputs

        anchors = tuple(x._replace(outputs=mode(x.outputs), period=1) for x in self.anchors)
        return dataclasses.replace(
            self, iterations=1, period=1, outputs=mode(self.outputs), anchors=anchors
        )

    def micro_batch_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (shape[0] // self.input_pieces, *shape[1:]) if shape else ()


@dataclass(frozen=True)
class OptimizerStructure:
    """The part of an optimizer that shapes the program."""

    kind: str  # a name in _engine.OptimizerKind, unless it is traced
    groups: tuple[tuple[bool, ...], ...]  # the flags of OptimizerSpec's Group
    members: tuple[tuple[str, int], ...]  # each parameter's name and group
    clip_gradients: bool = False
    clamp_gradients: bool = False
    tensorflow_variant: bool = False
    accumulator_type: torch.dtype = torch.float32
    first_moment_type: torch.dtype = torch.float32
    second_moment_type: torch.dtype = torch.float32
    undecayed_tables: tuple[int, ...] = ()  # groups whose large tables change only where used
    traced_groups: str = ""  # their settings, but for the values of numbers
    untrained: frozenset[str] = frozenset()  # the members that the optimizer does not hold
    steps_on_host: bool = False  # the program then makes one iteration, and keeps the gradients

    @property
    def is_traced(self) -> bool:
        return self.kind.startswith("traced")

    @property
    def counts_steps(self) -> bool:
        """Whether the engine needs to know how many updates each weight has had."""
        return not self.is_traced and self.kind != "SGD"

    def moment_type(self, moment: str, weight: torch.dtype) -> torch.dtype:
        if weight == torch.float64:
            return weight
        return self.first_moment_type if moment == "first" else self.second_moment_type

    @property
    def state_layout(self) -> str:
        """Programs can share the optimizer's state if this is equal."""
        return f"{self.kind} with {self.first_moment_type} and {self.second_moment_type} moments"


class TracedOptimizer(NamedTuple):
    """One that the engine lacks."""

    optimizer: torch.optim.Optimizer
    groups: tuple[dict[str, Any], ...]  # as they were when it was set
    members: tuple[tuple[str, ...], ...]  # the names of each one's parameters


@dataclass(frozen=True)
class OptimizerSettings:
    structure: OptimizerStructure
    values: tuple[dict[str, float], ...]  # for each group, by the names in _engine.HYPER_NAMES
    loss_scale: float = 1.0
    traced: TracedOptimizer | None = None


def step_spec(
    run: RunSettings,
    optimizer: OptimizerSettings | None,
    trained: list[tuple[str, int]],
    counters: dict[str, str],
) -> _engine.StepSpec:
    spec = _engine.StepSpec()
    spec.iterations, spec.accumulation, spec.replicas = (
        run.iterations,
        run.accumulation,
        run.replicas,
    )
    spec.outputs, spec.period = _engine.Outputs[run.outputs], run.period
    spec.mean_gradients = run.mean_gradients
    if optimizer is None:
        return spec
    structure, update = optimizer.structure, spec.optimizer
    groups = dict(structure.members)
    for name, variable in trained:
        spec.add_weight(variable, groups[name], counters[name])
    if not optimizer.traced:
        update.kind = _engine.OptimizerKind[structure.kind]
    for number, (momentum, nesterov, centered, decoupled, maximize) in enumerate(structure.groups):
        decays = number not in structure.undecayed_tables
        update.add_group(momentum, nesterov, centered, decoupled, maximize, decays)
    update.clip_gradients = structure.clip_gradients
    update.clamp_gradients = structure.clamp_gradients
    update.tensorflow_variant = structure.tensorflow_variant
    update.stochastic_rounding = run.stochastic_rounding
    update.automatic_loss_scaling = run.automatic_loss_scaling
    update.accumulator_type = DTYPES[structure.accumulator_type]
    update.first_moment_type = DTYPES[structure.first_moment_type]
    update.second_moment_type = DTYPES[structure.second_moment_type]
    return spec
