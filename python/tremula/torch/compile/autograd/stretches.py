"""Cuts autograd's graph at the tensors that outlive a call.

Nodes belong together if their gradients come from the same of those tensors. So a backward pass
that starts or stops at any of them runs each part wholly or not at all:

    x -> trunk -+-> tower -> a        The trunk is a third part, since it gets
                +-> tower -> b        gradients from both a and b.
"""

import graphlib
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.autograd.graph import Node

from tremula.torch.compile.autograd.nodes import Edge


@dataclass(eq=False)
class Part:
    nodes: dict[Node, list[Edge]] = field(default_factory=dict)  # in the order of a backward pass
    inputs: dict[Edge, None] = field(default_factory=dict)
    outputs: dict[Edge, None] = field(default_factory=dict)


def cut(
    nodes: dict[Node, list[Edge]], outliving: Collection[Edge], alone: Collection[Node]
) -> list[Part]:
    """Gives the parts in the order of the forward pass. Each of `alone` is a part by itself."""
    roots = {node for node, _ in outliving} | {*alone}
    roots |= {node for single in alone for node, _ in nodes[single]}
    sources: dict[Node, int] = {}  # a bit for each nearest root
    parts: dict[int, Part] = {}
    part_of: dict[Node, Part] = {}
    for node, edges in nodes.items():
        bits = 1 << len(parts) if node in roots else sources[node]
        part_of[node] = parts.setdefault(bits, Part())
        part_of[node].nodes[node] = edges
        for following, _ in edges:
            sources[following] = sources.get(following, 0) | bits

    for edge in outliving:
        if edge[0] in part_of:
            part_of[edge[0]].outputs[edge] = None
    earlier: dict[Part, list[Part]] = {part: [] for part in reversed(parts.values())}
    for node, edges in nodes.items():
        part = part_of[node]
        for edge in edges:
            if (maker := part_of.get(edge[0])) is not part:
                part.inputs[edge] = None
                if maker:
                    maker.outputs[edge] = None
                    earlier[part].append(maker)
    return list(graphlib.TopologicalSorter(earlier).static_order())
