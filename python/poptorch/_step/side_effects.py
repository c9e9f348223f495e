"""What the Python of `forward` does to its module, which a program cannot do again."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from poptorch._step.reads import Reads
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture.fakes import Capture
from tremula.torch.fallback import tensors_in
from tremula.torch.private import FakeTensor
from tremula.torch.reads.guards import MISSING

_ONCE = "`forward` runs only once, to compile it"

hooks_of_captures: set[int] = set()  # by the ids of their handles


def _fakes_in(value: Any) -> list[torch.Tensor]:
    return [x for x in tensors_in(value) if type(x) is FakeTensor]


def _python_random_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


class _Layer:
    """As it was before the capture."""

    def __init__(self, path: str, layer: torch.nn.Module) -> None:
        self.prefix, self.layer = f"{path}." if path else "", layer
        self.attributes = dict(vars(layer))
        self._registries = [dict(x.items()) for x in private.registries(layer)]
        self._contents = {
            name: copy.copy(x)
            for name, x in self.attributes.items()
            if type(x) in (list, dict) and name not in private.MODULE_REGISTRIES
        }

    def restore_registries(self) -> list[str]:
        """Names what was rebound."""
        rebound = []
        for registry, before in zip(private.registries(self.layer), self._registries):
            now = dict(registry.items())
            rebound += [n for n, old in before.items() if old is not None and now.get(n) is not old]
            if isinstance(registry, dict):
                registry.clear()
                registry.update(before)
        return [self.prefix + name for name in rebound]

    def changed(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.layer).items()
            if value is not self.attributes.get(name, MISSING)
            or (name in self._contents and _fakes_in(value))
        }

    def restore_attributes(self) -> None:
        for name in self.changed():
            del vars(self.layer)[name]
            if name in self.attributes:
                old = vars(self.layer)[name] = self.attributes[name]
                if name in self._contents:
                    old.clear()
                    (old.extend if isinstance(old, list) else old.update)(self._contents[name])


class SideEffects:
    def __init__(self, module: torch.nn.Module, capture: Capture, reads: Reads) -> None:
        self._capture, self._reads = capture, reads
        with private.without_function_hooks():
            self._layers = [_Layer(path, layer) for path, layer in module.named_modules()]
        self.warnings: list[str] = []

    @contextlib.contextmanager
    def contained(
        self, line: str | None, is_fixed: Callable[[torch.Tensor], bool]
    ) -> Iterator[None]:
        """Leaves no computed tensor in the module, and refuses to rebind its state.

        `is_fixed` says whether a computed tensor is the same at each call.
        """
        random_state, first_hook = _python_random_state(), RemovableHandle.next_id
        try:
            yield
        finally:
            hooks_of_captures.update(range(first_hook, RemovableHandle.next_id))
            with private.without_function_hooks():
                rebound = [name for each in self._layers for name in each.restore_registries()]
                for each in self._layers:
                    self._review(each, is_fixed)
        if rebound:
            raise Error(
                f"`forward` rebinds or deletes '{rebound[0]}', which a compiled program cannot "
                "follow. Change it in place instead, with += or .copy_().",
                line,
            )
        if random_state != _python_random_state():
            self.warnings.append(
                f"{_ONCE}, so its numbers from `random` or NumPy are the same at each call. Draw "
                "them with PyTorch, or pass them as tensors."
            )

    def _is_computed(self, fake: torch.Tensor) -> bool:
        return fake not in self._capture.storages or not self._capture.is_constant(fake)

    def _is_cast(self, old: torch.Tensor, new: Any) -> bool:
        """As by `self.mask = self.mask.to(x.dtype)`, which a second call would not change."""
        if type(new) is not FakeTensor or self._is_computed(new):
            return False
        return torch.equal(self._capture.data_of(new), old.to(new.dtype))

    def _review(self, before: _Layer, is_fixed: Callable[[torch.Tensor], bool]) -> None:
        changed = before.changed()
        fakes = {name: _fakes_in(value) for name, value in changed.items()}
        used = {id(x) for x in self._capture.reals()} if changed else set()
        for name, value in changed.items():
            old = before.attributes.get(name, MISSING)
            key = id(vars(before.layer)), name
            if key in self._reads.read_back:  # only a name for something in this call
                continue
            is_read = key in self._reads.read_first
            counts = is_read and isinstance(value, int | float) and not any(fakes.values())
            carries = id(old) in used and fakes[name] and not self._is_cast(old, value)
            if (counts and value != old) or carries or not all(map(is_fixed, fakes[name])):
                self.warnings.append(
                    f"{_ONCE}, so later calls do not set '{before.prefix}{name}' again. Return "
                    "the value, or keep it in a registered buffer and change that in place."
                )
        # The others may say that a cache is filled.
        if any(self._is_computed(fake) for found in fakes.values() for fake in found):
            before.restore_attributes()

    def note_written(self, tensor: torch.Tensor) -> None:
        """`forward` has written to a tensor that is compiled in as a constant."""
        names = (
            f"'{each.prefix}{name}'"
            for each in self._layers
            for name, value in each.attributes.items()
            if value is tensor
        )
        self.warnings.append(
            f"`forward` writes to {next(names, 'a tensor from outside')}, which is neither a "
            "parameter nor a buffer, so the write lasts only for one micro-batch. Use "
            "register_buffer() for it."
        )
