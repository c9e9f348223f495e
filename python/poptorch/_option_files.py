"""Options from text. It is parsed, and never executed."""

import ast
import functools
import json
import os
from typing import Any

import torch

import popart
from poptorch import _strategies, enums
from poptorch._option_group import OptionGroup
from poptorch._option_groups import TensorLocationSettings

_MAX_BYTES = 1 << 20
_CLASSES = (
    "Stage",
    "Phase",
    "PipelinedExecution",
    "ShardedExecution",
    "SerialPhasedExecution",
    "ParallelPhasedExecution",
)
_BUILDERS = (OptionGroup, _strategies.Strategy, _strategies.Stage, _strategies.Phase)


class ConfigFileError(Exception):
    """A line of an options file, or an entry of JSON options, that cannot be applied."""


def _enumerations(module: Any) -> dict[str, Any]:
    return {
        name: dict(kind.__members__)
        for name, kind in vars(module).items()
        if hasattr(kind, "__members__")
    }


@functools.cache
def _names() -> dict[str, Any]:
    """All that a line may mention, as nested dicts."""
    own = _enumerations(enums) | {name: getattr(_strategies, name) for name in _CLASSES}
    own |= {"TensorLocationSettings": TensorLocationSettings, "enums": _enumerations(enums)}
    dtypes = {name: getattr(torch, name) for name in ("half", "float", "float16", "float32")}
    return own | {"poptorch": own, "popart": _enumerations(popart), "torch": dtypes, "int": int}


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, dict) and name in owner:
        return owner[name]
    is_public = not name.startswith("_") or name.lower() == "_popart"
    if isinstance(owner, _BUILDERS) and is_public and name not in ("loadFromFile", "from_json"):
        return getattr(owner, name)
    raise ValueError(f"'{name}' cannot be used here")


def _evaluate(node: ast.expr, scope: Any) -> Any:
    """`scope` has the first name of a chain; arguments see only `_names`."""
    if isinstance(node, ast.Name):
        return _member(scope, node.id)
    if isinstance(node, ast.Attribute):
        return _member(_evaluate(node.value, scope), node.attr)
    if isinstance(node, ast.Call):
        args = [_evaluate(x, _names()) for x in node.args]
        return _evaluate(node.func, scope)(
            *args, **{str(k.arg): _evaluate(k.value, _names()) for k in node.keywords}
        )
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate(item, _names()) for item in node.elts]
    return ast.literal_eval(node)


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ConfigFileError(f"{path} is larger than 1 MiB, so it is not a file of options.")
    try:
        return data.decode("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise ConfigFileError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def apply_lines(options: OptionGroup, lines: list[str], path: str | os.PathLike[str]) -> None:
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        try:
            call = ast.parse(line, mode="eval").body
            if not isinstance(call, ast.Call):
                raise ValueError("expected a call such as deviceIterations(4)")
            _evaluate(call, options)
        except Exception as error:
            raise ConfigFileError(f"{path}, line {number}: {error}\n> {line[:200]}") from None


def _from_json(value: Any) -> Any:
    """A string may name a member of an enumeration, or a type."""
    found: Any = _names()
    for part in value.split(".") if isinstance(value, str) else ():
        found = found.get(part) if isinstance(found, dict) else None
    return found if isinstance(found, int | torch.dtype) else value


def apply_json(options: OptionGroup, text: str) -> None:
    try:
        entries = json.loads(text).items()
    except (ValueError, AttributeError) as error:
        raise ConfigFileError(f"The options are not a JSON object: {error}") from None
    for name, value in entries:
        try:
            setter = functools.reduce(_member, name.split("."), options)
            setter(*map(_from_json, value if isinstance(value, list) else [value]))
        except Exception as error:
            raise ConfigFileError(f"The JSON option '{name}': {error}") from None
