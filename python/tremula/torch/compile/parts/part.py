"""One run of statements: it waits, is probed, and is then compiled like a function."""

import itertools
import math
import types
from collections.abc import Iterable
from typing import Any

from tremula.core.function import Function
from tremula.source import sites
from tremula.source.outlining import Cells, Outlined
from tremula.source.paths import shortened
from tremula.source.statements import Body, Run
from tremula.source.syntax import first_line
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile.autograd.gradients import OLDER_GRAPH
from tremula.torch.compile.blame import Blame
from tremula.torch.compile.case import Arguments, Case
from tremula.torch.compile.function import IN_PYTORCH, TOO_SMALL, CompiledFunction
from tremula.torch.compile.meter import SHORT_LOOP
from tremula.torch.compile.parts.probe import Probe
from tremula.torch.compile.parts.reading import line_that_reads
from tremula.torch.compile.policy import History, Policy, shapes_of_tensors
from tremula.torch.compile.program import Program
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.reads import trust
from tremula.torch.reads.sources import Argument, Attribute, Source, Variable

FEWEST_OPERATORS = 8  # a program for fewer would save less than the part costs
_LEAST_SAVING = 15  # microseconds, which is what moving the variables takes
_FEW_STRETCHES = 4
_PROBE_BACK_OFF = 16  # since a branch that holds the work may only be taken later
_LAST_PROBE = 100_000  # calls, after which a run with few operators is left alone
_SMALL_FUNCTION = 64  # operators. A glance at more would be cut short
_CALLS_TO_REPAY_UNFUSING = 1000  # of an optimizer's step, whose program saves only its Python
_PLAIN_CALLS_FORGIVEN = 32  # of a part that has a program, before it may be split
_FRAYED = Obstacle(
    Kind.AUTOGRAD,
    "It leaves many tensors that need gradients, so its busiest callee is compiled instead.",
    "",
    "",
)


def _call(function: Any, first: Any, /, **inputs: Any) -> Any:
    return function(first, **inputs)


def _drop_own_frames(entry: types.TracebackType | None) -> None:
    """Those of the modes through which an operator has raised."""
    last_kept, is_past_own = entry, False
    while entry:
        level = trust.of_code(entry.tb_frame.f_code, entry.tb_frame.f_globals)
        is_past_own = level is trust.Trust.OWN or (is_past_own and level is not trust.Trust.USER)
        last_kept = last_kept if is_past_own else entry
        entry = entry.tb_next
    if last_kept:
        last_kept.tb_next = None


def _sources(names: Iterable[str]) -> frozenset[Source]:
    """Of these variables, whether they are locals, cells or globals."""
    forms = ((Argument(x), Variable(x), Attribute(Variable(""), x)) for x in names)
    return frozenset(source for sources in forms for source in sources)


class PartFunction(CompiledFunction):
    """It keeps its obstacle for the splitter, and warns of none."""

    def __init__(
        self, body: Body, run: Run, outlined: Outlined, probe: Probe, programs: Function[Program]
    ) -> None:
        super().__init__(_call, strict=False, programs=programs)
        self.__name__, self._file = outlined.code.co_name, body.code.co_filename
        self._statements, self._probe = run, probe
        logs, counters = _sources(outlined.appended), _sources(body.assigned_in_loops)
        self._policy = Policy(
            False, shapes_of_tensors, lambda: History(logs=set(logs), counters=counters)
        )
        self.obstacle: Obstacle | None = None
        self.blame = Blame()

    def _refuse(
        self, obstacle: Obstacle | None, has_run: bool = False, blame: Blame | None = None
    ) -> None:
        if obstacle and obstacle.cause == OLDER_GRAPH:  # splitting has done that, not the user
            cause = "Its forward pass came earlier, so autograd runs it, through any programs."
            obstacle = obstacle._replace(cause=cause, way_out="")
        if obstacle and obstacle != self.obstacle and obstacle.kind is not Kind.SURROUNDINGS:
            self.obstacle, self.blame = obstacle, blame or Blame()

    def _note_pinned(self, case: Case, source: Source) -> None:
        """To leave an early `data[i : i + n]` in Python costs less than to sample its offsets."""
        line = line_that_reads(self._statements, source) or math.inf
        early = [x for x in self._statements if first_line(x.node) <= line]
        if early and 4 * self._probe.operators_in(self._file, early) < self._probe.operators:
            self._refuse(case.obstacle_from(source), blame=Blame((), source))

    def _make_recorded_call(self, case: Case, arguments: Arguments, funds: float | None) -> Any:
        """Past its obstacle the call may train in a loop, whose callees may have parts."""
        passes = itertools.count(1)

        def on_backward() -> bool:
            if next(passes) <= SHORT_LOOP or private.is_intercepted():
                return False
            active.recorded_scan = None  # the recording is over, so they may make their own
            return True

        return case.record(self._plain, arguments, False, funds, on_backward)

    def _glance(self, case: Case, arguments: Arguments) -> Any:
        is_small = self._probe.operators <= _SMALL_FUNCTION
        return super()._glance(case, arguments) if is_small else IN_PYTORCH

    def _try(self, case: Case, objects: list[Any], arguments: Arguments) -> Any:
        """Nobody asked for this part, so it must promise a clear gain."""
        work, saving = case.work, case.work.saving(0, 0)
        # Each stretch of its backward pass is a program, and a node of autograd's.
        is_frayed = work.stretches > _FEW_STRETCHES and saving < work.overhead / 3
        if is_frayed and (places := self._probe.calls_with_most_work()):
            case.outcome, case.obstacle = None, _FRAYED
            self._refuse(case.obstacle, blame=Blame(places))
        elif saving <= _LEAST_SAVING:
            case.outcome, case.obstacle = None, TOO_SMALL
            self._refuse(case.obstacle)
        elif work.stretches > _FEW_STRETCHES and case.recurrences * saving < work.compiling / 2:
            case.recurrences, case.history.differences = case.recurrences + 1, 0
        else:
            return super()._try(case, objects, arguments)
        return IN_PYTORCH

    @property
    def compiled_calls(self) -> int:
        return self._compiled_calls

    @property
    def has_little_to_gain(self) -> bool:
        return self._policy.has_little_to_gain

    @property
    def gain(self) -> float:
        """What it has saved and earned, less what it has spent."""
        budget = self._policy.budget
        return 0 if budget.is_unlimited else budget.balance - budget.START


class Part:
    def __init__(self, body: Body, run: Run, patience: float) -> None:
        """It is probed at its `patience`-th call."""
        self.body, self.run, self.due = body, run, patience
        self.calls = 0
        self.is_timed: bool | None = None  # once it has been passed many times
        self.probe = Probe()
        self.function: PartFunction | None = None
        self.outlined: Outlined | None = None
        self._calls_before = 0  # those before it had its function

    @property
    def lines(self) -> str:
        first, last = first_line(self.run[0].node), self.run[-1].node.end_lineno
        return f"{shortened(self.body.code.co_filename)}:{first}" + f"-{last}" * (first != last)

    @property
    def compiled_calls(self) -> int:
        return self.function.compiled_calls if self.function else 0

    @property
    def is_stuck(self) -> bool:
        """Whether an obstacle keeps most of its calls in PyTorch."""
        if self.function is None or self.function.obstacle is None:
            return False
        if self.function.has_little_to_gain:  # nor would its pieces have
            return False
        plain = self.calls - self._calls_before - self.compiled_calls
        return not self.compiled_calls or plain > self.compiled_calls + _PLAIN_CALLS_FORGIVEN

    @property
    def is_retired(self) -> bool:
        return self.due == math.inf

    def retire(self) -> None:
        self.due = math.inf

    def run_probed(self, frame: types.FrameType, cells: Cells, programs: Function[Program]) -> int:
        """Gives what `Outlined.finish` does."""
        self.due, self.probe = self.calls * _PROBE_BACK_OFF, Probe()
        try:
            self.outlined = self.outlined or Outlined(self.body, self.run)
        except (SyntaxError, RecursionError):  # as when its blocks are nested too deeply
            self.retire()
            return 0
        following = self._run(
            lambda args, kwargs: self.probe.call(_call, *args, **kwargs), frame, cells
        )
        is_fused = self.probe.is_a_fused_update and self.probe.operators <= _SMALL_FUNCTION
        if is_fused and self.calls < _CALLS_TO_REPAY_UNFUSING:
            self.due = _CALLS_TO_REPAY_UNFUSING
        elif self.probe.operators >= FEWEST_OPERATORS:
            self.function = PartFunction(self.body, self.run, self.outlined, self.probe, programs)
            self.due, self._calls_before = 0, self.calls
        elif self.calls >= _LAST_PROBE:
            self.retire()
        return following

    def attempt(self, frame: types.FrameType, cells: Cells) -> int:
        """The same, or 0 if its statements are still to be run in place."""
        assert self.function
        return 0 if self.function.skips_call() else self._run(self.function.attempt, frame, cells)

    def _run(self, call: Any, frame: types.FrameType, cells: Cells) -> int:
        assert self.outlined
        try:
            result = call(*self.outlined.arguments(frame, cells))
        except BaseException as error:
            if traceback := self.outlined.recover(frame, error):
                _drop_own_frames(traceback)
                sites.current.traceback = error, traceback
            raise
        return 0 if result is IN_PYTORCH else self.outlined.finish(frame, result)
