"""What `tremula.compile` returns: it sends each call to a program, a recording or PyTorch."""

import dataclasses
import functools
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from tremula.core import devices, locks
from tremula.core.function import Function
from tremula.core.store import Store
from tremula.errors import Error, located
from tremula.inspection import Inspection
from tremula.log import logger
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile.policy import History, Policy
from tremula.torch.compile.program import Program
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.variant import FAILED, OTHER_MEMORY, Variant
from tremula.torch.effects.conditions import Conditions
from tremula.torch.obstacles import Kind, Obstacle, obstacle_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_IN_PYTORCH = object()  # in place of a result: the call is still to be made
OTHER_PATH = object()
_MOST_CASES = 32
_MOST_WRONG_PATHS = 8  # after so many, a quarter of the calls must not take one
_MODE = (
    "It is called under a mode, a transform or saved-tensor hooks of PyTorch's. Compile the "
    "function that sets those up instead."
)


class _Case:
    """A recorded call: waiting to recur, compiled, or refused."""

    def __init__(self, recording: Recording, settings: Any, history: History) -> None:
        self.settings, self.history = settings, history
        self.guard, self.paths = recording.snapshot.nodes.guard, recording.snapshot.nodes.paths
        self.conditions = Conditions(recording.numbers)
        self.refusal = recording.obstacles.first
        self.outcome = recording.outcome
        self.variant: Variant | None = None

    def match(self, arguments: Any) -> list[Any] | None:
        objects = self.guard.match(arguments)
        return objects if objects is not None and self.conditions.hold(objects) else None

    def what_differs(self, arguments: Any) -> str:
        passes = self.guard.match(arguments) is not None
        node = self.conditions.failed_node if passes else self.guard.failed_node
        path = "How its tensors share memory" if node is None else self.paths[node]
        path = re.sub(r"^arguments\[0\]\[(\d+)\]", r"Argument \1", path)
        return re.sub(r"^arguments\[1\]\['(\w+)'\]", r"Argument \1", path)


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], strict: bool, is_graph: bool = False) -> None:
        """`is_graph` is for Dynamo's graphs, whose arguments are all that they use."""
        functools.update_wrapper(self, function, updated=())
        self._plain, self._strict, self._is_graph = function, strict, is_graph
        self._function: Function[Program] = Function(Store(devices.engine_state))
        self._policy = Policy()
        self._cases: list[_Case] = []  # the last used first
        self._given_up: Obstacle | None = None
        self._has_warned = self._is_busy = False
        self._compiled_calls = self._plain_calls = self._wrong_paths = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy compiles anew. A decorated function is found by its name."""
        name = getattr(self._plain, "__name__", "")
        is_decorated = getattr(self._plain, "__globals__", {}).get(name) is self
        return name if is_decorated else (type(self), (self._plain, self._strict))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or active.recorded_scan or active.tracer:
            return self._plain(*args, **kwargs)  # it becomes part of its caller's program
        refusal = (
            Obstacle(Kind.SURROUNDINGS, _MODE, "", "")
            if private.is_intercepted()
            else self._given_up
        )
        if refusal is None:
            with self._function.store.lock:
                if not self._is_busy:  # as it is for a signal handler
                    self._is_busy = True
                    try:
                        result = self._dispatch((args, kwargs))
                    finally:
                        self._is_busy = False
                    if result is not _IN_PYTORCH:
                        return result
        else:
            self._refuse(refusal)
        self._plain_calls += 1
        return self._plain(*args, **kwargs)

    def _dispatch(self, arguments: Arguments) -> Any:
        settings = private.ambient_settings()
        for case in self._cases:
            objects = case.match(arguments) if case.settings == settings else None
            if objects is None:
                continue
            if case.variant is None and not self._compile(case):
                case.history.plain_calls += 1
                case.history.unused_recordings = 0
                self._refuse(case.refusal)
                return _IN_PYTORCH
            assert case.variant
            if obstacle := case.variant.obstacle:
                self._refuse(obstacle)
                return _IN_PYTORCH
            result = case.variant(objects)
            if result is FAILED and case.variant.assumptions:
                result = OTHER_PATH
            if result is OTHER_PATH:
                self._note_wrong_path(case.variant)
                self._refuse(self._given_up)
            # After a failure, PyTorch will say why, or the function will deal with it.
            if result is FAILED or (result is OTHER_PATH and self._given_up):
                return _IN_PYTORCH
            if result is not OTHER_PATH and result is not OTHER_MEMORY:
                self._note_use(case)
                return result
        return self._without_a_program(arguments, settings)

    def _without_a_program(self, arguments: Arguments, settings: Any) -> Any:
        history = self._policy.history_of(arguments)
        history.plain_calls += 1
        if not self._policy.should_record(history):
            return _IN_PYTORCH
        last = next((case for case in self._cases if case.history is history), None)
        if last and history.keeps_differing(what := last.what_differs(arguments)):
            advice = "Pass what changes as a tensor of one shape."
            self._refuse(
                last.refusal
                or Obstacle(Kind.CHANGE, f"{what} is different in each call.", advice, "")
            )
        if not locks.compiling.acquire(blocking=False):
            return _IN_PYTORCH
        try:
            return self._record(arguments, settings, history)
        finally:
            locks.compiling.release()

    def _note_use(self, case: _Case) -> None:
        self._compiled_calls += 1
        case.history.unused_recordings = 0
        if case is not self._cases[0]:
            self._cases.remove(case)
            self._cases.insert(0, case)

    def _note_wrong_path(self, variant: Variant) -> None:
        self._wrong_paths += 1
        is_common = self._wrong_paths > max(_MOST_WRONG_PATHS, self._compiled_calls // 4)
        if is_common:
            self._given_up = Obstacle(
                Kind.DATA,
                "Python branches on the data, or takes a size from it, and that keeps changing.",
                "Use torch.where or a mask.",
                variant.assumptions[0],
            )

    def _record(self, arguments: Arguments, settings: Any, history: History) -> Any:
        varies = (lambda *_: False) if self._is_graph else history.varies
        recording = Recording(varies, gates_leaves=self._is_graph)
        self._plain_calls += 1
        history.misses = 0
        history.unused_recordings += 1
        result = recording.call(self._plain, *arguments)
        self._policy.estimate_from(recording.recorder.entries)
        history.was_refused = recording.obstacles.first is not None
        case = _Case(recording, settings, history)
        self._cases.insert(0, case)
        if len(self._cases) > _MOST_CASES:
            self._cases.pop().history.plain_calls = 0  # it has to earn its place again
        self._drop_unused_programs()
        if not self._function.programs and case.match(arguments) is not None:
            self._compile(case)  # now, so that any trouble shows early
        recording.release()
        self._refuse(case.refusal, has_run=True)
        return result

    def _compile(self, case: _Case) -> bool:
        if case.outcome and self._policy.is_worth_compiling(case.history):
            try:
                with (
                    torch.inference_mode(False),
                    torch.no_grad(),
                    torch.autocast("cpu", enabled=False),
                ):
                    case.variant = Variant(self._function, case.outcome)
            except Exception as error:
                case.refusal = obstacle_of(error)
            case.outcome = None
        return case.variant is not None

    def _drop_unused_programs(self) -> None:
        used = {p for case in self._cases if case.variant for p in case.variant.programs}
        programs = self._function.programs
        for key in [key for key, program in programs.items() if program not in used]:
            del programs[key]

    def _refuse(self, refusal: Obstacle | None, has_run: bool = False) -> None:
        if refusal is None or self._has_warned:
            return
        name = getattr(self, "__name__", type(self._plain).__name__)
        code = getattr(getattr(self._plain, "forward", self._plain), "__code__", None)
        line = refusal.line or (code and f"{code.co_filename}:{code.co_firstlineno}")
        if self._strict:
            effect = " This call has run in PyTorch." if has_run else ""
            raise Error(f"{name} cannot be compiled. {refusal.message}{effect}", line)
        self._has_warned = True
        logger.warning(located(f"{name} runs in PyTorch, uncompiled. {refusal.message}", line))

    def _inspect(self) -> Inspection:
        return dataclasses.replace(self._function.inspect(), eager_calls=self._plain_calls)

    def _programs(self, caller: str) -> Function[Any]:
        return self._function
