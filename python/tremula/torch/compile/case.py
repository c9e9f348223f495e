"""One recorded call, and what has become of it."""

from collections.abc import Callable, Hashable
from typing import Any

from tremula.core.function import Function
from tremula.inspection import VaryingSize
from tremula.torch.compile.accumulators import Accumulators
from tremula.torch.compile.blame import Blame
from tremula.torch.compile.budget import Budget
from tremula.torch.compile.costs import Work
from tremula.torch.compile.meter import Meter
from tremula.torch.compile.outcome import Outcome
from tremula.torch.compile.policy import History
from tremula.torch.compile.prediction import Prediction
from tremula.torch.compile.program import Program
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.compile.variant import ExactVariant, Variant
from tremula.torch.effects.changes import note_growth
from tremula.torch.effects.conditions import Conditions
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.reads.guards import Guard
from tremula.torch.reads.sources import Source
from tremula.torch.tape.entries import Assumption
from tremula.torch.tape.shape_rules import takes_size_from_data

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Case:
    """It is refused, or waits to recur, and is then tried on a plain call, compiled, and used."""

    def __init__(self, settings: Any, history: History, change: Source | None) -> None:
        """`change` is what kept the last recording from standing for this call."""
        self.settings, self.history, self.change = settings, history, change
        self.work = Work()
        self.saving = 0.0  # of a call of its program
        self.obstacle: Obstacle | None = None
        self.blame: Blame | None = None  # for an obstacle that it met while the call ran
        self.outcome: Outcome | None = None  # until it is compiled
        self.variant: Variant | None = None
        self.accumulators = Accumulators()
        self.recurrences = self.undecided_trials = 0

    def record(
        self,
        function: Any,
        arguments: Arguments,
        is_graph: bool,
        funds: float | None,
        on_unseen_backward: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Makes the call, and gives its result. Past one step, it records while `funds` last.
        With none, it records only a small function."""
        recording = Recording(self.history.varies, is_graph, self.history.is_for_samples)
        recording.stand_ins.edges.follow(recording.stand_ins.sizes)
        recording.snapshot.logs = self.history.logs
        recording.on_unseen_backward = on_unseen_backward
        self.grown: list[Source] = []
        meter = Meter(recording, funds or 0)
        if funds is None:
            meter.allow_only_a_glance()

        def finish(result: Any) -> None:
            self.grown = note_growth(recording.snapshot)
            self.outcome = sum_up(recording, result)

        try:
            result = recording.call(function, *arguments, finish)
            self._keep(recording)
        finally:
            self.work = meter.work(self.outcome.backward if self.outcome else None)
            recording.release()
        return result

    def _keep(self, recording: Recording) -> None:
        self.obstacle, entries = recording.obstacles.first, recording.recorder.entries
        self.blame = recording.blame
        self.guard: Guard = recording.snapshot.nodes.guard
        self._conditions = Conditions(recording.numbers)
        self.branches = [x.origin.line for x in entries if isinstance(x, Assumption)]
        self.depends_on_data = bool(self.branches)  # other data might not lead to the obstacle
        self.takes_sizes_from_data = any(map(takes_size_from_data, entries))
        self._tensor_nodes = [held.node for held in recording.snapshot.tensors]
        if self.obstacle:
            self.depends_on_data |= self.obstacle.kind is Kind.ODD_DATA
            self.outcome = None
        elif self.outcome:
            held = self.outcome.backward.held if self.outcome.backward else ()
            joined = (node for _, node in held)
            self.accumulators = Accumulators(self.outcome.leaves, recording.accumulates, joined)

    def match(self, arguments: Arguments) -> list[Any] | None:
        objects = self.guard.match(arguments)
        return objects if objects is not None and self._conditions.hold(objects) else None

    def prediction(self) -> Prediction:
        """For the call that it has just matched."""
        assert self.outcome
        return self.outcome.prediction

    def compile(self, function: Function[Program], budget: Budget, is_on_credit: bool) -> None:
        """Raises Refusal, if that cannot be done."""
        assert self.outcome
        budget.spend(self.work.compiling)
        self.variant = ExactVariant(function, self.outcome)
        self.saving = self.work.saving(self.variant.fallbacks, self.variant.draws)

    def is_ready(self, budget: Budget) -> bool:
        """Whether its variant should make the call that it has just matched."""
        return True

    def varying_sizes(self) -> list[VaryingSize]:
        return []

    def other_sizes(self, arguments: Arguments) -> Hashable:
        """Those of a call that differs only in tensors' sizes or a pinned int. Else None."""
        self.guard.allow_other_sizes(self._tensor_nodes)
        objects = self.guard.match(arguments)
        self.guard.allow_other_sizes(())
        if objects is None:
            return None
        conditions = self._conditions
        if not conditions.hold(objects):
            return (objects[conditions.failed_node or 0],) if self.pinned_source else None
        is_match = self.guard.match(arguments) is not None
        return None if is_match else tuple(objects[node].shape for node in self._tensor_nodes)

    @property
    def pinned_source(self) -> Source | None:
        """Of the integer that has just failed its condition, if one has."""
        node = self._conditions.failed_node
        is_int = self._conditions.failed_by_an_int and node is not None
        return self.guard.sources[node or 0] if is_int else None

    def what_differs(self, arguments: Arguments) -> Source | None:
        """In a call that it does not stand for."""
        if (objects := self.guard.match(arguments)) is None:
            return self.guard.failed_source
        if not self._conditions.hold(objects) and self._conditions.failed_node is not None:
            return self.guard.sources[self._conditions.failed_node]
        return None

    def obstacle_from(self, source: Source) -> Obstacle:
        """For a source that differs in each call."""
        if self.obstacle:
            return self.obstacle
        if source in self.grown:
            cause = f"It appends to the list {source}, and reads it."
            return Obstacle(Kind.EFFECT, cause, "Return the value, and append it outside.", "")
        cause = f"It reads {source}, which is different in each call."
        return Obstacle(Kind.CHANGE, cause, "Pass what changes as a tensor of one shape.", "")
