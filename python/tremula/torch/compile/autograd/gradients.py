"""Follows autograd through a recorded call."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import Node

from tremula.torch import private
from tremula.torch.compile.autograd.calls import Calls
from tremula.torch.compile.autograd.graph import Graph
from tremula.torch.compile.autograd.nodes import Edge, edge_of, leaf_of
from tremula.torch.compile.autograd.outliving import Outliving
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.tensors import HeldTensors
from tremula.torch.tape.recorder import Recorder
from tremula.torch.tape.regions import Regions

if TYPE_CHECKING:
    from tremula.torch.compile.autograd.trial import Trial

OLDER_GRAPH = "Its backward pass goes on into a graph from before the call."


class Gradients:
    def __init__(self, tensors: HeldTensors, recorder: Recorder) -> None:
        self._tensors, self._recorder = tensors, recorder
        self._calls = Calls(recorder)
        self._first = private.next_node_number()
        self.added_hooks = False  # to tensors or nodes that the call made
        self._spent: set[Node] = set()  # they have run, and let go of what they had saved

    def _held_edges(self) -> set[Edge]:
        return {edge_of(held.tensor) for held in self._tensors if held.tensor.grad_fn}

    def _is_end(self, held: set[Edge], edge: Edge) -> bool:
        is_leaf = leaf_of(edge[0]) is not None
        return is_leaf or edge in held or private.node_number(edge[0]) < self._first

    def _is_unreached(self, leaf: torch.Tensor) -> bool:
        if self._tensors.get(leaf) or not isinstance(leaf, torch.nn.Parameter):
            return False
        return self._recorder.view_of(leaf).buffer.is_old

    def before_backward(self, roots: Sequence[Any]) -> set[Node]:
        """Of the call's own. Gives the nodes that lie between the roots and the leaves."""
        self._tensors.before_backward()
        held, nodes = self._held_edges(), set[Node]()
        pending = [edge_of(x) for x in roots if not isinstance(x, torch.Tensor) or x.grad_fn]
        while pending:
            node, _ = edge = pending.pop()
            if node is None or (node in nodes and edge not in held):
                continue
            if not self._is_end(held, edge):
                nodes.add(node)
                pending += node.next_functions  # type: ignore[arg-type]
            elif (leaf := leaf_of(node)) is None or self._is_unreached(leaf):
                way_out = "Detach that tensor, or compute it inside the function."
                raise Refusal(Kind.AUTOGRAD, OLDER_GRAPH, way_out)
        return nodes

    def spend(self, nodes: set[Node]) -> None:
        """They have all run."""
        self._spent |= nodes

    def spend_as_they_run(self, nodes: set[Node]) -> list[Any]:
        """Gives the handles of hooks to remove afterwards."""
        return [node.register_hook(lambda *_, node=node: self._spent.add(node)) for node in nodes]

    def backward_of(
        self,
        new: Sequence[torch.Tensor],
        result: Any,
        trial: "Trial",
        regions: Callable[[], Regions],
    ) -> Graph | None:
        """Of the `new` tensors, which outlive the call. Ask for the `regions` last."""
        self._calls.finish()
        is_end = functools.partial(self._is_end, self._held_edges())
        outliving = Outliving(new, self._calls, is_end, self._spent)
        leaves = [leaf_of(x[0]) for edges in outliving.nodes.values() for x in edges]
        if (self.added_hooks and outliving.nodes) or any(map(self._has_new_hooks, (*new, *leaves))):
            raise Refusal(
                Kind.AUTOGRAD,
                "Its result's backward pass has hooks.",
                "Add them after the call, or call backward() inside the function.",
            )
        if outliving.is_spent and all(private.view_base(x) is None for x in new):
            return None
        from tremula.torch.compile.autograd.summary import Summary  # a whole step does without it

        summary = Summary(outliving, self._tensors, self._recorder, self._calls, self._is_unreached)
        return None if summary.is_empty else summary.graph(trial, regions)

    def _has_new_hooks(self, leaf: torch.Tensor | None) -> bool:
        if leaf is None or not leaf.is_leaf or self._tensors.get(leaf):
            return False
        return any(getattr(leaf, name) for name in private.TENSOR_HOOKS)
