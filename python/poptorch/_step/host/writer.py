"""Puts stand-ins in the followed places for one capture, and writes the script of what it did."""

import operator
import sys
from typing import Any

import numpy as np
import torch

from poptorch._step.host import changes, generators, trees
from poptorch._step.host.changes import Change
from poptorch._step.host.draws import Draws
from poptorch._step.host.journal import Journal
from poptorch._step.host.logs import Log
from poptorch._step.host.numbers import HostArray, HostNumbers, formula_of, is_stand_in
from poptorch._step.host.script import Condition, Kept, Script, Template, current_tree
from poptorch._step.host.trees import Entries, Followed, Path, Weights
from poptorch._step.places import Place
from poptorch._step.reads import Reads
from tremula.core.values import Value
from tremula.errors import is_users
from tremula.torch import structures
from tremula.torch.capture.tracer import Tracer
from tremula.torch.dtypes import real_form
from tremula.torch.effects.formulas import FormulaBuilder, Number, in_order
from tremula.torch.fallback import TensorSpec
from tremula.torch.private import FakeTensor


def _nodes_behind(numbers: list[Number]) -> list[int]:
    seen: set[Number] = set()
    for root in numbers:
        for number in in_order(root, seen.__contains__):
            seen.add(number)
    return sorted(x.node for x in seen if x.node is not None)


class ScriptWriter:
    def __init__(self, followed: Followed, weights: Weights, tracer: Tracer, reads: Reads) -> None:
        self._followed, self._tracer, self._reads = followed, tracer, reads
        self.numbers = HostNumbers(tracer, reads.pause)
        self.draws = Draws(self.numbers, reads.pause)
        self.journal = Journal()  # which takes the stand-ins away
        self._tree = current_tree(followed, weights, self.journal)
        self.script = Script(followed, weights, self._tree.form)
        self.results: list[torch.Tensor] = []  # the script's kept tensors
        self.carried: list[tuple[str, Value]] = []  # each variable's value for the next micro-batch
        self._formulas = FormulaBuilder(lambda leaf: operator.itemgetter(leaf.node))
        self._first_values: dict[int, tuple[str, Value]] = {}  # of the variables, by node
        self._logs: dict[int, Log] = {}
        self._given: list[Any] = []
        self._contents: dict[int, Entries] = {}

    def put_stand_ins(self, follows_draws: bool) -> None:
        tree, values = self._tree, dict[int, Any]()
        for number, node in enumerate(tree.nodes):
            first = tree.first.get(id(node.value), number)
            stand_in = values.get(first) if first < number else self._stand_in(number)
            is_drawn_from = follows_draws and self._followed.draws_from(node.value)
            if is_drawn_from and not generators.is_pytorchs(node.value):
                stand_in = self.draws.stand_in(node.value)
            if stand_in is not None:
                values[number] = stand_in
        self.journal.replace(tree, values)
        self._given = [values.get(number, node.value) for number, node in enumerate(tree.nodes)]
        for number, node in enumerate(tree.nodes):
            if isinstance(node.parent, Place):
                self.journal.set(node.parent, self._given[number])  # for `undo`
            if tree.first.get(id(node.value)) == number and trees.base_of(node.value):
                self.journal.note_contents(node.value)
                self._contents[number] = trees.entries(node.value) or []

    def _stand_in(self, number: int) -> Any:
        value, path, _ = node = self._tree.nodes[number]
        if type(value) in trees.NUMBERS:
            return self.numbers.source(value, number, is_optimizers=False)
        if self._tree.is_changing_array(node):
            self.script.arrays.append(number)
            return HostArray(self.numbers, Number(value.copy(), node=number))
        if self._tree.is_log(node):
            self._logs[number] = Log(value, self._is_in_forward)
            return self._logs[number].stand_in
        if self._tree.is_plain_tensor(value) and value.numel() and path in self._followed.tensors:
            place = list(self._followed.places).index(path[0])
            name = f"python/{place}{list(path[1:])} {value.dtype}{list(value.shape)}"
            first = self._tracer.graph.read(name, *real_form(value.dtype, value.shape))
            fake = self._tracer.blank_like(value)
            self._tracer.storages.write(fake, first)
            self.script.variables[name] = number
            self._first_values[number] = name, self._tracer.value_of(fake)
            return fake
        return None

    def _is_in_forward(self) -> bool:
        return not self._reads.pause.depth and is_users(sys._getframe(2))

    def note_needs(self, used: set[int], carries: bool) -> None:
        """Adds to what is followed, if this capture lacked a stand-in that it needed."""
        followed, nodes = self._followed, self._tree.nodes
        followed.read_logs |= {nodes[k].path for k, log in self._logs.items() if log.is_read}
        present, inputs = dict(self._present()), self.numbers.inputs_by_number
        positions = {id(x): path for path, x in reversed(present.items())}
        for number, (value, path, _) in enumerate(nodes):
            has_moved = positions.get(id(value), path) != path
            is_needed = self._tree.is_plain_tensor(value) and (id(value) in used or has_moved)
            if is_needed or (type(value) is np.ndarray and id(value) in used):
                followed.tensors.add(path)
            now: Any = present.get(path)
            is_sum = trees.is_dense(now) and (not now.dim() or self._is_added_to(path))
            is_used = is_stand_in(x := self._given[number]) and formula_of(x) in inputs
            if carries and is_sum and is_used:
                followed.sums[path] = TensorSpec.of(now)
        for number, before in self._contents.items():
            edit = changes.Edit(nodes[number].path, nodes[number].value, before)
            if len(edit.container) > len(before) and edit.is_append():
                followed.logs.add(edit.path)

    def _is_added_to(self, path: Path) -> bool:
        return self._reads.is_added_to(self._followed.places[path[0]])

    def _present(self) -> list[tuple[Path, Any]]:
        places = self._followed.places.items()
        return [(path, x) for key, at in places for path, x, _ in changes.walk((key,), at.get())]

    def finish(self, stored: list[Change], returned: Any) -> None:
        """`stored` are the places that are assigned before any read."""
        script, numbers, slot_of = self.script, self.numbers, self._formulas.slot_of
        for number in (*numbers.calls, *numbers.derived.values()):
            slot_of(number)
        script.formulas = self._formulas.formulas
        script.conditions = [
            Condition(slot_of(x), x.value, numbers.lines[x]) for x in numbers.pinned
        ]
        typed = (*numbers.calls, *numbers.derived.values())
        script.types = [(slot_of(x), type(x.value)) for x in typed if not x.is_mixed]
        script.tested = _nodes_behind(numbers.pinned)
        script.inputs = [(slot_of(x), dtype) for x, (_, dtype) in numbers.inputs_by_number.items()]
        leaves = structures.named_leaves(returned, "", is_stand_in)
        script.returned = {id(x): slot_of(formula_of(x)) for _, x in leaves}
        self._add_writes()
        self._add_variables()
        has_effects = script.assignments or script.refills or script.appends or script.overwritten
        script.is_steady = not (has_effects or self._followed.generators or script.arrays)
        for change in stored:
            script.assignments.append((change.place, self._template(change.last, None)))

    def _add_writes(self) -> None:
        script = self.script
        for number, (value, path, parent) in enumerate(self._tree.nodes):
            if isinstance(parent, Place) and parent.get() is not self._given[number]:
                script.assignments.append((parent, self._template(parent.get(), path)))
            if number in self._logs and (added := self._logs[number].added):
                script.appends.append((number, self._template(added, None, is_logged=True)))
            if number in self._contents:
                now = trees.entries(value) or []
                if not trees.are_identical(now, self._contents[number]):
                    script.refills.append((number, self._of_entries(now, path, False)))

    def _add_variables(self) -> None:
        present = dict(self._present())
        for number, (name, first) in self._first_values.items():
            given = self._given[number]
            now: Any = present.get(self._tree.nodes[number].path)
            if self._tracer.value_of(given) is not first:
                self.script.overwritten.append((number, self._keep(given, False)))
            is_alike = trees.is_dense(now) and TensorSpec.of(now) == TensorSpec.of(given)
            if is_alike and (value := self._tracer.value_of(now)) is not first:
                self.carried.append((name, value))
            self.script.changes_tensors |= not is_alike or bool(self.carried)

    def _keep(self, tensor: torch.Tensor, is_logged: bool) -> int:
        kept = self.script.kept
        number = next((k for k, x in enumerate(self.results) if x is tensor), len(kept))
        if number == len(kept):
            self.results.append(tensor)
            kept.append(Kept(TensorSpec.of(tensor), is_logged))
        kept[number] = Kept(kept[number].spec, is_logged or kept[number].is_logged)
        return number

    def _of_entries(self, items: Entries, path: Path | None, is_logged: bool) -> Template:
        parts = [(key, self._template(x, path and (*path, key), is_logged)) for key, x in items]
        return lambda step: [(key, part(step)) for key, part in parts]

    def _old_node(self, value: Any, path: Path | None) -> int | None:
        """Elsewhere, a tensor may be an earlier micro-batch's, which has no data."""
        numbers = [k for k, x in enumerate(self._given) if x is value]
        in_place = [k for k in numbers if self._tree.nodes[k].path == path]
        has_fakes = any(type(x) is FakeTensor for _, x, _ in changes.walk((None,), value))
        return next(iter(in_place if has_fakes else numbers), None)

    def _template(self, value: Any, path: Path | None, is_logged: bool = False) -> Template:
        if is_stand_in(value):
            slot = self._formulas.slot_of(formula_of(value))
            return lambda step: step.values[slot]
        if type(value) in trees.PLAIN:
            return lambda _: value
        if (node := self._old_node(value, path)) is not None:
            return lambda step: step.nodes[node]
        is_older = self._reads.has_reached(value) or id(value) in self.script.weights
        if is_older and type(value) is not FakeTensor and id(value) not in map(id, self._given):
            return lambda _: value
        if trees.is_dense(value):
            return self._of_tensor(value, is_logged)
        if trees.can_make(value):
            items = trees.entries(value) or []
            parts = self._of_entries(items, path, is_logged)
            model = trees.container_like(value, [(key, None) for key, _ in items])
            return lambda step: trees.container_like(model, parts(step))
        tensors = [self._template(x, None, is_logged) for x in structures.tensors_of(value)]
        if not tensors:
            return lambda _: value
        return lambda step: structures.rebuild(value, (x(step) for x in tensors))

    def _of_tensor(self, tensor: torch.Tensor, is_logged: bool) -> Template:
        shape, dtype = tensor.shape, tensor.dtype
        if not tensor.numel():
            return lambda _: torch.empty(shape, dtype=dtype, device="cpu")
        number = self._keep(tensor, is_logged)
        return lambda step: step.tensors[number]
