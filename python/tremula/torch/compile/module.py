"""Compiles a module's calls in place, as `nn.Module.compile` does."""

import torch

from tremula.torch import private
from tremula.torch.compile.function import CompiledFunction


def compile_module(module: torch.nn.Module, strict: bool) -> torch.nn.Module:
    if not isinstance(private.compiled_call(module), CompiledFunction):
        private.set_compiled_call(module, lambda call: CompiledFunction(call, strict))
    private.compiled_call(module).strict = strict
    return module
