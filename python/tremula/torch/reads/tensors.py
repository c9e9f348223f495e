"""The tensors that a recorded call reached through Python's objects."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tremula._engine import Check
from tremula.torch import private
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.sources import Attribute, chain, is_in_arguments
from tremula.torch.tape.buffers import Buffers, is_plain
from tremula.torch.tape.entries import View

_FORWARDED = "register_hook", "retain_grad", "__reduce_ex__"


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


def _retain_both(gate: weakref.ref[torch.Tensor], original: torch.Tensor) -> None:
    for tensor in filter(torch.is_tensor, (gate(), original)):
        torch.Tensor.retain_grad(tensor)


class HeldTensors:
    def __init__(
        self, nodes: GuardBuilder, buffers: Buffers, reach: Callable[[int, Any], Any]
    ) -> None:
        self._nodes, self._buffers, self._reach = nodes, buffers, reach
        self._held: dict[int, HeldTensor] = {}
        self._gates: dict[int, torch.Tensor] = {}  # by the original's id
        self._originals: dict[int, torch.Tensor] = {}  # by the gate's
        self.follows_autograd = False
        self.needs_gate: Callable[[torch.Tensor], bool] = lambda _: False
        self.on_add: Callable[[torch.Tensor], None] = lambda _: None  # before the call uses it

    def __iter__(self) -> Iterator[HeldTensor]:
        return iter(list(self._held.values()))

    def get(self, tensor: Any) -> HeldTensor | None:
        return self._held.get(id(tensor))

    def is_written(self, tensor: Any) -> bool:
        return bool((held := self.get(tensor)) and self._buffers.writes[held.view.buffer])

    def gate(self, value: Any) -> Any:
        """A view with an autograd node of its own, at which the call's gradient can be told from
        that of any tensor that was computed from this one. Other values pass as they are."""
        is_tensor = issubclass(type(value), torch.Tensor)
        is_new = is_tensor and self._nodes.node_of(value) is None
        if is_new and value.requires_grad and is_plain(value) and self.needs_gate(value):
            if not value.is_leaf and (value.retains_grad or vars(value)):
                return value  # a view would hide those
            with torch.enable_grad():
                self._gates[id(value)] = gate = value.view_as(value)
            self._originals[id(gate)] = value
        return self._gates.get(id(value), value)

    def open_gates(self) -> None:
        """Past an obstacle the call may add hooks, which belong on the user's own tensors."""
        for gate in self._gates.values():
            original = self.original(gate)
            vars(gate).update(
                register_hook=functools.partial(torch.Tensor.register_hook, original),
                retain_grad=functools.partial(_retain_both, weakref.ref(gate), original),
                __reduce_ex__=functools.partial(torch.Tensor.__reduce_ex__, original),
            )

    def close_gates(self) -> None:
        """The attributes that the call has set belong there too."""
        for gate in self._gates.values():
            vars(self.original(gate)).update(
                x for x in vars(gate).items() if x[0] not in _FORWARDED
            )

    @property
    def has_gates(self) -> bool:
        return bool(self._gates)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def add(self, node: int, tensor: torch.Tensor) -> None:
        original = self.original(tensor)
        self._nodes.name(node, original)
        if not is_plain(tensor):
            self._ask(node, is_plain, tensor)
            return
        self._nodes.expect_tensor(node, original)
        self.on_add(original)
        is_argument = is_in_arguments(self._nodes.sources[node])
        held = self._held[id(tensor)] = HeldTensor(
            node,
            tensor,
            self._buffers.view_of(tensor),
            tensor.requires_grad,
            tensor.grad_fn,
            private.version(tensor),
            is_input=is_argument and not isinstance(original, torch.nn.Parameter),
        )
        self.read_property(held, "requires_grad")
        if held.is_input:
            self.read_method(held, "is_neg")
        if tensor.is_complex():
            self.read_method(held, "is_conj")
        if self.follows_autograd:
            self._read_autograd_state(held)

    def _ask(self, base: int, question: Callable[[Any], Any], tensor: torch.Tensor) -> None:
        self._nodes.expect(self._nodes.call(base, question), Check.Equal, question(tensor))

    def read_property(self, held: HeldTensor, name: str) -> None:
        if name not in held.guarded:
            held.guarded.add(name)
            value = getattr(self.original(held.tensor), name)
            self._reach(self._nodes.attribute(held.node, name), value)

    def read_method(self, held: HeldTensor, name: str) -> None:
        if name not in held.guarded:
            held.guarded.add(name)
            self._ask(held.node, getattr(torch.Tensor, name), self.original(held.tensor))

    def read_grad(self, held: HeldTensor) -> None:
        self.read_property(held, "is_leaf")
        if held.grad_fn is None and held.grad is MISSING:
            held.grad = held.tensor.grad
            self.read_property(held, "grad")

    def before_backward(self) -> None:
        """It may use any tensor's gradient and hooks, without Python's reading them."""
        self.follows_autograd = True
        for held in self:
            self._read_autograd_state(held)

    def _read_autograd_state(self, held: HeldTensor) -> None:
        if held.requires_grad or held.tensor.requires_grad:
            self.read_grad(held)
            for name in private.TENSOR_HOOKS + (private.GRAD_DTYPE if held.grad_fn is None else ()):
                self.read_property(held, name)

    def read_write_rules(self) -> None:
        """An inference tensor counts no versions, and may be written only in inference mode."""
        for held in self:
            if not self._buffers.writes[held.view.buffer]:
                continue
            # Training's own tensors are many, and no call replaces them in inference mode.
            links = chain(self._nodes.sources[held.node])
            is_trained = isinstance(held.tensor, torch.nn.Parameter) or any(
                isinstance(x, Attribute) and x.name in ("state", "param_groups") for x in links
            )
            if held.tensor.is_inference() or not is_trained:
                self.read_method(held, "is_inference")
