"""The unit of compilation: a function over a store, with a program for each form of its calls."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import tremula._engine as _engine
from tremula import environment
from tremula.core import dumps
from tremula.core.backend import Executable, Tf32
from tremula.core.progress import CompileProgress
from tremula.core.store import Store
from tremula.inspection import Inspection
from tremula.profiles import ProgramRecording


class CompileSettings(NamedTuple):
    recompute: bool = False
    cache_directory: str | None = None
    replicas: int = 1
    inputs_are_batches: bool = False
    most_threads: int = 0  # unless it is 0, or TREMULA_THREADS is set
    tf32: Callable[[], Tf32] = Tf32  # asked at each call


class Program(Protocol):
    """What a front end keeps of one compilation."""

    @property
    def executable(self) -> Executable: ...

    @property
    def host_names(self) -> Sequence[str]: ...

    @property
    def fallback_ops(self) -> Sequence[str]: ...


P = TypeVar("P", bound=Program)


class Function(Generic[P]):
    """Its programs share the store's variables and arena, and their kernels."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.programs: dict[Any, P] = {}
        self.latest: P | None = None
        self._library = _engine.KernelLibrary()
        self._compilations = 0
        self._arena_bytes = 0

    def compile(
        self, program: _engine.Program, settings: CompileSettings, progress: CompileProgress
    ) -> Executable:
        """For the device that the store is on."""
        state = self.store.state
        if not isinstance(state, _engine.State):
            from tremula.xla.executable import XlaExecutable, XlaState

            assert isinstance(state, XlaState)
            progress("generate code")
            return XlaExecutable(
                program,
                state,
                settings.replicas,
                settings.inputs_are_batches,
                settings.tf32,
                str(settings.cache_directory or ""),
            )
        return _engine.Executable(
            program,
            state,
            self._library,
            interpret=environment.is_set("TREMULA_INTERPRET"),
            winograd=not environment.is_set("TREMULA_DIRECT_CONVOLUTIONS"),
            recompute=settings.recompute,
            most_threads=0 if environment.is_set("TREMULA_THREADS") else settings.most_threads,
            cache=str(settings.cache_directory or ""),
            progress=progress,
            schedules=dumps.forced_schedules(),
            dump=dumps.writer(),
        )

    def add(self, key: Hashable, program: P) -> None:
        self.programs[key] = self.latest = program
        self._compilations += 1
        self._arena_bytes = max(self._arena_bytes, program.executable.arena_bytes)

    def clear(self) -> None:
        self.store.clear()
        self.programs.clear()
        self.latest, self._arena_bytes = None, 0

    def inspect(self) -> Inspection:
        if self.latest is None:
            return Inspection([], 0, 0, 0)
        state = self.store.state
        derived_bytes = state.derived_bytes if isinstance(state, _engine.State) else 0
        return Inspection(
            fallback_ops=sorted({op for p in self.programs.values() for op in p.fallback_ops}),
            compilations=self._compilations,
            kernels=self.latest.executable.kernels,
            memory_bytes=state.bytes + derived_bytes + self._arena_bytes,
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[ProgramRecording]]:
        with self.store.lock:
            programs = self.programs.values()
            recordings = [ProgramRecording(p.executable, p.host_names) for p in programs]
        try:
            yield recordings
        finally:
            with self.store.lock:
                for each in recordings:
                    each.stop()
