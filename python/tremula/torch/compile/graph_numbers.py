"""Gives the symbolic sizes and floats of a graph of Dynamo's the form that a user's code has."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from tremula.torch import private

aten = torch.ops.aten

# A recording follows Python's own functions on numbers, and pins the arguments of PyTorch's.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.sym_int: int,
    torch.sym_float: float,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_not: operator.not_,
    **{function: getattr(math, name) for name, function in private.SYMBOLIC_MATH.items()},
}
_METHODS = {
    aten.sym_size.int: "size",
    aten.sym_stride.int: "stride",
    aten.sym_numel.default: "numel",
    aten.sym_storage_offset.default: "storage_offset",
}


class Operands(NamedTuple):
    """How a graph's arguments follow from those that Dynamo passes."""

    floats: list[int]  # the places of those that come wrapped in a tensor
    kept: list[int]

    def of(self, given: tuple[Any, ...]) -> list[Any]:
        args = list(given)
        for place in self.floats:
            args[place] = args[place].item()
        return [args[place] for place in self.kept]


def use_plain_arithmetic(graph: fx.Graph) -> None:
    for node in [x for x in graph.nodes if x.op == "call_function"]:
        if node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS[node.target]
        elif node.target is torch.sym_sum:
            terms: Any = node.args[0] if isinstance(node.args[0], list | tuple) else node.args
            node.target, node.args = sum, (tuple(terms),)
        elif node.target is torch.sym_ite:
            condition, if_true, if_false = node.args
            node.target, node.args = operator.getitem, ((if_false, if_true), condition)
        elif node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
            if node.target in (max, min) and isinstance(_example(node), torch.SymFloat):
                with graph.inserting_before(node):  # PyTorch's give a float if either is one
                    node.args = (graph.call_function(node.target, node.args),)
                node.target = float


def take_plain_operands(graph: fx.Graph) -> Operands | None:
    """It then takes floats as such, and reads sizes from its tensors. None if it has neither.

    A float in a tensor could not be a layer's setting, and an int would be a size of its own.
    """
    operands = graph.find_nodes(op="placeholder")
    floats = [k for k, node in enumerate(operands) if _is_wrapped_float(node)]
    for place in floats:
        for item in list(operands[place].users):
            item.replace_all_uses_with(operands[place])
            graph.erase_node(item)
        operands[place].type = float
    reads, kept = _size_reads(operands), []
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for place, node in enumerate(operands):
        if not isinstance(size := _example(node), torch.SymInt) or str(size) not in reads:
            kept.append(place)
            continue
        if node.users:
            with graph.inserting_before(first):
                node.replace_all_uses_with(graph.call_method(*reads[str(size)]))
        graph.erase_node(node)
    return Operands(floats, kept) if floats or len(kept) < len(operands) else None


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_wrapped_float(node: fx.Node) -> bool:
    is_only_read = all(x.op == "call_method" and x.target == "item" for x in node.users)
    return is_only_read and private.is_number_in_a_tensor(node)


def _size_reads(operands: list[fx.Node]) -> dict[str, tuple[str, tuple[fx.Node, int]]]:
    """By their formulas. Dynamo's guards see to it that equal ones have equal values."""
    reads: dict[str, tuple[str, tuple[fx.Node, int]]] = {}
    for method in ("size", "stride"):
        for node in operands:
            x = _example(node)
            if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested:
                for axis, size in enumerate(getattr(x, method)()):
                    if "u" not in str(size):  # the graph itself compares those that have no guards
                        reads.setdefault(str(size), (method, (node, axis)))
    return reads
