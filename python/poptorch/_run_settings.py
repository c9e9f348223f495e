"""Turns Options into the engine's settings, and refuses those that it cannot honour."""

import secrets

from poptorch._placement import BlockPlacement
from poptorch.enums import OutputMode, ReductionType
from poptorch.options import Options
from tremula.errors import Error
from tremula.torch.settings import RunSettings

# These keys of Options._Popart would change results. The others only tune Graphcore's compiler.
_UNSUPPORTED_KEYS = ("syntheticDataMode", "groupNormStridedChannelGrouping")


def check_wrapping(options: Options, training: bool) -> None:
    if not training and options.Training.gradient_accumulation != 1:
        raise Error(
            "An inference model cannot accumulate gradients. Give it its own options, "
            "with Training.gradientAccumulation(1)."
        )


def run_settings(options: Options, training: bool) -> RunSettings:
    back_end, accumulation = options._Popart.options, options.Training.gradient_accumulation
    for key in _UNSUPPORTED_KEYS:
        if back_end.get(key):
            raise Error(f"The option '{key}' is not supported. Switch it off.")
    if training and options.Distributed.numProcesses > 1:
        raise Error(
            "Training over several processes is not supported. Call opts.Distributed.disable()."
        )
    if options.device_iterations % options.output_return_period:
        raise Error(
            f"The period of OutputMode.EveryN, {options.output_return_period}, must divide the "
            f"{options.device_iterations} device iterations."
        )
    return RunSettings(
        iterations=options.device_iterations,
        accumulation=accumulation,
        replicas=options.replication_factor,
        outputs=OutputMode(options.output_mode).name,
        period=options.output_return_period,
        mean_gradients=options.Training.accumulation_and_replication_reduction_type
        == ReductionType.Mean,
        seed=options.random_seed if options.exists("random_seed") else secrets.randbits(63),
        stochastic_rounding=bool(back_end.get("enableStochasticRounding")),
        automatic_loss_scaling=options.Training.automatic_loss_scaling,
        trap_floating_point=bool(back_end.get("enableFloatingPointChecks")),
        replicas_may_write=not options.broadcast_buffers,
        show_progress=options.show_compilation_progress_bar,
        placement=BlockPlacement(
            options._execution_strategy,
            accumulation if training else options.device_iterations,
            training,
            options.replication_factor,
            options.auto_round_num_ipus or bool(options._values.get("use_model")),
        ),
    )
