"""Shows a compilation: a bar on a terminal, and each phase's time in the debug log."""

import sys
import time
from typing import Any

from tremula.log import logger

# Where each phase starts on the bar, from typical timings.
_STARTS = {"capture": 0, "optimize": 45, "plan": 55, "generate code": 65}


def _new_bar() -> Any:
    from tqdm import tqdm  # which takes longer to load than a small program from the cache

    return tqdm(
        total=100,
        leave=False,
        bar_format="Compiling: {desc:14} {percentage:3.0f}%|{bar}| {elapsed}",
    )


class CompileProgress:
    def __init__(self, show_bar: bool) -> None:
        self._shows_bar = show_bar and getattr(sys.stderr, "isatty", bool)()
        self._bar: Any = None  # until a phase starts
        self._phase = ""
        self.seconds: dict[str, float] = {}  # of each finished phase
        self._phase_start = time.perf_counter()

    def __enter__(self) -> "CompileProgress":
        return self

    def __exit__(self, *error: object) -> None:
        self._enter_phase("")
        if self._bar is not None:
            self._bar.close()

    def __call__(self, phase: str, done: float = 0.0) -> None:
        is_new = phase != self._phase
        if is_new:
            self._enter_phase(phase)
        if not self._shows_bar:
            return
        if self._bar is None:
            self._bar = _new_bar()
        end = min((start for start in _STARTS.values() if start > _STARTS[phase]), default=100)
        self._bar.update(int(_STARTS[phase] + done * (end - _STARTS[phase])) - self._bar.n)
        if is_new:
            self._bar.set_description_str(phase)

    def _enter_phase(self, phase: str) -> None:
        now = time.perf_counter()
        if self._phase:
            self.seconds[self._phase] = now - self._phase_start
            logger.debug("Phase '%s' took %.3f s", self._phase, now - self._phase_start)
        self._phase, self._phase_start = phase, now
