"""A module's state in the engine, and the programs that are compiled over it."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import tremula._engine as _engine
from poptorch._step import gradient_exchange, iterations
from poptorch._step.captures import Arguments, Captures, Planned
from poptorch._step.form import Form
from poptorch._step.host.journal import Journal
from poptorch._step.kept_gradients import KeptGradients
from poptorch._step.moments import Moments, OptimizerState
from poptorch._step.program import CompiledProgram
from poptorch._step.seed import Seed
from poptorch._step.settings import (
    OptimizerSettings,
    OptimizerStructure,
    RunSettings,
    TracedOptimizer,
)
from poptorch._step.sizes.sharing import Sharing
from poptorch._step.traced_update import TracedUpdate
from poptorch._step.variants import Variant
from tremula import environment
from tremula.core import devices, locks
from tremula.core.function import Function
from tremula.core.progress import CompileProgress
from tremula.core.sizes.instances import PaddedTemplate
from tremula.core.store import Role, Store
from tremula.errors import Error, located, strict
from tremula.log import WarnOnce, logger
from tremula.report.measurements import Facts
from tremula.report.watch import Watch
from tremula.torch import private
from tremula.torch.dtypes import as_real, engine_dtype
from tremula.torch.failures import explaining_failures
from tremula.torch.state.export import MicroBatch, stored_role
from tremula.torch.state.module_copy import ModuleCopy, overlapping
from tremula.torch.state.variables import Variables

RANDOM_VARIABLES = "random/seed", "random/calls"
RUN_VARIABLES = *RANDOM_VARIABLES, _engine.LOSS_SCALE, "optimizer/clean_updates"
_MOST_PROGRAMS = 64
_MOST_QUICK_COMPILATIONS = 16


class _Key(NamedTuple):
    signature: Any
    structure: int  # of the optimizer
    digest: str = ""  # of the variant
    is_one_iteration: bool = False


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
        fetch: Callable[[], object],
        warn: WarnOnce,
    ) -> None:
        """`fetch` brings the module's tensors up to date."""
        self._module, self.settings = module, settings
        self.form, self._warn = form, warn
        cpu_only = {
            "TREMULA_PLACEMENT=exact": environment.exact_placement(),
            "profiling": settings.report_directory,
        }
        self.store = Store(lambda: devices.new_state(cpu_only, settings.streaming))
        self.function: Function[CompiledProgram] = Function(self.store)
        self.weights = ModuleCopy(self.store, fetch, optimizer is not None)
        self.optimizer_state = OptimizerState(self.store)
        self.compile_seconds = 0.0
        self._is_running = False
        self._captures = Captures(module, forward, optimizer is not None, form, warn)
        self.sharing = Sharing(self._captures.forget)
        self._scripted_calls = self._further_programs = 0
        self._optimizer: OptimizerSettings | None = None
        self._structures: dict[OptimizerStructure, int] = {}  # numbered, as they are slow to hash
        self._structure_number = 0
        self._update_numbers, self._uses = itertools.count(), itertools.count()
        self.seed = Seed(self.store, settings.seed)
        self.seed.is_own |= settings.processes > 1  # all share the first one's
        self._awaits_peers = optimizer is not None and settings.processes > 1
        if optimizer:
            self.set_optimizer(optimizer)

    def program_for(
        self, arguments: Arguments, captured: MicroBatch | None = None
    ) -> tuple[CompiledProgram, list[torch.Tensor]]:
        """The program, compiled now if need be, and its inputs. With a script, it is the latest
        one, and `run` may take another."""
        tensors: list[torch.Tensor] = []
        signature = self._captures.signature(arguments, tensors)
        variant = self._captures.latest(signature)
        program = variant and self._ready(signature, variant)
        if not program:
            with locks.compiling, self.store.lock:
                self._refuse_if_running()
                _check_inputs(tensors, self.settings)
                if variant and variant.member and variant.member.deserves_own_program:
                    self.sharing.leave(signature)
                if captured and not self.settings.untrained & dict(captured.trained).keys():
                    self._captures.adopt(arguments, captured)  # else it trains too many
                with self._compiling() as progress:
                    progress("capture")
                    variant = self._captures.variants(arguments, self.settings).latest
                    program = self._program_of(arguments, variant, progress)
        return self._use(program), tensors

    def _key(self, signature: Any, variant: Variant, is_one_iteration: bool = False) -> _Key:
        return _Key(signature, self._structure_number, variant.digest, is_one_iteration)

    def _ready(
        self, signature: Any, variant: Variant, is_one_iteration: bool = False
    ) -> CompiledProgram | None:
        """Its program, unless something is to be compiled first."""
        if not (member := variant.member):
            return self.function.programs.get(self._key(signature, variant, is_one_iteration))
        if member.is_due or not (graph := member.rung()):
            return None
        padded = self.function.programs.get(self._padded_key(graph, is_one_iteration))
        return padded and self.sharing.program_over(padded, signature, variant, graph)

    def _padded_key(self, graph: PaddedTemplate, is_one_iteration: bool) -> _Key:
        return _Key(graph, self._structure_number, "", is_one_iteration)

    def _use(self, program: CompiledProgram) -> CompiledProgram:
        program.status.last_use = next(self._uses)
        self.function.latest = program
        return program

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[CompileProgress]:
        start = time.perf_counter()
        progress = CompileProgress(self.settings.show_progress)
        with progress, private.on_the_cpu(), explaining_failures():
            yield progress
        self.compile_seconds += time.perf_counter() - start

    def _program_of(
        self,
        arguments: Arguments,
        variant: Variant,
        progress: CompileProgress,
        is_one_iteration: bool = False,
    ) -> CompiledProgram:
        signature = self._captures.signature(arguments, [])

        def program(key: _Key, source: Variant) -> CompiledProgram:
            if key not in self.function.programs:  # another thread may have come first
                self._make_room(signature)
                self.function.add(key, self._compile(source, progress, is_one_iteration))
            return self.function.programs[key]

        def padded(graph: PaddedTemplate) -> CompiledProgram:
            micro_batch = dataclasses.replace(variant.micro_batch, program=graph.program)
            key = self._padded_key(graph, is_one_iteration)
            return program(key, Variant(micro_batch, variant.script))

        key = self._key(signature, variant, is_one_iteration)
        if variant.member or key not in self.function.programs:
            count = self._program_settings(is_one_iteration).micro_batches
            if shared := self.sharing.program_for(signature, variant, count, padded):
                return shared
        return program(key, variant)

    def _make_room(self, signature: Any) -> None:
        programs = self.function.programs
        if len(programs) < _MOST_PROGRAMS:
            return
        oldest = min(programs.values(), key=lambda program: program.status.last_use)
        self.drop_programs(lambda program: program is oldest)
        used = {signature, *self.sharing.signatures, *(key.signature for key in programs)}
        self._captures.keep_only(used)

    def stop_sharing(self, arguments: Arguments) -> None:
        """From now on these sizes have a program of their own, as an export needs."""
        with locks.compiling, self.store.lock:
            signature = self._captures.signature(arguments, [])
            variant = self._captures.latest(signature)
            has_script = variant and variant.script  # for which `exporting` compiles one
            if signature in self.sharing.signatures and not has_script:
                self._refuse_if_running()
                self.sharing.leave(signature)

    def follow_changed_numbers(self) -> None:
        self._captures.follow_changed_numbers()

    @contextlib.contextmanager
    def exporting(self, arguments: Arguments) -> Iterator[bool]:
        """Makes the latest program one that needs no script. Says whether the model has one."""
        variant = self._captures.latest(self._captures.signature(arguments, []))
        if not variant or not variant.script:
            yield False
            return
        if not variant.script.gives_program_the_same():
            raise Error(
                "The model's results depend on a counter, a draw or a plain tensor that `forward` "
                "changes in Python, which an export cannot hold. Use a buffer or PyTorch's random "
                "numbers, or save the model's state_dict()."
            )
        latest = self.function.latest
        with self._compiling() as progress:
            variant = self._captures.without_python(arguments, self.settings)
            self.function.latest = self._compile(variant, progress, False)
        try:
            yield True
        finally:
            self.function.latest = latest

    def _refuse_if_running(self) -> None:
        if self._is_running:
            raise Error(
                "The model was called from inside its own call, by a CPU op or a signal handler. "
                "Call it afterwards, or wrap the module a second time."
            )

    def run(
        self, program: CompiledProgram, arguments: Arguments, tensors: list[torch.Tensor]
    ) -> Any:
        """If the program has a script, the caller holds `locks.compiling`."""
        with self.store.lock:
            self._refuse_if_running()
            if self._awaits_peers:  # not at compilation, which one process may do alone
                gradient_exchange.start_equal(self.variables(), self.settings)
                self.weights.written.update(self.weights.tensors)
                self._awaits_peers = False
            if program.has_script:
                return self._run_with_script(arguments, tensors)
            return self._run(program, arguments, tensors)

    def _run(self, program: CompiledProgram, *given: Any) -> Any:
        if program.draws:
            self.seed.before_drawing()
        try:
            self._is_running = True
            if watch := program.status.watch:
                with watch.call():
                    return program.run(*given)
            return program.run(*given)
        finally:
            self._is_running = False

    def _run_with_script(self, arguments: Arguments, tensors: list[torch.Tensor]) -> Any:
        """Python's share comes first, and is taken back for the iterations that then fail."""
        settings, changes, mark = self._program_settings(False), Journal(), 0
        self._scripted_calls += 1
        try:
            planned = self._captures.plan(arguments, self.settings, settings.micro_batches, changes)
            pieces = self._pieces(planned, settings)
            results, anchored = [], []
            for number, piece in enumerate(pieces):
                mark, inputs = piece[0].mark, iterations.inputs_of(tensors, number, len(pieces))
                program = self._use(self._program_of_piece(arguments, piece, len(pieces) > 1))
                for name, tensor in piece[0].step.variables.items():
                    self.store.write(name, as_real(tensor.detach()).contiguous(), Role.other)
                steps = [each.step for each in piece]
                results.append(self._run(program, arguments, inputs, piece[-1].variant, steps))
                anchored.append(dict(program.anchored))
        except BaseException:
            changes.undo(mark)
            raise
        if len(pieces) == 1:
            return results[0]
        return iterations.joined(results, anchored, program, settings)

    def _pieces(self, planned: list[Planned], settings: RunSettings) -> list[Sequence[Planned]]:
        """The whole call if one program serves it, or else each device iteration."""
        for size in (len(planned), len(planned) // settings.iterations):
            pieces: list[Any] = [planned[k : k + size] for k in range(0, len(planned), size)]
            if all(len({x.variant.digest for x in piece}) == 1 for piece in pieces):
                return pieces
        cause, line = self._captures.obstacle
        raise Error(
            f"`forward` branches on {cause}, and goes different ways for the micro-batches of one "
            "update, which share a program. Use torch.where, or decide between calls. If this is "
            "state that `forward` creates, give it its first value in __init__.",
            line,
        )

    def _program_of_piece(
        self, arguments: Arguments, piece: Sequence[Planned], is_one_iteration: bool
    ) -> CompiledProgram:
        variant, signature = piece[0].variant, self._captures.signature(arguments, [])
        if program := self._ready(signature, variant, is_one_iteration):
            return program
        self._further_programs += not (
            variant.member or (variant.script and variant.script.is_steady)
        )
        if self._further_programs > _MOST_QUICK_COMPILATIONS + self._scripted_calls // 4:
            cause, line = self._captures.obstacle
            raise Error(
                f"`forward` branches on {cause}, and would be compiled again for almost each "
                "call. Use torch.where, or use the number only in arithmetic and with tensors.",
                line,
            )
        with self._compiling() as progress:
            return self._program_of(arguments, variant, progress, is_one_iteration)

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
            self._captures.start_over()
            self.optimizer_state = OptimizerState(self.store)
            optimizer, self._optimizer = self._optimizer, None
            if optimizer:
                self.set_optimizer(optimizer)
            self.restore(kept)

    def drop_programs(self, is_outdated: Callable[[CompiledProgram], bool]) -> None:
        for key, program in list(self.function.programs.items()):
            if is_outdated(program):
                program.status.is_dropped, program.status.watch = True, None
                del self.function.programs[key]

    def drop_programs_with_old_counters(self) -> None:
        counters = self.optimizer_state.counters.items()
        self.drop_programs(lambda program: not program.counters.items() <= counters)

    def _program_settings(self, is_one_iteration: bool) -> RunSettings:
        steps_on_host = self._optimizer and self._optimizer.structure.steps_on_host
        is_cut = is_one_iteration or steps_on_host
        return self.settings.for_one_iteration() if is_cut else self.settings

    def _compile(
        self, variant: Variant, progress: CompileProgress, is_one_iteration: bool
    ) -> CompiledProgram:
        micro_batch = variant.micro_batch
        self._place_weights(micro_batch.written_variables)
        trained = [name for name, _ in micro_batch.trained]
        program = CompiledProgram(
            variant,
            self._program_settings(is_one_iteration),
            self._optimizer,
            self.function,
            self.weights.tensors,
            self._traced_update(micro_batch),
            self._counters_for(trained),
            progress,
        )
        self.weights.written.update(trained, micro_batch.written_variables)
        if self.settings.report_directory:
            program.status.watch = self._watch(program, self.settings.report_directory)
        return program

    def _place_weights(self, written: list[str]) -> None:
        """Each replica has its own copy of those that `forward` writes."""
        weights, replicas, is_first = self.weights, self.settings.replicas, not self.function.latest
        if is_first:
            weights.bind(self._module)
        for pair in overlapping(weights.tensors) if written and not strict() else ():
            if not set(written).isdisjoint(pair):
                raise Error(
                    f"'{pair[0]}' and '{pair[1]}' share memory, and `forward` writes to one. Give "
                    "both layers the same tensor, or make the view inside `forward`."
                )
        new_copies = [name for name in written if replicas > 1 and name not in weights.copies]
        if new_copies and not is_first:
            weights.download_some(new_copies)
            self.drop_programs(lambda _: True)
        weights.copies |= dict.fromkeys(new_copies, replicas)
        weights.upload(None if is_first else new_copies)

    def _counters_for(self, trained: list[str]) -> dict[str, str]:
        if not self._optimizer:
            return {}
        counters = self.optimizer_state.counters_for(trained, self._optimizer.structure)
        self.drop_programs_with_old_counters()
        return counters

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
            if program.update and key.structure == self._structure_number:
                settings = program.update.settings(source)
                if settings is None:
                    program.status.is_dropped = True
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
