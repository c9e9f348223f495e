"""Records which attributes and globals a captured `forward` reads."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from tremula.errors import is_users, is_users_module
from tremula.torch import structures
from tremula.torch.reads.bytecode import names_in
from tremula.torch.reads.guards import MISSING


class Read(NamedTuple):
    holder: Any  # a dict of attributes or globals, or a closure's cell
    name: str
    path: str
    first_value: Any


def held_value(holder: Any, name: str) -> Any:
    if isinstance(holder, dict):
        return holder.get(name, MISSING)
    try:
        return getattr(holder, name)
    except ValueError:  # an empty cell
        return MISSING


class Reads:
    """Of the layers, of the objects that those hold, and of the functions that use them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.found: dict[tuple[int, str], Read] = {}  # by the holder's id, and the name
        self._owners = {id(layer): (vars(layer), path) for path, layer in module.named_modules()}
        self._codes: set[types.CodeType] = set()
        self._patches, self._patched = contextlib.ExitStack(), set[type]()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._patches:
            self._watch_class(torch.nn.Module)
            yield

    def add_all_attributes(self) -> None:
        """For a graph that was not captured here."""
        for attributes, path in list(self._owners.values()):
            for name, value in attributes.items():
                if not isinstance(value, torch.Tensor):
                    self.found[id(attributes), name] = Read(
                        attributes, name, _joined(path, name), value
                    )

    def _watch_class(self, kind: type) -> None:
        original: Any = kind.__getattribute__

        def get(owner: Any, name: str) -> Any:
            if id(owner) in self._owners and threading.get_ident() == self._thread:
                self._note(owner, name, sys._getframe(1))
            return original(owner, name)

        if kind not in self._patched:
            self._patched.add(kind)
            self._patches.enter_context(mock.patch.object(kind, "__getattribute__", get))

    def _note(self, owner: Any, name: str, frame: types.FrameType) -> None:
        if is_users(frame):
            self._add_globals(frame.f_code, frame.f_globals)
            if name in names_in(frame.f_code).appended:
                return
        if name.startswith("__"):
            return
        member = getattr(type(owner), name, None)
        if name == "forward" or not isinstance(member, types.FunctionType | property):
            attributes, path = self._owners[id(owner)]
            self._add(attributes, name, _joined(path, name))
        if name == "forward":
            self._reach(member, "")

    def _add(self, holder: Any, name: str, path: str) -> None:
        if (id(holder), name) not in self.found:
            value = held_value(holder, name)
            self.found[id(holder), name] = Read(holder, name, path, value)
            self._reach(value, path)

    def _add_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if code not in self._codes:
            self._codes.add(code)
            for name in names_in(code).globals:
                if name in namespace and name not in names_in(code).appended:
                    self._add(namespace, name, name)

    def _reach(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind is types.FunctionType and is_users_module(value.__module__ or ""):
            self._add_globals(value.__code__, value.__globals__)
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                if name not in names_in(value.__code__).appended:
                    self._add(cell, "cell_contents", name)
        elif kind is types.SimpleNamespace:
            for name in vars(value):
                self._add(vars(value), name, _joined(path, name))
        elif isinstance(value, torch.nn.Module):
            self._owners.setdefault(id(value), (vars(value), path))
        elif _holds_settings(kind) and hasattr(value, "__dict__"):
            self._owners.setdefault(id(value), (vars(value), path))
            self._watch_class(kind)


def _holds_settings(kind: type) -> bool:
    is_users_kind = is_users_module(kind.__module__) or kind.__module__ == "argparse"
    return is_users_kind and structures.is_record(kind)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
