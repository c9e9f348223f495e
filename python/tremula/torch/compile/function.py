"""A function that is compiled whole: each call goes to a program, a recording or PyTorch."""

import contextlib
import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tremula.core import devices, locks
from tremula.core.function import Function
from tremula.core.store import Store
from tremula.errors import Error, located
from tremula.inspection import Inspection, merged
from tremula.log import logger
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile.blame import Blame
from tremula.torch.compile.budget import Budget
from tremula.torch.compile.case import Arguments, Case
from tremula.torch.compile.collector import collecting_only_new_objects
from tremula.torch.compile.policy import Policy
from tremula.torch.compile.prediction import Trial, Verdict
from tremula.torch.compile.program import Program, without_collections
from tremula.torch.compile.variant import FAILED, OTHER_MEMORY, Variant
from tremula.torch.obstacles import Kind, Obstacle, obstacle_of
from tremula.torch.reads.frames import can_see_frames
from tremula.torch.reads.guards import Guard
from tremula.torch.reads.sources import Source

if TYPE_CHECKING:
    from tremula.torch.compile.sizes.sampler import Sampler

_FIXED = object()  # in place of a result: the call is to be treated as one with fixed sizes
IN_PYTORCH = object()  # in place of a result: the call is still to be made
_MOST_CASES, _CASES_COMPARED = 32, 3
_MOST_WRONG_PATHS = 8  # after so many, a quarter of the calls must not take one
_LONG_WAIT = 256  # calls with varying sizes, after which the user is told that none was compiled
_MODE = Obstacle(
    Kind.SURROUNDINGS,
    "It is called under a mode, a transform or saved-tensor hooks of PyTorch's.",
    "Compile the function that sets those up instead.",
    "",
)
_COSTLY_PADDING = Obstacle(
    Kind.GAIN,
    "Its sizes vary, and its calls have not yet earned a program for them.",
    "Pad them to a few fixed values, or pass strict=True to compile it anyway.",
    "",
)
TOO_SMALL = Obstacle(
    Kind.GAIN,
    "Its program would save less time than its checks and its fallbacks take.",
    "Compile a function that does more.",
    "",
)


def is_a_debugger(tracer: Any) -> bool:
    """Then the user wants to step through the function. Tools that measure coverage do not."""
    owner = getattr(tracer, "__self__", tracer)
    debugger = getattr(sys.modules.get("bdb"), "Bdb", ())
    return isinstance(owner, debugger) or "pydevd" in type(owner).__module__


@contextlib.contextmanager
def _as_for_compiling() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class CompiledFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        strict: bool,
        is_graph: bool = False,
        programs: Function[Program] | None = None,
    ) -> None:
        """`is_graph` is for Dynamo's graphs, whose arguments are all that they use. `programs` are
        those of other functions, whose kernels and scratch memory it is to share."""
        functools.update_wrapper(self, function, updated=())
        self._plain, self._strict, self._is_graph = function, strict, is_graph
        self._function: Function[Program] = programs or Function(Store(devices.engine_state))
        self._policy = Policy(is_unlimited=strict)
        self._cases: list[Case] = []  # the last used first
        self._sampler: Sampler | None = None
        self._given_up: Obstacle | None = None
        self._has_warned = self._is_busy = False
        self._compiled_calls = self._plain_calls = self._wrong_paths = 0
        self._pause = 0  # the calls that will skip the guards, since many have missed

    @property
    def strict(self) -> bool:
        return self._strict

    @strict.setter
    def strict(self, strict: bool) -> None:
        if strict != self._strict:
            self._strict, self._pause, self._policy.budget = strict, 0, Budget(is_unlimited=strict)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy compiles anew. A decorated function is found by its name."""
        name = getattr(self._plain, "__name__", "")
        is_decorated = getattr(self._plain, "__globals__", {}).get(name) is self
        return name if is_decorated else (type(self), (self._plain, self.strict))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or active.recorded_scan or active.tracer:
            return self._plain(*args, **kwargs)  # it becomes part of its caller's program
        if self._pause > 0:
            self._pause -= 1
        elif (result := self.attempt(args, kwargs)) is not IN_PYTORCH:
            return result
        return self._call_plain(args, kwargs)

    def _call_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._plain_calls += 1
        return self._plain(*args, **kwargs)

    def skips_call(self) -> bool:
        """Whether the next call should go straight to PyTorch. If so, it counts as made."""
        self._pause, skips = max(self._pause - 1, 0), self._pause > 0
        return skips

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call, or gives IN_PYTORCH to leave that to the caller."""
        if obstacle := _MODE if private.is_intercepted() else self._given_up:
            self._refuse(obstacle)
            return IN_PYTORCH
        if (tracer := sys.gettrace()) is not None and is_a_debugger(tracer):
            return IN_PYTORCH
        with self._function.store.lock:
            if self._is_busy:  # as it is for a signal handler
                return IN_PYTORCH
            self._is_busy = True
            try:
                result = self._dispatch((args, kwargs))
            finally:
                self._is_busy = False
            if result is IN_PYTORCH:
                self._pause = self._policy.note_miss([case.work for case in self._cases])
            return result

    def _dispatch(self, arguments: Arguments) -> Any:
        settings = private.ambient_settings()
        waiting: tuple[Case, list[Any]] | None = None
        obstacle, failed, is_deferred = None, None, False
        for case in self._cases:
            objects = case.match(arguments) if case.settings == settings else None
            if objects is None:
                continue
            if case.obstacle:
                case.history.unused_recordings, obstacle = 0, case.obstacle
            elif hooks := case.accumulators.obstacle(objects):
                obstacle = hooks
            elif case.variant is None:
                waiting = waiting or (case, objects)
            elif case.variant.obstacle:
                obstacle = case.variant.obstacle
            elif not self._is_ready(case):
                is_deferred = True
            elif (result := self._run(case.variant, objects, case.guard)) is FAILED:
                failed = case  # PyTorch will say why, or the function will deal with it
                self._policy.budget.spend(case.work.eager - case.saving)
            elif result is not OTHER_MEMORY:
                self._note_use(case)
                return result
        if failed:
            self._note_wrong_path(failed)
        if waiting and not self._given_up:
            return self._try(*waiting, arguments)
        if obstacle := self._given_up or obstacle:
            self._refuse(obstacle)
            return IN_PYTORCH
        if is_deferred:
            self._explain_waiting()
            return IN_PYTORCH
        return self._without_a_program(arguments, settings, has_program=failed is not None)

    def _is_ready(self, case: Case) -> bool:
        try:
            return case.is_ready(self._policy.budget)
        except Exception as error:  # it was compiling for new bounds
            case.variant, case.obstacle = None, obstacle_of(error)
            self._refuse(case.obstacle)
            return False

    def _run(self, variant: Variant, objects: list[Any], guard: Guard) -> Any:
        if not private.is_profiling():
            return variant(objects, guard.found_tensors)
        with torch.profiler.record_function(f"tremula::{self._name()}"):
            return variant(objects, guard.found_tensors)

    def _note_use(self, case: Case) -> None:
        self._compiled_calls += 1
        self._policy.note_use(case.history)
        budget = self._policy.budget
        budget.earn(case.work.eager, case.saving)
        if not budget.covers() and case.saving < -budget.SHARE * case.work.eager:
            dropped = copy.copy(case)
            case.variant, case.obstacle = None, TOO_SMALL
            self._drop([dropped])
        if case is not self._cases[0]:
            self._cases.remove(case)
            self._cases.insert(0, case)

    def _note_wrong_path(self, case: Case) -> None:
        if case.takes_sizes_from_data and not (self._sampler and self._sampler.obstacle):
            self._policy.wrong_sizes += 1
            return
        self._wrong_paths += 1
        # A branch on a size needs a few samples for each of its sides.
        most = _MOST_WRONG_PATHS * (4 if case.history.is_for_samples else 1)
        if self._wrong_paths > max(most, self._compiled_calls // 4):
            self._given_up = Obstacle(
                Kind.DATA,
                "Python branches on the data, or takes a size from it, and that keeps changing.",
                "Use torch.where or a mask.",
                next(iter(case.branches), ""),
            )

    def _without_a_program(self, arguments: Arguments, settings: Any, has_program: bool) -> Any:
        history = self._policy.history_of(arguments)
        history.plain_calls += self._policy.count(history)
        if not locks.compiling.acquire(blocking=False):
            return IN_PYTORCH
        try:
            if (
                self._policy.sizes_vary
                and (result := self._sample(arguments, settings)) is not _FIXED
            ):
                return result
            if not self._policy.is_due(history, has_program):
                return IN_PYTORCH
            cases = [case for case in self._cases if case.history is history]
            if self._has_new_sizes(cases, arguments):
                return IN_PYTORCH
            last = cases[0] if cases else None
            change = last.what_differs(arguments) if last else None
            if last and history.keeps_differing(change, change in last.grown) and change:
                self._refuse(last.obstacle_from(change), blame=last.blame or Blame((), change))
            if not self._policy.can_pay_to_record(history, change) or not can_see_frames():
                return IN_PYTORCH
            record = self._glance if self._policy.is_first_call(history) else self._record
            return record(Case(settings, history, change), arguments)
        finally:
            locks.compiling.release()

    def _has_new_sizes(self, cases: Sequence[Case], arguments: Arguments) -> bool:
        """The last case may be an odd one, as is the call after a sum was reset to 0."""
        for case in cases[:_CASES_COMPARED]:
            if (sizes := case.other_sizes(arguments)) is not None:
                if source := case.pinned_source:
                    self._note_pinned(case, source)
                return self._policy.are_new_sizes(sizes)
        return False

    def _note_pinned(self, case: Case, source: Source) -> None:
        """For subclasses: only this integer has kept the case from standing for a call."""

    def _sample(self, arguments: Arguments, settings: Any) -> Any:
        """Records the call as a sample of varying sizes, which may complete a family."""
        # Few functions need these.
        from tremula.torch.compile.sizes.sampler import Sampler
        from tremula.torch.compile.sizes.variant import FamilyCase

        sampler = self._sampler = self._sampler or Sampler(self._policy.new_history())
        policy = self._policy
        if sampler.obstacle:
            if policy.sets_of_sizes > _MOST_CASES // 2 and not self.strict:
                changes = filter(None, (x.what_differs(arguments) for x in self._cases))
                self._refuse(sampler.obstacle, blame=Blame((), next(changes, None)))
            return _FIXED
        sampler.missed += 1
        served = self._compiled_calls - sampler.calls_before
        if not policy.can_pay_to_sample(served, sampler.missed, sampler.work):
            self._explain_waiting()
            return IN_PYTORCH if policy.wrong_sizes else _FIXED
        if (peers := sampler.peers_of(arguments, settings)) is None or not can_see_frames():
            return _FIXED
        self._plain_calls += 1
        case = Case(settings, sampler.history, None)
        try:
            result = self._make_recorded_call(case, arguments, policy.budget.balance)
        finally:
            policy.end_recording(sampler.history, case.work, case.obstacle)
        policy.budget.spend(case.work.lowering)
        with _as_for_compiling(), without_collections():
            family = sampler.add(case, peers)
        if family:
            sampler.missed, sampler.calls_before = 0, self._compiled_calls
            self._keep(FamilyCase(case, family))
        return result

    def _explain_waiting(self) -> None:
        if not self._compiled_calls and self._plain_calls > _LONG_WAIT:
            self._refuse(self._policy.last_obstacle or _COSTLY_PADDING)

    def _keep(self, case: Case) -> None:
        self._cases.insert(0, case)
        if len(self._cases) > _MOST_CASES:
            oldest = self._cases.pop()
            oldest.history.plain_calls = 0  # it has to earn its place again
            self._drop([oldest])

    def _make_recorded_call(self, case: Case, arguments: Arguments, funds: float | None) -> Any:
        return case.record(self._plain, arguments, self._is_graph, funds)

    def _glance(self, case: Case, arguments: Arguments) -> Any:
        """Unless it records the whole call, it counts as a plain one."""
        self._plain_calls += 1
        result = self._make_recorded_call(case, arguments, None)
        if not case.obstacle:
            self._policy.begin_recording(case.history, None)
            self._policy.end_recording(case.history, case.work, None)
            self._cases.insert(0, case)
        return result

    def _record(self, case: Case, arguments: Arguments) -> Any:
        self._plain_calls += 1
        policy, history = self._policy, case.history
        follows_an_obstacle = history.last_obstacle is not None
        policy.begin_recording(history, case.change)
        try:
            result = self._make_recorded_call(case, arguments, policy.budget.balance)
        finally:
            policy.end_recording(history, case.work, case.obstacle)
        obstacle = case.obstacle
        if obstacle and obstacle.kind is Kind.LENGTH:  # its calls may yet earn a whole recording
            self._refuse(obstacle, True, case.blame)
            return result
        # A first call may set things up, and odd data may not come again.
        if obstacle and (history.plain_calls == 1 or case.depends_on_data):
            self._refuse(obstacle if follows_an_obstacle else None, True, case.blame)
            return result
        self._keep(case)
        self._refuse(obstacle, True, case.blame)
        return result

    def _try(self, case: Case, objects: list[Any], arguments: Arguments) -> Any:
        """Makes the plain call that it must foretell, and compiles it if it does."""
        assert case.outcome
        policy = self._policy
        calls = policy.count(case)
        case.recurrences += calls
        case.history.plain_calls += calls
        case.history.differences = 0
        if not policy.is_worth_compiling(case.history, case.work, case.change, case.recurrences):
            return IN_PYTORCH
        self._plain_calls += 1
        policy.budget.spend(case.work.trial)
        trial = Trial(case.prediction(), objects)
        with collecting_only_new_objects():
            result = trial.call(self._plain, *arguments)
            if trial.verdict is Verdict.CONFIRMED:
                self._compile(case)
        if trial.verdict is Verdict.CONFIRMED:
            self._refuse(case.obstacle, has_run=True)
        elif trial.verdict is Verdict.OTHER_PATH:
            self._note_wrong_path(case)
            case.undecided_trials += 1
            if case.undecided_trials > 1:  # the recorded path may be the rare one
                self._cases.remove(case)
        else:
            self._note_refutation(case, trial.line)
        return result

    def _note_refutation(self, case: Case, line: str) -> None:
        case.history.refutations += 1
        if case.history.refutations == 1:  # the recorded call may have set something up
            self._cases.remove(case)
            return
        cause = "A plain call did not do what the recorded one did, though it read the same."
        way_out = "Move code that keeps hidden state, or looks at numbers' types, outside."
        case.outcome, case.obstacle = None, Obstacle(Kind.PREDICTION, cause, way_out, line)
        self._refuse(case.obstacle, has_run=True)

    def _compile(self, case: Case) -> None:
        assert case.outcome
        compilations = self._function.inspect().compilations
        try:
            with _as_for_compiling():
                case.compile(self._function, self._policy.budget, self._policy.is_on_credit)
        except Exception as error:
            case.obstacle = obstacle_of(error)
        case.outcome = None
        is_new = self._function.inspect().compilations > compilations
        self._policy.note_compilation(case.history, case.change, is_new)

    def _programs_in_use(self) -> set[Program]:
        return {p for case in self._cases if case.variant for p in case.variant.programs}

    def _drop(self, cases: Sequence[Case]) -> None:
        """Lets go of the programs that only these had, which are no longer among its cases."""
        unused = {p for case in cases if case.variant for p in case.variant.programs}
        unused -= self._programs_in_use() if unused else set()
        programs = self._function.programs
        for key in [key for key, program in programs.items() if program in unused]:
            del programs[key]

    def release(self) -> None:
        cases, self._cases = self._cases, []
        self._drop(cases)

    def _name(self) -> str:
        module = self._module()
        name = getattr(self, "__name__", type(self._plain).__name__)
        return name if module is None else type(module).__name__

    def _module(self) -> torch.nn.Module | None:
        """The one whose calls this compiles, if it is not a function's."""
        owner = getattr(self._plain, "__self__", None)
        return (
            owner
            if isinstance(owner, torch.nn.Module) and private.compiled_call(owner) is self
            else None
        )

    def _refuse(
        self, obstacle: Obstacle | None, has_run: bool = False, blame: Blame | None = None
    ) -> None:
        """`blame` is for subclasses."""
        if obstacle is None or (self._has_warned and not self.strict):
            return
        module = self._module()
        code = getattr(self._plain if module is None else module.forward, "__code__", None)
        line = obstacle.line or (code and f"{code.co_filename}:{code.co_firstlineno}")
        if self.strict:
            effect = " This call has run in PyTorch." if has_run else ""
            raise Error(f"{self._name()} cannot be compiled. {obstacle.message}{effect}", line)
        self._has_warned = True
        message = f"{self._name()} {self._how_it_runs()}. {obstacle.message}"
        logger.warning(located(message, line))

    def _how_it_runs(self) -> str:
        return "runs in PyTorch, uncompiled"

    def _inspect(self) -> Inspection:
        return dataclasses.replace(
            self._function.inspect(),
            eager_calls=self._plain_calls,
            varying_sizes=merged(size for case in self._cases for size in case.varying_sizes()),
            pinned_sizes=list(self._sampler.pinned_lines) if self._sampler else [],
        )

    def _programs(self, caller: str) -> Function[Any]:
        return self._function
