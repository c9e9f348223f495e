"""`poptorch.Options`. docs/compatibility.md lists the options that have no effect here."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from poptorch import _option_files, _replica_groups
from poptorch._checks import expect, expect_count
from poptorch._option_files import ConfigFileError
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
from poptorch._strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    Strategy,
    strategy_from,
)
from poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from tremula.errors import located

__all__ = [
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]

_GROUPS = ("Training", "Precision", "Distributed", "TensorLocations", "Jit", "_Popart")
_OLD_NAMES = {"anchor_mode": "output_mode", "anchor_return_period": "output_return_period"}

_IExecutionStrategy = Strategy  # its name in PopTorch, which libraries import


class Options(OptionGroup):
    """How a model is run. Setters return their object, so calls chain."""

    Training: _TrainingOptions
    Precision: _PrecisionOptions
    Distributed: _DistributedOptions
    TensorLocations: _TensorLocationOptions
    Jit: _JitOptions
    _Popart: _PopartOptions
    _execution_strategy: Strategy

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
            max_repeat_logs=4,
            anchored_tensors={},
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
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
        if directory := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(directory)
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            self.from_json(defaults)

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

    def _describe(self) -> dict[str, Any]:
        """In plain values, for `_from_description`. A policy of casts is in the graph already."""
        groups = {name: dict(getattr(self, name)._values) for name in _GROUPS}
        del groups["Precision"]["autocast_policy"]
        return {
            "values": dict(self._values),
            "groups": copy.deepcopy(groups),
            "strategy": self._execution_strategy._describe(),
        }

    @staticmethod
    def _from_description(description: dict[str, Any]) -> Options:
        options = Options().setExecutionStrategy(strategy_from(description["strategy"]))
        options.createOrSet(**description["values"])
        for name, values in description["groups"].items():
            getattr(options, name).createOrSet(**values)
        return options

    def _online(self) -> Options:
        return (
            self.connectionType(ConnectionType.Always)
            if self.connection_type == ConnectionType.Never
            else self
        )

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Options:
        """Applies a setter call from each line, such as `deviceIterations(4)`; all or none."""
        self.checkIsFrozen()
        lines = _option_files.read_lines(filepath)
        for options in (self.clone(), self):
            _option_files.apply_lines(options, lines, filepath)
        return self

    def from_json(self, string: str) -> Options:
        """Applies an object that maps setters' dotted names to an argument, or a list of them."""
        _option_files.apply_json(self, string)
        return self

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

    def setExecutionStrategy(self, strategy: Strategy) -> Options:
        expect(
            isinstance(strategy, Strategy),
            "Use a poptorch.PipelinedExecution, a ShardedExecution or a phased strategy.",
        )
        self.checkIsFrozen()
        vars(self)["_execution_strategy"] = strategy
        return self

    def enablePipelining(self, enable_pipelining: bool) -> Options:
        return self.setExecutionStrategy(
            PipelinedExecution() if enable_pipelining else ShardedExecution()
        )

    def inputReplicaGrouping(
        self, input_group_size: int, input_group_type: CommGroupType
    ) -> Options:
        """Lets each group of this many replicas share its micro-batch."""
        if input_group_type not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise ValueError(
                located("Inputs are grouped by CommGroupType.Consecutive or Orthogonal.")
            )
        _replica_groups.numbers(input_group_type, input_group_size, self.replication_factor)
        return self._with(input_group_size=input_group_size, input_cgt=input_group_type)

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
        **old: Any,
    ) -> Options:
        """Makes `getAnchoredTensor(short_name)` give a tensor that `getTensorNames()` lists."""
        mode, period = (
            old.pop("anchor_mode", output_mode),
            old.pop("anchor_return_period", output_return_period),
        )
        expect(not old, f"anchorTensor has no argument {', '.join(old)}.")
        expect_count("The period of an anchor", period)
        anchor = (
            long_name,
            OutputMode.Default if mode is None else mode,
            period if mode == OutputMode.EveryN else 1,
        )
        return self._with(anchored_tensors=self.anchored_tensors | {short_name: anchor})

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
        self._Popart.set("cachePath", path and os.fspath(path)).set(
            "enableEngineCaching", path is not None
        )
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

    def logCycleCount(self, log_cycle_count: bool) -> Options:
        self._Popart.set("instrumentWithHardwareCycleCounter", log_cycle_count)
        return self

    def enableProfiling(self, profile_dir: str | None = None) -> Options:
        self._Popart.setEngineOptions(
            {"autoReport.all": "true", "autoReport.directory": os.fspath(profile_dir or ".")}
        )
        return self

    def profile(self, profile: bool) -> Options:
        return self.enableProfiling() if profile else self

    def maxRepeatLogs(self, max_lines: int | None) -> Options:
        return self._with(max_repeat_logs=max_lines or 0)

    def disableModuleNamescope(self) -> Options:
        return self._with(module_namescope=False)

    def sourceLocationExcludes(self, excludes: list[str]) -> Options:
        return self._with(source_location_excludes=list(excludes))

    def appendToLocationExcludes(self, *excludes: str) -> Options:
        return self.sourceLocationExcludes(
            [*self._values.get("source_location_excludes", ()), *excludes]
        )
