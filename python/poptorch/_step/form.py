"""All that an executor's programs assume of its module, other than the values of its state."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from poptorch._step.modes import Modes
from poptorch._step.places import PLAIN, Key, Place, array_form, form_of, items_of
from poptorch._step.side_effects import hooks_of_captures
from tremula._engine import Check, Load
from tremula.core import locks
from tremula.errors import strict
from tremula.torch import private
from tremula.torch.reads.guards import MISSING, Guard, GuardBuilder
from tremula.torch.reads.sources import Attribute, Variable
from tremula.torch.state.module_copy import named_tensors
from tremula.torch.state.watch import ConstantWatch, Watches


class _Setting(NamedTuple):
    place: Place
    form: Any  # of the value that the programs have; equal forms give equal programs


def _counts_by_identity(value: Any) -> bool:
    is_compared = isinstance(value, int | float | str | np.ndarray | dict | list | tuple)
    return type(value) is bool or not is_compared


def _expect(nodes: GuardBuilder, node: int, value: Any, depth: int = 0) -> None:
    if isinstance(value, np.ndarray):
        nodes.expect(node, Check.Is, value)
        nodes.expect(nodes.call(node, array_form), Check.Equal, array_form(value))
    elif (items := items_of(value, depth)) is None:
        nodes.expect(node, Check.Equal if type(value) in PLAIN else Check.Is, value)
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


def _differ_only_in_numbers(old: Any, new: Any) -> bool:
    if type(old) is list and type(new) is list:
        return len(old) == len(new) and all(map(_differ_only_in_numbers, old, new))
    return all(type(x) in (int, float, np.float64) for x in (old, new)) or old == new


_forms: weakref.WeakSet["Form"] = weakref.WeakSet()


class Form:
    """A change is followed by compiling again. Use it with function hooks off."""

    def __init__(self, module: torch.nn.Module, trains: bool, modes: Modes) -> None:
        self._module, self._trains, self.modes = module, trains, modes
        self._keeps = strict() and modes.may_keep
        self._settings: dict[Key, _Setting] = {}
        self._constants: list[ConstantWatch] = []
        self._all_constants = Watches()
        self._first: dict[Key, Any] = {}  # the plain values of the first capture
        self._kept: dict[Key, tuple[Place, Any]] = {}  # with the value
        self._guard: Guard | None = None
        self._rounds_products = False
        self.changed_numbers: list[Place] = []  # which it guards no more, and a script must read
        _forms.add(self)

    @contextlib.contextmanager
    def kept_settings(self) -> Iterator[None]:
        """Puts them on the module for a while."""
        self.modes.settle()
        kept = [*self._kept.values(), *self.modes.kept()]
        kept = [(place, value) for place, value in kept if place.get() is not MISSING]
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

    def clear(self) -> None:
        self._settings, self._guard = {}, None
        self._constants, self._all_constants = [], Watches()

    def forget_guard(self) -> None:
        self._guard = None

    def add(
        self, reads: Iterable[Place], constants: Iterable[torch.Tensor], but: Iterable[Key] = ()
    ) -> None:
        """What a capture has used, as it has left it."""
        places = list(reads)
        for path, layer in self._module.named_modules():
            places += [
                Place(vars(layer), name, Variable(path)) for name in private.MODULE_REGISTRIES
            ]
        watched = {id(watch.tensor) for watch in self._constants}
        with locks.copying:
            self._constants += [ConstantWatch(x) for x in constants if id(x) not in watched]
        self._all_constants = Watches(self._constants)
        self._settings |= self._read([*places, *self._training_places()])
        for key in but:
            self._settings.pop(key, None)
        self._rounds_products = private.allows_bfloat16_products()
        if not self._first:
            self._first = {k: s.form for k, s in self._settings.items() if type(s.form) in PLAIN}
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
        weights = named_tensors(self._module)
        names = {id(x): name for name, x in weights.items()}
        tensors = [*weights.values(), *(watch.twin for watch in self._constants)]
        used = {private.storage_id(x) for x in tensors if x.layout == torch.strided}
        values = ((place, _but_own_hooks(place.name, place.get())) for place in places)
        return {place.key: _Setting(place, form_of(x, names, used)) for place, x in values}

    def _has_changed_constant(self) -> bool:
        with locks.copying:
            return self._all_constants.any_changed()

    def holds(self) -> bool:
        """The quick test. If it fails, `change` tells whether that matters."""
        if self._guard is None or self._guard.match(()) is None:
            return False
        if self._rounds_products != private.allows_bfloat16_products():
            return False
        return not (self._constants and self._has_changed_constant())

    def change(self) -> str | None:
        """What has changed so that the programs must go, if anything. A mode gets no name."""
        old = self._settings
        present = self._read(setting.place for setting in old.values())
        self.modes.settle()
        for place, mode in self.modes.kept():
            if place.key in present:
                present[place.key] = _Setting(place, mode)
                self.modes.warn_of(old[place.key].place)
        for key in [key for key in old if present[key].form != old[key].form]:
            place = old[key].place
            if self._is_kept(old[key], present[key]):
                continue
            if place.name == "training":
                return ""
            is_data = _differ_only_in_numbers(old[key].form, present[key].form)
            if not is_data or not place.can_be_set or strict():
                return f"'{name}'" if (name := str(place.source)) else "The module"
            self.changed_numbers.append(old.pop(key).place)
        if self._has_changed_constant():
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
        """Under TREMULA_STRICT, for programs that set one module up for each executor in turn."""
        place, key = old.place, old.place.key
        if not self._keeps or type(old.form) not in PLAIN or type(new.form) not in PLAIN:
            return False
        is_anothers = self._first.get(key, new.form) != new.form and any(
            other._first.get(key, MISSING) == new.form for other in _forms
        )
        freezes_all = place.name == "requires_grad" and not any(
            weight.requires_grad for weight in self._module.parameters()
        )
        if place.name == "training" or not (key in self._kept or is_anothers or freezes_all):
            return False
        self._kept[key] = place, old.form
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
