"""The frozen result of a recording. It holds none of the call's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tremula.torch.compile.autograd.graph import Graph
from tremula.torch.compile.prediction import Prediction
from tremula.torch.effects.templates import Template
from tremula.torch.tape.entries import Tape, View
from tremula.torch.tape.shape_rules import Shaping


class NewTensor(NamedTuple):
    """One that the call made, and that outlives it."""

    view: View
    uses: int  # in the result and the changes
    requires_grad: bool
    has_history: bool
    attributes: dict[str, Any]


class Change(NamedTuple):
    """`make(object of node, key, value)` brings it about."""

    make: Callable[[Any, Any, Any], None]
    node: int
    key: Template
    value: Template


class ReplacedGrad(NamedTuple):
    change: int
    tensor: int  # among the new ones
    old_node: int
    old_view: View


@dataclass(frozen=True)
class Outcome:
    """A program's list of objects has the guard's nodes, then the inputs, and then its outputs."""

    tape: Tape
    generators: tuple[torch.Generator, ...]  # as the tape numbers them
    node_count: int
    inputs: tuple[torch.Tensor, ...]  # they hold the numbers that are data
    tensors: tuple[NewTensor, ...]
    changes: tuple[Change, ...]
    grads: tuple[int, ...]  # among the new tensors: those that become older ones' gradients
    replaced_grads: tuple[ReplacedGrad, ...]
    modified: tuple[int, ...]  # the nodes of the tensors whose versions autograd saw change
    result: Template
    backward: Graph | None
    leaves: tuple[int, ...]  # the nodes of the tensors that its own backward passes may reach
    samplers: tuple[int, ...]  # the nodes of its draws from NumPy's and Python's generators
    prediction: Prediction
    shapings: tuple[Shaping, ...]  # if it is a sample of varying sizes

    @property
    def first_output(self) -> int:
        return self.node_count + len(self.inputs)
