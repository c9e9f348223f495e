"""Says for each node of a recorded call how to make another like it."""

from typing import Any

import torch
from torch.autograd.graph import Node

from tremula.torch import private
from tremula.torch.compile.autograd import pure
from tremula.torch.compile.autograd.calls import Calls, without_flags
from tremula.torch.compile.autograd.functions import CustomNode
from tremula.torch.compile.autograd.graph import (
    Binding,
    Maker,
    OperatorCall,
    Restride,
    Slot,
    map_slots,
    slots_in,
)
from tremula.torch.compile.autograd.nodes import refusal
from tremula.torch.compile.autograd.outliving import Outliving
from tremula.torch.compile.autograd.trial import Trial
from tremula.torch.tape.entries import View
from tremula.torch.tape.recorder import Recorder


def _differentiable_operands(call: OperatorCall) -> list[Slot]:
    return [slot for slot in slots_in((call.args, call.kwargs)) if slot.requires_grad]


def _is_strided_view(view: Slot, base: Slot) -> bool:
    has_flags = any(x.is_conj or x.is_neg for x in (view, base))
    return not has_flags and view.view.dtype in (base.view.dtype, base.view.as_real.dtype)


def _number_as_tensor(number: Any, trial: Trial) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else None
    with trial():
        return torch.tensor(number, dtype=dtype)


class Makers:
    def __init__(self, outliving: Outliving, calls: Calls, recorder: Recorder) -> None:
        self._outliving, self._calls, self._recorder = outliving, calls, recorder
        self.by_node: dict[Node, Maker] = {}
        self.bindings: dict[Node, list[Binding]] = {}
        # Where the values of an edge's tensor are, if that is known.
        self.slots = {edge: calls.slot(outliving.new[k]) for k, edge in outliving.edges.items()}

    def find(self, trial: Trial) -> None:
        """Raises Refusal for a node that cannot be made again, or that runs a user's Python."""
        for node in reversed(self._outliving.nodes):
            self.by_node[node] = self._maker(node, trial)

    def _maker(self, node: Node, trial: Trial) -> Maker:
        edges = self._outliving.nodes[node]
        hooks = [x for x in self._outliving.saved[node] if not isinstance(x, torch.Tensor)]
        if not all(map(pure.is_marked, hooks)):
            raise refusal("Its result's backward pass runs a checkpoint or saved-tensor hooks.")
        if isinstance(node, private.PythonNode):
            custom = CustomNode(node, self._calls.slot, lambda x: _number_as_tensor(x, trial))
            self.bindings[node] = custom.bindings
            return custom.call
        made, geometry = self._calls.of(node), private.strided_geometry(node)
        if made and (call := self._as_autograd_saw(made.call, node)):
            operands = _differentiable_operands(call)
            results = [call.base or call.args[0]] if call.result is None else slots_in(call.result)
            if len(results) == 1:
                self.slots.setdefault((node, 0), results[0])
            if call.base and call.base.requires_grad:
                operands[0] = call.base
            for edge, slot in zip(edges, operands):
                self.slots.setdefault(edge, slot)
            if call.name == "aten.as_strided.default":
                geometry = results[0].view.shape, results[0].view.strides, results[0].view.offset
            elif call.base is None or _is_strided_view(call.args[0], call.base):
                return call
        if geometry and (base := self.slots.get(edges[0])):
            return Restride(base, *geometry[:2], geometry[2] - base.view.offset)
        raise refusal(f"Its result's backward pass has a node of unknown making, {node.name()}.")

    def _as_autograd_saw(self, call: OperatorCall, node: Node) -> OperatorCall | None:
        """None, unless the call accounts for each of the node's edges and saved tensors."""
        saved, count = (
            {view.buffer for view in self.saved_views(node)},
            len(self._outliving.nodes[node]),
        )
        lacks_edges = len(_differentiable_operands(call)) < count

        def before_copying(slot: Slot) -> Slot:
            original = None if slot.requires_grad else self._calls.conjugated.get(slot.view)
            if original and (
                lacks_edges if original.requires_grad else original.view.buffer in saved
            ):
                return original
            return slot

        if self._calls.conjugated:
            call = call._replace(args=map_slots(before_copying, call.args))
        is_whole = saved <= {slot.view.buffer for slot in slots_in(call)}
        return call if is_whole and len(_differentiable_operands(call)) == count else None

    def saved_views(self, node: Node) -> list[View]:
        """A Python number that the node saved as a tensor is part of its call already."""
        saved = [without_flags(x) for x in self._outliving.saved[node] if torch.is_tensor(x)]
        return [self._recorder.view_of(x) for x in saved if self._recorder.knows(x)]
