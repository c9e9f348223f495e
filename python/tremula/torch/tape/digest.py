"""Hashes a tape, so that two processes can tell that they have recorded the same work."""

import dataclasses
import hashlib
import marshal
from typing import Any

import torch

from tremula.torch.capture.origins import Origin
from tremula.torch.tape.entries import Buffer, Constant, Operation, Tape, View

_PLAIN = frozenset({type(None), bool, int, float, complex, str})
_NAMED = torch.dtype, torch.device, torch.layout, torch.memory_format
_WITHOUT_REFERENCES = 2  # marshal's later formats depend on which objects are shared


class _Names(dict[Any, bytes]):
    def __missing__(self, value: Any) -> bytes:
        return self.setdefault(value, repr(value).encode())


class _Layouts(dict[tuple[Any, ...], bytes]):
    """A model has many views and few layouts, so each layout is spelled out once."""

    def __missing__(self, layout: tuple[Any, ...]) -> bytes:
        shape, strides, offset, dtype = layout
        return self.setdefault(layout, repr((tuple(shape), tuple(strides), offset, dtype)).encode())


_names = _Names()


class Digest:
    """It visits each entry once, and notes on the way what a program's cache needs to know.

    Source lines count only by which of them are equal, so code may move within or between files.
    Owners' places do not count: they shift with what else Python reads, and no replay uses them.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.operators: set[str] = set()
        self.draws: list[Operation] = []
        self._hash = hashlib.sha256()
        self._buffers: list[Buffer] = []
        self._buffer_numbers: dict[int, int] = {}  # by id
        self._origins: dict[Origin, int] = {}
        self._layouts = _Layouts()
        # Holding all entries' data at once would set off full collections of garbage.
        for entry in tape.entries:
            self._add(self._data(entry))
        self._add(tape.is_sample)
        self.used_regions = {tape.regions[x.number] for x in self._buffers if x.is_old}
        for region in tape.regions:
            owners = tuple([(owner.view, owner.is_input) for owner in region.owners])
            self._add((self._buffer(region.buffer), self._items(owners)))
        self.lines = list(dict.fromkeys(["", *(origin.line for origin in self._origins)]))
        numbers = {line: k for k, line in enumerate(self.lines)}
        self._add([(numbers[line], *rest) for line, *rest in self._origins])

    def key(self, *more: Any) -> bytes:
        """Adds `more`, which is made of tuples, views and plain values, and gives the hash."""
        self._add(self._data(more))
        return self._hash.digest()

    def _add(self, data: Any) -> None:
        self._hash.update(marshal.dumps(data, _WITHOUT_REFERENCES))

    def _data(self, x: Any) -> Any:
        """What marshal can write. Tuples stay tuples, and records become lists."""
        kind = type(x)
        if kind is tuple:
            return self._items(x)
        if kind is View:
            return self._items((x,))[0]
        if kind is Operation:
            return self._operation(x)
        if kind in _PLAIN:
            return x
        if kind in _NAMED:
            return _names[x]
        if kind is Origin:
            return self._origins.setdefault(x, len(self._origins))
        if kind is Constant:
            return [x.checksum, x.shape, _names[x.dtype]]
        fields = x if isinstance(x, tuple) else [getattr(x, f.name) for f in dataclasses.fields(x)]
        return [kind.__name__, *map(self._data, fields)]

    def _items(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        """Views are most of a tape, so this loop handles them without a further call."""
        data: list[Any] = []
        for x in items:
            kind = type(x)
            if kind is View:
                number = self._buffer_numbers.get(id(x.buffer))
                if number is None:
                    number = self._add_buffer(x.buffer)
                data.append([number, self._layouts[x.shape, x.strides, x.offset, x.dtype]])
            elif kind in _PLAIN:
                data.append(x)
            else:
                data.append(self._items(x) if kind is tuple else self._data(x))
        return tuple(data)

    def _operation(self, x: Operation) -> list[Any]:
        self.operators.add(x.name)
        if x.generator is not None:
            self.draws.append(x)
        data = self._items
        return [
            x.name,
            data(x.args),
            x.kwargs and data(x.kwargs),
            data(x.results),
            x.written and data(x.written),
            _names[x.default_dtype],
            x.generator,
            self._origins.setdefault(x.origin, len(self._origins)),
        ]

    def _add_buffer(self, x: Buffer) -> int:
        number = self._buffer_numbers[id(x)] = len(self._buffers)
        self._buffers.append(x)
        self._add(self._buffer(x))
        return number

    def _buffer(self, x: Buffer) -> tuple[Any, ...]:
        layout = x.first_layout and self._layouts[x.first_layout]
        constant = x.constant and self._data(x.constant)
        return x.number, x.nbytes, x.is_old, layout, constant, x.is_borrowed
