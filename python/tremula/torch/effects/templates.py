"""Recipes that make a later call's results, and what it stores, like a recorded one's."""

import collections
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tremula.torch import private
from tremula.torch.effects.arrays import Array
from tremula.torch.effects.numbers import Number, evaluator, is_number, plain
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import purity
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.tape.entries import View
from tremula.torch.tape.recorder import Recorder
from tremula.torch.tape.sparse import is_sparse_rows

# Gets the guard's objects, the call's new tensors, and the new objects that it has made so far.
Template = Callable[[list[Any], list[torch.Tensor], dict[int, Any]], Any]

_CONTAINERS: tuple[type, ...] = (
    dict,
    collections.OrderedDict,
    collections.defaultdict,
    list,
    object,
    types.SimpleNamespace,
)


class _Part(NamedTuple):
    put: Callable[[Any, Any, Any], None]  # into an object, under a key
    key: Any
    value: Any


def _put_item(mapping: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    base.__setitem__(mapping, key, value)


def _put_element(items: list[Any], place: int, value: Any) -> None:
    list.__setitem__(items, slice(place, place + 1), [value])


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    object.__getattribute__(owner, "__dict__")[name] = value


def _is_container(value: Any) -> bool:
    kind: type = type(value)
    return purity.native_base(kind) in _CONTAINERS and not purity.is_stateless(value)


def _parts(value: Any) -> list[_Part]:
    """All that a container or plain object holds, past any hooks of its class."""
    kind, parts = type(value), []
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        parts += [_Part(_put_item, *pair) for pair in base.items(value)]
    elif issubclass(kind, list):
        parts += [_Part(_put_element, *pair) for pair in enumerate(list.copy(value))]
    if (attributes := slot_value(value, "__dict__")) is not MISSING:
        parts += [_Part(_put_attribute, *pair) for pair in attributes.items()]
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_slot = isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
            if is_slot and (held := slot_value(value, name)) is not MISSING:
                parts.append(_Part(object.__setattr__, name, held))
    return parts


def tensors_within(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_within(item, seen)
    elif id(value) not in seen and _is_container(value) and not isinstance(value, torch.nn.Module):
        seen.add(id(value))
        for part in _parts(value):
            yield from tensors_within(part.value, seen)


def _tuple_like(kind: type, items: list[Any]) -> Any:
    return tuple.__new__(kind, items) if purity.native_base(kind) is tuple else kind(items)


def without_stand_ins(value: Any, snapshot: Snapshot, seen: set[int]) -> Any:
    """The real value. New objects are put right in place."""
    if type(value) is Array:
        return value.array
    if is_number(value) or issubclass(type(value), torch.Tensor):
        return snapshot.tensors.original(plain(value))
    if issubclass(type(value), tuple):
        items = [without_stand_ins(item, snapshot, seen) for item in value]
        return (
            value if all(a is b for a, b in zip(items, value)) else _tuple_like(type(value), items)
        )
    if id(value) not in seen and snapshot.nodes.node_of(value) is None and _is_container(value):
        seen.add(id(value))
        for put, key, held in _parts(value):
            if (real := without_stand_ins(held, snapshot, seen)) is not held:
                put(value, key, real)
    return value


@dataclass(eq=False)
class NewTensor:
    tensor: torch.Tensor
    view: View
    uses: int = 1


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return (
        isinstance(value, type | types.ModuleType)
        or getattr(module, getattr(value, "__name__", ""), None) is value
    )


class Templates:
    def __init__(self, snapshot: Snapshot, recorder: Recorder) -> None:
        self._snapshot, self._recorder = snapshot, recorder
        self.tensors: list[NewTensor] = []
        self._places: dict[int, int] = {}  # in that list, by id
        self._of_objects: dict[int, Template] = {}

    def place_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._places:
            self.tensors[self._places[id(tensor)]].uses += 1
        else:
            has_only_marks = all(type(x) in (str, bool) for x in vars(tensor).values())
            if type(tensor) is not torch.Tensor or not has_only_marks:
                raise Refusal(
                    Kind.EFFECT,
                    "It makes a Parameter, or gives a new tensor attributes. Do that outside it.",
                )
            self._places[id(tensor)] = len(self.tensors)
            self.tensors.append(NewTensor(tensor, self._recorder.view_of(tensor)))
        return self._places[id(tensor)]

    def of(self, value: Any) -> Template:
        kind = type(value)
        if is_number(value):
            return evaluator(value, self._of_leaf)
        if purity.is_stateless(value) or issubclass(kind, purity.VALUES):
            return lambda *_: value
        if (node := self._snapshot.nodes.node_of(value)) is not None:
            return lambda objects, *_: objects[node]
        if issubclass(kind, torch.Tensor):
            return self._of_tensor(value)
        if issubclass(kind, tuple):
            items = [self.of(item) for item in value]
            return lambda *call: _tuple_like(kind, [item(*call) for item in items])
        if _is_container(value):
            return self._of_objects.get(id(value)) or self._of_object(value)
        if _is_importable(value):
            return lambda *_: value
        raise Refusal(
            Kind.EFFECT,
            f"It returns or keeps a new {kind.__name__}. Return tensors, numbers or plain "
            "objects that hold them.",
        )

    def _of_leaf(self, number: Number) -> Template:
        if (node := number.node) is not None:
            return lambda objects, *_: objects[node]
        assert number.tensor is not None
        place = self.place_of(number.tensor)
        return lambda _, tensors, __: tensors[place].item()

    def _of_tensor(self, tensor: torch.Tensor) -> Template:
        if is_sparse_rows(tensor) and not tensor.requires_grad:
            (indices, values), shape = (
                map(self._of_tensor, private.sparse_parts(tensor)),
                tensor.shape,
            )
            return lambda *call: private.sparse_tensor(indices(*call), values(*call), shape)
        place = self.place_of(tensor)
        if not tensor.is_leaf and tensor.retains_grad:
            raise Refusal(
                Kind.EFFECT,
                "It returns a tensor that retains its gradient. Return that gradient instead.",
            )
        if not tensor.is_leaf or tensor.grad is None:
            return lambda _, tensors, __: tensors[place]
        grad = self.of(tensor.grad)

        def with_grad(objects: list[Any], tensors: list[torch.Tensor], made: Any) -> torch.Tensor:
            tensors[place].grad = grad(objects, tensors, made)
            return tensors[place]

        return with_grad

    def _of_object(self, value: Any) -> Template:
        kind: type = type(value)
        number = len(self._of_objects)
        new: Any = purity.native_base(kind).__new__
        parts: list[tuple[Any, Template, Template]] = []

        def make(objects: list[Any], tensors: list[torch.Tensor], made: dict[int, Any]) -> Any:
            if number not in made:
                made[number] = result = new(kind)
                for put, key, held in parts:
                    put(result, key(objects, tensors, made), held(objects, tensors, made))
            return made[number]

        self._of_objects[id(value)] = make  # first, since it may hold itself
        parts += [(put, self.of(key), self.of(held)) for put, key, held in _parts(value)]
        return make
