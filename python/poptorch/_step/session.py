"""A module's state in the engine, and the programs that are compiled over it."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

import tremula._engine as _engine
from poptorch._step import gradient_exchange
from poptorch._step.form import Form
from poptorch._step.kept_gradients import KeptGradients
from poptorch._step.micro_batch import capture
from poptorch._step.moments import Moments, OptimizerState
from poptorch._step.program import CompiledProgram
from poptorch._step.reads import all_attributes
from poptorch._step.seed import Seed
from poptorch._step.settings import (
    OptimizerSettings,
    OptimizerStructure,
    RunSettings,
    TracedOptimizer,
)
from poptorch._step.traced_update import TracedUpdate
from tremula import environment
from tremula.core import devices, locks
from tremula.core.function import Function
from tremula.core.progress import CompileProgress
from tremula.core.store import Role, Store
from tremula.errors import Error, located, strict
from tremula.log import WarnOnce, logger
from tremula.report.measurements import Facts
from tremula.report.watch import Watch
from tremula.torch import private, structures
from tremula.torch.dtypes import engine_dtype
from tremula.torch.failures import explaining_failures
from tremula.torch.state.export import MicroBatch, stored_role
from tremula.torch.state.module_copy import ModuleCopy
from tremula.torch.state.variables import Variables

Arguments = tuple[Any, ...]

RANDOM_VARIABLES = "random/seed", "random/calls"
RUN_VARIABLES = *RANDOM_VARIABLES, _engine.LOSS_SCALE, "optimizer/clean_updates"
_MOST_PROGRAMS = 64

before_capture: collections.OrderedDict[int, Callable[[], Any]] = collections.OrderedDict()
after_capture: collections.OrderedDict[int, Callable[[], Any]] = collections.OrderedDict()


def _check_inputs(tensors: list[torch.Tensor], settings: RunSettings) -> None:
    count = settings.input_pieces
    for number, tensor in enumerate(tensors):
        what = f"Input tensor {number}, of shape {tuple(tensor.shape)},"
        engine_dtype(tensor.dtype)
        if tensor.numel() == 0:
            raise Error(f"{what} is empty. Pass None in its place, or give it elements.")
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise Error(f"{what} is not a dense CPU tensor. Use .cpu() or .to_dense().")
        if (tensor.shape[0] if tensor.dim() else 1) % count:
            raise AssertionError(
                located(
                    f"{what} cannot be cut into {count} equal micro-batches ({settings.iterations} "
                    f"device iterations x {settings.accumulation} accumulation steps x "
                    f"{settings.replicas} replicas). Make its first dimension a multiple of "
                    f"{count}, as poptorch.DataLoader does."
                )
            )
        if tensor.requires_grad:
            logger.warning(located(f"{what} requires a gradient, but gets none."))


class Session:
    """Holds its own copy of the module's parameters and buffers, from the first compilation on."""

    def __init__(
        self,
        module: torch.nn.Module,
        forward: Callable[..., Any],
        settings: RunSettings,
        optimizer: OptimizerSettings | None,
        form: Form,
        fetch: Callable[[], object] | None,
        warn: WarnOnce,
    ) -> None:
        """`fetch` is for a session that trains, and brings the module's tensors up to date."""
        self._module, self._forward, self.settings = module, forward, settings
        self.form, self._warn = form, warn
        cpu_only = {
            "TREMULA_PLACEMENT=exact": environment.exact_placement(),
            "profiling": settings.report_directory,
        }
        self.store = Store(lambda: devices.new_state(cpu_only, settings.streaming))
        # Its programs are by signature and optimizer structure.
        self.function: Function[CompiledProgram] = Function(self.store)
        self.weights = ModuleCopy(self.store, fetch)
        self.optimizer_state = OptimizerState(self.store)
        self.compile_seconds = 0.0
        self._is_running = False
        self._captures: dict[Any, MicroBatch] = {}  # by signature
        self._optimizer: OptimizerSettings | None = None
        self._structures: dict[OptimizerStructure, int] = {}  # numbered, as they are slow to hash
        self._structure_number = 0
        self._update_numbers, self._uses = itertools.count(), itertools.count()
        self.seed = Seed(self.store, settings.seed)
        self.seed.is_own |= settings.processes > 1  # all share the first one's
        self._awaits_peers = optimizer is not None and settings.processes > 1
        self._watches: dict[CompiledProgram, Watch] = {}
        if optimizer:
            self.set_optimizer(optimizer)

    def program_for(
        self, arguments: Arguments, captured: MicroBatch | None = None
    ) -> tuple[CompiledProgram, list[torch.Tensor]]:
        """The program, compiled now if need be, and its inputs."""
        tensors: list[torch.Tensor] = []
        try:
            signature = structures.flatten(arguments, tensors)
        except RecursionError:
            raise Error("An argument is nested too deeply, or holds itself. Flatten it.") from None
        program = self.function.programs.get((signature, self._structure_number))
        if program is None:
            with locks.compiling, self.store.lock, private.on_the_cpu():
                self._refuse_if_running()
                key = signature, self._structure_number
                if key not in self.function.programs:  # another thread may have come first
                    _check_inputs(tensors, self.settings)
                    self._make_room()
                    self.function.add(key, self._compile(arguments, signature, tensors, captured))
                program = self.function.programs[key]
        program.last_use = next(self._uses)
        self.function.latest = program
        return program, tensors

    def _make_room(self) -> None:
        programs = self.function.programs
        if len(programs) < _MOST_PROGRAMS:
            return
        oldest = min(programs.values(), key=lambda program: program.last_use)
        self.drop_programs(lambda program: program is oldest)
        self._captures = {s: self._captures[s] for s, _ in programs}

    def _refuse_if_running(self) -> None:
        if self._is_running:
            raise Error(
                "The model was called from inside its own call, by a CPU op or a signal handler. "
                "Call it afterwards, or wrap the module a second time."
            )

    def run(
        self, program: CompiledProgram, arguments: Arguments, tensors: list[torch.Tensor]
    ) -> Any:
        with self.store.lock:
            self._refuse_if_running()
            if self._awaits_peers:  # not at compilation, which one process may do alone
                gradient_exchange.start_equal(self.variables(), self.settings)
                self.weights.written.update(self.weights.tensors)
                self._awaits_peers = False
            if program.draws:
                self.seed.before_drawing()
            try:
                self._is_running = True
                if watch := self._watches.get(program):
                    with watch.call():
                        return program.run(arguments, tensors)
                return program.run(arguments, tensors)
            finally:
                self._is_running = False

    def start_over(self) -> None:
        """Drops the programs, the weights and the optimizer's moments. The host must have those."""
        with self.store.lock:
            self._refuse_if_running()
            self.drop_programs(lambda _: True)
            variables = self.variables()
            kept = {name: variables.read(name) for name in RUN_VARIABLES if name in variables.held}
            self.function.clear()
            self.weights.forget()
            self.form.clear()
            self._captures.clear()
            self.optimizer_state = OptimizerState(self.store)
            optimizer, self._optimizer = self._optimizer, None
            if optimizer:
                self.set_optimizer(optimizer)
            self.restore(kept)

    def drop_programs(self, is_outdated: Callable[[CompiledProgram], bool]) -> None:
        for key, program in list(self.function.programs.items()):
            if is_outdated(program):
                program.is_dropped = True
                del self.function.programs[key]
                self._watches.pop(program, None)

    def drop_programs_with_old_counters(self) -> None:
        counters = self.optimizer_state.counters.items()
        self.drop_programs(lambda program: not program.counters.items() <= counters)

    def _compile(
        self,
        arguments: Arguments,
        signature: Any,
        tensors: list[torch.Tensor],
        captured: MicroBatch | None,
    ) -> CompiledProgram:
        start = time.perf_counter()
        if captured and self.settings.untrained & dict(captured.trained).keys():
            captured = None  # an export of an earlier release trains them
        with CompileProgress(self.settings.show_progress) as progress, explaining_failures():
            progress("capture")
            micro_batch = (
                captured or self._captures.get(signature) or self._capture(arguments, tensors)
            )
            if self.function.latest is None:
                replicas = self.settings.replicas
                per_replica = micro_batch.written_variables if replicas > 1 else ()
                self.weights.bind(self._module)
                self.weights.copies = dict.fromkeys(per_replica, replicas)
                self.weights.upload()
            if captured:
                self._assume_all_is_read()
            trained = [name for name, _ in micro_batch.trained]
            program = CompiledProgram(
                micro_batch,
                self.settings,
                self._optimizer,
                self.function,
                self.weights.tensors,
                self._traced_update(micro_batch),
                self._counters_for(trained),
                progress,
            )
        self.compile_seconds += time.perf_counter() - start
        self._captures[signature] = micro_batch
        self.weights.written.update(trained, micro_batch.written_variables)
        if pair := self.weights.overlapping():
            self._warn(
                "overlap",
                f"'{pair[0]}' and '{pair[1]}' share memory, but the device has a copy of each, as "
                "on an IPU. To tie them, give both layers the same tensor: b.weight = a.weight.",
            )
        if self.settings.report_directory:
            self._watches[program] = self._watch(program, self.settings.report_directory)
        return program

    def _counters_for(self, trained: list[str]) -> dict[str, str]:
        if not self._optimizer:
            return {}
        counters = self.optimizer_state.counters_for(trained, self._optimizer.structure)
        self.drop_programs_with_old_counters()
        return counters

    def _assume_all_is_read(self) -> None:
        with self.form.kept_settings(), private.without_function_hooks():
            self.form.add(all_attributes(self._module), ())

    def _traced_update(self, micro_batch: MicroBatch) -> TracedUpdate | KeptGradients | None:
        if not self._optimizer or not micro_batch.trained:
            return None
        weights = {name: self.weights.tensors[name] for name, _ in micro_batch.trained}
        if self._optimizer.structure.steps_on_host:
            return KeptGradients(weights)
        if not (source := self._optimizer.traced):
            return None
        update = TracedUpdate(source, weights, f"hyper/update {next(self._update_numbers)}/")
        variables = self.variables(Role.optimizer)
        self.restore({name: x for name, x in update.states.items() if name not in variables.held})
        self.restore(update.settings(source) or {})
        return update

    def _update_traced_settings(self, source: TracedOptimizer) -> None:
        """A program goes if its optimizer took a branch on a setting that has now changed."""
        for key, program in list(self.function.programs.items()):
            if program.update and key[1] == self._structure_number:
                settings = program.update.settings(source)
                if settings is None:
                    program.is_dropped = True
                    del self.function.programs[key]
                for name, value in (settings or {}).items():
                    self.store.write(name, value, Role.setting)

    def _watch(self, program: CompiledProgram, directory: str) -> Watch:
        facts = Facts(
            name=self.settings.name,
            training=self._optimizer is not None,
            iterations=self.settings.iterations,
            exact_stages=self.settings.placement.in_flight(program.micro_batch.stages) > 0,
            state_bytes=self.store.state.bytes,
            phase_seconds=program.phase_seconds,
            fallbacks=sorted(
                {(op.name, op.line) for op in program.micro_batch.host_ops if op.is_fallback}
            ),
        )
        return Watch(
            program.executable, program.host_names, facts, directory, self.settings.process
        )

    def _capture(self, arguments: Arguments, tensors: list[torch.Tensor]) -> MicroBatch:
        if self._captures:
            shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
            change = f"The arguments (now {shapes}) differ in shape, type or a constant from before"
            if strict():
                raise Error(f"{change}. Call destroy() first, or unset TREMULA_STRICT.")
            self._warn(
                "signature", f"{change}, so one more program is compiled for each such change."
            )
        for hook in list(before_capture.values()):
            hook()
        with Form.ignoring_a_capture(), self.form.kept_settings():
            captured = capture(
                self._module, self._forward, arguments, self.settings, bool(self._optimizer)
            )
            with private.without_function_hooks():
                self.form.add(captured.reads, captured.constants, captured.counted)
        for message, line in captured.warnings:
            self._warn(message, message, line)
        for hook in list(after_capture.values()):
            hook()
        return captured.micro_batch

    def restore(self, values: dict[str, torch.Tensor]) -> None:
        variables = self.variables()
        for name, value in values.items():
            variables.write(name, value, stored_role(name))

    def moments(self, structure: OptimizerStructure) -> Moments:
        return self.optimizer_state.read(structure, self.weights.tensors)

    def variables(self, *roles: Role) -> Variables:
        return Variables(self.store, *roles)

    def set_optimizer(self, optimizer: OptimizerSettings) -> None:
        """Takes effect from the next call. New values need no compilation."""
        with self.store.lock:
            old, self._optimizer = self._optimizer, optimizer
            if (untrained := optimizer.structure.untrained) != self.settings.untrained:
                self.settings = dataclasses.replace(self.settings, untrained=untrained)
                self.drop_programs(lambda _: True)
                self._captures.clear()
            self._structure_number = self._structures.setdefault(
                optimizer.structure, len(self._structures)
            )
            for number, values in enumerate(optimizer.values):
                if old is None or old.values[number : number + 1] != (values,):
                    row = [values[name] for name in _engine.HYPER_NAMES]
                    self.store.write(
                        f"hyper/{number}",
                        torch.tensor(row, dtype=torch.float64, device="cpu"),
                        Role.setting,
                    )
            if optimizer.traced:
                self._update_traced_settings(optimizer.traced)
            if old is None or old.loss_scale != optimizer.loss_scale:
                self.store.write(
                    _engine.LOSS_SCALE,
                    torch.tensor(optimizer.loss_scale, dtype=torch.float32, device="cpu"),
                    Role.other,
                )
