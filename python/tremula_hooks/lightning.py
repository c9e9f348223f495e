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
_CLASS_NAMES = "IPUAccelerator", "IPUStrategy", "IPUPlugin"
_READERS_OF_AVAILABILITY = (
    *("accelerators.ipu", "trainer.trainer", "trainer.setup"),
    "trainer.connectors.accelerator_connector",
)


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


def _parts(arguments: dict[str, Any]) -> list[Any]:
    plugins = arguments.get("plugins")
    plugins = plugins if isinstance(plugins, list | tuple) else [plugins]
    return [arguments.get("accelerator"), arguments.get("strategy"), *plugins]


def _asks_for_ipus(arguments: dict[str, Any]) -> bool:
    """By a name, or by an instance of one of the IPU's classes, whoever has defined it."""
    return bool(arguments.get("ipus")) or any(
        part in ("ipu", "ipu_strategy")
        or any(kind.__name__ in _CLASS_NAMES for kind in type(part).__mro__)
        for part in _parts(arguments)
    )


def _has_our_parts(arguments: dict[str, Any]) -> bool:
    return any(hasattr(part, "_lightning_base") for part in _parts(arguments))


@contextlib.contextmanager
def _ipus_hidden(lightning: Any) -> Iterator[None]:
    from unittest import mock

    with contextlib.ExitStack() as patches:
        for path in _READERS_OF_AVAILABILITY:
            module = sys.modules.get(f"{lightning.__name__}.{path}")
            if hasattr(module, "_IPU_AVAILABLE"):
                patches.enter_context(mock.patch.object(module, "_IPU_AVAILABLE", False))
        yield


def _only_on_request(lightning: Any) -> None:
    """Releases up to 2.0 have their own IPU classes, and pick them wherever `poptorch` imports."""
    initialise = lightning.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_as_asked(trainer: Any, *args: Any, **arguments: Any) -> None:
        if _has_our_parts(arguments):
            arguments = _trainers().with_ipu_parts(arguments, lightning)
        uses_own = _asks_for_ipus(arguments) and not _has_our_parts(arguments)
        with contextlib.nullcontext() if uses_own else _ipus_hidden(lightning):
            initialise(trainer, *args, **arguments)

    lightning.Trainer.__init__ = initialise_as_asked


def extend(lightning: Any) -> None:
    own = getattr(lightning.accelerators, "IPUAccelerator", None)
    # Up to 1.5 there are no strategies, and no accelerator has `is_available`.
    if hasattr(own, "is_available") or not hasattr(lightning, "strategies"):
        return _only_on_request(lightning)
    for path, names in _NAMES.items():
        _add_names(lightning, path, names)
    initialise = lightning.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_for_ipus(trainer: Any, *args: Any, **arguments: Any) -> None:
        if "ipus" in arguments or _asks_for_ipus(arguments):
            arguments = _trainers().with_ipu_parts(arguments, lightning)
        initialise(trainer, *args, **arguments)

    lightning.Trainer.__init__ = initialise_for_ipus
