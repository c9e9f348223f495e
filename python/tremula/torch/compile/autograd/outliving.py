"""Finds the part of autograd's graph that a later backward pass can still use."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from tremula.torch import private
from tremula.torch.compile.autograd.calls import Calls
from tremula.torch.compile.autograd.graph import SPENT
from tremula.torch.compile.autograd.nodes import Edge, edge_of, refusal, walk
from tremula.torch.tape.entries import operator_named


class Outliving:
    def __init__(
        self,
        new: Sequence[torch.Tensor],
        calls: Calls,
        is_end: Callable[[Edge], bool],
        spent: Collection[Node],
    ) -> None:
        """The `spent` nodes have run in a backward pass of the call's own."""
        self.new, self._calls = new, calls
        self.edges = {k: edge_of(x) for k, x in enumerate(new) if x.grad_fn}
        self.saved: dict[Node, list[Any]] = {}  # tensors, or the hooks that unpack them
        self.failures: dict[Node, str] = {}  # what a backward pass from there would raise
        for node, edges in reversed(walk(self.edges.values(), is_end).items()):
            if failure := self._failure(node, edges, node in spent):
                self.failures[node] = failure
        self.nodes = walk(self.edges.values(), lambda x: is_end(x) or x[0] in self.failures)
        self.views: set[Node] = set()  # those that each call makes with PyTorch's view operators
        self.read_only: set[Edge] = set()
        self._find_views()

    @property
    def is_spent(self) -> bool:
        """Whether the call's own backward passes have used all of it."""
        return all(self.failures.get(node) == SPENT for node, _ in self.edges.values())

    def _failure(self, node: Node, edges: list[Edge], is_spent: bool) -> str | None:
        later = [self.failures.get(following) for following, _ in edges]
        if any(later) and (is_spent or all(later)):
            return next(filter(None, later))
        if is_spent and private.hides_what_it_saves(node):
            return SPENT
        if self._calls.recomputed and not (is_spent or private.SHOWS_UNPACK_HOOKS):
            raise refusal("Its result's backward pass may run a checkpoint or saved-tensor hooks.")
        try:
            self.saved[node] = private.saved_by(node)
        except RuntimeError as error:
            return SPENT if "a second time" in str(error) else str(error)
        return None

    def _is_view(self, node: Node) -> bool:
        if node not in self.nodes or isinstance(node, private.PythonNode):
            return False
        if made := self._calls.of(node):
            return operator_named(made.call.name).is_view
        return private.strided_geometry(node) is not None

    def _find_views(self) -> None:
        """A view must be a real one if a write to it can show in another tensor, or must raise."""
        chains: dict[Edge, list[list[Node]]] = collections.defaultdict(list)  # by their bases
        for place, edge in self.edges.items():
            chain = []
            is_view = private.view_base(self.new[place]) is not None
            while is_view and self._is_view(edge[0]):
                chain.append(edge[0])
                (edge,) = self.nodes[edge[0]]
            if is_view and isinstance(edge[0], private.PythonNode) and not chain:
                self.read_only.add(edge)
            chains[edge].append(chain)
        for (base, _), group in chains.items():
            nodes = [node for chain in group for node in chain]
            makes_several = any(self._makes_several(node) for node in nodes)
            if len(group) > 1 or base not in self.nodes or makes_several:
                self.views.update(nodes)

    def _makes_several(self, node: Node) -> bool:
        made = self._calls.of(node)
        return made is not None and type(made.call.result) is tuple
