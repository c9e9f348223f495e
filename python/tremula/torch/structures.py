"""Takes the tensors out of nested arguments and results, and puts them back."""

import argparse
import copy
import dataclasses
import functools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import numpy as np
import torch


class ArgumentParser(Protocol):
    """It may also have `constants(struct)`, which gives what else a program depends on, and
    `mappings(struct)`, whose attributes count if the program reads them."""

    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]: ...
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Any]) -> Any: ...


custom_parsers: dict[type, ArgumentParser] = {}


def _parser_for(kind: type) -> ArgumentParser | None:
    bases = kind.__mro__ if custom_parsers else ()
    return next((custom_parsers[base] for base in bases if base in custom_parsers), None)


class _Frozen:
    """A value that is compiled into the program. It need not be hashable."""

    def __init__(self, value: Any) -> None:
        self._kind = type(value)
        if issubclass(self._kind, np.ndarray | np.generic):
            value = value.dtype.str, value.shape, value.tobytes()
        elif issubclass(self._kind, float | complex):
            value = repr(value)  # NaN equals itself here, and the two zeros differ
        elif isinstance(value, set | bytearray):
            value = copy.copy(value)
        self._value = value

    def __hash__(self) -> int:
        return hash(self._kind)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Frozen) or self._kind is not other._kind:
            return False
        if self._value is other._value:
            return True
        equal = self._value == other._value
        return bool(equal.all() if hasattr(equal, "all") else equal)


def _keys(mapping: Mapping[Any, Any]) -> list[Any]:
    return sorted(mapping, key=repr)  # exports number their tensors in this order


@functools.lru_cache(maxsize=1024)
def is_record(kind: type) -> bool:
    """Whether its instances are no more than their attributes."""
    if kind in (types.SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind):
        return True
    # A class that is made at run time, as PyTorch Geometric's batches are, may claim any module.
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return (
        ("__main__" in packages or not packages <= sys.stdlib_module_names)
        and not issubclass(kind, torch.nn.Module)
        and not hasattr(kind, "__del__")
        and kind.__new__ is object.__new__
    )


def _attributes(value: Any) -> dict[str, Any]:
    """Of a record. Anything else has none."""
    found: dict[str, Any] = {}
    kind: Any = type(value)
    if is_record(kind):
        for base in reversed(kind.__mro__[:-1]):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and name[:2] != "__":
                    found |= {name: getattr(value, name)} if hasattr(value, name) else {}
                elif issubclass(type(member), torch.Tensor):
                    found[name] = member
        found |= getattr(value, "__dict__", {})
    # Exports number a dataclass's tensors in the order of its fields.
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(kind) else []
    return {name: found[name] for name in (*fields, *sorted(found)) if name in found}


def flatten(
    structure: Any,
    tensors: list[torch.Tensor],
    records: dict[int, Any] | None = None,
    mappings: list[Any] | None = None,
) -> Any:
    """Collects tensors, records and mappings. Returns a signature, equal where one program serves
    unless it looks at a mapping's order or attributes."""
    if isinstance(structure, torch.Tensor):
        tensors.append(structure)
        return structure.shape, structure.dtype
    kind, records = type(structure), {} if records is None else records
    if parser := _parser_for(kind):
        constants = parser.constants(structure) if hasattr(parser, "constants") else None
        if mappings is not None and hasattr(parser, "mappings"):
            mappings += parser.mappings(structure)
        return kind, flatten((*parser.yieldTensors(structure), constants), tensors)
    if isinstance(structure, tuple | list | deque):
        return kind, tuple([flatten(item, tensors, records, mappings) for item in structure])
    if isinstance(structure, MutableMapping):
        items = {key: structure[key] for key in _keys(structure)}
        if mappings is not None:
            mappings.append(structure)
    elif items := _attributes(structure):
        if id(structure) in records:
            return list(records).index(id(structure))
        records[id(structure)] = structure
    else:
        return _Frozen(structure)
    return kind, tuple([(key, flatten(x, tensors, records, mappings)) for key, x in items.items()])


def tensors_of(structure: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    flatten(structure, tensors)
    return tensors


def named_leaves(
    structure: Any, path: str, is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> list[tuple[str, Any]]:
    """In the order of `flatten`. A name is `path`, and then each key or position after a dot."""
    seen: set[int] = set()

    def visit(x: Any, name: str) -> Iterator[tuple[str, Any]]:
        items: Iterable[tuple[Any, Any]] = ()
        if is_leaf(x):
            yield name, x
        elif parser := _parser_for(type(x)):
            items = enumerate(parser.yieldTensors(x))
        elif isinstance(x, tuple | list | deque):
            items = zip(getattr(x, "_fields", range(len(x))), x)
        elif isinstance(x, MutableMapping):
            items = ((key, x[key]) for key in _keys(x))
        elif id(x) not in seen:
            seen.add(id(x))
            items = _attributes(x).items()
        for key, item in items:
            yield from visit(item, f"{name}.{key}")

    return list(visit(structure, path))


def records_of(structure: Any) -> list[Any]:
    records: dict[int, Any] = {}
    flatten(structure, [], records)
    return list(records.values())


class _Rebuilder:
    def __init__(
        self, tensors: Iterator[Any], target_of: Callable[[Any], Any], leaves: Mapping[int, Any]
    ) -> None:
        self._tensors, self._target_of, self._leaves = tensors, target_of, leaves
        self._records: dict[int, Any] = {}  # by the id of the old one

    def __call__(self, structure: Any) -> Any:
        if isinstance(structure, torch.Tensor):
            return next(self._tensors)
        if id(structure) in self._leaves:
            return self._leaves[id(structure)]
        kind = type(structure)
        if parser := _parser_for(kind):
            return parser.reconstruct(structure, self._tensors)
        if isinstance(structure, tuple | list):
            items = [self(item) for item in structure]
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if isinstance(structure, deque):
            return kind(map(self, structure), structure.maxlen)
        if isinstance(structure, MutableMapping):
            return self._mapping(structure)
        if id(structure) in self._records:
            return self._records[id(structure)]
        if not (attributes := _attributes(structure)):
            return structure.copy() if kind is np.ndarray else structure
        record = self._records[id(structure)] = self._target_of(structure)
        for name, old in attributes.items():
            value = self(old)
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                object.__setattr__(record, name, value)
            else:
                vars(record)[name] = value
        return record

    def _mapping(self, old: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
        mapping = copy.copy(old)
        for key in _keys(old):
            mapping[key] = self(old[key])
        # It may know its owner, as PyTorch Geometric's do.
        for name, value in getattr(mapping, "__dict__", {}).items():
            if isinstance(value, weakref.ref) and id(value()) in self._records:
                vars(mapping)[name] = weakref.ref(self._records[id(value())])
        return mapping


def rebuild(
    structure: Any,
    tensors: Iterator[Any],
    into: Mapping[int, Any] = {},
    leaves: Mapping[int, Any] = {},
) -> Any:
    """A copy, with its tensors replaced in the order of `flatten`.

    `into` has, by a record's id, an object to write to in place of a copy of that record.
    `leaves` has replacements for other values, by their ids.
    """
    if isinstance(structure, torch.Tensor):
        return next(tensors)

    def target_of(record: Any) -> Any:
        if id(record) in into:
            return into[id(record)]
        kind = type(record)
        return kind() if kind is types.SimpleNamespace else object.__new__(kind)

    return _Rebuilder(tensors, target_of, leaves)(structure)
