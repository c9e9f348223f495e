"""Guards what a call used of the libraries' own modules, classes and settings.

Each must later be as the call left it. So a flag that a library sets on first use does not count,
and a call that changes a setting is repeated only where that change is no longer needed.
"""

import operator
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from tremula._engine import Check
from tremula.torch import private
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import trust
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.sources import Attribute, Source, Variable

_GETTER, _SETTER = re.compile(r"_?(get|is|are|has)_"), re.compile(r"_?set_")
_DESCRIPTIONS = {"__module__", "__doc__", "__dict__", "__name__", "__spec__"}


class _Entry(NamedTuple):
    items: dict[str, Any]
    name: str
    value: Any
    owner: Source


_call = operator.methodcaller("__call__")


class Libraries:
    def __init__(self, nodes: GuardBuilder) -> None:
        self._nodes = nodes
        self._entries: dict[tuple[int, str], _Entry] = {}
        self._classes: list[tuple[dict[str, Any], Source]] = []
        self._getters: dict[str, Callable[[], Any]] = {}

    def read(self, items: dict[str, Any], name: str, owner: Source) -> None:
        if (id(items), name) not in self._entries:
            self._entries[id(items), name] = _Entry(items, name, items.get(name, MISSING), owner)

    def add_class(self, items: dict[str, Any], source: Source) -> None:
        self._classes.append((items, source))

    def add_getter(self, getter: Callable[[], Any]) -> None:
        self._getters[getter.__name__] = getter

    def on_pytorch_call(self, function: Any, is_followed: bool) -> None:
        """Of one of PyTorch's C functions. Operators are seen elsewhere."""
        name = function.__name__
        if private.is_operator(function) or name in private.COVERED_SETTINGS:
            return
        if _GETTER.match(name):
            self.add_getter(function)
        elif _SETTER.match(name) and (getter := private.getter_for(name)):
            self.add_getter(getter)
        elif is_followed:
            cause = f"It calls {name}(), whose effect or result a program cannot repeat."
            raise Refusal(Kind.CODE, cause)

    def finish(self, names: set[str], has_run: Callable[[types.CodeType], bool]) -> None:
        """Once all patches are undone. `names` are those in the code that has run."""

        def is_used(name: str, value: Any, is_named: bool) -> bool:
            functions = [f for f in trust.functions_in(value) if type(f) is types.FunctionType]
            if functions:
                return any(has_run(f.__code__) for f in functions)
            return is_named and name not in _DESCRIPTIONS

        for items, name, value, owner in self._entries.values():
            now = items.get(name, MISSING)
            is_counter = type(now) is int and now != value
            if now is not MISSING and not is_counter and is_used(name, now, True):
                self._nodes.pin(items, name, Attribute(owner, name))
        for items, source in self._classes:
            self._nodes.expect(self._nodes.constant(items, source), Check.Size, None, len(items))
            for name, value in items.items():
                if type(value) is not int and is_used(name, value, name in names):
                    self._nodes.pin(items, name, Attribute(source, name))
        for name, getter in self._getters.items():
            try:
                value = getter()
            except (TypeError, RuntimeError):  # it asks about its arguments, and not a setting
                continue
            if type(value) in (bool, int, float, str, type(None)):
                node = self._nodes.constant(getter, Variable(f"{name}()"))
                self._nodes.expect(self._nodes.call(node, _call), Check.Equal, value)
