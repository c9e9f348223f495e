"""Gives Lightning the IPU's names back. The engine loads only when a program uses one."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_NAMES = {
    "accelerators": ["IPUAccelerator"],
    "accelerators.ipu": ["IPUAccelerator"],
    "strategies": ["IPUStrategy"],
    "strategies.ipu": ["IPUStrategy"],
    "plugins": ["IPUPlugin", "IPUPrecisionPlugin"],
    "plugins.precision": ["IPUPrecisionPlugin"],
    "plugins.precision.ipu": ["IPUPrecisionPlugin"],
    "plugins.precision.ipu_precision": ["IPUPrecisionPlugin"],
    "plugins.training_type": ["IPUPlugin"],
    "plugins.training_type.ipu": ["IPUPlugin"],
}


def _trainers() -> Any:
    return importlib.import_module("lightning_graphcore._trainers")


def _add_names(lightning: ModuleType, path: str, names: list[str]) -> None:
    full_name = f"{lightning.__name__}.{path}"
    if full_name not in sys.modules:
        parent, _, child = full_name.rpartition(".")
        sys.modules[full_name] = ModuleType(full_name)
        setattr(sys.modules[parent], child, sys.modules[full_name])
    attributes = vars(sys.modules[full_name])
    original = attributes.get("__getattr__")

    def look_up(name: str) -> Any:
        if name in names:
            return _trainers().class_named(name, lightning)
        if original:
            return original(name)
        raise AttributeError(f"module '{full_name}' has no attribute '{name}'")

    attributes["__getattr__"] = look_up


def _may_ask_for_ipus(arguments: dict[str, Any]) -> bool:
    return (
        "ipus" in arguments
        or arguments.get("accelerator") == "ipu"
        or arguments.get("strategy") == "ipu_strategy"
        or "lightning_graphcore" in sys.modules
    )


def extend(lightning: Any) -> None:
    if hasattr(lightning.accelerators, "IPUAccelerator"):  # an old release, with its own
        return
    for path, names in _NAMES.items():
        _add_names(lightning, path, names)
    initialise = lightning.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_for_ipus(trainer: Any, *args: Any, **arguments: Any) -> None:
        if _may_ask_for_ipus(arguments):
            arguments = _trainers().with_ipu_parts(arguments, lightning)
        initialise(trainer, *args, **arguments)

    lightning.Trainer.__init__ = initialise_for_ipus
