"""Takes the tensors out of nested arguments and results, and puts them back."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import torch


class ArgumentParser(Protocol):
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]: ...
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Any]) -> Any: ...


custom_parsers: dict[type, ArgumentParser] = {}


class _Frozen:
    """A value that is compiled into the program. It need not be hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Frozen) or type(self.value) is not type(other.value):
            return False
        if self.value is other.value:
            return True
        equal = self.value == other.value
        return bool(equal.all() if hasattr(equal, "all") else equal)

    def __repr__(self) -> str:
        return repr(self.value)


def _keys(mapping: Mapping[Any, Any]) -> list[Any]:
    return sorted(mapping, key=repr)  # so that the order of a dict may change between calls


def _fields(value: Any) -> list[str] | None:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    return [field.name for field in dataclasses.fields(value)]


def flatten(structure: Any, tensors: list[torch.Tensor]) -> Any:
    """Appends the tensors. Returns a signature, equal for structures that one program serves."""
    if isinstance(structure, torch.Tensor):
        tensors.append(structure)
        return structure.shape, structure.dtype
    kind = type(structure)
    if kind in custom_parsers:
        return kind, flatten(tuple(custom_parsers[kind].yieldTensors(structure)), tensors)
    if isinstance(structure, tuple | list):
        return kind, tuple([flatten(item, tensors) for item in structure])
    if isinstance(structure, MutableMapping):
        return kind, tuple([(key, flatten(structure[key], tensors)) for key in _keys(structure)])
    if (fields := _fields(structure)) is not None:
        return kind, tuple([flatten(getattr(structure, name), tensors) for name in fields])
    return _Frozen(structure)


def tensors_of(structure: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    flatten(structure, tensors)
    return tensors


def rebuild(structure: Any, tensors: Iterator[Any]) -> Any:
    """The structure, with its tensors replaced in the order of `flatten`."""
    if isinstance(structure, torch.Tensor):
        return next(tensors)
    kind = type(structure)
    if kind in custom_parsers:
        return custom_parsers[kind].reconstruct(structure, tensors)
    if isinstance(structure, tuple | list):
        items = [rebuild(item, tensors) for item in structure]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if isinstance(structure, MutableMapping):
        mapping = copy.copy(structure)
        for key in _keys(structure):
            mapping[key] = rebuild(structure[key], tensors)
        return mapping
    if (fields := _fields(structure)) is not None:
        record = copy.copy(structure)
        for name in fields:
            object.__setattr__(record, name, rebuild(getattr(structure, name), tensors))
        return record
    return structure
