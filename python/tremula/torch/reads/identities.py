"""A guard lets an object pass for another of the same form, unless its identity is used."""

from typing import Any

from tremula._engine import Check
from tremula.torch.reads.guards import GuardBuilder

_LEAST_ADDRESS = 1 << 20  # smaller integers are no objects' ids


class Identities:
    """An id that only keys the call's own tables says no more than which objects are the same."""

    def __init__(self, nodes: GuardBuilder) -> None:
        self._nodes = nodes
        self._keys: dict[int, int] = {}  # the nodes, by their objects' ids
        self._lasting: set[int] = set()  # integers in Python's state that may be ids

    def add(self, value: Any, is_only_a_key: bool) -> None:
        if (node := self._nodes.node_of(value)) is None:
            return
        if is_only_a_key:
            self._keys[id(value)] = node
        else:
            self._pin(node, id(value))

    def note_lasting(self, value: Any) -> None:
        """The call has read this from Python's state, or leaves it there."""
        if type(value) is int and value >= _LEAST_ADDRESS:
            self._lasting.add(value)

    def finish(self) -> None:
        nodes, lasting = self._nodes, frozenset(self._lasting)
        for identity, node in self._keys.items() if lasting else ():
            if identity in lasting:
                self._pin(node, identity)
            else:  # any other object will do that those integers do not name either
                nodes.expect(nodes.call(node, lambda x: id(x) in lasting), Check.Is, False)

    def _pin(self, node: int, identity: int) -> None:
        self._nodes.expect(self._nodes.call(node, id), Check.Equal, identity)
