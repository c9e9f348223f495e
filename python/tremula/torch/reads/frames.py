"""Sees which Python code and which built-in functions a recorded call runs."""

import cProfile
import functools
import importlib._bootstrap
import inspect
import os
import sys
import types
import warnings
from typing import Any

import torch

from tremula._engine import Load
from tremula.torch import private
from tremula.torch.effects.stand_ins import StandIns
from tremula.torch.obstacles import Kind, Obstacles, Pause
from tremula.torch.reads import purity
from tremula.torch.reads.attributes import Attributes
from tremula.torch.reads.bytecode import names_in
from tremula.torch.reads.snapshot import Snapshot

# These are no part of the call: they act only once, or ask about the machine.
_ASIDE = {
    inspect.unwrap(function).__code__
    for function in (
        importlib._bootstrap._find_and_load,  # type: ignore[attr-defined]
        warnings._showwarnmsg,  # type: ignore[attr-defined]
        torch.cuda.is_available,
        torch.cuda.device_count,
    )
}
_ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__
_SEEDING = inspect.unwrap(torch.manual_seed).__code__
_FOLLOW_NUMBERS = ("torch.optim", "torch.nn.utils", "torch.nn.modules", "torch.distributions")


def _environment_variable(name: str, _: Any) -> str | None:
    return os.environ.get(name)


class Frames:
    def __init__(
        self,
        snapshot: Snapshot,
        attributes: Attributes,
        stand_ins: StandIns,
        obstacles: Obstacles,
        pause: Pause,
    ) -> None:
        self._snapshot, self._attributes, self._stand_ins = snapshot, attributes, stand_ins
        self._obstacles, self._pause = obstacles, pause
        self._follows_numbers: dict[tuple[int, int], bool] = {}  # by code and globals that have run
        self._ran: set[types.CodeType] = set()
        self._waiting: dict[types.CodeType, list[types.FunctionType]] = {}
        self._aside: types.FrameType | None = None
        self._saved_random_state = False
        self.added_hooks = False  # to autograd's nodes

    def __enter__(self) -> None:
        self._outer = sys.getprofile()
        sys.setprofile(self._on_event)

    def __exit__(self, *_: object) -> None:
        was_replaced = sys.getprofile() != self._on_event
        sys.setprofile(None)
        self._stand_ins.hide()
        if was_replaced:
            self._obstacles.add(Kind.CODE, "It starts a profiler, or recurses too deeply.")
        if isinstance(self._outer, cProfile.Profile):
            self._outer.enable()
        elif callable(self._outer):
            sys.setprofile(self._outer)

    def watch(self, function: types.FunctionType) -> None:
        """Its closure matters only if it runs."""
        if function.__code__ in self._ran:
            self._snapshot.read_closure(function)
        else:
            self._waiting.setdefault(function.__code__, []).append(function)
        if vars(function) and not purity.is_trusted(function.__globals__.get("__name__")):
            self._snapshot.read_fixed(self._snapshot.nodes[function], function, "__dict__")

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._pause.depth:
            if frame is self._aside and event == "return":
                self._aside = None
                self._pause.__exit__()
                self._resume(frame.f_back)
        elif event == "call":
            self._stand_ins.hide()
            self._on_call(frame)
        elif event == "return":
            self._stand_ins.hide()
            self._resume(frame.f_back)
        elif event == "c_call":
            self._on_built_in(frame, argument)

    def _resume(self, frame: types.FrameType | None) -> None:
        if frame and self._follows_numbers.get((id(frame.f_code), id(frame.f_globals))):
            self._stand_ins.show_to(frame)

    def _on_call(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if (id(code), id(frame.f_globals)) in self._follows_numbers:
            self._resume(frame)
        elif code in _ASIDE:
            self._aside = frame
            self._pause.__enter__()
        elif code is _SEEDING:
            self._obstacles.add(Kind.CODE, "It calls manual_seed().")
        elif code is _ENVIRONMENT_LOOKUP:
            name = frame.f_locals["key"]
            with self._pause:
                node = self._snapshot.nodes.add(Load.Constant, 0, None, f"os.environ[{name!r}]")
                self._snapshot.probe(node, None, functools.partial(_environment_variable, name))
        elif frame.f_globals.get("__name__", "").startswith("tremula.") and not code.co_freevars:
            self._follows_numbers[id(code), id(frame.f_globals)] = False
        else:
            with self._pause, private.unrecorded(), self._obstacles.catching():
                self._on_first_call(frame)
            self._resume(frame)

    def _on_first_call(self, frame: types.FrameType) -> None:
        code, snapshot = frame.f_code, self._snapshot
        module = str(frame.f_globals.get("__name__"))
        is_users = not purity.is_trusted(module)
        self._follows_numbers[id(code), id(frame.f_globals)] = is_users or module.startswith(
            _FOLLOW_NUMBERS
        )
        self._ran.add(code)
        names = names_in(code) if is_users else None
        if names:
            snapshot.appended_names |= names.appended
            snapshot.read_names |= names.read
        for function in self._waiting.pop(code, ()):
            snapshot.read_closure(function)
        if not names:
            return
        namespace = snapshot.globals(frame.f_globals, "")
        for name in names.globals:
            snapshot.read(namespace, name)
        for name in names.imports:
            for imported in {
                name,
                name.partition(".")[0],
                f"{frame.f_globals.get('__package__')}.{name}",
            }:
                if imported in sys.modules:
                    snapshot.root(sys.modules[imported], imported)
        self._attributes.add_names(
            {*names.attributes, code.co_name}
        )  # C may have called a method by it

    def _on_built_in(self, frame: types.FrameType, function: Any) -> None:
        name, module = function.__name__, frame.f_globals.get("__name__", "")
        if module.startswith("tremula."):
            return
        if name in private.NODE_HOOK_METHODS:
            self.added_hooks = True
        elif type(function.__self__) is torch.Generator and name in ("get_state", "set_state"):
            self._saved_random_state |= name == "get_state"
            if not self._saved_random_state:
                self._obstacles.add(Kind.CODE, "It sets a random generator's state.")
        elif not purity.is_pure(function) and not (name == "globals" and purity.is_trusted(module)):
            self._obstacles.add(
                Kind.CODE, f"It calls {name}(), whose effect or result a program cannot repeat."
            )
