"""The autograd graph of a recorded call, as plain data.

Its edges are numbered. Going forward, a step takes the tensors of some edges and makes others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tremula.torch.tape.entries import NO_BUFFER, Operation, Tape, View

SPENT = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Specify retain_graph=True in the first backward pass."
)


@dataclass(slots=True, unsafe_hash=True)
class Slot:
    """A tensor among a call's arguments or results."""

    view: View
    requires_grad: bool = False
    is_conj: bool = False
    is_neg: bool = False


def map_slots(change: Callable[[Slot], Any], structure: Any) -> Any:
    if type(structure) is Slot:
        return change(structure)
    if type(structure) in (tuple, list):
        return type(structure)([map_slots(change, item) for item in structure])
    if isinstance(structure, tuple) and hasattr(structure, "_fields"):
        return type(structure)(*[map_slots(change, item) for item in structure])
    return structure


def slots_in(structure: Any) -> list[Slot]:
    found: list[Slot] = []
    map_slots(found.append, structure)
    return found


def dense_layout(shape: tuple[int, ...], dtype: torch.dtype, like: View | None = None) -> View:
    """It keeps the order in memory of a dense view."""
    is_like = like and like.shape == shape and like.is_dense
    strides = like.strides if like and is_like else torch.empty(shape, device="meta").stride()
    return View(NO_BUFFER, shape, strides, 0, dtype)


class OperatorCall(NamedTuple):
    name: str  # as in "aten.add.Tensor"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any = None  # None, if it is the first argument
    base: Slot | None = None  # of the view that it writes to
    original: Slot | None = None  # a copy that autograd took of what it overwrites


class Restride(NamedTuple):
    """The view that autograd puts in place of one whose base was written to."""

    base: Slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the base's

    def of(self, base: torch.Tensor) -> torch.Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Kept(NamedTuple):
    """A tensor that a custom Function keeps. It may be one of its inputs or outputs."""

    slot: Slot
    input: int | None
    output: int | None


class KeptNumber(NamedTuple):
    slot: Slot


class KeptClosure(NamedTuple):
    code: Any
    namespace: dict[str, Any]
    cells: tuple[Any, ...]


class FunctionCall(NamedTuple):
    """A custom Function's, with all that its `backward` finds in its context."""

    function: Any
    needs_input_grad: tuple[bool, ...]
    inputs: tuple[View, ...]  # the layouts of those that need a gradient
    outputs: tuple[View, ...]
    fills_zeros: bool  # in place of the gradients that are missing
    saved: tuple[Kept | None, ...]
    attributes: tuple[tuple[str, Any], ...]


Maker = OperatorCall | Restride | FunctionCall


class Link(NamedTuple):
    """One of PyTorch's nodes, and the call that makes another like it."""

    maker: Maker
    inputs: tuple[int, ...]  # the edge of each operand that requires a gradient
    outputs: tuple[int, ...]  # of each of the node's outputs


class Output(NamedTuple):
    edge: int
    view: View | None  # None, if only other stretches use it, so that it needs no values
    seed: View  # its gradient
    is_read_only: bool  # autograd refuses to write to it
    is_saved: bool  # by the node that made it


class Input(NamedTuple):
    edge: int
    gradient: View | None
    layout: View  # in which that is given
    outputs: int  # a bit for each output whose gradient reaches it
    holders: int  # a bit for each node on its way that saves tensors


class Saved(NamedTuple):
    view: View
    holders: int  # a bit for each node that fails if it is written to


class Binding(NamedTuple):
    """A global that a custom Function's recorded `backward` has read."""

    namespace: dict[str, Any]
    name: str
    value: Any

    @property
    def holds(self) -> bool:
        now = self.namespace.get(self.name)
        return now is self.value or (type(now) is type(self.value) is float and now == self.value)


@dataclass(frozen=True)
class Stretch:
    """The nodes whose gradients all come from the same outliving tensors."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    tape: Tape  # of its backward pass
    saved: tuple[Saved, ...]
    links: tuple[Link, ...]  # in the order of the forward pass
    recomputed: tuple[Operation, ...]  # what a checkpoint runs again
    bindings: tuple[Binding, ...]
    is_linear: bool  # in its outputs' gradients, as a user's `backward` need not be


class Placeholder(NamedTuple):
    """An end of the graph that nobody can see."""

    edge: int
    layout: View
    failure: str | None  # of a backward pass that reaches it


@dataclass(frozen=True)
class Graph:
    held: tuple[tuple[int, int], ...]  # edges, and their tensors' places among the guard's objects
    new_ends: tuple[tuple[int, int], ...]  # edges, and their tensors' places among the new ones
    placeholders: tuple[Placeholder, ...]
    steps: tuple[Stretch | Link, ...]  # in the order of the forward pass. A link makes views
    results: tuple[tuple[int, int], ...]  # the new tensors' places, and their edges
    failures: tuple[tuple[int, str], ...]  # the places of those whose backward pass raises
    switched_on: tuple[int, ...]  # the held tensors that require gradients only since the call
    under_autocast: bool
