"""One recorded call, and what has become of it."""

from typing import Any

from tremula.torch.compile.accumulators import Accumulators
from tremula.torch.compile.outcome import Outcome
from tremula.torch.compile.policy import History
from tremula.torch.compile.prediction import Prediction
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
    """It is refused, or waits to recur, and is then compiled, tried on a plain call, and used."""

    def __init__(self, settings: Any, history: History) -> None:
        self.settings, self.history = settings, history
        self.obstacle: Obstacle | None = None
        self.outcome: Outcome | None = None  # until it is compiled
        self.variant: Variant | None = None
        self.prediction: Prediction | None = None  # until it is confirmed
        self.accumulators = Accumulators(())
        self.recurrences = self.undecided_trials = 0

    def record(self, function: Any, arguments: Arguments, is_graph: bool) -> Any:
        """Makes the call, and gives its result."""
        recording = Recording(self.history.varies, gates_leaves=is_graph)
        recording.snapshot.logs = self.history.logs
        self._grown: list[Source] = []

        def finish(result: Any) -> None:
            self._grown = note_growth(recording.snapshot)
            self.outcome = sum_up(recording, result)

        try:
            result = recording.call(function, *arguments, finish)
            self._keep(recording)
        finally:
            recording.release()
        return result

    def _keep(self, recording: Recording) -> None:
        self.obstacle, entries = recording.obstacles.first, recording.recorder.entries
        self.guard: Guard = recording.snapshot.nodes.guard
        self._conditions = Conditions(recording.numbers)
        self.history.estimate_from(entries)
        # Other data might not lead to the obstacle.
        self.depends_on_data = any(isinstance(entry, Assumption) for entry in entries)
        if self.obstacle:
            self.depends_on_data |= self.obstacle.kind is Kind.ODD_DATA
            self.outcome = None
        elif self.outcome:
            self.prediction = self.outcome.prediction
            self.accumulators = Accumulators(self.outcome.leaves)

    def match(self, arguments: Arguments) -> list[Any] | None:
        objects = self.guard.match(arguments)
        return objects if objects is not None and self._conditions.hold(objects) else None

    def what_differs(self, arguments: Arguments) -> Obstacle | None:
        """In a call that it does not stand for."""
        if (objects := self.guard.match(arguments)) is None:
            source = self.guard.failed_source
        elif not self._conditions.hold(objects) and self._conditions.failed_node is not None:
            source = self.guard.sources[self._conditions.failed_node]
        else:
            return None
        if source in self._grown:
            cause = f"It appends to the list {source}, and reads it."
            return Obstacle(Kind.EFFECT, cause, "Return the value, and append it outside.", "")
        cause = f"It reads {source}, which is different in each call."
        return Obstacle(Kind.CHANGE, cause, "Pass what changes as a tensor of one shape.", "")
