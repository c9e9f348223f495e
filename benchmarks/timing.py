"""Times contenders against each other."""

import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]


def seconds_per_call(
    calls: Mapping[str, Call], rounds: int = 5, seconds: float = 0.4
) -> dict[str, float]:
    """The contenders take turns, so that a noisy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.1)  # the last contender's threads stop spinning
            call()
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < seconds:
                call()
                count += 1
            times[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(own) for name, own in times.items()}
