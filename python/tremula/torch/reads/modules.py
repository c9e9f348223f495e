"""Guards the globals that code uses, and the attributes that it reads from modules."""

import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from tremula.torch import collectives, private
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import built_ins, kinds, trust
from tremula.torch.reads.built_ins import Verdict
from tremula.torch.reads.bytecode import Names
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.libraries import Libraries
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Attribute, Source, Variable

_GLOBALS = Variable("")


def _is_fixed(value: Any) -> bool:
    """Whether it is code, or a place that holds code, whose identity is all there is to check."""
    kind = type(value)
    if kind is types.FunctionType:
        return not trust.has_users_code(value)
    if kind is types.BuiltinFunctionType:
        return not kinds.is_bound_to_state(value)
    return issubclass(kind, type | types.ModuleType)


def _is_harmless(value: Any) -> bool:
    """Whether a user's reading it needs no more than a library's does."""
    if type(value) is types.BuiltinFunctionType:
        return built_ins.of_function(value) is Verdict.PURE
    if issubclass(type(value), type):
        return built_ins.of_class(value) is Verdict.PURE
    if issubclass(type(value), types.ModuleType):
        return trust.is_library_module(value)
    return value is not MISSING and (type(value) is types.FunctionType or kinds.is_stateless(value))


def _has_plain_test(value: Any) -> bool:
    """Whether it is a class of which `isinstance` asks nothing but its identity."""
    is_class = issubclass(type(value), type)
    return is_class and type(value).__instancecheck__ is type.__instancecheck__


class Modules:
    def __init__(
        self, snapshot: Snapshot, libraries: Libraries, watch: Callable[[Any], None]
    ) -> None:
        """`watch` follows a module or a class that only a library's code has reached."""
        self._snapshot, self._libraries, self._watch = snapshot, libraries, watch

    def read_globals(self, frame: types.FrameType, names: Names) -> None:
        """Of code that is followed."""
        snapshot, namespace = self._snapshot, self._snapshot.globals(frame.f_globals, _GLOBALS)
        for name in names.globals:
            value = namespace.before.get(name, MISSING)
            is_called = name in names.only_called
            if value is MISSING:
                snapshot.read(namespace, name)
                self._read_built_in(frame.f_builtins, name, is_called)
            elif name in names.only_tested and _has_plain_test(value):
                snapshot.pin(namespace, name)
            elif _is_fixed(value) and not (type(value) is types.BuiltinFunctionType and is_called):
                snapshot.pin(namespace, name)
                self._follow(value, Variable(name))
            elif type(value) is types.BuiltinFunctionType and _is_fixed(value):
                snapshot.pin(namespace, name)  # its call will be seen
            else:
                snapshot.read(namespace, name)
        for name in names.imports:
            package = frame.f_globals.get("__package__")
            if name[0] != "." or package:
                full_name = importlib.util.resolve_name(name, package)
                self.read_import(full_name)
                self.read_import(full_name.partition(".")[0])

    def _read_built_in(self, items: dict[str, Any], name: str, is_called: bool) -> None:
        value = items.get(name, MISSING)
        if value is MISSING or not (_is_fixed(value) or kinds.is_stateless(value)):
            self._snapshot.read(self._snapshot.globals(items, _GLOBALS), name)
            return
        self._libraries.read(items, name, _GLOBALS)
        if type(value) is types.BuiltinFunctionType and not is_called and value is not id:
            self._snapshot.on_reach(value)

    def read_import(self, name: str) -> None:
        if name in sys.modules:
            self._libraries.read(sys.modules, name, Variable("sys.modules"))
            self._snapshot.root(sys.modules[name], Variable(name))

    def read_library_globals(self, frame: types.FrameType) -> None:
        items = frame.f_globals
        if items.get("__name__") == "torch.distributed.distributed_c10d":
            self._libraries.add_getter(collectives.membership)  # no global holds the group itself
        for name in frame.f_code.co_names:
            if name in items:
                self._read_for_library(items, name)

    def read_attribute(self, module: types.ModuleType, name: str, is_followed: bool) -> bool:
        """Of a library's module. Tells whether that is all that any reader needs."""
        items = slot_value(module, "__dict__")
        value, owner = items.get(name, MISSING), Variable(str(items.get("__name__")))
        if type(module) is private.OPERATOR_NAMESPACE and type(value) is types.FunctionType:
            cause = f"It calls {owner}.{name}, which has been replaced."  # no mode could find it
            raise Refusal(Kind.OPERATOR, cause, "Give the wrapper a name of its own.")
        if not is_followed:
            self._read_for_library(items, name)
            return name == "__spec__" or _is_harmless(value)  # each import reads that
        if value is MISSING or _is_fixed(value) or kinds.is_stateless(value):
            self._libraries.read(items, name, owner)
            self._follow(value, Attribute(owner, name))
        else:
            self._snapshot.read(self._snapshot.globals(items, owner), name)
        return value is not MISSING

    def _read_for_library(self, items: dict[str, Any], name: str) -> None:
        value, owner = items.get(name, MISSING), Variable(str(items.get("__name__")))
        if trust.has_users_code(value):
            self._snapshot.read(self._snapshot.globals(items, owner), name)
            return
        self._libraries.read(items, name, owner)
        if issubclass(type(value), type | types.ModuleType):
            self._watch(value)

    def _follow(self, value: Any, source: Source) -> None:
        if issubclass(type(value), type | types.ModuleType):
            self._snapshot.root(value, source)
        elif type(value) is types.BuiltinFunctionType:
            self._snapshot.on_reach(value)
