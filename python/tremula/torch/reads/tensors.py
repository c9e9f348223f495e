"""The tensors that a recorded call reached through Python's objects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tremula._engine import Check, Load
from tremula.torch import private
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.entries import View
from tremula.torch.tape.recorder import Recorder


@dataclass(eq=False)
class HeldTensor:
    node: int
    tensor: torch.Tensor
    view: View
    requires_grad: bool
    grad_fn: Any
    version: int
    is_input: bool  # an argument that is likely to hold samples
    grad: Any = MISSING  # until it is guarded
    guarded: set[str] = field(default_factory=set)


class HeldTensors:
    def __init__(
        self, nodes: GuardBuilder, recorder: Recorder, reach: Callable[[int, Any], Any]
    ) -> None:
        self._nodes, self._recorder, self._reach = nodes, recorder, reach
        self._held: dict[int, HeldTensor] = {}
        self._gates: dict[int, torch.Tensor] = {}  # by the original's id
        self._originals: dict[int, torch.Tensor] = {}  # by the gate's
        self._follows_autograd = False

    def __iter__(self) -> Iterator[HeldTensor]:
        return iter(list(self._held.values()))

    def get(self, tensor: Any) -> HeldTensor | None:
        return self._held.get(id(tensor))

    def gate(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with an autograd node of its own, at which the call's gradient can be told from
        that of any tensor that was computed from this one."""
        if id(tensor) not in self._gates and self._nodes.node_of(tensor) is None:
            with torch.enable_grad():
                self._gates[id(tensor)] = gate = tensor.view_as(tensor)
            self._originals[id(gate)] = tensor
        return self._gates.get(id(tensor), tensor)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def add(self, node: int, tensor: torch.Tensor) -> None:
        original, path = self.original(tensor), self._nodes.paths[node]
        self._nodes.name(node, original)
        if not is_plain(tensor):
            self._nodes.expect(node, Check.Type, type(tensor))
            self._ask(node, is_plain, tensor)
            return
        self._nodes.guard.expect_tensor(node, original)
        is_argument = path.startswith("arguments") and path.count(".") <= 1
        is_input = is_argument and not isinstance(original, torch.nn.Parameter)
        view = self._recorder.view_of(tensor)
        held = HeldTensor(
            node,
            tensor,
            view,
            tensor.requires_grad,
            tensor.grad_fn,
            private.version(tensor),
            is_input,
        )
        self._held[id(tensor)] = held
        self.read_property(held, "requires_grad")
        if is_input:
            self.read_method(held, "is_neg")
        if tensor.is_complex():
            self.read_method(held, "is_conj")
        if self._follows_autograd:
            self._read_autograd_state(held)

    def _ask(self, source: int, question: Callable[[Any], Any], tensor: torch.Tensor) -> None:
        node = self._nodes.add(Load.Call, source, question, self._nodes.paths[source])
        self._nodes.expect(node, Check.Equal, question(tensor))

    def read_property(self, held: HeldTensor, name: str) -> None:
        if name not in held.guarded:
            held.guarded.add(name)
            value = getattr(self.original(held.tensor), name)
            self._reach(self._nodes.attribute(held.node, name), value)

    def read_method(self, held: HeldTensor, name: str) -> None:
        if name not in held.guarded:
            held.guarded.add(name)
            self._ask(held.node, getattr(torch.Tensor, name), held.tensor)

    def read_grad(self, held: HeldTensor) -> None:
        self.read_property(held, "is_leaf")
        if held.grad_fn is None and held.grad is MISSING:
            held.grad = held.tensor.grad
            self.read_property(held, "grad")

    def before_backward(self) -> None:
        """It may use any tensor's gradient and hooks, without Python's reading them."""
        self._follows_autograd = True
        for held in self:
            self._read_autograd_state(held)

    def _read_autograd_state(self, held: HeldTensor) -> None:
        if held.requires_grad or held.tensor.requires_grad:
            self.read_grad(held)
            for name in private.TENSOR_HOOKS:
                self.read_property(held, name)
