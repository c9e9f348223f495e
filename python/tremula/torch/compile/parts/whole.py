"""What `tremula.compile` returns: a function that is compiled whole, or else in parts."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tremula.inspection import Explanation, Hindrance, Inspection
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile.blame import Blame
from tremula.torch.compile.case import Arguments, Case
from tremula.torch.compile.function import IN_PYTORCH, CompiledFunction
from tremula.torch.compile.meter import SHORT_LOOP
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.reads import trust

if TYPE_CHECKING:  # most functions need no parts
    from tremula.torch.compile.parts.splitter import Splitter

_NOT_SPLIT_FOR = Kind.SURROUNDINGS, Kind.GAIN


def _function_behind(target: Any) -> types.FunctionType | None:
    """The one whose statements a call runs, past any wrapper of a library's."""
    while type(target) is not types.FunctionType:
        if isinstance(target, functools.partial):
            target = target.func
        elif inspect.ismethod(target):
            target = target.__func__
        elif (
            type(call := inspect.getattr_static(type(target), "__call__", None))
            is types.FunctionType
        ):
            target = call
        else:
            return None
    if trust.of_code(target.__code__, target.__globals__) is trust.Trust.USER:
        return target
    return _function_behind(target.__wrapped__) if hasattr(target, "__wrapped__") else None


class SplittingFunction(CompiledFunction):
    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        super().__init__(function, strict)
        self._splitter: Splitter | None = None
        self._obstacle: tuple[Obstacle, Blame] | None = None  # the first
        self._may_loop = not strict  # until its first call has shown
        self._has_long_loop = False
        self._calls_with_parts = 0
        self._seeks_callees = False  # in its next plain call, since it can have no parts itself

    def _source(self) -> types.FunctionType | None:
        module = self._module()
        return _function_behind(self._plain if module is None else module.forward)

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._may_loop:
            self._may_loop = False
            if (result := self._call_with_loops(args, kwargs)) is not IN_PYTORCH:
                return result
        if self._has_long_loop and not self.strict:
            return IN_PYTORCH
        return super().attempt(args, kwargs)

    def _new_splitter(self) -> "Splitter":
        from tremula.torch.compile.parts.splitter import Splitter

        self._splitter = Splitter(self._function)
        return self._splitter

    def _call_with_loops(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A first call that trains in a loop may be the only one, so its body cannot wait."""
        function = self._source()
        if function is None or not {"backward", "step"} & {*function.__code__.co_names}:
            return IN_PYTORCH
        from tremula.source.sites import may_hold_training_loop, prepared, sites_of

        code = prepared(function.__code__) if may_hold_training_loop(function.__code__) else None
        if code is None or (sites := sites_of(code)) is None or sites.body is None:
            return IN_PYTORCH
        function.__code__, plan = code, self._new_splitter().plan
        bodies = plan.add_training_loops(sites, SHORT_LOOP + 1)
        self._policy.history_of((args, kwargs)).plain_calls += 1
        try:
            return self._call_plain(args, kwargs)
        finally:
            self._has_long_loop = any(part.calls > SHORT_LOOP for part in bodies)
            self._splitter = self._splitter if self._has_long_loop else None

    def _make_recorded_call(self, case: Case, arguments: Arguments, funds: float | None) -> Any:
        """Past its obstacle the call may turn out to train in a loop, and may be the only one."""
        passes, finders = itertools.count(1), list[Any]()

        def on_backward() -> bool:
            if next(passes) <= SHORT_LOOP or self.strict or private.is_intercepted():
                return False
            from tremula.torch.compile.parts.loops import LoopFinder

            splitter = self._splitter or self._new_splitter()
            if not finders:
                finders.append(LoopFinder())
                stack.enter_context(self._in_parts(splitter))
                active.recorded_scan = None  # the recording is over, so parts may make their own
            is_over = finders[0].note_step(splitter.plan)
            self._has_long_loop = bool(splitter.plan.parts)
            return is_over

        with contextlib.ExitStack() as stack:
            return case.record(self._plain, arguments, False, funds, on_backward)

    def _call_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._seeks_callees and not self.strict and not private.is_intercepted():
            return self._call_probed(args, kwargs)
        if (splitter := self._splitter) is None or self.strict:
            return super()._call_plain(args, kwargs)
        with self._in_parts(splitter):
            return super()._call_plain(args, kwargs)

    def _call_probed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes parts of the functions that do its work, such as an optimizer's closure."""
        from tremula.torch.compile.parts.plan import outermost_workers
        from tremula.torch.compile.parts.probe import Probe

        self._seeks_callees, probe = False, Probe()
        result = probe.call(super()._call_plain, args, kwargs)
        for sites in outermost_workers(probe):
            (self._splitter or self._new_splitter()).plan.add_function(sites, patience=1)
        return result

    @contextlib.contextmanager
    def _in_parts(self, splitter: "Splitter") -> Iterator[None]:
        from tremula.source.sites import current

        outer, current.handler = current.handler, splitter
        before, running = splitter.compiled_calls, splitter.clock.running
        splitter.clock.switch("what runs before the function's first part")
        try:
            yield
        finally:
            current.handler = outer
            splitter.clock.switch(running)
            self._calls_with_parts += splitter.compiled_calls > before

    def _refuse(
        self, obstacle: Obstacle | None, has_run: bool = False, blame: Blame | None = None
    ) -> None:
        is_for_parts = obstacle and not self.strict and obstacle.kind not in _NOT_SPLIT_FOR
        if obstacle and is_for_parts and self._obstacle is None:
            self._obstacle = obstacle, blame or Blame()
            self._begin_parts(*self._obstacle)
        is_as_planned = obstacle and obstacle.kind is Kind.COLLECTIVE and self._splitter
        if self.strict or not is_as_planned:
            super()._refuse(obstacle, has_run)

    def _begin_parts(self, obstacle: Obstacle, blame: Blame) -> None:
        from tremula.torch.compile.parts.plan import give_sites

        function = self._source()
        codes = [x.code for x in blame.places[:1]] or ([function.__code__] if function else [])
        codes += [x.code for x in blame.places[1:] if not codes[0].co_name.isidentifier()][:1]
        for sites in give_sites(codes).values():
            splitter = self._splitter or self._new_splitter()
            is_one_part = len(splitter.plan.add_function(sites, patience=1)) == 1
            if is_one_part and not self._compiled_calls and len(codes) == 1:
                splitter.known = obstacle, blame
        self._seeks_callees = self._splitter is None

    def _how_it_runs(self) -> str:
        in_parts = "runs in PyTorch, uncompiled but for the parts that can be"
        return in_parts if self._splitter or self._seeks_callees else super()._how_it_runs()

    def _inspect(self) -> Inspection:
        facts = super()._inspect()
        if self._splitter is None:
            return facts
        eager_calls = facts.eager_calls - self._calls_with_parts
        return dataclasses.replace(
            facts, eager_calls=eager_calls, parts=self._splitter.compiled_parts()
        )

    def _explain(self) -> Explanation:
        explanation = self._splitter.explanation() if self._splitter else Explanation([], [])
        if self._obstacle is None or explanation.obstacles:
            return explanation
        obstacle, blame = self._obstacle
        calls = list(map(str, blame.places)) or list(filter(None, [obstacle.line]))
        only = Hindrance(obstacle.kind.value, obstacle.cause, obstacle.way_out, calls, 1.0)
        return dataclasses.replace(explanation, obstacles=[only])
