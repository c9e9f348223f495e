"""Where a model's time goes, kernel by kernel, against what the machine can do."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tremula._engine as _engine
from tremula.errors import Error
from tremula.inspection import VaryingSize, executor_behind

# The names of the commands that sum gradients over a job's processes.
SEND, RECEIVE = "send gradients", "wait for the other processes"

_KINDS = {
    "contract": "products and convolutions",
    "reduce": "reductions",
    **dict.fromkeys(("copy", "pad", "pack", "gather", "scatter"), "moving data"),
    **dict.fromkeys(("check", "scan", "argsort"), "checks, scans and sorts"),
    **dict.fromkeys(("cholesky", "solve_triangular"), "triangular systems"),
}


class Peak(NamedTuple):
    """What all threads reach together in loops that do nothing else."""

    flops_per_second: float
    bytes_per_second: float  # from main memory; caches are faster


@functools.cache
def measured_peak() -> Peak:
    return Peak(*_engine.measure_peak())


@dataclass(frozen=True)
class KernelTime:
    """One command of a program, over all its runs."""

    name: str
    """Its main operation and result."""
    line: str
    layer: str
    stage: int
    backward: bool
    in_python: bool
    """True for a fallback operator, or a call to the host."""
    runs: int
    seconds: float
    flops: float
    """Of its matrix product or convolution, without the taps that it skips; 0 if it has neither."""
    bytes: float
    """What it has to read and write, if it touches each tensor once."""
    schedule: str

    @property
    def kind(self) -> str:
        operation = self.name.partition(" ")[0]
        return "in Python" if self.in_python else _KINDS.get(operation, "elementwise")

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds

    def share_of(self, peak: Peak) -> float:
        """How near it comes to the limit that binds it. Cached data counts as 1 at most."""
        return max(
            self.flops_per_second / peak.flops_per_second,
            min(self.bytes_per_second / peak.bytes_per_second, 1),
        )


class Span(NamedTuple):
    """One core's part in one run of a command, in seconds."""

    command: int
    core: int
    start: float
    end: float


class ProgramRecording:
    """The clock readings of one compiled program."""

    def __init__(self, executable: object, host_names: Sequence[str]) -> None:
        """Neither this nor `stop` may be called while the program runs."""
        if not isinstance(executable, _engine.Executable):
            raise Error("Only the CPU engine has profiling. Set TREMULA_DEVICE=cpu.")
        self._recording, self.began = _engine.Recording(executable), time.perf_counter()
        self._executable, self._host_names = executable, host_names
        self._interrupted = _engine.record(executable, self._recording)

    def stop(self) -> None:
        _engine.record(self._executable, self._interrupted)

    def spans(self) -> list[Span]:
        return [Span(*row) for row in self._recording.spans()]

    def kernels(self) -> dict[int, KernelTime]:
        """Those that ran, by the number of their command."""
        kernels = {}
        for number, command in self._recording.commands(self._executable).items():
            host = command.pop("host_function")
            command["name"] = self._host_names[host] if host >= 0 else command["name"]
            command["flops"] *= command["runs"]
            command["bytes"] *= command["runs"]
            if command["runs"]:
                kernels[number] = KernelTime(in_python=host >= 0, **command)
        return kernels


@dataclass
class Profile:
    """Filled in when the `with` block ends. Print it for a table."""

    kernels: list[KernelTime] = field(default_factory=list)
    """The slowest first."""
    varying_sizes: list[VaryingSize] = field(default_factory=list)
    """As `tremula.inspect` gives them."""

    @property
    def peak(self) -> Peak:
        return measured_peak()

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def seconds_by_kind(self) -> dict[str, float]:
        """By the kind of each kernel's main operation, the slowest first."""
        totals = dict.fromkeys((kernel.kind for kernel in self.kernels), 0.0)
        for kernel in self.kernels:
            totals[kernel.kind] += kernel.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def table(self, rows: int = 20) -> str:
        peak, total = self.peak, self.seconds
        lines = [
            f"{total * 1e3:.2f} ms in {len(self.kernels)} kernels. The machine's peak is "
            f"{peak.flops_per_second / 1e9:.0f} GFLOP/s and "
            f"{peak.bytes_per_second / 1e9:.0f} GB/s.",
            " time  us a run  GFLOP/s   GB/s  of peak  kernel",
        ]
        for k in self.kernels[:rows]:
            where = f"{k.layer or k.line}{' (backward)' * k.backward}"
            lines.append(
                f"{k.seconds / total:5.1%} {k.seconds / k.runs * 1e6:9.1f} "
                f"{k.flops_per_second / 1e9:8.0f} {k.bytes_per_second / 1e9:6.0f} "
                f"{k.share_of(peak):8.0%}  {k.name}  {where}"
            )
        shares = (f"{kind} {part / total:.0%}" for kind, part in self.seconds_by_kind.items())
        lines.append(f"By kind: {', '.join(shares)}.")
        return "\n".join([*lines, *map(str, self.varying_sizes)])

    __str__ = table


@contextlib.contextmanager
def profile(executor: Any) -> Iterator[Profile]:
    """Times each kernel of the calls that the block makes to a compiled model."""
    executor = executor_behind(executor, "profile")
    result = Profile()
    with executor._programs("profile").recording() as recordings:
        try:
            yield result
        finally:
            kernels = [kernel for each in recordings for kernel in each.kernels().values()]
            result.kernels = sorted(kernels, key=lambda kernel: -kernel.seconds)
            result.varying_sizes = executor._inspect().varying_sizes
