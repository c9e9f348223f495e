"""Runs the parts of a plan as their sites are reached, and keeps account of them."""

import collections
import math
import sys
import threading
import time
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from tremula.core.function import Function
from tremula.inspection import CompiledPart, Explanation, Hindrance
from tremula.source.outlining import Cells
from tremula.source.sites import Sites
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile import costs
from tremula.torch.compile.blame import Blame
from tremula.torch.compile.budget import Budget
from tremula.torch.compile.function import IN_PYTORCH, CompiledFunction, is_a_debugger
from tremula.torch.compile.parts.part import Part
from tremula.torch.compile.parts.plan import Plan
from tremula.torch.compile.parts.probe import is_probing
from tremula.torch.compile.parts.wrapped import ModulePart, add_module
from tremula.torch.compile.program import Program
from tremula.torch.obstacles import Kind, Obstacle

_MOST_DEBT = 1_500_000  # microseconds, of all parts. Beyond it, no further one is begun
_MANY_CALLS = 1024  # after which a part that waits or is retired is passed quickly
_LEAST_TIMED = 2e-4  # seconds for each call. The clock would slow down a shorter one


class _After(NamedTuple):
    """Whatever runs between a part and the next site."""

    part: Part


class _Clock:
    """It decides nothing, and only serves the reports."""

    def __init__(self) -> None:
        self.seconds = collections.defaultdict[Hashable, float](float)
        self.running: Hashable = None
        self._since = time.perf_counter()

    def switch(self, to: Hashable) -> None:
        now = time.perf_counter()
        self.seconds[self.running] += now - self._since
        self.running, self._since = to, now


def is_observed() -> bool:
    """Whether the statements belong to a caller's recording, or must be seen to run."""
    if torch.compiler.is_dynamo_compiling() or active.recorded_scan or active.tracer:
        return True
    tracer = sys.gettrace()
    return (
        private.is_intercepted() or is_probing() or (tracer is not None and is_a_debugger(tracer))
    )


class Splitter:
    def __init__(self, programs: Function[Program]) -> None:
        self.plan, self.programs, self.clock = Plan(), programs, _Clock()
        self.compiled_calls = 0
        self.known: tuple[Obstacle, Blame] | None = None  # of the first part that is probed
        self._in_programs = collections.defaultdict[Hashable, float](float)  # seconds
        self._module_calls = collections.Counter[ModulePart]()  # that a program made
        self._culprits: dict[Part, tuple[Obstacle, Blame]] = {}
        self._balance = 0.0  # but for what the present parts have gained
        self._lock = threading.RLock()

    def __call__(self, sites: Sites, number: int, frame: types.FrameType, cells: Cells) -> int:
        """The handler of all sites. While one thread is in a part, others run the statements."""
        if (part := self.plan.parts.get((sites, number))) is None:
            return 0
        if _MANY_CALLS <= part.calls < part.due - 1:
            part.calls += 1
            if part.is_timed is not False or part.due == math.inf:
                self._pass(sites, number, part)
            return 0
        if not self._lock.acquire(blocking=False):
            return 0
        try:
            return self._enter(sites, part, frame, cells)
        finally:
            self._lock.release()

    def _pass(self, sites: Sites, number: int, part: Part) -> None:
        """It changes nothing but the reports."""
        if part.is_timed is None:
            part.is_timed = self.clock.seconds[part] > _LEAST_TIMED * part.calls
        if part.is_timed:
            self.clock.switch(part)
        elif part.is_retired and not self.plan.switch_off(sites, number):
            part.is_timed = True

    def earn(self, operators: int) -> None:
        """For those that have run in PyTorch."""
        self._balance += Budget.SHARE * costs.of_operators(operators)

    def _enter(self, sites: Sites, part: Part, frame: types.FrameType, cells: Cells) -> int:
        if is_observed():
            return 0
        part.calls += 1
        self.clock.switch(part)
        if part.function is None and part.calls >= part.due and not self._can_begin(frame):
            part.due = part.calls * 5 // 4 + 1
        if part.calls < part.due:
            self.earn(part.probe.operators)
            return 0
        if part.function is None:
            following = part.run_probed(frame, cells, self.programs)
            if part.function and self.known:
                self._split(sites, part, *self.known)
            return following
        before, seconds = part.function.compiled_calls, self.clock.seconds[part]
        following = part.attempt(frame, cells)
        if following:
            self.clock.switch(_After(part))
        if part.function.compiled_calls > before:
            self.compiled_calls += 1
            self._in_programs[part] += self.clock.seconds[part] - seconds
        elif part.is_stuck and part.function.obstacle:
            self._split(sites, part, part.function.obstacle, part.function.blame)
        return following

    def attempt_module(self, part: ModulePart, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_observed():
            return IN_PYTORCH
        before, running = part.compiled_calls, self.clock.running
        self.clock.switch(part)
        seconds = self.clock.seconds[part]
        try:
            return CompiledFunction.attempt(part, args, kwargs)
        finally:
            self.clock.switch(running)
            if part.compiled_calls > before:
                self.compiled_calls += 1
                self._module_calls[part] += 1
                self._in_programs[part] += self.clock.seconds[part] - seconds

    def _can_begin(self, frame: types.FrameType) -> bool:
        callers = self.plan.parts_around(frame.f_back)
        if any(x.function and x.function.has_little_to_gain for x in callers):
            return False  # its recordings would show the same again
        gains = (x.function.gain for x in self.plan.parts.values() if x.function)
        return self._balance + sum(gains) > -_MOST_DEBT

    def _split(self, sites: Sites, part: Part, obstacle: Obstacle, blame: Blame) -> None:
        assert part.function
        self.known = None
        if self.plan.parts.get((sites, part.run[0].number)) is not part:  # recursion has split it
            return
        self._balance += part.function.gain
        part.function.release()
        part.function = None
        part.retire()
        for wrapper in filter(None, (reference() for reference in blame.wrapped)):
            add_module(wrapper.module)
        if obstacle.kind is Kind.GAIN:
            self._culprits[part] = obstacle, blame
        elif culprit := self.plan.split(sites, part, obstacle, blame):
            culprit.probe.operators = part.probe.operators
            self._culprits[culprit] = obstacle, blame
        elif len(part.run) == 1:
            self._culprits[part] = obstacle, blame

    # Reports.

    def compiled_parts(self) -> list[CompiledPart]:
        parts = [
            CompiledPart(x.body.code.co_name, x.lines, x.compiled_calls, self._in_programs[x])
            for x in self.plan.parts.values()
            if x.compiled_calls
        ]
        parts += [
            CompiledPart("DistributedDataParallel", x._name(), calls, self._in_programs[x])
            for x, calls in self._module_calls.items()
        ]
        return sorted(parts, key=lambda x: -x.seconds)

    def explanation(self) -> Explanation:
        self.clock.switch(self.clock.running)
        seconds = {key: x for key, x in self.clock.seconds.items() if key is not None}
        total = sum(seconds.values()) or 1
        hindrances = [
            Hindrance(
                obstacle.kind.value,
                obstacle.cause,
                obstacle.way_out,
                list(map(str, blame.places)) or [obstacle.line or part.lines],
                seconds.get(part, 0) / total,
            )
            for part, (obstacle, blame) in self._culprits.items()
        ]
        left = {key: x - self._in_programs.get(key, 0) for key, x in seconds.items()}
        largest = max(left, key=left.__getitem__, default=None)
        return Explanation(
            self.compiled_parts(),
            sorted(hindrances, key=lambda x: -x.share),
            total,
            self._described(largest),
            left.get(largest, 0) / total,
        )

    def _described(self, key: Hashable) -> str:
        if isinstance(key, _After):
            return f"what runs after {key.part.lines}"
        if not isinstance(key, Part):
            return str(key)
        cause = f" ({self._culprits[key][0].cause})" if key in self._culprits else ""
        return f"what runs from {key.lines}{cause}"
