"""One compiled program: a whole call, for one signature or for bounds on its sizes."""

import copy
import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

import torch

import tremula._engine as _engine
from poptorch._step import changed_arguments
from poptorch._step.gradient_exchange import GradientExchange
from poptorch._step.host.script import Step, as_input, deliver
from poptorch._step.kept_gradients import KeptGradients
from poptorch._step.settings import Anchor, OptimizerSettings, RunSettings, step_spec
from poptorch._step.sizes.padding import Padding
from poptorch._step.traced_update import TracedUpdate
from poptorch._step.variants import Variant
from tremula.core.function import CompileSettings, Function
from tremula.core.progress import CompileProgress
from tremula.log import logger
from tremula.report.watch import Watch
from tremula.torch import private, structures
from tremula.torch.dtypes import TORCH_DTYPES, as_real
from tremula.torch.failures import as_error
from tremula.torch.state.module_copy import variable_name


def _mode_of_anchor(anchor: Anchor, settings: RunSettings) -> str:
    """The engine has one period, so an anchor with another is thinned out afterwards."""
    return (
        "All" if anchor.outputs == "EveryN" and anchor.period != settings.period else anchor.outputs
    )


@dataclasses.dataclass(eq=False)
class Status:
    """Of a compilation, and so of all programs that share it."""

    is_dropped: bool = False
    last_use: int = 0
    watch: Watch | None = None


class CompiledProgram:
    def __init__(
        self,
        variant: Variant,
        settings: RunSettings,
        optimizer: OptimizerSettings | None,
        function: "Function[CompiledProgram]",
        tensors: dict[str, torch.Tensor],
        update: TracedUpdate | KeptGradients | None,
        counters: dict[str, str],
        progress: CompileProgress,
    ) -> None:
        """`counters` has each trained weight's count of steps."""
        micro_batch = self.micro_batch = variant.micro_batch
        self.settings, self.counters = settings, counters
        self.has_script = variant.script is not None
        self._kept = variant.script.kept if variant.script else []
        self.padding: Padding | None = None
        self.status = Status()
        variables = {variable.name for variable in micro_batch.program.variables}
        self.draws = settings.stochastic_rounding or _engine.RANDOM_KEY in variables
        by_name = {anchor.short_name: anchor for anchor in settings.anchors}
        self._anchors = [
            by_name[name] for name in (*micro_batch.anchored, *dict(micro_batch.watched))
        ]
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("The graph of one micro-batch:\n%s", micro_batch.program.text(False))
        shared = micro_batch.trained if settings.processes > 1 else []
        self._exchange = GradientExchange([as_real(tensors[name].detach()) for name, _ in shared])
        spec = self._step_spec(optimizer)
        self.update = update
        if update:
            spec.optimizer.traced = update.program
        spec.model = set(map(variable_name, tensors))
        step = self.step = _engine.build_step(micro_batch.program, spec)
        how = CompileSettings(
            settings.recompute,
            settings.cache_directory,
            settings.replicas,
            inputs_are_batches=True,
            tf32=private.tf32,
        )
        self.executable = function.compile(step, how, progress)
        self._output_types = [(tuple(t.shape), TORCH_DTYPES[t.dtype]) for t in step.outputs]
        self.phase_seconds = progress.seconds
        self.anchored: dict[str, torch.Tensor] = {}  # from the last call
        self.run_times = 0.0, 0.0
        self._follow_capture()

    def _follow_capture(self) -> None:
        """Sets up all that its sizes change, beside the executable."""
        micro_batch = self.micro_batch
        returned = zip(structures.tensors_of(micro_batch.returned), micro_batch.constant_outputs)
        self._complex_outputs = [
            (n, x.shape)
            for n, (x, constant) in enumerate(returned)
            if x.is_complex() and constant is None
        ]
        host_ops = micro_batch.host_ops
        functions: list[tuple[str, Any]] = [(op.name, op) for op in host_ops]
        functions += self._exchange.functions
        self.host_names = [name for name, _ in functions]
        self._call_host = (lambda n, *addresses: functions[n][1](*addresses)) if functions else None
        self.fallback_ops = sorted({host.name for host in host_ops if host.is_fallback})

    def shared_with(self, variant: Variant, padding: Padding) -> "CompiledProgram":
        """The program of a capture whose sizes lie within this one's bounds."""
        other = copy.copy(self)
        other.micro_batch = dataclasses.replace(
            variant.micro_batch, program=self.micro_batch.program
        )
        other._kept, other.padding = variant.script.kept if variant.script else [], padding
        other._follow_capture()
        return other

    @property
    def is_dropped(self) -> bool:
        return self.status.is_dropped

    def _step_spec(self, optimizer: OptimizerSettings | None) -> _engine.StepSpec:
        micro_batch, settings = self.micro_batch, self.settings
        spec = step_spec(settings, optimizer, micro_batch.trained, self.counters)
        modes = ["All"] * len(micro_batch.written_inputs)
        modes += ["All" if kept.is_logged else "Final" for kept in self._kept]
        modes += [_mode_of_anchor(a, settings) for a in self._anchors]
        first = sum(x is None for x in micro_batch.constant_outputs)
        spec.exceptions = {
            number: _engine.Outputs[mode] for number, mode in enumerate(modes, first)
        }
        spec.watched = [variable for _, variable in micro_batch.watched]
        spec.job = _engine.JobSpec(
            settings.process, settings.processes, len(micro_batch.host_ops), self._exchange.buckets
        )
        spec.in_flight = settings.placement.in_flight(micro_batch.stages)
        return spec

    def _for_each_replica(self, x: torch.Tensor, groups: tuple[int, ...]) -> torch.Tensor:
        pieces = x.reshape(
            self.settings.iterations * self.settings.accumulation, max(groups) + 1, -1
        )
        return pieces[:, list(groups)].view(-1, *x.shape[1:])

    def run(
        self,
        arguments: tuple[Any, ...],
        tensors: list[torch.Tensor],
        variant: Variant | None = None,
        steps: Sequence[Step] = (),
    ) -> Any:
        """With a script, `steps` has each micro-batch's, and `variant` is the last one's."""
        inputs = [x.detach() if x.requires_grad else x for x in tensors]
        inputs = [x.resolve_neg() if x.is_neg() else x for x in inputs]
        inputs = [x.contiguous() if x.dim() else x.reshape(1) for x in inputs]
        if groups := self.settings.input_groups:
            inputs = [self._for_each_replica(x, groups) for x in inputs]
        if steps:
            inputs += map(as_input, zip(*(step.inputs for step in steps)))
        if padding := self.padding:
            inputs = padding.padded(inputs)
        outputs = [
            torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._output_types
        ]
        start = time.perf_counter()
        try:
            self.executable.run(inputs, outputs, self._call_host)
        except _engine.UserError as error:
            raise (padding.explained(as_error(error)) if padding else as_error(error)) from None
        self.run_times = start, time.perf_counter()
        if padding:
            outputs = padding.cut(outputs)
        micro_batch = (variant or self).micro_batch
        computed = iter(outputs)
        returned = [
            next(computed) if x is None else x.clone() for x in micro_batch.constant_outputs
        ]
        for number, shape in self._complex_outputs:
            returned[number] = torch.view_as_complex(returned[number].view(-1, *shape[1:], 2))
            returned[number] = returned[number] if shape else returned[number].squeeze(0)
        for number, new in zip(micro_batch.written_inputs, computed):
            if new.numel() == tensors[number].numel():  # else replicas shared it, and may disagree
                tensors[number].detach().copy_(new)
        if steps:
            deliver(steps, self._kept, [next(computed) for _ in self._kept])
        for anchor, value in zip(self._anchors, computed):
            if _mode_of_anchor(anchor, self.settings) != anchor.outputs:
                value = value.unflatten(
                    0, (self.settings.iterations // anchor.period, anchor.period, -1)
                )[:, -1].flatten(0, 1)
            self.anchored[anchor.short_name] = value
        numbers = steps[-1].returned if steps else {}
        return changed_arguments.results(micro_batch.returned, iter(returned), arguments, numbers)
