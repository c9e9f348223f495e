"""Compiles a module's calls in place, as `nn.Module.compile` does."""

import torch

from tremula.torch import private
from tremula.torch.compile.function import CompiledFunction
from tremula.torch.compile.parts.whole import SplittingFunction


def compile_module(module: torch.nn.Module, strict: bool) -> torch.nn.Module:
    if not isinstance(private.compiled_call(module), CompiledFunction):
        private.set_compiled_call(module, lambda call: SplittingFunction(call, strict))
    private.compiled_call(module).strict = strict
    return module
