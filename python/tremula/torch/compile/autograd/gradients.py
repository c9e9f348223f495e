"""Follows autograd through a recorded call, and records the backward pass of its results."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from tremula.torch import private
from tremula.torch.effects.templates import tensors_within
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.tensors import HeldTensor, HeldTensors
from tremula.torch.tape.entries import Entry, Operation, Owner, Scan, Tape, View
from tremula.torch.tape.recorder import Recorder
from tremula.torch.tape.regions import Regions

Edge = tuple[Node, int]
Trial = Callable[[], contextlib.AbstractContextManager[None]]  # records what runs inside it
_CALL_BACKWARD_INSIDE = "Call backward() inside the function, or detach the result."


def edge_of(root: torch.Tensor | GradientEdge) -> Edge:
    edge = get_gradient_edge(root) if isinstance(root, torch.Tensor) else root
    return edge.node, edge.output_nr


def walk(
    starts: Iterable[Edge], ends: Collection[Edge], first: int = 0
) -> tuple[set[Node], set[Edge]]:
    """The nodes from number `first` on that gradients pass, and the edges at which they leave."""
    nodes: set[Node] = set()
    exits: set[Edge] = set()
    pending = list(starts)
    while pending:
        node, _ = edge = pending.pop()
        if edge in ends or hasattr(node, "variable") or private.node_number(node) < first:
            exits.add(edge)
        elif node not in nodes:
            nodes.add(node)
            pending += [(n, k) for n, k in node.next_functions if n is not None]
    return nodes, exits


def depend_on_each_other(sources: Sequence[torch.Tensor]) -> bool:
    """Then `autograd.grad` would count one's gradient into the other's."""
    edges = {edge_of(x) for x in sources}
    upstream = [(n, k) for node, _ in edges for n, k in node.next_functions if n is not None]
    return not edges.isdisjoint(walk(upstream, edges)[1])


@contextlib.contextmanager
def without_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """They run once, when the gradient reaches the tensors from outside."""
    registries = [hooks for x in tensors if (hooks := getattr(x, private.TENSOR_HOOKS[0]))]
    saved = [dict(hooks) for hooks in registries]
    for hooks in registries:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, contents in zip(registries, saved):
            hooks.update(contents)


class BackwardTape(NamedTuple):
    tape: Tape
    differentiable: list[int]  # the results' places among the new tensors
    in_result: list[int | None]  # and theirs in `tensors_within`
    seeds: list[View]  # the gradient of each of them
    sources: list[Owner]
    gradients: list[View | None]  # of each source


class Gradients:
    def __init__(self, tensors: HeldTensors, recorder: Recorder) -> None:
        self._tensors, self._recorder = tensors, recorder
        self._first = private.next_node_number()
        self.added_hooks = False  # to tensors or nodes that the call made
        self._spent: set[Node] = set()  # they have run, and let go of what they had saved

    def _held_edges(self) -> dict[Edge, HeldTensor]:
        return {edge_of(h.tensor): h for h in self._tensors if h.tensor.requires_grad}

    def _is_new_leaf(self, node: Node) -> bool:
        leaf = getattr(node, "variable", None)
        return leaf is not None and self._tensors.get(leaf) is None and not self._is_unreached(leaf)

    def _is_unreached(self, leaf: torch.Tensor) -> bool:
        return isinstance(leaf, torch.nn.Parameter) and self._recorder.view_of(leaf).buffer.is_old

    def before_backward(self, roots: Sequence[Any], keeps_graph: bool) -> list[Any]:
        """Of the call's own. Gives the handles of hooks to remove afterwards."""
        self._tensors.before_backward()
        held = {edge_of(h.tensor) for h in self._tensors if h.grad_fn}
        roots = [x for x in roots if not isinstance(x, torch.Tensor) or x.grad_fn]
        nodes, exits = walk(map(edge_of, roots), held, self._first)
        leaves = [getattr(node, "variable", None) for node, _ in exits]
        if any(x is None or (not self._tensors.get(x) and self._is_unreached(x)) for x in leaves):
            raise Refusal(
                Kind.AUTOGRAD,
                "Its backward pass goes on into a graph from before the call. Detach that tensor, "
                "or compute it inside the function.",
            )
        if keeps_graph:
            return []
        return [node.register_hook(lambda *_, node=node: self._spent.add(node)) for node in nodes]

    def _differentiable(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Those whose graph no backward pass has used up."""
        held = self._held_edges()
        return [
            x for x in results if self._spent.isdisjoint(walk([edge_of(x)], held, self._first)[0])
        ]

    def _sources(
        self, results: Sequence[torch.Tensor], new_leaves: Sequence[torch.Tensor]
    ) -> list[HeldTensor]:
        """`new_leaves` are those that the call gives away."""
        held = self._held_edges()
        exits = walk(map(edge_of, results), held, self._first)[1]
        others = [node for node, _ in exits - held.keys()]
        if not all(map(self._is_new_leaf, others)) or any(edge_of(x) in exits for x in new_leaves):
            raise Refusal(
                Kind.AUTOGRAD,
                "Its result's gradient goes to a tensor that cannot be followed. "
                + _CALL_BACKWARD_INSIDE,
            )
        sources = [h for edge, h in held.items() if edge in exits]
        if depend_on_each_other([h.tensor for h in sources]):
            raise Refusal(
                Kind.AUTOGRAD,
                f"An argument was computed from a weight that it uses too. {_CALL_BACKWARD_INSIDE}",
            )
        return sources

    def backward_of(
        self, new: Sequence[torch.Tensor], result: Any, trial: Trial, regions: Callable[[], Regions]
    ) -> BackwardTape | None:
        """Of the `new` tensors, which outlive the call. Ask for the `regions` last."""
        if not any(x.grad_fn for x in new):
            return None
        results = self._differentiable([x for x in new if x.grad_fn])
        sources = self._sources(results, [x for x in new if x.requires_grad and x.is_leaf])
        if not sources:
            return None
        if self.added_hooks:
            cause = "Its result's backward pass has hooks."
            raise Refusal(Kind.AUTOGRAD, cause, _CALL_BACKWARD_INSIDE)
        try:
            entries, seeds, gradients = self._record(results, sources, trial)
        except Refusal:
            raise
        except RuntimeError as error:
            cause = f"Its result has no backward pass ({str(error).partition(':')[0]})."
            raise Refusal(Kind.AUTOGRAD, cause, "Detach the result.") from None
        places = {id(x): k for k, x in enumerate(tensors_within(result))}
        resolve = regions().resolve
        return BackwardTape(
            regions().tape(entries),
            [k for k, x in enumerate(new) if any(x is y for y in results)],
            [places.get(id(x)) for x in results],
            seeds,
            [Owner(held.node, resolve(held.view)) for held in sources],
            [view and resolve(view) for view in gradients],
        )

    def _record(
        self, results: Sequence[torch.Tensor], sources: list[HeldTensor], trial: Trial
    ) -> tuple[list[Entry], list[View], list[View | None]]:
        """Runs their backward pass once, and leaves the graph whole."""
        seeds = [torch.ones(x.shape, dtype=x.dtype) for x in results]
        tensors = [held.tensor for held in sources]
        recorder = self._recorder
        with (
            recorder.trial() as entries,
            without_hooks(tensors),
            torch.autocast("cpu", enabled=False),
        ):
            seed_views = [recorder.view_of(x, is_new=True) for x in seeds]
            with trial():
                found = torch.autograd.grad(
                    results, tensors, seeds, retain_graph=True, allow_unused=True
                )
        if not all(isinstance(entry, Operation | Scan) for entry in entries):
            raise Refusal(
                Kind.AUTOGRAD,
                f"Its result's backward pass branches on the data. {_CALL_BACKWARD_INSIDE}",
            )
        gradients: list[View | None] = [None if x is None else recorder.view_of(x) for x in found]
        return entries, seed_views, gradients
