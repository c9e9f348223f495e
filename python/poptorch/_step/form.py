"""All that an executor's programs assume of its module, other than the values of its state."""

import contextlib
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from poptorch._step.places import Key, Place
from poptorch._step.side_effects import hooks_of_captures
from tremula._engine import Check, Load
from tremula.log import WarnOnce
from tremula.torch import private
from tremula.torch.reads.guards import MISSING, Guard, GuardBuilder
from tremula.torch.reads.sources import Attribute, Variable
from tremula.torch.state.module_copy import named_tensors
from tremula.torch.state.watch import TensorWatch

_PLAIN = (bool, int, float, str, type(None))
_MOST_ITEMS, _DEEPEST = 1000, 4  # beyond these, a container counts by its identity


class _Setting(NamedTuple):
    place: Place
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


def _counts_by_identity(value: Any) -> bool:
    is_compared = isinstance(value, int | float | str | np.ndarray | dict | list | tuple)
    return type(value) is bool or not is_compared


def _expect(nodes: GuardBuilder, node: int, value: Any, depth: int = 0) -> None:
    if isinstance(value, np.ndarray):
        nodes.expect(node, Check.Is, value)
        nodes.expect(nodes.call(node, _array_form), Check.Equal, _array_form(value))
    elif (items := _items(value, depth)) is None:
        nodes.expect(node, Check.Equal if type(value) in _PLAIN else Check.Is, value)
    else:
        # `nodes.elements` would refuse more values than `tremula.compile` guards.
        nodes.expect(node, Check.Length, type(value), len(value))
        elements = [nodes.add(Load.Element, node, None, nodes.sources[node]) for _ in items]
        for element, item in zip(elements, items):
            _expect(nodes, element, item, depth + 1)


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
        self._counters: set[Key] = set()  # of those, the ones whose numbers a capture has changed
        self._constants: list[TensorWatch] = []
        self._names: dict[int, str] = {}  # of the module's tensors
        self._first: dict[Key, Any] = {}  # the plain values of the first capture
        self._kept: dict[Key, tuple[Place, Any]] = {}  # with the value
        self._guard: Guard | None = None
        self._rounds_products = False
        _forms.add(self)

    def keep_mode(self, layer: torch.nn.Module, training: bool) -> None:
        if self._keeps:
            place = Place(vars(layer), "training", Variable("training"))
            self._kept.setdefault(place.key, (place, training))

    @contextlib.contextmanager
    def kept_settings(self) -> Iterator[None]:
        """Puts them on the module for a while."""
        for layer in self._module.modules():
            if "training" in vars(layer):
                self.keep_mode(layer, layer.training)
        kept = [
            (place, value) for place, value in self._kept.values() if place.get() is not MISSING
        ]
        present = [(place, place.get()) for place, _ in kept]
        try:
            with private.without_function_hooks():
                for place, value in kept:
                    place.set(value)
            yield
        finally:
            with private.without_function_hooks():
                for place, value in present:
                    place.set(value)

    @staticmethod
    @contextlib.contextmanager
    def ignoring_a_capture() -> Iterator[None]:
        """Else executors that count in the same place would make each other compile for ever."""
        with private.without_function_hooks():
            unchanged = [(form, form._unchanged_counters()) for form in list(_forms)]
        yield
        with private.without_function_hooks():
            for form, places in unchanged:
                if places:
                    form._settings |= form._read(places)

    def _unchanged_counters(self) -> list[Place]:
        settings = [self._settings[key] for key in self._counters]
        present = self._read(x.place for x in settings) if settings else {}
        return [x.place for x in settings if present[x.place.key].form == x.form]

    def clear(self) -> None:
        self._settings, self._counters, self._constants, self._guard = {}, set(), [], None

    def add(
        self, reads: Iterable[Place], constants: Iterable[torch.Tensor], counted: Iterable[Key] = ()
    ) -> None:
        """What a capture has used, as it has left it."""
        places = list(reads)
        for path, layer in self._module.named_modules():
            places += [
                Place(vars(layer), name, Variable(path)) for name in private.MODULE_REGISTRIES
            ]
        self._settings |= self._read([*places, *self._training_places()])
        self._counters.update(counted)
        self._constants += map(TensorWatch, constants)
        self._rounds_products = private.allows_bfloat16_products()
        if not self._first:
            self._first = {k: s.form for k, s in self._settings.items() if type(s.form) in _PLAIN}
        self._guard = None

    def _training_places(self) -> list[Place]:
        weights = self._module.named_parameters() if self._trains else ()
        names = "requires_grad", *private.TENSOR_HOOKS
        return [
            Place(weight, name, Attribute(Variable(path), name))
            for path, weight in weights
            for name in names
        ]

    def _read(self, places: Iterable[Place]) -> dict[Key, _Setting]:
        self._names = {id(x): name for name, x in named_tensors(self._module).items()}
        return {
            place.key: _Setting(place, self._form_of(_but_own_hooks(place.name, place.get())))
            for place in places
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
        old = self._settings
        present = self._read(setting.place for setting in old.values())
        changed = [key for key in old if present[key].form != old[key].form]
        followed = [old[key].place for key in changed if not self._is_kept(old[key], present[key])]
        if followed:
            return f"'{name}'" if (name := str(followed[0].source)) else "The module"
        if any(map(TensorWatch.has_changed, self._constants)):
            return "A tensor that is neither a parameter nor a buffer"
        if self._settings and self._rounds_products != private.allows_bfloat16_products():
            return "The precision of float32 products"
        # A tensor may have been replaced by one like it, which must be as trainable.
        trained = {
            s.place.source: s for s in old.values() if isinstance(s.place.holder, torch.Tensor)
        }
        for key, setting in self._read(self._training_places()).items():
            if key not in old and (replaced := trained.get(setting.place.source)):
                if setting.form != replaced.form:
                    return f"'{setting.place.source}'"
                del old[replaced.place.key]
                old[key] = setting
        self._guard = self._new_guard()
        return None

    def _is_kept(self, old: _Setting, new: _Setting) -> bool:
        place, key = old.place, old.place.key
        if not self._keeps or type(old.form) not in _PLAIN or type(new.form) not in _PLAIN:
            return False
        is_anothers = self._first.get(key, new.form) != new.form and any(
            other._first.get(key, MISSING) == new.form for other in _forms
        )
        freezes_all = place.name == "requires_grad" and not any(
            weight.requires_grad for weight in self._module.parameters()
        )
        if key not in self._kept and not is_anothers and not freezes_all:
            return False
        self._kept[key] = place, old.form
        cause = "train() or eval()" if place.name == "training" else "a change since compiling"
        self._warn(
            ("kept", place.name),
            f"'{place.source}' is {new.form!r} after {cause}, but this model keeps {old.form!r}, "
            "as on an IPU. To apply it, call the model's destroy() first.",
        )
        return True

    def _new_guard(self) -> Guard:
        nodes = GuardBuilder()
        for place, _ in self._settings.values():
            value, items = place.get(), place.items
            if items is not None and value is not MISSING and _counts_by_identity(value):
                nodes.pin(items, place.name, place.source)
            else:
                _expect(nodes, place.add_node(nodes), value)
        return nodes.guard
