"""Builds a guard's nodes. src/bindings/guards.cpp checks them."""

from collections.abc import Iterable
from typing import Any

from tremula._engine import Check, Guard, Load
from tremula.torch import private

MISSING = object()


class GuardBuilder:
    def __init__(self) -> None:
        self.guard = Guard(private.tensor_reader, MISSING)
        self.expect = self.guard.expect
        self.paths: list[str] = []  # of each node, much as Python would spell it
        self._nodes: dict[int, tuple[int, Any]] = {}  # by id, with the object that keeps it taken

    def add(self, load: Load, source: int, key: Any, path: str) -> int:
        self.paths.append(path)
        return self.guard.add(load, source, key)

    def attribute(self, source: int, name: str) -> int:
        return self.add(Load.Attribute, source, name, f"{self.paths[source]}.{name}")

    def elements(self, node: int, kind: type, length: int, paths: Iterable[str]) -> list[int]:
        self.expect(node, Check.Length, kind, length)
        return [self.add(Load.Element, node, None, path) for path in paths]

    def node_of(self, value: Any) -> int | None:
        return self._nodes[id(value)][0] if id(value) in self._nodes else None

    def __getitem__(self, value: Any) -> int:
        return self._nodes[id(value)][0]

    def name(self, node: int, value: Any) -> None:
        self._nodes[id(value)] = node, value

    def is_first(self, node: int, value: Any, distinct: bool = True) -> bool:
        """Whether no other node has this object. Later calls must share objects in the same way."""
        if (earlier := self.node_of(value)) is not None:
            self.expect(node, Check.Same, None, earlier)
            return False
        self.name(node, value)
        if distinct:
            self.guard.expect_distinct(node)
        return True
