"""Gives Lightning the IPU's names back. The engine loads only when a program uses one."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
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
    for name in names:  # releases 2.1 to 2.3 have classes here that only raise
        attributes.pop(name, None)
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


@contextlib.contextmanager
def _ipus_hidden(lightning: Any) -> Iterator[None]:
    from unittest import mock

    trainer = lightning.trainer
    with contextlib.ExitStack() as patches:
        for module in (trainer.setup, trainer.connectors.accelerator_connector):
            patches.enter_context(mock.patch.object(module, "_IPU_AVAILABLE", False, create=True))
        accelerator = lightning.accelerators.IPUAccelerator
        patches.enter_context(mock.patch.object(accelerator, "is_available", lambda: False))
        yield


def _only_on_request(lightning: Any) -> None:
    """Releases up to 2.0 have their own IPU classes, and pick them wherever `poptorch` imports."""
    initialise = lightning.Trainer.__init__
    parts = lightning.accelerators.IPUAccelerator, lightning.strategies.IPUStrategy

    @functools.wraps(initialise)
    def initialise_as_asked(trainer: Any, *args: Any, **arguments: Any) -> None:
        given = arguments.get("accelerator"), arguments.get("strategy")
        asks = arguments.get("ipus") or any(
            isinstance(x, parts) or x in ("ipu", "ipu_strategy") for x in given
        )
        with contextlib.nullcontext() if asks else _ipus_hidden(lightning):
            initialise(trainer, *args, **arguments)

    lightning.Trainer.__init__ = initialise_as_asked


def extend(lightning: Any) -> None:
    own = getattr(lightning.accelerators, "IPUAccelerator", None)
    if hasattr(own, "is_available"):
        return _only_on_request(lightning)
    for path, names in _NAMES.items():
        _add_names(lightning, path, names)
    initialise = lightning.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_for_ipus(trainer: Any, *args: Any, **arguments: Any) -> None:
        if _may_ask_for_ipus(arguments):
            arguments = _trainers().with_ipu_parts(arguments, lightning)
        initialise(trainer, *args, **arguments)

    lightning.Trainer.__init__ = initialise_for_ipus
