"""Runs a script, and mends what only age or the missing SDK broke."""

import collections.abc
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import pickle
import runpy
import sys
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tremula
import tremula_hooks
from tremula.command import compiling, libraries, numpy_1, tensorflow_1
from tremula.log import logger

_OLD_CHECKPOINT = (
    "Since PyTorch 2.6, torch.load refuses a checkpoint that holds more than tensors, as it could "
    "run code. If you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
)


def _taking_verbose(initialise: Callable[..., None]) -> Callable[..., None]:
    """It was each scheduler's last argument, and only made it print."""
    count = len(inspect.signature(initialise).parameters)

    @functools.wraps(initialise)
    def initialise_quietly(*args: Any, verbose: Any = False, **kwargs: Any) -> None:
        initialise(*(args[:-1] if len(args) == count + 1 else args), **kwargs)

    return initialise_quietly


def _mend_torch(torch: Any) -> None:
    schedulers = torch.optim.lr_scheduler
    for kind in (getattr(schedulers, name) for name in schedulers.__all__):
        kind.__init__ = _taking_verbose(kind.__init__)
    torch.ops.load_library = libraries.forgiving(torch.ops.load_library)
    if "__init__" not in vars(torch.utils.data.Sampler):  # it took the data set, and ignored it
        torch.utils.data.Sampler.__init__ = lambda self, data_source=None: None


def _mend_torch_and_compile(torch: Any) -> None:
    _mend_torch(torch)
    tremula.autocompile()


def _mend_lightning(_: Any) -> None:
    from tremula.torch import private

    private.restore_scheduler_base()


def _mend_geometric(_: Any) -> None:
    from tremula.torch import private

    private.restore_fx_imports()


def _mend_builder(module: Any) -> None:
    """It would build the library with Graphcore's compiler flags first."""
    module.load_lib = lambda path, *_, **__: libraries.AbsentLibrary(path)


_MENDS: dict[str, Callable[[Any], None]] = {
    "numpy": numpy_1.restore,
    "torch": _mend_torch,
    "pytorch_lightning.__about__": _mend_lightning,  # which its package imports first
    "torch_geometric.nn.fx": _mend_geometric,
    "optimum.graphcore.custom_ops.utils": _mend_builder,
}


def extend(module: types.ModuleType) -> None:
    _MENDS[module.__name__](module)


def _mend_packages() -> None:
    for name in _MENDS:
        tremula_hooks.extend_on_import(name, __name__)
        if name in sys.modules:
            extend(sys.modules[name])
    tremula_hooks.stand_in_for_horovod()
    if importlib.util.find_spec("examples_utils") is None:
        sys.modules["examples_utils"] = types.ModuleType("examples_utils")
    _mend_builder(importlib.import_module("examples_utils"))


def _mend_python() -> None:
    for name in collections.abc.__all__:  # `collections` had these too, before Python 3.10
        vars(collections).setdefault(name, vars(collections.abc)[name])
    variables = sysconfig.get_config_vars()
    variables.setdefault("SO", variables["EXT_SUFFIX"])  # its name before Python 3.11


def run(target: str, arguments: list[str], is_module: bool = False, compiles: bool = False) -> None:
    """`target` is a script's path, or the name of a module."""
    sys.argv = [target, *arguments]
    sys.path[0] = os.getcwd() if is_module else str(Path(target).resolve().parent)
    if not is_module:
        tensorflow_1.restore_for(Path(target))
    libraries.stand_in()
    _mend_python()
    if compiles:
        _MENDS["torch"] = _mend_torch_and_compile
    _mend_packages()
    try:
        with (
            compiling.everything([Path(sys.path[0]), Path.cwd()])
            if compiles
            else contextlib.nullcontext()
        ):
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            elif compiles:
                compiling.run_script(target)
            else:
                runpy.run_path(target, run_name="__main__")
    except pickle.UnpicklingError as error:
        if "weights_only" in str(error):
            logger.error(_OLD_CHECKPOINT)
        raise
