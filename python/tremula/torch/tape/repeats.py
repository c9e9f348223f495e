"""Lowers each kind of operation once. Where it comes again, the engine copies its nodes."""

from typing import Any, NamedTuple

import tremula._engine as _engine
from tremula.core.values import Graph
from tremula.torch.capture.aliasing import Contents
from tremula.torch.tape.entries import Buffer, Operation, View
from tremula.torch.tape.memory import Memory, key_of
from tremula.torch.tape.operations import Operations

_INEXACT = float, complex


class _Write(NamedTuple):
    """Places count the operation's buffers, in the order in which it names them."""

    place: int
    contents: Contents  # that it got the first time
    source: int | None  # the place whose very value it gets, as from `clone`


class _Lowered(NamedTuple):
    fragment: _engine.Fragment  # with a result for each write
    has_checks: bool
    writes: list[_Write]


def _describe(
    structure: tuple[Any, ...], places: dict[int, int], buffers: list[Buffer], words: list[Any]
) -> None:
    """Adds words that are equal only for arguments that lower alike, and lists the buffers.

    `places` has their places in that list, by their keys.
    """
    for x in structure:
        kind = type(x)
        if kind is View:
            buffer = x.buffer
            place = places.setdefault(key_of(buffer), len(buffers))
            if place == len(buffers):
                buffers.append(buffer)
            words += (place, buffer.nbytes, x.shape, x.strides, x.offset, x.dtype)
        elif kind is tuple:
            words += (kind, len(x))
            if x:
                _describe(x, places, buffers, words)
        elif isinstance(x, _INEXACT):
            words += (kind, repr(x))  # which tells 0.0 from -0.0
        else:
            words += (kind, x)


class Repeats:
    """For one graph, whose settings must stay as they are."""

    def __init__(self, graph: Graph, memory: Memory, operations: Operations) -> None:
        self._graph, self._memory, self._operations = graph, memory, operations
        self._known: dict[tuple[Any, ...], _Lowered] = {}

    def add(self, entry: Operation, may_copy_checks: bool) -> None:
        places: dict[int, int] = {}
        buffers: list[Buffer] = []
        words: list[Any] = [entry.name, entry.default_dtype]
        _describe((entry.args, entry.kwargs, entry.results), places, buffers, words)
        before = list(map(self._memory.storages.contents_at, places))
        operands = []
        for place, contents in enumerate(before):
            if contents is None and buffers[place].constant:  # which gets its value at first use
                contents = before[place] = self._memory.contents_of(buffers[place])
            words.append(contents and contents.geometry)
            if contents and contents.value.taps is None:
                operands.append(contents.value.node)
            elif contents:  # a fragment knows only nodes
                return self._operations.add(entry)
        signature = _engine.Fragment.signature(operands)
        key = (signature, *words)
        known = self._known.get(key)
        if known and (may_copy_checks or not known.has_checks):
            return self._copy(known, list(places), before, operands)

        start, counts = self._graph.engine.position, self._counts()
        self._operations.add(entry)
        if self._counts() == counts and (lowered := self._since(start, buffers, before, operands)):
            self._known[key] = lowered

    def _counts(self) -> tuple[int, int]:
        """Of the things that a lowering may do, and that copying its nodes would not repeat."""
        return self._operations.looks_at_data, self._graph.random_streams

    def _since(
        self,
        start: int,
        buffers: list[Buffer],
        before: list[Contents | None],
        operands: list[_engine.Node],
    ) -> _Lowered | None:
        sources = {id(old.value): place for place, old in enumerate(before) if old}
        writes, results = [], []
        for place, buffer in enumerate(buffers):
            contents = self._memory.contents_of(buffer)
            if contents is None or contents is before[place]:
                continue
            if contents.value.taps is not None:
                return None
            writes.append(_Write(place, contents, sources.get(id(contents.value))))
            results.append(contents.value.node)
        fragment = self._graph.engine.fragment(start, operands, results)
        return _Lowered(fragment, fragment.has_checks, writes) if fragment else None

    def _copy(
        self,
        known: _Lowered,
        keys: list[int],
        before: list[Any],
        operands: list[_engine.Node],
    ) -> None:
        nodes = self._graph.engine.copy(known.fragment, operands)
        for (place, (first, geometry), source), node in zip(known.writes, nodes):
            value = first.with_node(node) if source is None else before[source].value
            self._memory.storages.put(keys[place], Contents(value, geometry))
