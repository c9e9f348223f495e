"""Compiles a module's calls in place, as `nn.Module.compile` does."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tremula.inspection import executor_finders
from tremula.torch import private
from tremula.torch.compile.parts.whole import SplittingFunction


def compile_module(module: torch.nn.Module, strict: bool) -> torch.nn.Module:
    if isinstance(module, DistributedDataParallel):  # its own work is to talk to other processes
        compile_module(module.module, strict)
        return module
    if not isinstance(private.compiled_call(module), SplittingFunction):
        private.set_compiled_call(module, lambda call: SplittingFunction(call, strict))
    private.compiled_call(module).strict = strict
    return module


def _behind_a_wrapper(given: Any) -> Any:
    return isinstance(given, DistributedDataParallel) and private.compiled_call(given.module)


executor_finders.append(_behind_a_wrapper)
