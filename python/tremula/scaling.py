"""How a model would scale on cores that this machine does not have."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tremula._engine as _engine
from tremula.errors import Error
from tremula.inspection import executor_behind

_MOST_THREADS = 1024
_ROUNDS = 3


class Bottleneck(NamedTuple):
    """Equal kernels from one source line, at which threads wait for each other or for data."""

    name: str
    line: str
    layer: str  # the first
    threads: int  # that it can use
    idle_share: float  # of all threads' time in a call


@dataclass(frozen=True)
class Scaling:
    """A prediction. Print it for a table."""

    threads: int
    seconds: float
    """Of a call, without any time in Python."""
    speedup: float
    """Over the program compiled for one thread."""
    bottlenecks: list[Bottleneck]
    """The worst first."""
    moved_bytes: float = 0
    """That cores take from each other's caches in a call."""

    @property
    def efficiency(self) -> float:
        return self.speedup / self.threads

    def table(self, rows: int = 10) -> str:
        lines = [
            f"Predicted for {self.threads} threads: {self.seconds * 1e3:.2f} ms, "
            f"{self.speedup:.1f} times as fast as one ({self.efficiency:.0%}). "
            f"{self.moved_bytes / 1e6:,.1f} MB move between cores.",
            " idle  threads  kernel",
        ]
        lines += (
            f"{b.idle_share:5.1%} {b.threads:8}  {b.name}  {b.layer or b.line}"
            for b in self.bottlenecks[:rows]
        )
        return "\n".join(lines)

    __str__ = table


def predict(executable: object, thread_counts: Sequence[int]) -> list[Scaling]:
    if not isinstance(executable, _engine.Executable):
        raise Error("Only the CPU engine predicts scaling. Set TREMULA_DEVICE=cpu.")
    plans = _engine.time_plans(executable, [1, *thread_counts], _ROUNDS)
    alone, *tables = (plan.replay(_engine.Interconnect()) for plan in plans)
    seconds_alone = sum(elapsed for *_, elapsed, _ in alone)
    predictions = []
    for threads, commands in zip(thread_counts, tables):
        seconds = sum(elapsed for *_, elapsed, _ in commands)
        idle: dict[tuple[str, str, int], float] = collections.defaultdict(float)
        layers: dict[tuple[str, str, int], str] = {}
        for name, line, layer, used, work, elapsed, _ in commands:
            idle[name, line, used] += (elapsed - work / threads) / seconds
            layers.setdefault((name, line, used), layer)
        bottlenecks = [
            Bottleneck(name, line, layers[name, line, used], used, share)
            for (name, line, used), share in sorted(idle.items(), key=lambda item: -item[1])
            if share > 0
        ]
        speedup = seconds_alone / seconds if seconds else 1
        moved_bytes = sum(moved for *_, moved in commands)
        predictions.append(Scaling(threads, seconds, speedup, bottlenecks, moved_bytes))
    return predictions


def predict_scaling(executor: Any, thread_counts: Sequence[int] = (16, 64)) -> list[Scaling]:
    """For the program that a compiled model used last. The model and its state stay as they are."""
    if not all(isinstance(n, int) and 1 <= n <= _MOST_THREADS for n in thread_counts):
        raise ValueError(f"Thread counts are from 1 to {_MOST_THREADS}, not {thread_counts}.")
    program = executor_behind(executor, "predict_scaling")._programs("predict_scaling").latest
    if program is None:
        raise Error("tremula.predict_scaling() needs a compiled program. Call the model again.")
    return predict(program.executable, thread_counts)
