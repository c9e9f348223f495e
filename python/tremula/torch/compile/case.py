"""One recorded call, and what has become of it."""

from typing import Any

from tremula.torch.compile.accumulators import Accumulators
from tremula.torch.compile.costs import Work
from tremula.torch.compile.meter import Meter
from tremula.torch.compile.outcome import Outcome
from tremula.torch.compile.policy import History
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.compile.variant import Variant
from tremula.torch.effects.changes import note_growth
from tremula.torch.effects.conditions import Conditions
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.reads.guards import Guard
from tremula.torch.reads.sources import Source
from tremula.torch.tape.entries import Assumption

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Case:
    """It is refused, or waits to recur, and is then tried on a plain call, compiled, and used."""

    def __init__(self, settings: Any, history: History, change: Source | None) -> None:
        """`change` is what kept the last recording from standing for this call."""
        self.settings, self.history, self.change = settings, history, change
        self.work = Work()
        self.saving = 0.0  # of a call of its program
        self.obstacle: Obstacle | None = None
        self.outcome: Outcome | None = None  # until it is compiled
        self.variant: Variant | None = None
        self.accumulators = Accumulators(())
        self.recurrences = self.undecided_trials = 0

    def record(
        self, function: Any, arguments: Arguments, is_graph: bool, funds: float | None
    ) -> Any:
        """Makes the call, and gives its result. Past one step, it records while `funds` last.
        With none, it records only a small function."""
        recording = Recording(self.history.varies, gates_leaves=is_graph)
        recording.snapshot.logs = self.history.logs
        self._grown: list[Source] = []
        meter = Meter(recording, funds or 0)
        if funds is None:
            meter.allow_only_a_glance()

        def finish(result: Any) -> None:
            self._grown = note_growth(recording.snapshot)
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
        self.guard: Guard = recording.snapshot.nodes.guard
        self._conditions = Conditions(recording.numbers)
        self.branches = [x.origin.line for x in entries if isinstance(x, Assumption)]
        self.depends_on_data = bool(self.branches)  # other data might not lead to the obstacle
        if self.obstacle:
            self.depends_on_data |= self.obstacle.kind is Kind.ODD_DATA
            self.outcome = None
        elif self.outcome:
            self.accumulators = Accumulators(self.outcome.leaves)

    def match(self, arguments: Arguments) -> list[Any] | None:
        objects = self.guard.match(arguments)
        return objects if objects is not None and self._conditions.hold(objects) else None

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
        if source in self._grown:
            cause = f"It appends to the list {source}, and reads it."
            return Obstacle(Kind.EFFECT, cause, "Return the value, and append it outside.", "")
        cause = f"It reads {source}, which is different in each call."
        return Obstacle(Kind.CHANGE, cause, "Pass what changes as a tensor of one shape.", "")
