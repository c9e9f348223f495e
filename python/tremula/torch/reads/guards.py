"""Builds a guard's nodes. src/bindings/guards.cpp checks them."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tremula._engine as _engine
from tremula._engine import Check, Load
from tremula.torch import private
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.sources import Attribute, Source, Variable

MISSING = object()
_MOST_NODES = 200_000


@dataclass(frozen=True, eq=False)
class Guard:
    """`match(arguments)` gives each node's object, or None if the call would read other things."""

    match: Callable[[Any], list[Any] | None]
    sources: list[Source]  # of the nodes
    _pins: list[Source]
    _checks: _engine.Guard

    @property
    def found_tensors(self) -> _engine.FoundTensors:
        """It must not be kept, since it holds the checks where the collector does not see."""
        return self._checks.found_tensors

    def allow_other_sizes(self, nodes: Iterable[int]) -> None:
        """From now on, just these nodes' tensors may have other sizes and strides."""
        self._checks.allow_other_sizes(set(nodes))

    @property
    def failed_source(self) -> Source:
        pin = self._checks.failed_pin
        return self.sources[self._checks.failed_node] if pin is None else self._pins[pin]


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def accept_equivalents(by_id: dict[int, Any]) -> None:
    """All guards take each of these in place of the object with that id, which must be alive."""
    for guard in list(_guards):
        guard._checks.replace(by_id)


class GuardBuilder:
    def __init__(self) -> None:
        self._checks = _engine.Guard(private.tensor_reader, MISSING)
        self.expect, self.expect_tensor = self._checks.expect, self._checks.expect_tensor
        self.sources: list[Source] = []
        self._pins: list[Source] = []
        self._nodes: dict[int, tuple[int, Any]] = {}  # by id, with the object that keeps it taken
        self.guard = Guard(self._checks.match, self.sources, self._pins, self._checks)
        _guards.add(self.guard)

    def add(self, load: Load, base: int, key: Any, source: Source) -> int:
        self.sources.append(source)
        return self._checks.add(load, base, key)

    def constant(self, value: Any, source: Source) -> int:
        return self.add(Load.Constant, 0, value, source)

    def attribute(self, base: int, name: str) -> int:
        return self.add(Load.Attribute, base, name, Attribute(self.sources[base], name))

    def call(self, base: int, question: Callable[[Any], Any]) -> int:
        return self.add(Load.Call, base, question, self.sources[base])

    def apply(
        self, function: Callable[..., Any], operands: Sequence[int], source: Source | None = None
    ) -> int:
        """The function gets the objects of those nodes."""
        source = source or (self.sources[operands[0]] if operands else Variable("a function"))
        return self.add(Load.Apply, 0, (function, *operands), source)

    def elements(self, node: int, kind: type, length: int, sources: Iterable[Source]) -> list[int]:
        if len(self.sources) + length > _MOST_NODES:
            cause = f"It reads {self.sources[node]}, and so over {_MOST_NODES:,} Python values."
            raise Refusal(Kind.OBJECT, cause, "Keep that data in a tensor.")
        self.expect(node, Check.Length, kind, length)
        return [self.add(Load.Element, node, None, source) for source in sources]

    def pin(self, items: dict[Any, Any], key: Any, source: Source) -> None:
        """The entry must stay the very object that it is. That is cheaper than a node."""
        self._pins.append(source)
        self._checks.pin(items, key, items[key])

    def node_of(self, value: Any) -> int | None:
        return self._nodes[id(value)][0] if id(value) in self._nodes else None

    def __getitem__(self, value: Any) -> int:
        return self._nodes[id(value)][0]

    def source_of(self, value: Any) -> Source:
        return self.sources[self[value]]

    def named(self) -> Iterable[tuple[int, Any]]:
        """Each object that has an identity, with its first node."""
        return self._nodes.values()

    def name(self, node: int, value: Any) -> None:
        self._nodes[id(value)] = node, value

    def is_first(self, node: int, value: Any, distinct: bool = True) -> bool:
        """Whether no other node has this object. Later calls must share objects in the same way."""
        if (earlier := self.node_of(value)) is not None:
            self.expect(node, Check.Same, None, earlier)
            return False
        self.name(node, value)
        if distinct:
            self._checks.expect_distinct(node)
        return True
