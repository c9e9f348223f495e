"""The values in Python's places that change, flattened through dicts, lists and tuples."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from poptorch._step.host.generators import is_generator
from poptorch._step.places import Key, Place, form_of
from tremula.torch.fallback import TensorSpec

Path = tuple[Any, ...]  # a place's key, then keys and positions
Entries = list[tuple[Any, Any]]
Weights = dict[int, str]  # the names of the module's own tensors, by their ids

NUMBERS = int, float, np.float64
DICTS = dict, collections.OrderedDict, collections.defaultdict, collections.Counter
LISTS = list, collections.deque
PLAIN = *NUMBERS, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size
DEEPEST, _MOST_ITEMS = 5, 1000  # beyond these, a container counts by its identity


def is_tuple(value: Any) -> bool:
    return type(value) is tuple or (issubclass(type(value), tuple) and hasattr(value, "_fields"))


def base_of(value: Any) -> Any:
    """The container whose methods pass by those of the user's subclass."""
    kind: Any = type(value)
    return _base_of_class(kind)


@functools.lru_cache(maxsize=1024)
def _base_of_class(kind: type) -> Any:
    return next(
        (x for x in (collections.OrderedDict, dict, *LISTS, tuple) if issubclass(kind, x)), None
    )


def can_make(container: Any) -> bool:
    return type(container) in (*DICTS, *LISTS) or is_tuple(container)


def entries(value: Any) -> Entries | None:
    base = base_of(value)
    if base in DICTS:
        return list(base.items(value))
    return list(enumerate(base.__iter__(value))) if base in LISTS or is_tuple(value) else None


def are_identical(a: Entries, b: Entries) -> bool:
    return len(a) == len(b) and all(k == j and x is y for (k, x), (j, y) in zip(a, b))


def container_like(model: Any, items: Entries) -> Any:
    kind: Any = type(model)
    values = [value for _, value in items]
    if kind is collections.defaultdict:
        return kind(model.default_factory, items)
    if kind is collections.deque:
        return kind(values, model.maxlen)
    if kind in DICTS:
        return kind(dict(items))
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    return issubclass(type(value), torch.Tensor) and value.layout == torch.strided


@dataclasses.dataclass
class Followed:
    """What an executor has found to change. It only grows."""

    places: dict[Key, Place] = dataclasses.field(default_factory=dict)
    logs: set[Path] = dataclasses.field(default_factory=set)  # lists that are appended to
    read_logs: set[Path] = dataclasses.field(default_factory=set)  # and read too
    tensors: set[Path] = dataclasses.field(default_factory=set)  # used, or arrays that are written
    # Numbers that tensors are added to. As tensors from the start, one program serves them.
    sums: dict[Path, TensorSpec] = dataclasses.field(default_factory=dict)
    generators: dict[int, Any] = dataclasses.field(default_factory=dict)  # that are drawn from
    asks_front_end: bool = False  # for a number
    # A place is followed too if one way through `forward` assigns it, and another reads it.
    assigned: dict[Key, Place] = dataclasses.field(default_factory=dict)
    read: set[Key] = dataclasses.field(default_factory=set)

    def draws_from(self, value: Any) -> bool:
        return id(value) in self.generators and is_generator(value)

    def size(self) -> int:
        parts = self.places, self.logs, self.read_logs, self.tensors, self.sums, self.generators
        return sum(map(len, parts)) + self.asks_front_end


class Node(NamedTuple):
    value: Any
    path: Path
    parent: int | Place


class Tree:
    """Trees of equal `form` differ only in the values of numbers and tensors, and in logs."""

    def __init__(self, followed: Followed, weights: Weights) -> None:
        self._followed, self._weights = followed, weights
        self.nodes: list[Node] = []
        self.form: list[Any] = []
        self.first: dict[int, int] = {}  # the node of each container and tensor, by its id
        for key, place in followed.places.items():
            self._add(Node(place.get(), (key,), place))

    def is_log(self, node: Node) -> bool:
        is_listed = node.path in self._followed.logs and node.path not in self._followed.read_logs
        return is_listed and type(node.value) in LISTS

    def is_changing_array(self, node: Node) -> bool:
        return type(node.value) is np.ndarray and node.path in self._followed.tensors

    def is_plain_tensor(self, value: Any) -> bool:
        return is_dense(value) and id(value) not in self._weights

    def _add(self, node: Node) -> None:
        value, number, kind = node.value, len(self.nodes), type(node.value)
        self.nodes.append(node)
        if kind in NUMBERS or self.is_log(node):
            self.form.append(kind)
        elif kind in PLAIN:
            self.form.append((kind, value))
        elif id(value) in self.first:
            self.form.append(self.first[id(value)])
        elif self.is_plain_tensor(value) or self.is_changing_array(node):
            self.first[id(value)] = number
            self.form.append((value.shape, value.dtype))
        elif (items := self._entries(node)) is None:
            self.form.append(form_of(value, self._weights))
        else:
            if not is_tuple(value):
                self.first[id(value)] = number
            self.form.append((kind, [key for key, _ in items]))
            for key, item in items:
                self._add(Node(item, (*node.path, key), number))

    def _entries(self, node: Node) -> Entries | None:
        if len(node.path) > DEEPEST or (items := entries(node.value)) is None:
            return None
        return items if len(items) <= _MOST_ITEMS or node.path in self._followed.logs else None
