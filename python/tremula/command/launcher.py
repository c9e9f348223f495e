"""Runs a script with stand-ins for Poplar-linked libraries, Horovod and TensorFlow 1."""

import ctypes
import importlib
import importlib.util
import os
import re
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tremula_hooks
from tremula.command import tensorflow_1
from tremula.errors import Error
from tremula.log import logger

_SDK_LIBRARY = re.compile(r"lib(pop\w+|gcl\w*|snap)\.so")


class _AbsentLibrary:
    def __init__(self, path: str) -> None:
        logger.warning(
            f"{path} is not loaded: it needs Graphcore's SDK. Its custom ops must be built in or "
            "registered."
        )
        self._name = path

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*_: Any) -> None:
            raise Error(
                f"{name}() is in {self._name}, which needs Graphcore's SDK. Replace the call."
            )

        return refuse


def _forgiving(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_or_stand_in(path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(path, *args, **kwargs)
        except OSError as error:
            # Installed packages probe for optional libraries, and must see them missing.
            is_scripts = not re.search("(site|dist)-packages", sys._getframe(1).f_code.co_filename)
            never_built = is_scripts and os.sep in str(path) and not os.path.exists(path)
            if never_built or _SDK_LIBRARY.search(f"{error} {error.__cause__}"):
                return _AbsentLibrary(str(path))
            raise

    return load_or_stand_in


def extend(torch: Any) -> None:
    torch.ops.load_library = _forgiving(torch.ops.load_library)


def _stand_in_for_libraries() -> None:
    ctypes.cdll.LoadLibrary = _forgiving(ctypes.cdll.LoadLibrary)  # type: ignore[method-assign]
    tremula_hooks.extend_on_import("torch", __name__)
    if "torch" in sys.modules:
        extend(sys.modules["torch"])
    real = ctypes.CDLL

    class Loader(type):
        """Keeps CDLL a class, since other code tests for it."""

        __call__ = staticmethod(_forgiving(real))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    ctypes.CDLL = Loader("CDLL", (real,), {})  # type: ignore[misc,assignment]


def _stand_in_for_packages() -> None:
    tremula_hooks.stand_in_for_horovod()
    if importlib.util.find_spec("examples_utils") is None:
        sys.modules["examples_utils"] = types.ModuleType("examples_utils")
    # It would build the library with Graphcore's compiler flags first.
    utilities: Any = importlib.import_module("examples_utils")
    utilities.load_lib = lambda path, *_, **__: _AbsentLibrary(str(path))


def run(script: Path, arguments: list[str]) -> None:
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    tensorflow_1.restore_for(script)
    _stand_in_for_libraries()
    _stand_in_for_packages()
    runpy.run_path(str(script), run_name="__main__")
