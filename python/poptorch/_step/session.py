"""A module's state in the engine, and the programs that are compiled over it."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

import tremula._engine as _engine
from tremula import devices, environment
from tremula.errors import Error, located, strict
from tremula.inspection import Inspection
from tremula.log import logger
from tremula.profiles import ProgramRecording, recording
from tremula.progress import CompileProgress
from tremula.report.measurements import Facts
from tremula.report.watch import Watch
from tremula.torch import structures
from tremula.torch.capture.micro_batch import MicroBatch, capture, named_tensors, variable_name
from tremula.torch.dtypes import TORCH_DTYPES, engine_dtype
from tremula.torch.run import gradient_exchange, locks
from tremula.torch.run.failures import explaining_failures
from tremula.torch.run.program import CompiledProgram
from tremula.torch.run.variables import Variables
from tremula.torch.settings import OptimizerSettings, OptimizerStructure, RunSettings

Arguments = tuple[Any, ...]

before_capture: collections.OrderedDict[int, Callable[[], Any]] = collections.OrderedDict()
after_capture: collections.OrderedDict[int, Callable[[], Any]] = collections.OrderedDict()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without autograd or a subclass's hooks."""
    with torch._C.DisableTorchFunction():
        return tensor.detach()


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
    ) -> None:
        self._module, self._forward, self.settings = module, forward, settings
        self._state = devices.new_state(
            {
                "off-chip storage": settings.streamed,
                "TREMULA_PLACEMENT=exact": environment.exact_placement(),
                "profiling": settings.report_directory,
            },
            settings.streamed,
        )
        self.compile_seconds = 0.0
        self.lock = locks.lock_for(self)  # the engine runs without the GIL
        self._is_running = False
        self.tensors: dict[str, torch.Tensor] = {}
        self._per_replica: set[str] = set()
        self._captures: dict[Any, MicroBatch] = {}  # by signature
        self._programs: dict[Any, CompiledProgram] = {}  # by signature and optimizer structure
        self._modes: list[tuple[torch.nn.Module, bool]] = []
        self._optimizer: OptimizerSettings | None = None
        self._structures: dict[OptimizerStructure, int] = {}  # numbered, as they are slow to hash
        self._structure_number = 0
        self.latest: CompiledProgram | None = None
        self.random_state = [settings.seed, 0]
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
        program = self._programs.get((signature, self._structure_number))
        if program is None:
            with locks.compiling, self.lock:
                self._refuse_if_running()
                key = signature, self._structure_number
                if key not in self._programs:  # another thread may have come first
                    _check_inputs(tensors, self.settings)
                    self._programs[key] = self._compile(arguments, signature, tensors, captured)
                program = self._programs[key]
        self.latest = program
        return program, tensors

    def _refuse_if_running(self) -> None:
        if self._is_running:
            raise Error(
                "The model was called from inside its own call, by a CPU op or a signal handler. "
                "Call it afterwards, or wrap the module a second time."
            )

    def run(self, program: CompiledProgram, tensors: list[torch.Tensor]) -> Any:
        with self.lock:
            self._refuse_if_running()
            if self._awaits_peers:  # not at compilation, which one process may do alone
                gradient_exchange.start_equal(self.variables(""), self.settings)
                self._awaits_peers = False
            try:
                self._is_running = True
                if watch := self._watches.get(program):
                    with watch.call():
                        return program.run(tensors)
                return program.run(tensors)
            finally:
                self._is_running = False

    def _compile(
        self,
        arguments: Arguments,
        signature: Any,
        tensors: list[torch.Tensor],
        captured: MicroBatch | None,
    ) -> CompiledProgram:
        start = time.perf_counter()
        with CompileProgress(self.settings.show_progress) as progress, explaining_failures():
            progress("capture")
            micro_batch = (
                captured or self._captures.get(signature) or self._capture(arguments, tensors)
            )
            if not self._programs:
                self.tensors = {n: x for n, x in named_tensors(self._module).items() if x.numel()}
                self._per_replica = set(
                    micro_batch.written_variables if self.settings.replicas > 1 else ()
                )
                self.upload()
            program = CompiledProgram(
                micro_batch, self.settings, self._optimizer, self._state, self.tensors, progress
            )
        self.compile_seconds += time.perf_counter() - start
        self._captures[signature] = micro_batch
        if self.settings.report_directory:
            self._watches[program] = self._watch(program, self.settings.report_directory)
        return program

    def _watch(self, program: CompiledProgram, directory: str) -> Watch:
        facts = Facts(
            name=self.settings.name,
            training=self._optimizer is not None,
            iterations=self.settings.iterations,
            exact_stages=self.settings.placement.in_flight(program.micro_batch.stages) > 0,
            state_bytes=self._state.bytes,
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
            if len(self._captures) == 1:
                logger.warning(
                    located(f"{change}, so one more program is compiled for each such change.")
                )
        # All programs see train() and eval() as they were at the first compilation.
        current = [(layer, layer.training) for layer in self._module.modules()]
        if not self._captures:
            self._modes = current
        for hook in list(before_capture.values()):
            hook()
        try:
            for layer, mode in self._modes:
                layer.training = mode
            micro_batch = capture(
                self._module, self._forward, arguments, self.settings, bool(self._optimizer)
            )
        finally:
            for layer, mode in current:
                layer.training = mode
        for hook in list(after_capture.values()):
            hook()
        return micro_batch

    def upload(self, names: Iterable[str] | None = None) -> None:
        """Copies parameters and buffers from the module to the engine."""
        with self.lock, locks.copying, explaining_failures():
            held = dict(self._state.variables()) if self._programs else {}
            for name in self.tensors if names is None else names:
                data = _plain(self.tensors[name])
                if name in self._per_replica:
                    data = data.expand(self.settings.replicas, *data.shape)
                kind = held.get(variable_name(name))
                if kind and (TORCH_DTYPES[kind.dtype], tuple(kind.shape)) != (
                    data.dtype,
                    data.shape,
                ):
                    raise Error(
                        f"'{name}' has changed its type or shape since compiling. Call destroy() "
                        "first."
                    )
                self._state.write(variable_name(name), data.contiguous())

    def restore(self, values: dict[str, torch.Tensor]) -> None:
        variables = self.variables("")
        for name, value in values.items():
            variables.write(name, value)

    def download(self) -> None:
        """Copies them back, into the module's own tensors. Buffers are the first replica's."""
        variables = self.variables("model/")
        with self.lock, locks.copying:
            for name, tensor in self.tensors.items():
                data = variables.read(name)
                _plain(tensor).copy_(data[0] if name in self._per_replica else data)

    def variables(self, prefix: str) -> Variables:
        return Variables(self._state, self.lock, prefix)

    def set_optimizer(self, optimizer: OptimizerSettings) -> None:
        """Takes effect from the next call. New values need no compilation."""
        with self.lock:
            old, self._optimizer = self._optimizer, optimizer
            self._structure_number = self._structures.setdefault(
                optimizer.structure, len(self._structures)
            )
            for number, values in enumerate(optimizer.values):
                if old is None or old.values[number : number + 1] != (values,):
                    row = [values[name] for name in _engine.HYPER_NAMES]
                    self._state.write(f"hyper/{number}", torch.tensor(row, dtype=torch.float64))
            if old is None or old.loss_scale != optimizer.loss_scale:
                self._state.write(
                    _engine.LOSS_SCALE, torch.tensor(optimizer.loss_scale, dtype=torch.float32)
                )

    @property
    def random_state(self) -> list[int]:
        """The seed, and the number of calls so far."""
        read = self.variables("random/").read
        return [int(read("seed")), int(read("calls"))]

    @random_state.setter
    def random_state(self, state: list[int]) -> None:
        for name, number in zip(("seed", "calls"), state, strict=True):
            wrapped = (number + 2**63) % 2**64 - 2**63
            self.variables("random/").write(name, torch.tensor(wrapped))

    def recording(self) -> contextlib.AbstractContextManager[list[ProgramRecording]]:
        return recording(self._programs.values(), self.lock)

    def inspect(self) -> Inspection:
        fallbacks = {op for program in self._programs.values() for op in program.fallback_ops}
        executable = self.latest.executable if self.latest else None
        return Inspection(
            fallback_ops=sorted(fallbacks),
            compilations=len(self._programs),
            kernels=executable.kernels if executable else 0,
            memory_bytes=self._state.bytes + (executable.arena_bytes if executable else 0),
        )
