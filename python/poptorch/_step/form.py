"""All that an executor's programs assume of its module, other than the values of its state."""

import contextlib
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from poptorch._step.reads import Read, held_value
from poptorch._step.side_effects import hooks_of_captures
from tremula._engine import Check, Guard, Load
from tremula.log import WarnOnce
from tremula.torch import private
from tremula.torch.reads.guards import MISSING
from tremula.torch.state.module_copy import named_tensors
from tremula.torch.state.watch import TensorWatch

Key = tuple[int, str]  # the holder's id, and the name

_PLAIN = (bool, int, float, str, type(None))
_MOST_ITEMS, _DEEPEST = 1000, 4  # beyond these, a container counts by its identity


class _Setting(NamedTuple):
    holder: Any
    name: str
    path: str
    form: Any  # of the value that the programs have; equal forms give equal programs


class _Same:
    """Equal only for the very same object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def _items(value: Any, depth: int) -> list[Any] | None:
    if depth == _DEEPEST or not isinstance(value, dict | list | tuple) or len(value) > _MOST_ITEMS:
        return None
    return [x for pair in dict.items(value) for x in pair] if isinstance(value, dict) else [*value]


def _array_form(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _set(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    else:
        setattr(holder, name, value)


def _but_own_hooks(name: Any, value: Any) -> Any:
    """A `forward` that registers a hook does so for each executor, which changes no other."""
    if not isinstance(value, dict) or "_hooks" not in str(name):
        return value
    return {key: hook for key, hook in value.items() if key not in hooks_of_captures}


_forms: weakref.WeakSet["Form"] = weakref.WeakSet()


class Form:
    """A change is followed by compiling again. But IPU programs set one module up in turn for
    several executors, so such a setting is kept. Use it with function hooks off."""

    def __init__(self, module: torch.nn.Module, trains: bool, keeps: bool, warn: WarnOnce) -> None:
        self._module, self._trains, self._keeps, self._warn = module, trains, keeps, warn
        self._settings: dict[Key, _Setting] = {}
        self._constants: list[TensorWatch] = []
        self._names: dict[int, str] = {}  # of the module's tensors
        self._first: dict[Key, Any] = {}  # the plain values of the first capture
        self._kept: dict[Key, tuple[Any, Any]] = {}  # holder and value
        self._guard: Guard | None = None
        self._rounds_products = False
        _forms.add(self)

    def keep_mode(self, layer: torch.nn.Module, training: bool) -> None:
        if self._keeps:
            self._kept.setdefault((id(vars(layer)), "training"), (vars(layer), training))

    @contextlib.contextmanager
    def kept_settings(self) -> Iterator[None]:
        """Puts them on the module for a while."""
        for layer in self._module.modules():
            if "training" in vars(layer):
                self.keep_mode(layer, layer.training)
        kept = [(holder, name, value) for (_, name), (holder, value) in self._kept.items()]
        present = [(holder, name, held_value(holder, name)) for holder, name, _ in kept]
        try:
            with private.without_function_hooks():
                for setting in kept:
                    _set(*setting)
            yield
        finally:
            with private.without_function_hooks():
                for setting in present:
                    _set(*setting)

    def clear(self) -> None:
        self._settings, self._constants, self._guard = {}, [], None

    def add(self, reads: Iterable[Read], constants: Iterable[torch.Tensor]) -> None:
        """What a capture has used, as it has left it."""
        places = [read[:3] for read in reads]
        for path, layer in self._module.named_modules():
            places += [(vars(layer), name, path) for name in private.MODULE_REGISTRIES]
        self._settings |= self._read([*places, *self._training_places()])
        self._constants += map(TensorWatch, constants)
        self._rounds_products = private.allows_bfloat16_products()
        if not self._first:
            self._first = {k: s.form for k, s in self._settings.items() if type(s.form) in _PLAIN}
        self._guard = None

    def _training_places(self) -> list[tuple[Any, str, str]]:
        weights = self._module.named_parameters() if self._trains else ()
        names = "requires_grad", *private.TENSOR_HOOKS
        return [(weight, name, f"{path}.{name}") for path, weight in weights for name in names]

    def _read(self, places: Iterable[tuple[Any, ...]]) -> dict[Key, _Setting]:
        self._names = {id(x): name for name, x in named_tensors(self._module).items()}
        return {
            (id(holder), name): _Setting(
                holder, name, path, self._form_of(_but_own_hooks(name, held_value(holder, name)))
            )
            for holder, name, path, *_ in places
        }

    def _form_of(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, (*_PLAIN, types.MethodType, torch.dtype, np.generic)):
            return value if value == value else repr(value)
        if isinstance(value, np.ndarray):
            return _array_form(value)
        if id(value) in self._names:
            return self._names[id(value)], value.shape, value.dtype
        items = _items(value, depth)
        return _Same(value) if items is None else [self._form_of(x, depth + 1) for x in items]

    def holds(self) -> bool:
        """The quick test. If it fails, `change` tells whether that matters."""
        if self._guard is None or self._guard.match(()) is None:
            return False
        if self._rounds_products != private.allows_bfloat16_products():
            return False
        return not any(map(TensorWatch.has_changed, self._constants))

    def change(self) -> str | None:
        """What has changed so that the programs must go, if anything."""
        present, old = self._read(self._settings.values()), self._settings
        changed = [key for key in old if present[key].form != old[key].form]
        followed = [old[key].path for key in changed if not self._is_kept(old[key], present[key])]
        if followed:
            return f"'{followed[0]}'" if followed[0] else "The module"
        if any(map(TensorWatch.has_changed, self._constants)):
            return "A tensor that is neither a parameter nor a buffer"
        if self._settings and self._rounds_products != private.allows_bfloat16_products():
            return "The precision of float32 products"
        # A tensor may have been replaced by one like it, which must be as trainable.
        trained = {s.path: s for s in old.values() if isinstance(s.holder, torch.Tensor)}
        for key, setting in self._read(self._training_places()).items():
            if key not in old and setting.path in trained:
                if setting.form != trained[setting.path].form:
                    return f"'{setting.path}'"
                del old[id(trained[setting.path].holder), setting.name]
                old[key] = setting
        self._guard = self._new_guard()
        return None

    def _is_kept(self, old: _Setting, new: _Setting) -> bool:
        key = id(old.holder), old.name
        if not self._keeps or type(old.form) not in _PLAIN or type(new.form) not in _PLAIN:
            return False
        is_anothers = self._first.get(key, new.form) != new.form and any(
            other._first.get(key, MISSING) == new.form for other in _forms
        )
        freezes_all = old.name == "requires_grad" and not any(
            weight.requires_grad for weight in self._module.parameters()
        )
        if key not in self._kept and not is_anothers and not freezes_all:
            return False
        self._kept[key] = old.holder, old.form
        cause = "train() or eval()" if old.name == "training" else "a change since compiling"
        self._warn(
            ("kept", old.name),
            f"'{old.path}' is {new.form!r} after {cause}, but this model keeps {old.form!r}, as on "
            "an IPU. To apply it, call the model's destroy() first.",
        )
        return True

    def _new_guard(self) -> Guard:
        guard, holders = Guard(private.tensor_reader, MISSING), dict[int, int]()

        def expect(node: int, value: Any, depth: int) -> None:
            if isinstance(value, np.ndarray):
                guard.expect(node, Check.Is, value)
                guard.expect(
                    guard.add(Load.Call, node, _array_form), Check.Equal, _array_form(value)
                )
            elif (items := _items(value, depth)) is None:
                guard.expect(node, Check.Equal if type(value) in _PLAIN else Check.Is, value)
            else:
                guard.expect(node, Check.Length, type(value), len(value))
                for element, item in [(guard.add(Load.Element, node), x) for x in items]:
                    expect(element, item, depth + 1)

        for holder, name, *_ in self._settings.values():
            if id(holder) not in holders:
                holders[id(holder)] = guard.add(Load.Constant, 0, holder)
            load = Load.Item if isinstance(holder, dict) else Load.Attribute
            expect(guard.add(load, holders[id(holder)], name), held_value(holder, name), 0)
        return guard
