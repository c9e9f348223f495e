"""Finds the weights that the user's code keeps under a name of its own.

`torch.tensor(w)` and a few other functions call no hook, so nothing would fetch such a weight.
"""

import collections
import sys
from typing import Any

import torch

from tremula.torch import private

_FEW = 4  # more than so many are held by a list of all, or by another executor

Registry = dict[str, Any]


def _count(registry: Registry, name: str) -> int:
    return sys.getrefcount(dict.get(registry, name))


class References:
    def __init__(self, module: torch.nn.Module, optimizer: Any) -> None:
        """Make it before anything else of the executor holds the weights."""
        self._handed_out: dict[tuple[int, str], tuple[Registry, int]] = {}  # with the count before
        self._kept: dict[tuple[int, str], tuple[Registry, int]] = {}  # with the latest count
        registries = [vars(x).get(private.MODULE_REGISTRIES[0]) for x in module.modules()]
        places = [(x, name) for x in registries if isinstance(x, dict) for name in x]
        known = collections.Counter(id(dict.get(*place)) for place in places)
        for holder in [x["params"] for x in getattr(optimizer, "param_groups", ())]:
            known.update(map(id, holder))
        known.update(map(id, getattr(optimizer, "state", ())))
        alone = _count({"": object()}, "") - 1
        named = [
            place
            for place in places
            if dict.get(*place) is not None and _count(*place) > alone + known[id(dict.get(*place))]
        ]
        for registry, name in named if len(named) <= _FEW else ():
            self._kept[id(registry), name] = registry, _count(registry, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"_handed_out": {}, "_kept": {}}  # nobody holds a copy's weights

    def note_use(self, registry: Registry, name: str) -> None:
        """Before the layer gives it out."""
        self._handed_out.setdefault((id(registry), name), (registry, _count(registry, name)))

    def kept(self) -> list[torch.Tensor]:
        """Ask at the start of each call."""
        if not self._handed_out and not self._kept:
            return []
        handed_out, self._handed_out = self._handed_out, {}
        least = {key: (x, count + 1) for key, (x, count) in handed_out.items()} | self._kept
        counts = ((key, x, _count(x, key[1]), floor) for key, (x, floor) in least.items())
        self._kept = {key: (x, count) for key, x, count, floor in counts if count >= floor}
        return [dict.get(x, name) for (_, name), (x, _) in self._kept.items()]  # type: ignore[misc]
