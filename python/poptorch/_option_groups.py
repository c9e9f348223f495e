"""The groups under `Options`: opts.Training, opts.Precision and so on."""

from __future__ import annotations

import enum
import os
from typing import Any

import torch

from poptorch import autocasting
from poptorch._checks import expect, expect_count
from poptorch._option_group import OptionGroup
from poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType
from tremula import environment
from tremula.errors import located
from tremula.log import logger


class _PopartOptions(OptionGroup):
    """Settings of Graphcore's back end, by key."""

    def __init__(self) -> None:
        super().__init__(options={})

    def set(self, key: str, value: Any) -> _PopartOptions:  # type: ignore[override]
        self.checkIsFrozen()
        self.options[key] = value.value if isinstance(value, enum.Enum) else value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> _PopartOptions:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> _PopartOptions:
        return self.set("patterns_level", level).set("patterns", patterns)


class _TrainingOptions(OptionGroup):
    def __init__(self, popart_options: _PopartOptions | None = None) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> _TrainingOptions:
        """How many micro-batches each replica runs for one weight update."""
        expect_count("gradientAccumulation", gradient_accumulation)
        return self._with(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(
        self, reduction_type: ReductionType
    ) -> _TrainingOptions:
        """Whether the optimizer gets the Mean or the Sum of the micro-batches' gradients."""
        if reduction_type is not ReductionType.Sum and reduction_type is not ReductionType.Mean:
            raise ValueError(
                located(f"Use poptorch.ReductionType.Mean or .Sum, not {reduction_type!r}.")
            )
        return self._with(accumulation_and_replication_reduction_type=reduction_type)

    accumulationReductionType = accumulationAndReplicationReductionType

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> _TrainingOptions:
        return self._with(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> _TrainingOptions:
        return self._with(automatic_loss_scaling=enabled)

    def setConvolutionDithering(self, enabled: bool) -> _TrainingOptions:
        return self._with(convolution_dithering=enabled)


class _PrecisionOptions(OptionGroup):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__(
            half_float_casting=HalfFloatCastingBehavior.Default,
            autocast_enabled=True,
            autocast_policy=autocasting.default,
        )
        vars(self)["_popart_options"] = popart_options

    def _in_back_end(self, key: str, value: Any) -> _PrecisionOptions:
        self._popart_options.set(key, value)
        return self

    def enableStochasticRounding(self, enabled: bool) -> _PrecisionOptions:
        return self._in_back_end("enableStochasticRounding", enabled)

    def enableFloatingPointExceptions(self, enabled: bool) -> _PrecisionOptions:
        return self._in_back_end("enableFloatingPointChecks", enabled)

    def setPartialsType(self, dtype: torch.dtype) -> _PrecisionOptions:
        if dtype not in (torch.float16, torch.float32):
            raise ValueError(
                located(f"The partials type is torch.float16 or torch.float32, not {dtype!r}.")
            )
        name = "half" if dtype == torch.float16 else "float"
        return self._in_back_end("partialsTypeMatMuls", name)._in_back_end(
            "convolutionOptions", {"partialsType": name}
        )

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> _PrecisionOptions:
        logger.warning(located("halfFloatCasting has no effect: half and float mix as in PyTorch."))
        return self._with(half_float_casting=half_float_casting)

    def runningStatisticsAlwaysFloat(self, value: bool) -> _PrecisionOptions:
        logger.warning(
            located(
                "runningStatisticsAlwaysFloat has no effect: the statistics have their buffers' "
                "type."
            )
        )
        return self._with(running_statistics_always_float=value)

    runningVarianceAlwaysFloat = runningStatisticsAlwaysFloat

    def autocastEnabled(self, autocast_enabled: bool) -> _PrecisionOptions:
        return self._with(autocast_enabled=autocast_enabled)

    def autocastPolicy(self, autocast_policy: autocasting.Policy) -> _PrecisionOptions:
        return self._with(autocast_policy=autocast_policy)


class _JitOptions(OptionGroup):
    def __init__(self) -> None:
        super().__init__(trace_model=False)

    def traceModel(self, trace_model: bool) -> _JitOptions:
        return self._with(trace_model=trace_model)


class _DistributedOptions(OptionGroup):
    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0, ipuof_configs={})
        self.configureProcessId(*environment.place_in_job())

    def configureProcessId(self, process_id: int, num_processes: int) -> _DistributedOptions:
        expect(
            0 <= process_id < num_processes,
            f"There is no process {process_id} among {num_processes}.",
        )
        return self._with(
            distributed_process_id=process_id, num_distributed_processes=num_processes
        )

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> _DistributedOptions:
        return self.configureProcessId(
            int(os.environ.get(var_process_id, 0)), int(os.environ.get(var_num_processes, 1))
        )

    def disable(self) -> _DistributedOptions:
        return self.configureProcessId(0, 1)

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes


class TensorLocationSettings(OptionGroup):
    def useOnChipStorage(self, use: bool = True) -> TensorLocationSettings:
        return self._with(onChip=int(use))

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        return self._with(useReplicatedTensorSharding=int(use))

    def useIOTilesToLoad(self, use: bool = True) -> TensorLocationSettings:
        return self._with(useIOTilesToLoad=int(use))

    def useIOTilesToStore(self, use: bool = True) -> TensorLocationSettings:
        return self._with(useIOTilesToStore=int(use))

    def minElementsForOffChip(self, min_elements: int) -> TensorLocationSettings:
        return self._with(minElementsForOffChip=min_elements)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> TensorLocationSettings:
        return self._with(minElementsForReplicatedTensorSharding=min_elements)


class _TensorLocationOptions(OptionGroup):
    def _locate(self, kind: str, location: TensorLocationSettings) -> _TensorLocationOptions:
        expect(
            isinstance(location, TensorLocationSettings),
            "A location is a poptorch.TensorLocationSettings.",
        )
        return self._with(**{f"location_{kind}": dict(location._values)})

    def setActivationLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> _TensorLocationOptions:
        return self._locate("accumulator", location)

    def numIOTiles(self, num_tiles: int) -> _TensorLocationOptions:
        expect(
            num_tiles in range(32, 193, 2),
            f"numIOTiles takes an even number from 32 to 192, not {num_tiles!r}.",
        )
        return self._with(numIOTiles=num_tiles)
