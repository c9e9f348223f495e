"""Compiles a module's calls in place, as `nn.Module.compile` does, and its other methods too."""

import dataclasses
import inspect
import types
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tremula.inspection import Explanation, Inspection, executor_finders
from tremula.torch import private
from tremula.torch.compile.parts.whole import SplittingFunction
from tremula.torch.reads import trust
from tremula.torch.reads.bytecode import codes_in

if TYPE_CHECKING:  # most modules have no other methods
    from tremula.torch.compile.parts.methods import Methods


def _own_classes(module: torch.nn.Module) -> list[type]:
    """The bases of the class that brought `forward` only manage a model, and may be huge."""
    kinds = [x for x in type(module).__mro__ if trust.is_from_users_file(x)]
    last = max((k for k, x in enumerate(kinds) if "forward" in vars(x)), default=len(kinds))
    return kinds[: last + 1]


def _computing_methods(module: torch.nn.Module) -> list[types.FunctionType]:
    """Those that name `forward`, a layer or a weight, or else another such method."""
    waiting = {
        (name, function): {x for code in codes_in(function.__code__) for x in code.co_names}
        for kind in _own_classes(module)
        for name, member in vars(kind).items()
        if type(member) is types.FunctionType and name != "forward" and not name.startswith("__")
        if type(function := inspect.unwrap(member)) is types.FunctionType
        if trust.of_code(function.__code__, function.__globals__) is trust.Trust.USER
    }
    members = *module.named_children(), *module.named_parameters(recurse=False)
    names, found = {"forward", *(name for name, _ in members)}, []
    while new := [key for key, used in waiting.items() if used & names]:
        for name, function in new:
            del waiting[name, function]
            names.add(name)
            found.append(function)
    return found


class CompiledModule(SplittingFunction):
    methods: "Methods | None" = None

    def follow_methods(self, module: torch.nn.Module) -> None:
        if self.strict:
            self.methods = None
        elif self.methods is None and (functions := _computing_methods(module)):
            from tremula.torch.compile.parts.methods import Methods

            self.methods = Methods(functions, self._function)

    def _inspect(self) -> Inspection:
        facts = super()._inspect()
        if self.methods is None:
            return facts
        eager_calls = facts.eager_calls + self.methods.eager_calls
        parts = facts.parts + self.methods.splitter.compiled_parts()
        return dataclasses.replace(facts, eager_calls=eager_calls, parts=parts)

    def _explain(self) -> Explanation:
        own = super()._explain()
        if self.methods is None or not self.methods.splitter.clock.running:
            return own
        other = self.methods.splitter.explanation()
        parts, obstacles = own.parts + other.parts, own.obstacles + other.obstacles
        return dataclasses.replace(other, parts=parts, obstacles=obstacles)


def compile_module(module: torch.nn.Module, strict: bool) -> torch.nn.Module:
    if isinstance(module, DistributedDataParallel):  # its own work is to talk to other processes
        compile_module(module.module, strict)
        return module
    if not isinstance(private.compiled_call(module), CompiledModule):
        private.set_compiled_call(module, lambda call: CompiledModule(call, strict))
    private.compiled_call(module).strict = strict
    private.compiled_call(module).follow_methods(module)
    return module


def _behind_a_wrapper(given: Any) -> Any:
    return isinstance(given, DistributedDataParallel) and private.compiled_call(given.module)


executor_finders.append(_behind_a_wrapper)
