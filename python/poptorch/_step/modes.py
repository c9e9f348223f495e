"""Whether each layer is in training mode, as one executor sees it.

An executor follows `train()` and `eval()`. But IPU programs switch one module to set up another
executor, and leave it so. So a switch to another executor's modes is taken as meant for that.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch

from poptorch._differences import Difference
from poptorch._step.places import Place
from tremula.errors import strict
from tremula.log import WarnOnce
from tremula.torch.reads.sources import Variable


class _Use(NamedTuple):
    """Of a module by an executor, which it outlives."""

    modes: dict[int, bool]  # by the layer's number
    trains: bool
    owner: "weakref.ref[Modes]"


class _Layer(NamedTuple):
    number: int
    uses: list[_Use]


_numbers = itertools.count()
_layers: dict[int, _Layer] = {}  # by id, since a module need not be hashable


def _record_of(layer: torch.nn.Module) -> _Layer:
    if id(layer) not in _layers:
        _layers[id(layer)] = _Layer(next(_numbers), [])
        weakref.finalize(layer, _layers.pop, id(layer))
    return _layers[id(layer)]


class Modes:
    def __init__(self, module: torch.nn.Module, trains: bool, warn: WarnOnce) -> None:
        self._module, self._warn = module, warn
        self.may_keep = True
        self._use = _Use({}, trains, weakref.ref(self))
        self._is_compiled, self._root_mode = False, module.training
        if not module.training:  # which shows what this executor is for
            self._adopt()

    def __reduce__(self) -> tuple[Any, ...]:
        """An executor that has not been compiled can be pickled."""
        return Modes, (self._module, self._use.trains, self._warn)

    def _present(self) -> list[tuple[torch.nn.Module, _Layer]]:
        return [(x, _record_of(x)) for x in self._module.modules() if "training" in vars(x)]

    def _adopt(self, only_new: bool = False) -> None:
        modes = self._use.modes
        for layer, record in self._present():
            if record.number not in modes:
                record.uses[:] = [*filter(self._is_other, record.uses), self._use]
            if record.number not in modes or not only_new:
                modes[record.number] = layer.training

    def _is_other(self, use: _Use) -> bool:
        """One that is gone counts only if it was of the other kind."""
        is_gone = use.owner() is None
        return use is not self._use and not (is_gone and use.trains == self._use.trains)

    def follow(self) -> None:
        """The executor's own `train()` or `eval()` was called."""
        self._root_mode = self._module.training
        if not (strict() and self.may_keep and self._is_compiled):
            self._adopt()

    def reset(self) -> None:
        self._is_compiled = False

    def settle(self) -> None:
        """Decides on the module's present modes."""
        modes, module = self._use.modes, self._module
        self._adopt(only_new=self._is_compiled)
        if not self._is_compiled and "training" in vars(module):
            # An IPU fixed the root's mode at wrapping, but `executor.model.eval()` reached it.
            is_switched_off = not self._use.trains and not module.training
            modes[_record_of(module).number] = self._root_mode and not is_switched_off
        self._is_compiled = True
        if not (self.may_keep and (strict() or self._is_switched_for_another())):
            self._adopt()

    def _is_switched_for_another(self) -> bool:
        layers, own = self._present(), self._use.modes
        switched = [record for layer, record in layers if layer.training != own[record.number]]
        others = {id(x): x for record in switched for x in record.uses if self._is_other(x)}
        return any(
            all(use.modes.get(record.number, x.training) == x.training for x, record in layers)
            for use in others.values()
        )

    def kept(self) -> list[tuple[Place, bool]]:
        """Those that differ from the module's."""
        modes = (
            (x, self._use.modes.get(record.number, x.training)) for x, record in self._present()
        )
        return [
            (Place(vars(layer), "training", Variable("training")), mode)
            for layer, mode in modes
            if mode != layer.training
        ]

    def warn_of(self, place: Place) -> None:
        if not strict():
            occasion = f"'{place.source}' is now {place.get()}."
            self._warn(Difference.SHARED_MODE, Difference.SHARED_MODE.warning(occasion))
