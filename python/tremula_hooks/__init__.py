"""Adds the IPU's names, and Tremula's, to other packages, as those are imported.

`tremula.pth` runs this at each start of Python, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Each package, and the module whose `extend` takes it.
_EXTENDED = {
    "accelerate.utils.dataclasses": "tremula_hooks.accelerate",
    "lightning.pytorch": "tremula_hooks.lightning",
    "pytorch_lightning": "tremula_hooks.lightning",
}
_HOROVOD = {
    "horovod.torch": "tremula.command.horovod",
    "horovod.tensorflow": "tremula.command.horovod_tensorflow",
}
_SUPPLIED = ("tensorflow.compiler.plugin", "ipu_sparse_ops.host_utils")


class _Extender:
    """Stands first among the finders."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _EXTENDED:
            return None
        # Python itself asks any finder that is older than `find_spec`, if it still knows those.
        later = [
            f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")
        ]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # an archive has one loader for all its modules
                __import__(_EXTENDED[name], fromlist=["extend"]).extend(module)

        spec.loader.exec_module = execute_and_extend
        return spec


class _TensorFlowNames:
    """Finds the modules that only Graphcore's TensorFlow and its examples' builds had."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "tensorflow.python.ipu" and not name.startswith(_SUPPLIED):
            return None
        from tremula_hooks import tensorflow

        return tensorflow.find_spec(name)


class _HorovodStandIn:
    """Stands last, so a real Horovod wins."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        from importlib.machinery import ModuleSpec

        is_ours = name == "horovod" or (name in _HOROVOD and not path)
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _HOROVOD:
            horovod = __import__(_HOROVOD[module.__name__], fromlist=["init"])
            vars(module).update({n: x for n, x in vars(horovod).items() if not n.startswith("_")})


class _PopTorchDistribution:
    """Answers programs that ask which `poptorch` is installed. Installers list, and do not ask."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[Any]:
        asked = (getattr(context, "name", None) or "").lower()
        name = "_".join(filter(None, asked.replace("-", "_").replace(".", "_").split("_")))
        if name not in ("poptorch", "poptorch_geometric"):
            return []
        from tremula_hooks.distribution import Distribution

        return [Distribution(name)]


def _add_once(kind: type, position: int) -> None:
    if not any(isinstance(finder, kind) for finder in sys.meta_path):
        sys.meta_path.insert(position, kind())


def stand_in_for_horovod() -> None:
    _add_once(_HorovodStandIn, len(sys.meta_path))


def extend_on_import(package: str, module: str) -> None:
    _EXTENDED[package] = module
    _add_once(_Extender, 0)


def install() -> None:
    _add_once(_TensorFlowNames, 0)
    _add_once(_Extender, 0)
    _add_once(_PopTorchDistribution, len(sys.meta_path))
    if "POPDIST_NUM_TOTAL_REPLICAS" in os.environ:  # under poprun
        stand_in_for_horovod()
