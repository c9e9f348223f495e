"""Recipes that make a later call's results, and what it stores, like a recorded one's."""

import functools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.effects import arrays
from tremula.torch.effects.formulas import FormulaBuilder, Formulas, Number
from tremula.torch.effects.numbers import has_numbers, is_number, number_of
from tremula.torch.effects.objects import is_container, parts_of, recipe_of, tuple_like
from tremula.torch.effects.steps import Step
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import kinds
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.buffers import Buffers
from tremula.torch.tape.entries import View
from tremula.torch.tape.sparse import is_sparse_rows

# Gets the guard's objects, the call's new tensors, and the new objects that it has made so far.
Template = Callable[[list[Any], list[torch.Tensor], dict[int, Any]], Any]

_NUMPY = torch.Tensor.numpy
_NUMBERS = -1  # among the new objects: the values of the formulas


@dataclass(eq=False)
class MadeTensor:
    tensor: torch.Tensor
    view: View
    uses: int = 1


def _is_importable(value: Any) -> bool:
    owner = sys.modules.get(str(getattr(value, "__module__", "")))
    for name in str(getattr(value, "__qualname__", "")).split("."):
        owner = getattr(owner, name, None)
    return owner is value or type(value) is types.ModuleType


def _is_constant(value: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or _is_importable(value)
    if issubclass(type(value), tuple) and has_numbers(value):  # as a shape may
        return False
    return kinds.is_stateless(value) or issubclass(type(value), kinds.VALUES)


def _cannot_make(name: str) -> Refusal:
    way_out = "Return tensors, numbers or plain objects that hold them."
    return Refusal(Kind.EFFECT, f"It returns or keeps a new {name}.", way_out)


class Templates:
    def __init__(self, tracker: Tracker, buffers: Buffers) -> None:
        self._nodes, self._classes, self._buffers = tracker.snapshot.nodes, tracker.classes, buffers
        self._replaced, self._identities = tracker.snapshot.replaced, tracker.snapshot.identities
        self.tensors: list[MadeTensor] = []
        self._places: dict[int, int] = {}  # in that list, by id
        self._of_objects: dict[int, Template] = {}
        self._formulas = FormulaBuilder(self._of_leaf)

    def place_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._places:
            self.tensors[self._places[id(tensor)]].uses += 1
            return self._places[id(tensor)]
        has_only_marks = all(type(x) in (str, bool) for x in vars(tensor).values())
        if not has_only_marks:
            raise Refusal(Kind.EFFECT, "It gives a new tensor attributes.")
        if tensor.is_leaf and any(getattr(tensor, name) for name in private.TENSOR_HOOKS):
            raise Refusal(Kind.AUTOGRAD, "It adds a hook to a tensor that outlives the call.")
        self._places[id(tensor)] = len(self.tensors)
        self.tensors.append(MadeTensor(tensor, self._buffers.view_of(tensor)))
        return self._places[id(tensor)]

    def of(self, value: Any) -> Template:
        kind = type(value)
        if is_number(value):
            return self._of_number(number_of(value))
        if kind is Number:
            return self._of_number(value)
        if kind is Step or arrays.is_stand_in(value):
            return self._of_step(value if kind is Step else arrays.step_of(value))
        if _is_constant(value):
            self._identities.note_lasting(value)
            return lambda *_: value
        if (node := self._nodes.node_of(value)) is not None:
            return lambda objects, *_: objects[node]
        if kind is torch.Tensor:
            return self._of_tensor(value)
        if id(value) in self._replaced and callable(value):
            original = self._replaced[id(value)][1]
            return lambda *_: original
        if recipe := recipe_of(value):
            return self._of_objects.get(id(value)) or self._of_recipe(value, *recipe)
        if _is_importable(value) if callable(value) else kind is types.ModuleType:
            return lambda *_: value
        if kind not in self._classes and not _is_importable(kind):
            raise _cannot_make(kind.__name__)
        if issubclass(kind, tuple) and not getattr(value, "__dict__", None):
            items = [self.of(item) for item in value]
            return lambda *call: tuple_like(kind, [item(*call) for item in items])
        if is_container(value):
            return self._of_objects.get(id(value)) or self._of_object(value)
        raise _cannot_make(kind.__name__)

    def _of_number(self, number: Number) -> Template:
        if number.function is None:
            return self._of_leaf(number)
        return functools.partial(
            _evaluated, self._formulas.formulas, self._formulas.slot_of(number)
        )

    def _of_leaf(self, number: Number) -> Template:
        if (node := number.node) is not None:
            return lambda objects, *_: objects[node]
        assert number.tensor is not None
        place = self.place_of(number.tensor)
        return lambda _, tensors, __: tensors[place].item()

    def _of_step(self, step: Step) -> Template:
        if (node := step.node) is not None:
            return lambda objects, *_: objects[node]
        recipe = step.function or _NUMPY, step.operands if step.tensor is None else (step.tensor,)
        return self._of_objects.get(id(step)) or self._of_recipe(step, *recipe)

    def _of_tensor(self, tensor: torch.Tensor) -> Template:
        if is_sparse_rows(tensor) and not tensor.requires_grad:
            indices, values = map(self._of_tensor, private.sparse_parts(tensor))
            shape = tensor.shape
            return lambda *call: private.sparse_tensor(indices(*call), values(*call), shape)
        place = self.place_of(tensor)
        if not tensor.is_leaf and tensor.retains_grad:
            cause = "It returns a tensor that retains its gradient."
            raise Refusal(Kind.AUTOGRAD, cause, "Return that gradient instead.")
        if not tensor.is_leaf or tensor.grad is None:
            return lambda _, tensors, __: tensors[place]
        grad = self.of(tensor.grad)

        def with_grad(objects: list[Any], tensors: list[torch.Tensor], made: Any) -> torch.Tensor:
            tensors[place].grad = grad(objects, tensors, made)
            return tensors[place]

        return with_grad

    def _of_recipe(self, value: Any, new: Callable[..., Any], given: tuple[Any, ...]) -> Template:
        number = len(self._of_objects)
        parts: list[Template] = []

        def make(objects: list[Any], tensors: list[torch.Tensor], made: dict[int, Any]) -> Any:
            if number not in made:  # one of its parts may hold it, and make it first
                made.setdefault(number, new(*[part(objects, tensors, made) for part in parts]))
            return made[number]

        self._of_objects[id(value)] = make
        parts += map(self.of, given)
        return make

    def _of_object(self, value: Any) -> Template:
        kind: type = type(value)
        number = len(self._of_objects)
        new: Any = kinds.native_base(kind).__new__
        parts: list[tuple[Any, Template, Template]] = []

        def make(objects: list[Any], tensors: list[torch.Tensor], made: dict[int, Any]) -> Any:
            if number not in made:
                made[number] = result = new(kind)
                for put, key, held in parts:
                    put(result, key(objects, tensors, made), held(objects, tensors, made))
            return made[number]

        self._of_objects[id(value)] = make  # first, since it may hold itself
        parts += [(put, self.of(key), self.of(held)) for put, key, held in parts_of(value)]
        return make


def _evaluated(formulas: Formulas, slot: int, objects: Any, tensors: Any, made: Any) -> Any:
    if _NUMBERS not in made:
        made[_NUMBERS] = formulas.evaluate(objects, tensors, made)
    return made[_NUMBERS][slot]
