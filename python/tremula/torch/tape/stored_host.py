"""A program's host functions as JSON, which names the tape's draws, generators and lines."""

from collections.abc import Sequence
from typing import Any

import torch

from tremula.torch.fallback import HostOp, TensorSpec, warn_of_fallback
from tremula.torch.private import OpOverload
from tremula.torch.tape import draws
from tremula.torch.tape.digest import Digest
from tremula.torch.tape.entries import operator_named


class UnstorableError(Exception):
    """A program holds something that a cache entry cannot say."""


def _as_json(value: Any) -> Any:
    """What JSON lacks becomes an object with one key."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_as_json(item) for item in value]
    if kind is tuple:
        return {"tuple": _as_json(list(value))}
    if kind is dict:
        return {"dict": _as_json(list(value.items()))}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is TensorSpec:
        return {"tensor": _as_json([value.shape, value.dtype])}
    if kind is torch.device:
        return {"device": str(value)}
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    raise UnstorableError(f"an argument of type {kind.__name__}")


_MAKERS: dict[str, Any] = {
    "tuple": tuple,
    "dict": dict,
    "complex": lambda parts: complex(*parts),
    "tensor": lambda parts: TensorSpec(*parts),
    "device": torch.device,
    "torch": lambda name: getattr(torch, name),
}


def _from_json(data: Any) -> Any:
    if type(data) is dict:
        ((kind, contents),) = data.items()
        return _MAKERS[kind](_from_json(contents))
    return [_from_json(item) for item in data] if type(data) is list else data


class StoredHost:
    def __init__(self, digest: Digest, generators: Sequence[torch.Generator]) -> None:
        self._digest, self._generators = digest, generators
        self._line_numbers = {line: k for k, line in enumerate(digest.lines)}
        self._draw_numbers = {id(draw): k for k, draw in enumerate(digest.draws)}

    def number_of_line(self, line: str) -> int:
        if line not in self._line_numbers:
            raise UnstorableError(f"the line {line}, which is not the tape's")
        return self._line_numbers[line]

    def describe(self, functions: list[Any]) -> list[Any]:
        return [self._describe(function, functions) for function in functions]

    def _describe(self, function: Any, functions: list[Any]) -> list[Any]:
        match function:
            case draws.Draws() if all(id(x.operation) in self._draw_numbers for x in function.all):
                return ["draw", [self._draw_numbers[id(x.operation)] for x in function.all]]
            case draws.SavedState():
                return ["save", self._generators.index(function.generator)]
            case draws.RestoredState():
                return ["restore", functions.index(function.saved)]
            case HostOp(function=OpOverload()):
                call = _as_json([function.args, function.kwargs, function.results])
                return ["operator", function.name, call, self.number_of_line(function.line)]
        raise UnstorableError(function.name)

    def restore(self, described: list[Any]) -> list[Any]:
        functions: list[Any] = []
        for description in described:
            functions.append(self._restore(description, functions))
        return functions

    def _restore(self, description: list[Any], earlier: list[Any]) -> Any:
        match description:
            case "draw", numbers:
                operations = [self._digest.draws[number] for number in numbers]
                return draws.Draws([draws.plan(x, self._generators) for x in operations])
            case "save", number:
                return draws.SavedState(self._generators[number])
            case "restore", number:
                return draws.RestoredState(earlier[number])
        _, name, call, line_number = description
        args, kwargs, results = _from_json(call)
        line = self._digest.lines[line_number]
        warn_of_fallback(name, line, earlier)
        return HostOp(name, operator_named(name), args, kwargs, results, line)
