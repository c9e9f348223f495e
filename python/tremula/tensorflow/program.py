"""One compiled form of a region: for one signature of arguments, and one configuration."""

import collections
import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tremula._engine as _engine
from tremula import environment
from tremula.core import devices
from tremula.core.arrays import numpy_dtype
from tremula.core.backend import State
from tremula.core.function import CompileSettings, Function
from tremula.core.progress import CompileProgress
from tremula.errors import located
from tremula.profiles import Profile, ProgramRecording
from tremula.report import watch
from tremula.report.measurements import Facts
from tremula.tensorflow import system
from tremula.tensorflow.hlo.importer import Importer, as_plain_array
from tremula.tensorflow.hlo.traps import CHECK_PREFIX
from tremula.tensorflow.lowering import Lowered
from tremula.tensorflow.sources import Sources

_ALIGNMENT = 64  # TensorFlow adopts such an array without copying it
_RANDOM_INPUTS = 2


class _ResultMemory:
    """Uses a result's memory again once nobody holds it, since fresh pages are slow to touch."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        self._shape, self._dtype = shape, dtype
        self._lent: collections.deque[tuple[bytearray, weakref.ref[np.ndarray]]]
        self._lent = collections.deque(maxlen=3)

    def take(self) -> np.ndarray:
        """Views of the array keep it alive, since it is the last array among their bases."""
        free = next((k for k, (_, array) in enumerate(self._lent) if array() is None), None)
        if free is None:
            memory = bytearray(math.prod(self._shape) * self._dtype.itemsize + _ALIGNMENT)
        else:
            memory = self._lent[free][0]
            del self._lent[free]
        offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _ALIGNMENT
        array = np.ndarray(self._shape, self._dtype, memory, offset)
        self._lent.append((memory, weakref.ref(array)))
        return array


def _report_directory() -> str:
    return (
        watch.forced_directory
        or environment.report_directory({})
        or system.settings.report_directory
    )


def new_state() -> State:
    return devices.new_state({"profiling": system.settings.profiling or _report_directory()})


class Program:
    """Arguments and results that differ between replicas are *own*, and have an axis 0 for them."""

    def __init__(
        self,
        lowered: Lowered,
        sources: Sources,
        replicas: int,
        own_arguments: set[int],
        function: "Function[Program]",
        progress: CompileProgress,
    ) -> None:
        self.written, self._replicas, self._results = (
            lowered.written,
            replicas,
            lowered.entry.results,
        )
        self._settings = system.settings
        self.fallback_ops: list[str] = []
        importer = Importer(self._settings, replicas, sources)
        program = self._import(importer, lowered)
        self._traps, self._store = importer.traps, function.store
        self.host_names = [name for name, _ in importer.feeds.host_functions]
        self._host_functions = [function for _, function in importer.feeds.host_functions]
        self.arguments = set(self._inputs)
        self.own_arguments = own_arguments & self.arguments
        self.own_results: set[int] = set()
        if replicas > 1:
            program = self._replicate(program)
        self._memories = [
            _ResultMemory((replicas, *x.shape) if k in self.own_results else x.shape, x.numpy_dtype)
            for k, x in enumerate(self._results)
        ]
        cache = system.poplar_flag("executable_cache_path")
        settings = CompileSettings(self._settings.recompute, cache, replicas)
        self.executable = function.compile(program, settings, progress)
        self._watch = self._make_watch(progress, function.store.state)

    def _import(self, importer: Importer, lowered: Lowered) -> _engine.Program:
        self._inputs: list[int] = []  # the argument that each is
        values: list[Any] = []
        for parameter, argument in zip(lowered.entry.parameters, lowered.parameters):
            if parameter.size and argument >= 0:
                self._inputs.append(argument)
                value = importer.input(importer.plain_dtype_of(parameter), parameter.shape)
                values.append(value.bitcast(importer.dtype_of(parameter)))
            else:
                values.append(None)
        results = importer.run(lowered.entry, values)
        self._outputs = [k for k, value in enumerate(results) if value]  # the result that each is
        return importer.engine.finish(
            [
                results[k].bitcast(importer.plain_dtype_of(self._results[k])).node
                for k in self._outputs
            ]
        )

    def _replicate(self, one: _engine.Program) -> _engine.Program:
        """A variable that the replicas come to disagree on is their own from the start, since it
        will be in the next run."""
        while True:
            own = [_RANDOM_INPUTS + self._inputs.index(k) for k in self.own_arguments]
            program, own_outputs = _engine.replicate(one, self._replicas, own)
            self.own_results = {self._outputs[k] for k in own_outputs}
            diverging = {k for k, result in self.written.items() if result in self.own_results}
            if diverging <= self.own_arguments:
                return program
            self.own_arguments |= diverging

    def _make_watch(self, progress: CompileProgress, state: State) -> watch.Watch | None:
        directory = _report_directory()
        if not directory:
            return None
        facts = Facts("region", bool(self.written), 1, False, state.bytes, progress.seconds, [])
        return watch.Watch(self.executable, self.host_names, facts, directory, 0)

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[None]:
        recording = ProgramRecording(self.executable, self.host_names)
        try:
            yield
        finally:
            recording.stop()
        kernels = sorted(recording.kernels().values(), key=lambda kernel: -kernel.seconds)
        system.reports[:] = [*system.reports[-99:], Profile(kernels).table()]

    @contextlib.contextmanager
    def _keeping_accumulators_on_failure(self) -> Iterator[None]:
        """So they stay in step with TensorFlow's variables."""
        variables = self._store.variables().values()
        saved = [np.empty(v.type.shape, numpy_dtype(v.type.dtype)) for v in variables]
        for variable, array in zip(variables, saved):
            self._store.read_into(variable.name, array)
        try:
            yield
        except BaseException:
            for variable, array in zip(variables, saved):
                self._store.write(variable.name, array, variable.role)
            raise

    def empty_results(self) -> list[np.ndarray]:
        return [memory.take() for memory in self._memories]

    def run(
        self,
        random_inputs: list[np.ndarray],
        arguments: Sequence[np.ndarray],
        is_interrupted: Callable[[], bool],
    ) -> list[np.ndarray]:
        results = self.empty_results()
        inputs = random_inputs + [as_plain_array(arguments[k]) for k in self._inputs]
        outputs = [as_plain_array(results[k]) for k in self._outputs]
        observer: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._watch or self._settings.profiling:
            observer = self._watch.call() if self._watch else self._profiling()

        def poll() -> None:
            if is_interrupted():
                raise tf.errors.CancelledError(None, None, "Ctrl-C stopped the region.")

        try:
            with observer, self._keeping_accumulators_on_failure():
                self.executable.run(
                    inputs, outputs, lambda n, *places: self._host_functions[n](*places), poll
                )
        except _engine.UserError as error:
            cause = str(error)
            if cause.startswith(CHECK_PREFIX):
                cause = self._traps.explain(int(cause.removeprefix(CHECK_PREFIX).split()[0]))
            raise tf.errors.InvalidArgumentError(None, None, cause) from None
        return results


@contextlib.contextmanager
def explaining_failures(line: str) -> Iterator[None]:
    """Of a compilation."""
    try:
        yield
    except _engine.UserError as error:
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
    except _engine.InternalError as error:
        cause = f"The compiler failed, which is a bug in Tremula: {error}"
        raise tf.errors.InternalError(None, None, located(cause, line)) from error
    except MemoryError:
        cause = "The program does not fit in memory. Use a smaller batch."
        raise tf.errors.ResourceExhaustedError(None, None, located(cause, line)) from None
