"""One recorded call, compiled to stand for all that pass its guard."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

import tremula._engine as _engine
from tremula.core.function import Function
from tremula.torch import private
from tremula.torch.compile.autograd.graph import SPENT
from tremula.torch.compile.forward import Forward
from tremula.torch.compile.grad_reuse import unshare_grads
from tremula.torch.compile.outcome import Change, Outcome
from tremula.torch.compile.outputs import Maker
from tremula.torch.compile.program import AnyLaunch, Launch, Program, without_collections
from tremula.torch.compile.spare_grads import SpareGrads, new_outputs
from tremula.torch.effects.samplers import commit_all
from tremula.torch.obstacles import Obstacle

if TYPE_CHECKING:
    from tremula.torch.compile.autograd.join import Join

# What a call gives in place of a result, when it has done nothing.
OTHER_MEMORY, FAILED = object(), object()


class Variant:
    """A subclass gives it its launch."""

    _launch: AnyLaunch

    def __init__(
        self, function: Function[Program], forward: Forward, join: "Join | None" = None
    ) -> None:
        outcome, new = forward.outcome, forward.outcome.tensors
        self._function, self._result, self._join = function, outcome.result, join
        self._inputs, self._modified = outcome.inputs, outcome.modified
        self._samplers = outcome.samplers
        large = forward.large_grads
        self._allocate = SpareGrads(function, large).new_outputs if large else new_outputs
        self._reused = [(outcome.changes[x.change].node, x.old_node) for x in forward.reused]
        needless = {x.change for x in forward.reused}
        self._changes = [x for k, x in enumerate(outcome.changes) if k not in needless]
        self._tensor_count, self._makers = len(new), forward.makers
        self._attributes = [(k, x.attributes) for k, x in enumerate(new) if x.attributes]
        self._leaves = [k for k, x in enumerate(new) if x.requires_grad and k not in forward.joined]
        failures = dict(outcome.backward.failures) if outcome.backward else {}
        self._failing = [(k, failures.get(k, SPENT)) for k in self._leaves if new[k].has_history]
        drawn = {draw.generator for draw in forward.digest.draws}
        self.generators = [x for k, x in enumerate(outcome.generators) if k in drawn]
        self.fallbacks = sum(each.is_fallback for each in forward.lowered.host_functions)
        self.draws = len(forward.digest.draws)

    def _current_makers(self) -> Sequence[tuple[int, Maker]]:
        """Of the call that has just run."""
        return self._makers

    def _current_sizes(self) -> tuple[Sequence[int], tuple[int, ...]]:
        """The symbols of the call that has just run, and its program's bounds."""
        return (), ()

    @property
    def programs(self) -> list[Program]:
        return [self._launch.program, *(self._join.programs if self._join else ())]

    @property
    def obstacle(self) -> Obstacle | None:
        """Why later calls had better run in PyTorch, given the backward passes so far."""
        return self._join.obstacle if self._join else None

    def __call__(self, objects: list[Any], found: _engine.FoundTensors) -> Any:
        """Both are from the guard's match, which has just been made."""
        if not self._samplers:
            return self._run(objects, found)
        if not commit_all(all_draws := [objects[node] for node in self._samplers]):
            return OTHER_MEMORY
        if (result := self._run(objects, found)) is FAILED or result is OTHER_MEMORY:
            for draws in all_draws:
                draws.undo()
        return result

    def _run(self, objects: list[Any], found: _engine.FoundTensors) -> Any:
        if self._reused:
            unshare_grads(objects, self._reused)
        objects += self._inputs
        states = [(x, x.get_state()) for x in self.generators] if self.generators else ()
        launcher = self._launch.launcher
        runs, changes = launcher.finished_runs, iter(self._changes)
        try:
            try:
                if not self._launch(objects, found, self._allocate):
                    return OTHER_MEMORY
            except Exception:  # a check or a fallback has failed, before anything was written
                for generator, state in states:
                    generator.set_state(state)
                return FAILED
            return self._finish(objects, changes)
        except KeyboardInterrupt:
            if launcher.finished_runs > runs:  # Python's objects must hold the whole step too
                self._finish(objects, changes)
            raise

    def _finish(self, objects: list[Any], changes: Iterator[Change]) -> Any:
        self._function.latest = self._launch.program
        if self._modified:
            private.increment_versions([objects[place] for place in self._modified])
        tensors: list[Any] = [None] * self._tensor_count
        for place, maker in self._current_makers():
            tensors[place] = maker(objects)
        for place in self._leaves:
            tensors[place].requires_grad_()
        if self._failing or self._join:
            with torch.enable_grad():
                for place, message in self._failing:
                    tensors[place] = private.failing_in_backward(tensors[place], message)
                if self._join:
                    self._join(objects, tensors, *self._current_sizes())
        for place, attributes in self._attributes:
            vars(tensors[place]).update(attributes)
        made: dict[int, Any] = {}
        for make, node, key, value in changes:
            make(objects[node], key(objects, tensors, made), value(objects, tensors, made))
        return self._result(objects, tensors, made)


class ExactVariant(Variant):
    @without_collections()
    def __init__(self, function: Function[Program], outcome: Outcome) -> None:
        """Raises Refusal, if the tape cannot be compiled."""
        forward, join = Forward(outcome), None
        if outcome.backward:
            from tremula.torch.compile.autograd.join import Join  # a whole step does without it

            join = Join.exact(function, forward)
        super().__init__(function, forward, join)
        outputs = forward.outputs.views
        self._launch = Launch(function, forward.lowered, [], outputs, outcome.first_output)
