"""Walks the graph that autograd has built."""

import heapq
from collections.abc import Callable, Iterable

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from tremula.torch import private
from tremula.torch.obstacles import Kind, Refusal

Edge = tuple[Node, int]


def refusal(cause: str, line: str = "") -> Refusal:
    way_out = "Call backward() inside the function, or detach the result."
    return Refusal(Kind.AUTOGRAD, cause, way_out, line)


def edge_of(root: torch.Tensor | GradientEdge) -> Edge:
    if isinstance(root, torch.Tensor) and root.grad_fn:
        return root.grad_fn, root.output_nr
    edge = get_gradient_edge(root) if isinstance(root, torch.Tensor) else root
    return edge.node, edge.output_nr


def next_edges(node: Node) -> list[Edge]:
    return [(following, k) for following, k in node.next_functions if following is not None]


def leaf_of(node: Node) -> torch.Tensor | None:
    return None if isinstance(node, private.PythonNode) else getattr(node, "variable", None)


def walk(starts: Iterable[Edge], is_end: Callable[[Edge], bool]) -> dict[Node, list[Edge]]:
    """Each node that gradients pass, with its next edges, in the order of a backward pass."""
    following: dict[Node, list[Edge]] = {}
    waiting: dict[Node, int] = {}  # for how many gradients
    pending = [(edge, 0) for edge in starts]
    while pending:
        edge, count = pending.pop()
        if not is_end(edge):
            node = edge[0]
            waiting[node] = waiting.get(node, 0) + count
            if node not in following:
                following[node] = next_edges(node)
                pending += [(x, 1) for x in following[node]]

    places = {node: (-private.node_number(node), k) for k, node in enumerate(following)}
    ready = sorted((places[node], node) for node, count in waiting.items() if count == 0)
    ordered = {}
    while ready:
        _, node = heapq.heappop(ready)
        ordered[node] = following[node]
        for edge in following[node]:
            if not is_end(edge):
                waiting[edge[0]] -= 1
                if waiting[edge[0]] == 0:
                    heapq.heappush(ready, (places[edge[0]], edge[0]))
    return ordered
