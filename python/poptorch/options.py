"""`poptorch.Options`. docs/compatibility.md lists the options that have no effect here."""

from __future__ import annotations

import copy
from typing import Any

import torch

from poptorch._checks import expect, expect_count
from poptorch._option_group import OptionGroup
from poptorch._option_groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from poptorch._strategies import PipelinedExecution, ShardedExecution, Stage
from poptorch.enums import ConnectionType, OutputMode, SyncPattern

__all__ = ["Options", "PipelinedExecution", "ShardedExecution", "Stage", "TensorLocationSettings"]

_OLD_NAMES = {"anchor_mode": "output_mode", "anchor_return_period": "output_return_period"}


class Options(OptionGroup):
    """How a model is run. Setters return their object, so calls chain."""

    Training: _TrainingOptions
    Precision: _PrecisionOptions
    Distributed: _DistributedOptions
    TensorLocations: _TensorLocationOptions
    Jit: _JitOptions
    _Popart: _PopartOptions
    _execution_strategy: PipelinedExecution

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            output_mode=OutputMode.Default,
            output_return_period=1,
            broadcast_buffers=True,
            auto_round_num_ipus=False,
            connection_type=ConnectionType.Always,
            sync_pattern=SyncPattern.Full,
            available_memory_proportion={},
            log_dir=".",
            show_compilation_progress_bar=True,
        )
        back_end = _PopartOptions()
        vars(self).update(
            Training=_TrainingOptions(),
            Precision=_PrecisionOptions(back_end),
            Distributed=_DistributedOptions(),
            TensorLocations=_TensorLocationOptions(),
            Jit=_JitOptions(),
            _execution_strategy=PipelinedExecution(),
            **dict.fromkeys(("_Popart", "_popart", "Popart"), back_end),
        )

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(_OLD_NAMES.get(name, name))

    def clone(self) -> Options:
        """A copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        groups = (self, self.Training, self.Precision, self.Distributed, self.TensorLocations)
        return {
            name: value for group in groups for name, value in group._values.items()
        } | self._Popart.options

    def deviceIterations(self, device_iterations: int) -> Options:
        """How many iterations, each with a weight update, one call runs."""
        expect_count("deviceIterations", device_iterations)
        return self._with(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Options:
        """How many copies of the model share each iteration's micro-batches."""
        expect_count("replicationFactor", replication_factor)
        return self._with(replication_factor=replication_factor)

    def outputMode(
        self, output_mode: OutputMode, output_return_period: int | None = None
    ) -> Options:
        expect(
            isinstance(output_mode, OutputMode), f"Use a poptorch.OutputMode, not {output_mode!r}."
        )
        if output_mode != OutputMode.EveryN:
            output_return_period = 1
        expect_count("The period of OutputMode.EveryN", output_return_period)
        return self._with(output_mode=output_mode, output_return_period=output_return_period)

    def anchorMode(
        self, anchor_mode: OutputMode, anchor_return_period: int | None = None
    ) -> Options:
        return self.outputMode(anchor_mode, anchor_return_period)

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    defaultAnchorMode = defaultOutputMode

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Options:
        expect(
            isinstance(strategy, PipelinedExecution),
            "Use a poptorch.PipelinedExecution or ShardedExecution.",
        )
        self.checkIsFrozen()
        vars(self)["_execution_strategy"] = strategy
        return self

    def enablePipelining(self, enable_pipelining: bool) -> Options:
        return self.setExecutionStrategy(
            PipelinedExecution() if enable_pipelining else ShardedExecution()
        )

    def randomSeed(self, random_seed: int) -> Options:
        """Seeds the program's random numbers, and at once PyTorch's too."""
        expect(isinstance(random_seed, int), f"A seed is an integer, not {random_seed!r}.")
        self._with(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        """False lets each replica write to its own copy of the buffers."""
        return self._with(broadcast_buffers=broadcast_buffers)

    def updatableNamedBuffers(self, buffers: list[str]) -> Options:
        """The buffers that `copyNamedBuffersToDevice` copies."""
        return self._with(updatable_named_buffers=list(buffers))

    def enableSyntheticData(self, enabled: bool) -> Options:
        self._Popart.set("syntheticDataMode", 2 if enabled else 0)
        return self

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        return self._with(show_compilation_progress_bar=show)

    def connectionType(self, connection_type: ConnectionType) -> Options:
        return self._with(connection_type=connection_type)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        """Allows compiling, but not running."""
        return self._with(connection_type=ConnectionType.Never, ipu_version=ipu_version)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    def useIpuModel(self, use_model: bool) -> Options:
        return self._with(use_model=use_model)

    def useIpuId(self, ipu_id: int) -> Options:
        return self._with(ipu_id=ipu_id)

    def syncPattern(self, sync_pattern: SyncPattern) -> Options:
        return self._with(sync_pattern=sync_pattern)

    def setAvailableMemoryProportion(
        self, available_memory_proportion: dict[str, float]
    ) -> Options:
        names = available_memory_proportion
        expect(
            all(n[:3] == "IPU" and n[3:].isdigit() for n in names),
            "The keys are 'IPU0', 'IPU1' and so on.",
        )
        return self._with(
            available_memory_proportion={int(n[3:]): share for n, share in names.items()}
        )

    def enableExecutableCaching(self, path: str | None) -> Options:
        self._Popart.set("cachePath", path).set("enableEngineCaching", path is not None)
        return self

    def enableStableNorm(self, enabled: bool) -> Options:
        self._Popart.set("enableStableNorm", enabled)
        return self

    def logDir(self, log_dir: str) -> Options:
        return self._with(log_dir=log_dir)

    def modelName(self, name: str) -> Options:
        return self._with(model_name=name)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Options:
        return self._with(relax_optimizer_checks=relax)
