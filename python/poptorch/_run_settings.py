"""Turns Options into the engine's settings, and refuses those that it cannot honour."""

import dataclasses

import torch

from poptorch import _replica_groups
from poptorch._back_end_keys import check_back_end_options
from poptorch._placement import BlockPlacement
from poptorch._step.settings import Anchor, RunSettings
from poptorch._strategies import _PhasedExecution
from poptorch.enums import Liveness, OutputMode, ReductionType
from poptorch.options import Options
from tremula import environment
from tremula.core.devices import Streaming
from tremula.core.store import Role
from tremula.errors import Error
from tremula.report import watch


def check_wrapping(options: Options, training: bool) -> None:
    if not training and options.Training.gradient_accumulation != 1:
        raise Error(
            "An inference model cannot accumulate gradients. Give it its own options, with "
            "Training.gradientAccumulation(1)."
        )


def _check(options: Options, training: bool) -> None:
    back_end, accumulation = options._Popart.options, options.Training.gradient_accumulation
    check_back_end_options(back_end)
    reduction = options.Training.accumulation_and_replication_reduction_type
    # These would overrule other options.
    implied = {
        "accumulationFactor": accumulation,
        "accumulationAndReplicationReductionType": reduction,
        "automaticLossScalingSettings.enabled": options.Training.automatic_loss_scaling,
    } | ({"enableGradientAccumulation": True} if accumulation > 1 else {})
    for key, value in implied.items():
        if back_end.get(key, value) != value:
            raise Error(
                f"The back-end option '{key}' contradicts opts.Training. Set it there instead."
            )


def _report_directory(options: Options) -> str | None:
    try:
        return environment.report_directory(options._Popart.options.get("engineOptions") or {})
    except ValueError as error:
        raise Error(str(error)) from None


def _output_mode(mode: int, period: int, options: Options) -> tuple[str, int]:
    if options.device_iterations % period:
        raise Error(
            f"The period of OutputMode.EveryN, {period}, must divide the "
            f"{options.device_iterations} device iterations."
        )
    return OutputMode(mode).name, period


def _anchors(options: Options) -> tuple[Anchor, ...]:
    own = options.output_mode, options.output_return_period
    return tuple(
        Anchor(
            short,
            long,
            *_output_mode(*(own if mode == OutputMode.Default else (mode, period)), options),
        )
        for short, (long, mode, period) in options.anchored_tensors.items()
    )


def _least_off_chip(options: Options, kind: str) -> int | None:
    """The number of elements from which such tensors live off chip, if they do."""
    strategy = options._execution_strategy
    by_phases = isinstance(strategy, _PhasedExecution) and (
        kind != "activation" or strategy._liveness != Liveness.AlwaysLive
    )
    location = options.TensorLocations._values.get(f"location_{kind}", {})
    return (
        None if location.get("onChip", not by_phases) else location.get("minElementsForOffChip", 0)
    )


def _streaming(options: Options) -> Streaming:
    kinds = {Role.model: "weight", Role.optimizer: "optimizer"}
    least = {role: _least_off_chip(options, kind) for role, kind in kinds.items()}
    return Streaming(
        {role: count for role, count in least.items() if count is not None},
        _least_off_chip(options, "activation"),
        _least_off_chip(options, "accumulator"),
    )


def _check_buffer_names(options: Options, module: torch.nn.Module) -> None:
    buffers = dict(module.named_buffers())
    for name in options._values.get("updatable_named_buffers", ()):
        if name not in buffers:
            raise Error(
                f"updatableNamedBuffers names '{name}', but the model's buffers are "
                f"{list(buffers)}."
            )


def run_settings(
    options: Options, training: bool, module: torch.nn.Module, name: str
) -> RunSettings:
    _check_buffer_names(options, module)
    _check(options, training)
    back_end, replicas = options._Popart.options, options.replication_factor
    outputs, period = _output_mode(options.output_mode, options.output_return_period, options)
    settings = RunSettings(
        iterations=options.device_iterations,
        accumulation=options.Training.gradient_accumulation,
        replicas=replicas,
        process=options.Distributed.processId,
        processes=options.Distributed.numProcesses,
        report_directory=watch.forced_directory or _report_directory(options),
        name=options._values.get("model_name", name),
        outputs=outputs,
        period=period,
        anchors=_anchors(options),
        mean_gradients=options.Training.accumulation_and_replication_reduction_type
        == ReductionType.Mean,
        seed=options.random_seed if options.exists("random_seed") else None,
        stochastic_rounding=bool(back_end.get("enableStochasticRounding")),
        automatic_loss_scaling=options.Training.automatic_loss_scaling,
        trap_floating_point=bool(back_end.get("enableFloatingPointChecks")),
        strided_group_norm=bool(back_end.get("groupNormStridedChannelGrouping")),
        synthetic_inputs={0: None, 1: "zeros"}.get(back_end.get("syntheticDataMode", 0), "noise"),
        cast_rules=options.Precision.autocast_policy._rules()
        if options.Precision.autocast_enabled
        else {},
        replicas_may_write=not options.broadcast_buffers,
        weight_groups=_replica_groups.of_weights(module, replicas),
        recompute=bool(back_end.get("autoRecomputation")),
        streaming=_streaming(options),
        cache_directory=back_end.get("cachePath") if back_end.get("enableEngineCaching") else None,
        show_progress=options.show_compilation_progress_bar,
        placement=BlockPlacement(options, training),
    )
    if settings.weight_groups and settings.processes > 1:
        raise Error("Replica groups cannot span processes. Run all replicas in one process.")
    if options.input_group_size == 1:
        return settings
    groups = _replica_groups.numbers(options.input_cgt, options.input_group_size, replicas)
    return dataclasses.replace(settings, input_groups=groups)
