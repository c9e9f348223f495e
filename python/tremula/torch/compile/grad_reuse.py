"""A new gradient goes where the one that it replaces was, which saves making a tensor."""

import collections
import functools
import sys
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.compile.outcome import Outcome, ReplacedGrad
from tremula.torch.tape.entries import Region, View


def _holders(grads: list[torch.Tensor]) -> int:
    """How many hold them in Python, hold them in C++, and hold their storages, all together."""
    of_tensors, of_storages = private.use_counts(grads)
    return sum(map(sys.getrefcount, grads)) + sum(of_tensors) + sum(of_storages)


@functools.cache
def _holders_of_an_unshared_grad() -> int:
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    objects: list[Any] = [weight.grad]
    return _holders(list(objects))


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
    unshared = _holders_of_an_unshared_grad()  # none has fewer
    if _holders([objects[place] for _, place in places]) == unshared * len(places):
        return
    for owner, place in places:
        if _holders([objects[place]]) != unshared:
            objects[owner].grad = objects[place] = objects[place].clone()
