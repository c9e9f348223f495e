"""Turns the graph of a recorded call's outliving tensors into plain data."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from tremula.torch import private
from tremula.torch.compile.autograd import pure
from tremula.torch.compile.autograd.calls import Calls
from tremula.torch.compile.autograd.graph import (
    SPENT,
    FunctionCall,
    Graph,
    Input,
    Link,
    Output,
    Placeholder,
    Restride,
    Saved,
    Slot,
    Stretch,
    dense_layout,
    map_slots,
    slots_in,
)
from tremula.torch.compile.autograd.makers import Makers
from tremula.torch.compile.autograd.nodes import Edge, edge_of, leaf_of, refusal
from tremula.torch.compile.autograd.outliving import Outliving
from tremula.torch.compile.autograd.stretches import Part, cut
from tremula.torch.compile.autograd.trial import Recorded, Trial, Trials
from tremula.torch.reads.tensors import HeldTensors
from tremula.torch.tape.entries import Operation, View, made_by
from tremula.torch.tape.recorder import Recorder
from tremula.torch.tape.regions import Regions


class Summary:
    def __init__(
        self,
        outliving: Outliving,
        tensors: HeldTensors,
        recorder: Recorder,
        calls: Calls,
        is_unreached: Callable[[torch.Tensor], bool],
    ) -> None:
        self._outliving, self._tensors = outliving, tensors
        self._recorder, self._calls, self._is_unreached = recorder, calls, is_unreached
        self._new, self._nodes = outliving.new, outliving.nodes
        self._places = {id(x): k for k, x in enumerate(self._new)}
        self._numbers: dict[Any, int] = {}  # of the edges
        self._held: dict[int, int] = {}
        self._new_ends: dict[int, int] = {}
        self._placeholders: list[Placeholder] = []
        self._switched_on: list[int] = []
        self._makers = Makers(outliving, calls, recorder)
        failures = {k: outliving.failures.get(node) for k, (node, _) in outliving.edges.items()}
        self._failures = {k: text for k, text in failures.items() if text}
        self._results = {
            k: self._number(edge) for k, edge in outliving.edges.items() if k not in self._failures
        }
        self._plain_views = self._find_plain_views() if torch.is_grad_enabled() else []

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to say, but that the call's own backward pass used it all."""
        return not self._results and set(self._failures.values()) <= {SPENT}

    def _number(self, edge: Any) -> int:
        return self._numbers.setdefault(edge, len(self._numbers))

    def _find_plain_views(self) -> list[Link]:
        """Those that need no gradient yet. A later write to one may give its base a history."""
        links = []
        for place, tensor in enumerate(self._new):
            base = private.view_base(tensor)
            if base is None or tensor.requires_grad or not tensor.is_floating_point():
                continue
            held = self._tensors.get(base)
            if base.dtype != tensor.dtype or not (held or id(base) in self._places):
                continue
            slot, source = self._calls.slot(base), self._number(id(base))
            if held and held.view != slot.view:
                continue
            if held:
                self._held[source] = held.node
            else:
                self._new_ends[source] = self._places[id(base)]
            self._results[place] = self._number(id(tensor))
            offset = int(tensor.storage_offset()) - slot.view.offset
            view = Restride(slot, tuple(tensor.shape), tensor.stride(), offset)
            links.append(Link(view, (source,), (self._results[place],)))
        return links

    def graph(self, trial: Trial, regions: Callable[[], Regions]) -> Graph:
        """Whatever can be refused without running a user's Python is refused before the trials."""
        outliving = self._outliving
        self._describe_ends()
        self._makers.find(trial)
        parts = cut(self._nodes, dict.fromkeys(outliving.edges.values()), outliving.views)
        origins = {node: made.origin for node in self._nodes if (made := self._calls.of(node))}
        trials = Trials(self._recorder, trial, self._makers.by_node, origins)
        recorded = {
            part: trials.record(part, list(map(self._layout, part.outputs)), self._recomputes(part))
            for part in parts
            if outliving.views.isdisjoint(part.nodes)
        }
        steps: list[Stretch | Link] = [
            self._stretch(part, recorded[part], regions())
            if part in recorded
            else self._link(next(iter(part.nodes)), regions())
            for part in parts
        ]
        return Graph(
            held=tuple(self._held.items()),
            new_ends=tuple(self._new_ends.items()),
            placeholders=tuple(self._placeholders),
            steps=(*steps, *self._plain_views),
            results=tuple(self._results.items()),
            failures=tuple(self._failures.items()),
            switched_on=tuple(self._switched_on),
            under_autocast=torch.is_autocast_enabled("cpu"),
        )

    def _layout(self, edge: Edge) -> View:
        """Of its gradient."""
        slot = self._makers.slots.get(edge)
        return dense_layout(*private.gradient_forms(edge[0])[edge[1]], slot.view if slot else None)

    def _describe_ends(self) -> None:
        outliving = self._outliving
        by_edge = {edge_of(h.tensor): h for h in self._tensors if h.tensor.grad_fn}
        failing = {outliving.edges[k]: k for k in self._failures}
        edges = [x for k, x in outliving.edges.items() if k in self._results]
        edges += [edge for following in self._nodes.values() for edge in following]
        for edge in dict.fromkeys(x for x in edges if x[0] not in self._nodes or x in by_edge):
            number, leaf = self._number(edge), leaf_of(edge[0])
            held = by_edge.get(edge) or self._tensors.get(leaf)
            if held and (held.requires_grad or held.tensor.requires_grad):
                self._held[number], self._makers.slots[edge] = held.node, Slot(held.view)
                self._switched_on += [] if held.requires_grad else [held.node]
            elif edge in failing:
                self._new_ends[number] = failing[edge]
            elif leaf is not None and id(leaf) in self._places:
                self._new_ends[number] = self._places[id(leaf)]
                self._makers.slots[edge] = self._calls.slot(leaf)
            elif edge[0] in outliving.failures or (
                leaf is not None and not self._is_unreached(leaf)
            ):
                failure = outliving.failures.get(edge[0])
                self._placeholders.append(Placeholder(number, self._layout(edge), failure))
            else:
                raise refusal("Its result's gradient goes to a tensor that cannot be followed.")

    def _recomputes(self, part: Part) -> bool:
        saved = (x for node in part.nodes for x in self._outliving.saved[node])
        return not all(isinstance(x, torch.Tensor) for x in saved)

    def _link(self, node: Node, regions: Regions) -> Link:
        def resolved(slot: Slot) -> Slot:
            view = regions.resolve(slot.view)
            return slot if view is slot.view else dataclasses.replace(slot, view=view)

        outputs = [(node, k) for k in range(len(private.gradient_forms(node)))]
        return Link(
            map_slots(resolved, self._makers.by_node[node]),
            tuple(map(self._number, self._nodes[node])),
            tuple(map(self._number, outputs)),
        )

    def _stretch(self, part: Part, recorded: Recorded, regions: Regions) -> Stretch:
        saved = self._outliving.saved
        holding = [x for x in part.nodes if saved[x] or private.hides_what_it_saves(x)]
        bits = {node: 1 << k for k, node in enumerate(holding)}
        makers = [self._makers.by_node[node] for node in part.nodes]
        recomputed = regions.tape(self._calls.recomputed if self._recomputes(part) else []).entries
        return Stretch(
            inputs=self._inputs(part, recorded, bits, regions),
            outputs=tuple(self._output(*x, regions) for x in zip(part.outputs, recorded.seeds)),
            tape=regions.tape(recorded.entries),
            saved=self._saved(part, recorded, bits, regions),
            links=tuple(self._link(node, regions) for node in reversed(part.nodes)),
            recomputed=tuple(x for x in recomputed if isinstance(x, Operation)),
            bindings=tuple(x for node in part.nodes for x in self._makers.bindings.get(node, ())),
            is_linear=all(pure.is_ours(x.function) for x in makers if isinstance(x, FunctionCall)),
        )

    def _saved(
        self, part: Part, recorded: Recorded, bits: dict[Node, int], regions: Regions
    ) -> tuple[Saved, ...]:
        """`bits` has one for each node that saves tensors."""
        saved: dict[View, int] = collections.defaultdict(int)
        for node in part.nodes:
            for view in self._makers.saved_views(node):
                saved[view] |= bits[node]
            if isinstance(maker := self._makers.by_node[node], FunctionCall):
                for slot in slots_in(maker.attributes):
                    saved[slot.view] |= 0  # autograd does not watch these for writes
        known = {x.buffer for x in (*saved, *recorded.seeds)}
        known |= {x.buffer for entry in recorded.entries for x in made_by(entry)}
        used = [x for entry in recorded.entries for x in entry.operands]
        for view in (*used, *filter(None, recorded.gradients)):
            if view.buffer not in known:  # a checkpoint or an extension keeps it out of sight
                saved[view] = (1 << len(bits)) - 1
        return tuple(Saved(regions.resolve(x), k) for x, k in saved.items() if not x.is_empty)

    def _inputs(
        self, part: Part, recorded: Recorded, bits: dict[Node, int], regions: Regions
    ) -> tuple[Input, ...]:
        outputs: dict[Any, int] = collections.defaultdict(int)  # by node, and by input
        holders: dict[Any, int] = collections.defaultdict(int)
        for k, (node, _) in enumerate(part.outputs):
            outputs[node] |= 1 << k
        for node, edges in part.nodes.items():
            for target in (x if x in part.inputs else x[0] for x in edges):
                outputs[target] |= outputs[node]
                holders[target] |= holders[node] | bits.get(node, 0)

        unseen = {x.edge for x in self._placeholders}
        inputs = []
        for edge, gradient in zip(part.inputs, recorded.gradients):
            number = self._number(edge)
            gradient = regions.resolve(gradient) if gradient and number not in unseen else None
            inputs.append(Input(number, gradient, self._layout(edge), outputs[edge], holders[edge]))
        return tuple(inputs)

    def _output(self, edge: Edge, seed: View, regions: Regions) -> Output:
        outliving = self._outliving
        is_result = edge in outliving.edges.values()
        if not is_result and not any(edge in self._nodes[node] for node in outliving.views):
            return Output(self._number(edge), None, seed, False, False)
        slot = self._makers.slots[edge]
        if slot.is_conj or slot.is_neg:
            raise refusal("It returns a view of a conjugated tensor.")
        saved = (x for x in outliving.saved[edge[0]] if torch.is_tensor(x) and x.grad_fn)
        is_saved = any(edge_of(x) == edge for x in saved)
        view = regions.resolve(slot.view)
        return Output(self._number(edge), view, seed, edge in outliving.read_only, is_saved)
