"""Custom Functions in the graph of an outliving tensor."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node

from tremula.errors import Error
from tremula.torch import private
from tremula.torch.compile.autograd import pure
from tremula.torch.compile.autograd.graph import (
    Binding,
    FunctionCall,
    Kept,
    KeptClosure,
    KeptNumber,
    Slot,
    dense_layout,
)
from tremula.torch.compile.autograd.nodes import edge_of, next_edges, refusal
from tremula.torch.effects.numbers import is_number
from tremula.torch.obstacles import Refusal

Gradients = Sequence[torch.Tensor | None]


def _fills_zeros(function: Any) -> bool:
    """PyTorch does not tell what `set_materialize_grads` was given. True is its default."""
    codes = (
        getattr(x, "__wrapped__", x).__code__ for x in (function.forward, function.setup_context)
    )
    return not any("set_materialize_grads" in code.co_names for code in codes)


def call_backward(call: FunctionCall, context: Any, gradients: Gradients) -> list[Any]:
    """Gives a gradient for each input that needs one."""
    if call.fills_zeros:
        gradients = [
            torch.zeros(layout.shape, dtype=layout.dtype) if gradient is None else gradient
            for gradient, layout in zip(gradients, call.outputs)
        ]
    found = call.function.backward(context, *gradients)
    found = found if isinstance(found, tuple) else (found,)
    if len(found) < len(call.needs_input_grad):
        raise Error(f"{call.function.__name__}.backward returns too few gradients.")
    if any(x is not None for x in found[len(call.needs_input_grad) :]):
        raise Error(f"{call.function.__name__}.backward returns too many gradients.")
    return [x for x, is_needed in zip(found, call.needs_input_grad) if is_needed]


class CustomNode:
    """Raises Refusal, unless the node's `backward` is pure and its context is plain data."""

    def __init__(
        self, node: Any, slot_of: Callable[[torch.Tensor], Slot], as_tensor: Callable[[Any], Any]
    ) -> None:
        """`as_tensor` is for the stand-ins of numbers."""
        self._node, self._slot_of, self._as_tensor = node, slot_of, as_tensor
        self._function = function = private.function_of(node)
        self._edges = next_edges(node)
        bindings = pure.bindings_of(function.backward, vars(node))
        if bindings is None or getattr(function, "boxed_grads_call", False):
            raise self._refusal("may read or change Python's state")
        self.bindings: list[Binding] = bindings
        self.call = FunctionCall(
            function,
            tuple(node.needs_input_grad),
            tuple(dense_layout(*private.gradient_forms(x)[k]) for x, k in self._edges),
            tuple(dense_layout(*form) for form in private.gradient_forms(node)),
            _fills_zeros(function),
            tuple(map(self._as_data, node.saved_tensors)),
            tuple((name, self._as_data(value)) for name, value in vars(node).items()),
        )

    def _refusal(self, what: str) -> Refusal:
        code = getattr(self._function.backward, "__code__", None)
        line = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
        cause = f"Its result's backward pass runs {self._function.__name__}.backward, which {what}."
        return refusal(cause, line)

    def _kept(self, tensor: torch.Tensor) -> Kept:
        node: Node | None
        node, number = edge = edge_of(tensor) if tensor.requires_grad else (None, 0)
        place = self._edges.index(edge) if edge in self._edges else None
        return Kept(self._slot_of(tensor), place, number if node is self._node else None)

    def _as_data(self, value: Any) -> Any:
        kind = type(value)
        if is_number(value):
            return KeptNumber(self._slot_of(self._as_tensor(value)))
        if isinstance(value, torch.Tensor):
            return self._kept(value)
        if kind is tuple:
            return tuple(map(self._as_data, value))
        if kind in pure.IMMUTABLE:
            return value
        if not pure.is_ours(self._function) and not pure.is_marked(self._function.backward):
            raise self._refusal(f"finds a {kind.__name__} in its context")
        if kind is types.FunctionType:
            cells = tuple(self._as_data(cell.cell_contents) for cell in value.__closure__ or ())
            return KeptClosure(value.__code__, value.__globals__, cells)
        return value
