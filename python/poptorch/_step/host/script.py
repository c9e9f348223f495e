"""What Python does in one micro-batch, as a list of steps that is run in place of `forward`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from poptorch._step.host import generators, journal, trees
from poptorch._step.host.journal import Journal
from poptorch._step.host.trees import Followed, Tree, Weights
from poptorch._step.places import Place
from tremula.torch.effects.formulas import Formulas, are_same
from tremula.torch.fallback import TensorSpec

_TRIALS = 200


class Step(NamedTuple):
    """One run of a script."""

    nodes: list[Any]  # the values that it found in the tree
    values: list[Any]  # of the formulas
    tensors: list[torch.Tensor]  # that it has stored, which get their data from the program
    inputs: list[np.ndarray]
    variables: dict[str, torch.Tensor]
    overwritten: list[tuple[torch.Tensor, int]]  # each with the stored tensor that it takes
    returned: dict[int, Any]  # numbers among the results, by the ids of the captured ones


Template = Callable[[Step], Any]


class Condition(NamedTuple):
    slot: int
    value: Any
    line: str


class Kept(NamedTuple):
    """A result of the program that Python stores."""

    spec: TensorSpec
    is_logged: bool  # so that each micro-batch's matters, and not just the last one's


def _is_expected(value: Any, wanted: Any) -> bool:
    is_comparable = isinstance(wanted, (*trees.PLAIN, np.generic, tuple, list))
    return are_same(value, wanted) if is_comparable else value is wanted


@dataclasses.dataclass(eq=False)
class Script:
    followed: Followed
    weights: Weights
    form: list[Any]  # of the tree
    formulas: Formulas = dataclasses.field(default_factory=Formulas)
    conditions: list[Condition] = dataclasses.field(default_factory=list)
    types: list[tuple[int, type]] = dataclasses.field(default_factory=list)  # of slots
    tested: list[int] = dataclasses.field(default_factory=list)  # nodes behind the conditions
    inputs: list[tuple[int, np.dtype]] = dataclasses.field(default_factory=list)  # slots
    variables: dict[str, int] = dataclasses.field(default_factory=dict)  # with each one's node
    arrays: list[int] = dataclasses.field(default_factory=list)  # nodes that formulas may write to
    kept: list[Kept] = dataclasses.field(default_factory=list)
    overwritten: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # node, kept
    assignments: list[tuple[Place, Template]] = dataclasses.field(default_factory=list)
    refills: list[tuple[int, Template]] = dataclasses.field(default_factory=list)
    appends: list[tuple[int, Template]] = dataclasses.field(default_factory=list)
    returned: dict[int, int] = dataclasses.field(default_factory=dict)  # slots, by a number's id
    # For draws that could not be followed: a generator, with its states before and after them.
    jumps: list[tuple[Any, Any, Any]] = dataclasses.field(default_factory=list)
    changes_tensors: bool = False  # that it also reads
    is_steady: bool = False  # whether each micro-batch of a call does the very same
    obstacle: tuple[str, str | None] = ("", None)  # why the last run was refused, and where

    def run(self, changes: Journal) -> Step | None:
        """None if Python would go another way this time. Nothing has changed then."""
        mark = changes.mark()
        if (step := self._evaluate(changes)) is None:
            changes.undo(mark)
            return None
        for source, _, after in self.jumps:
            generators.set_state(source, after)
        for node, template in self.refills:
            changes.note_contents(step.nodes[node])
            journal.refill(step.nodes[node], template(step))
        for node, template in self.appends:
            changes.extend(step.nodes[node], template(step))
        for place, template in self.assignments:
            changes.set(place, template(step))
        return step

    def _evaluate(self, changes: Journal) -> Step | None:
        tree = current_tree(self.followed, self.weights, changes)
        if tree.form != self.form:
            pairs = zip(tree.nodes, tree.form, self.form)
            key = next(node.path[0] for node, found, wanted in pairs if found != wanted)
            self.obstacle = f"'{self.followed.places[key].source}'", None
            return None
        self.obstacle = "a random draw", None
        for source, before, _ in self.jumps:
            if not generators.are_equal(generators.state_of(source), before):
                return None
        nodes = [node.value for node in tree.nodes]
        changes.note_states([*self.followed.generators.values(), *(nodes[k] for k in self.arrays)])
        try:
            values = self.formulas.evaluate(nodes)
        except (ArithmeticError, ValueError, TypeError, LookupError):  # as `forward` will raise
            return None
        for slot, wanted, line in self.conditions:
            if not _is_expected(values[slot], wanted):
                self.obstacle = "a counter, a draw or a setting that changes", line
                return None
        if any(type(values[slot]) is not kind for slot, kind in self.types):
            return None
        tensors = [torch.empty(x.spec.shape, dtype=x.spec.dtype, device="cpu") for x in self.kept]
        return Step(
            nodes,
            values,
            tensors,
            [np.asarray(values[slot], dtype) for slot, dtype in self.inputs],
            {name: nodes[node] for name, node in self.variables.items()},
            [(nodes[node], number) for node, number in self.overwritten],
            {key: values[slot] for key, slot in self.returned.items()},
        )

    def gives_program_the_same(self) -> bool:
        """Whether a program that has today's values as constants would stay right."""
        changes, seen = Journal(), set()
        try:
            for _ in range(_TRIALS):
                if self.changes_tensors or (step := self.run(changes)) is None:
                    return False
                inputs = (x.tobytes() for x in step.inputs)
                seen.add((*inputs, *(repr(step.nodes[node]) for node in self.tested)))
        finally:
            changes.undo()
        return len(seen) == 1


def as_input(values: Sequence[np.ndarray]) -> torch.Tensor:
    """One for each micro-batch."""
    return torch.from_numpy(np.stack(values))


def deliver(steps: Sequence[Step], kept: list[Kept], outputs: list[torch.Tensor]) -> None:
    """Gives the tensors that the steps have stored their data."""
    for number, ((spec, is_logged), output) in enumerate(zip(kept, outputs)):
        if spec.dtype.is_complex:
            output = torch.view_as_complex(output.view(-1, 2))
        parts = output.view(-1, *spec.shape)
        for step, part in zip(steps, parts) if is_logged else [(steps[-1], parts[-1])]:
            step.tensors[number].data = part
    for tensor, number in steps[-1].overwritten:
        tensor.detach().copy_(steps[-1].tensors[number])


def current_tree(followed: Followed, weights: Weights, changes: Journal) -> Tree:
    tree = Tree(followed, weights)
    sums = {
        number: torch.full(spec.shape, value, dtype=spec.dtype, device="cpu")
        for number, (value, path, _) in enumerate(tree.nodes if followed.sums else ())
        if type(value) in trees.NUMBERS and (spec := followed.sums.get(path))
    }
    changes.replace(tree, sums)
    return Tree(followed, weights) if sums else tree
