"""A new gradient goes where the one that it replaces was, which saves making a tensor."""

import collections
import functools
import sys
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.compile.outcome import Outcome, ReplacedGrad
from tremula.torch.tape.entries import Region, View


def _holders(grads: list[torch.Tensor]) -> list[tuple[int, ...]]:
    """How many hold each in Python, hold it in C++, and hold its storage."""
    return list(zip(map(sys.getrefcount, grads), *private.use_counts(grads)))


@functools.cache
def _holders_of_an_unshared_grad() -> tuple[int, ...]:
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    objects: list[Any] = [weight.grad]
    return _holders(list(objects))[0]


def _form(view: View) -> tuple[Any, ...]:
    return view.shape, view.strides, view.dtype


def reusable_grads(outcome: Outcome, used: set[Region]) -> list[ReplacedGrad]:
    """Those whose old memory is none of the regions that the tape has `used`."""
    sharers = collections.Counter(x.view.buffer for x in outcome.tensors)
    reusable = []
    for grad in () if outcome.backward else outcome.replaced_grads:
        new = outcome.tensors[grad.tensor]
        is_sole = new.uses == 1 and sharers[new.view.buffer] == 1 and not new.view.buffer.is_old
        if new.view.is_empty or not is_sole or new.requires_grad or new.attributes:
            continue
        if _form(new.view) != _form(grad.old_view) or not new.view.is_dense:
            continue
        region = outcome.tape.region_of(grad.old_view)
        if region not in used and len(region.owners) == 1:
            reusable.append(grad)
    return reusable


def unshare_grads(objects: list[Any], places: list[tuple[int, int]]) -> None:
    """A gradient that the user has kept must stay as it is. Each pair is an owner and its grad."""
    holders = _holders([objects[place] for _, place in places])
    unshared = _holders_of_an_unshared_grad()
    if holders.count(unshared) < len(holders):
        for (owner, place), count in zip(places, holders):
            if count != unshared:
                objects[owner].grad = objects[place] = objects[place].clone()
