"""A compiled tape, and the call that runs it on the user's tensors."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import tremula._engine as _engine
from tremula.core import locks
from tremula.core.function import CompileSettings, Function
from tremula.core.progress import CompileProgress
from tremula.errors import user_line
from tremula.report import watch
from tremula.report.measurements import Facts
from tremula.report.watch import Watch
from tremula.torch import private, threads
from tremula.torch.compile.spare_grads import Allocator, new_outputs
from tremula.torch.failures import explaining_failures
from tremula.torch.tape.cache import Fingerprint, Lowered, fingerprint_of
from tremula.torch.tape.entries import Region, View


@dataclass(eq=False)
class Program:
    executable: _engine.Executable
    host_names: list[str]
    fallback_ops: list[str]
    watch: Watch | None = None  # under `tremula profile`

    def run(self, launcher: _engine.Launcher, objects: list[Any], host: Any, found: Any) -> bool:
        if self.watch is None:
            return launcher.run(objects, host, threads.borrowable(), found)
        with self.watch.call():
            return launcher.run(objects, host, threads.borrowable(), found)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A replay's many objects would set off a full collection, which can outlast the replay."""
    with locks.compiling:  # since a recording on another thread also saves and restores the switch
        collects = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if collects:
                gc.enable()


def _facts(ir: _engine.Program, host: Sequence[Any], progress: CompileProgress) -> Facts:
    """A report names it by the line that is running."""
    fallbacks = {(each.name, getattr(each, "line", "")) for each in host if each.is_fallback}
    return Facts(
        name=os.path.basename(user_line()),
        training="backward=1" in ir.text(False, False),
        iterations=1,
        exact_stages=False,
        state_bytes=0,  # its weights are the user's own
        phase_seconds=progress.seconds,
        fallbacks=sorted(fallbacks),
    )


def program_for(
    function: Function[Program],
    ir: _engine.Program,
    host: Sequence[Any],
    fingerprint: Fingerprint | None = None,
) -> Program:
    """Calls that differ only in Python's state often have the same one."""
    settings = CompileSettings(most_threads=torch.get_num_threads())
    key = settings, fingerprint or fingerprint_of(*_engine.encode_program(ir))
    if key not in function.programs:
        with locks.compiling, CompileProgress(show_bar=True) as progress, explaining_failures():
            executable = function.compile(ir, settings, progress)
        assert isinstance(executable, _engine.Executable)
        fallbacks = sorted({each.name for each in host if each.is_fallback})
        function.add(key, program := Program(executable, [each.name for each in host], fallbacks))
        if watch.forced_directory:
            facts = _facts(ir, host, progress)
            rank = int(os.environ.get("RANK", "0"))
            program.watch = Watch(
                executable, program.host_names, facts, watch.forced_directory, rank
            )
    return function.programs[key]


def _bound(region: Region, is_written: bool) -> _engine.Region:
    tensors = [(place, view.start) for place, view, _ in region.owners]
    return _engine.Region(tensors, region.buffer.nbytes, is_written)


class AnyLaunch(Protocol):
    program: Program
    launcher: _engine.Launcher

    def __call__(
        self,
        objects: list[Any],
        found: _engine.FoundTensors | None = None,
        allocate: Allocator = new_outputs,
    ) -> bool: ...


class Launch:
    """Its list of objects has the regions' owners, then `given` tensors from `first_free` on."""

    def __init__(
        self,
        function: Function[Program],
        lowered: Lowered,
        given: Sequence[View],
        outputs: Sequence[View],
        first_free: int,
    ) -> None:
        """The program's inputs are the replay's regions, followed by the `given` views."""
        host = list(lowered.host_functions)
        self.program = program_for(function, lowered.ir, host, lowered.fingerprint)
        self._call_host = (lambda n, *addresses: host[n](*addresses)) if host else None
        self._outputs = [(view.shape, view.strides, view.dtype) for view in outputs]
        own = [
            _engine.Region([(place, 0)], view.span, place >= first_free + len(given))
            for place, view in enumerate([*given, *outputs], first_free)
        ]
        regions = [_bound(region, False) for region in lowered.inputs] + own[: len(given)]
        regions += [_bound(region, region in lowered.written) for region in lowered.variables]
        self.launcher = _engine.Launcher(
            self.program.executable,
            private.tensor_reader,
            regions + own[len(given) :],
            threads.OPEN_MP,
        )

    def __call__(
        self,
        objects: list[Any],
        found: _engine.FoundTensors | None = None,
        allocate: Allocator = new_outputs,
    ) -> bool:
        """Appends the outputs. False, with nothing done, if the tensors overlap in another way."""
        objects += allocate(self._outputs)
        return self.program.run(self.launcher, objects, self._call_host, found)
