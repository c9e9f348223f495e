"""Turns a Trainer's arguments, in any of their spellings, into IPU parts for its own Lightning."""

import functools
import importlib
import operator
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from lightning_graphcore.accelerator import IPUAccelerator
from lightning_graphcore.precision import IPUPrecision
from lightning_graphcore.strategy import IPUPlugin, IPUStrategy

_NAMED: dict[str, type] = {
    "IPUAccelerator": IPUAccelerator,
    "IPUStrategy": IPUStrategy,
    "IPUPlugin": IPUPlugin,
    "IPUPrecisionPlugin": IPUPrecision,
}


def _base(kind: Any, lightning: ModuleType) -> Any:
    path = kind._lightning_base
    if path == "plugins.Precision" and not hasattr(lightning.plugins, "Precision"):
        path = "plugins.PrecisionPlugin"  # its name before 2.1
    return operator.attrgetter(path)(lightning)


def _blank(kind: type, lightning_name: str) -> Any:
    """Pickles name this."""
    return object.__new__(_based(kind, importlib.import_module(lightning_name)))


@functools.cache
def _based(kind: type, lightning: ModuleType) -> Any:
    base = _base(kind, lightning)
    if kind is IPUPlugin:  # also this Lightning's IPUStrategy
        base = _based(IPUStrategy, lightning)

    def reduce(part: Any, _: int) -> Any:
        if type(part) is not based:  # a subclass has a name of its own
            return object.__reduce_ex__(part, 2)
        return _blank, (kind, lightning.__name__), *object.__reduce_ex__(part, 2)[2:]

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce}
    based = type(kind.__name__, (kind, base), members | {"_lightning_name": lightning.__name__})
    return based


def class_named(name: str, lightning: ModuleType) -> Any:
    return _based(_NAMED[name], lightning)


def _adopted(part: Any, lightning: ModuleType) -> Any:
    if not hasattr(part, "_lightning_base") or hasattr(part, "_lightning_name"):
        return part
    kind: type = type(part)
    part.__class__ = _based(kind, lightning)
    _base(type(part), lightning).__init__(part, **getattr(part, "_base_arguments", {}))
    return part


def with_ipu_parts(arguments: dict[str, Any], lightning: Any) -> dict[str, Any]:
    """The arguments are left as they are unless one asks for IPUs."""
    if lightning.__version__.startswith("1."):
        raise ValueError(
            f"lightning_graphcore needs Lightning 2, and this is {lightning.__version__}. Use "
            "that release's own IPU classes, or Trainer(accelerator='ipu')."
        )
    arguments = dict(arguments)
    if ipus := arguments.pop("ipus", None):
        arguments |= {"devices": ipus, "accelerator": arguments.get("accelerator") or "ipu"}
    given = arguments.get("plugins") or []
    plugins = [_adopted(p, lightning) for p in (given if isinstance(given, Iterable) else [given])]
    accelerator = _adopted(arguments.get("accelerator") or "auto", lightning)
    strategy = next(
        (p for p in plugins if isinstance(p, IPUStrategy)),
        _adopted(arguments.get("strategy") or "auto", lightning),
    )
    if type(accelerator) is lightning.accelerators.IPUAccelerator and not isinstance(
        accelerator, IPUAccelerator
    ):
        accelerator = "ipu"  # 2.0's own would have the Trainer rebuild our loaders
    names_accelerator = accelerator == "ipu" or isinstance(accelerator, IPUAccelerator)
    names_strategy = strategy == "ipu_strategy" or isinstance(strategy, IPUStrategy)
    if not names_accelerator and not names_strategy:
        return arguments
    if (not names_accelerator and accelerator != "auto") or (
        not names_strategy and strategy != "auto"
    ):
        raise ValueError(
            f"accelerator={accelerator!r} does not go with strategy={strategy!r}. For IPUs, use "
            "accelerator='ipu', and an IPUStrategy or no strategy."
        )

    if isinstance(strategy, str):
        strategy = _based(IPUStrategy, lightning)()
    if isinstance(accelerator, str):
        accelerator = _based(IPUAccelerator, lightning)()
    strategy._serve_new_trainer(set(arguments))
    plugins = [p for p in plugins if p is not strategy]
    precisions = [
        p
        for p in (*plugins, _adopted(strategy._precision_plugin, lightning))
        if isinstance(p, _base(IPUPrecision, lightning))
    ]
    if not precisions:
        plugins.append(_based(IPUPrecision, lightning)(arguments.pop("precision", None) or 32))
    elif not isinstance(precisions[0], IPUPrecision):
        raise ValueError(
            f"{type(precisions[0]).__name__} does not work on IPUs. Use Trainer(precision=...)."
        )
    if _adopted(strategy.accelerator, lightning):
        accelerator = "auto"
    return arguments | {"accelerator": accelerator, "strategy": strategy, "plugins": plugins}
