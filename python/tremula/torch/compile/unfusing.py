"""A fused optimizer is recorded in its plain form, which has the same state and can be lowered."""

import contextlib
import types
from collections.abc import Iterator

import torch

from tremula.torch import private
from tremula.torch.reads.snapshot import Snapshot


@contextlib.contextmanager
def unfused(snapshot: Snapshot, frame: types.FrameType) -> Iterator[None]:
    """Around the `step` of one of PyTorch's optimizers or gradient scalers."""
    optimizer = frame.f_locals.get("optimizer", frame.f_locals.get("self"))
    is_known = snapshot.nodes.node_of(optimizer) is not None
    flags = []
    if isinstance(optimizer, torch.optim.Optimizer) and is_known:
        own = snapshot.attributes(optimizer)
        assert own
        snapshot.read(own, "param_groups")
        snapshot.read(own, private.FUSES_UNSCALING)
        flags = [(group, "fused") for group in optimizer.param_groups]
        flags.append((own.items, private.FUSES_UNSCALING))
    fused = [(items, key, items[key]) for items, key in flags if items.get(key)]
    for items, key, _ in fused:
        items[key] = False
    try:
        yield
    finally:
        for items, key, value in fused:
            items[key] = value
