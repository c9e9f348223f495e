"""Loaders of graphs that yield what one call consumes."""

import functools
from typing import Any

import poptorch
from poptorch_geometric import pyg_dataloader
from poptorch_geometric._stores import keep_node_counts
from poptorch_geometric.collate import CombinedBatchingCollater
from poptorch_geometric.pyg_dataloader import FixedSizeStrategy, OverSizeStrategy

__all__ = ["DataLoader", "FixedSizeDataLoader", "FixedSizeStrategy", "OverSizeStrategy"]


def _micro_batch(collate: Any, graphs: list[Any]) -> Any:
    return keep_node_counts(collate(graphs))


class CallLoader(poptorch.DataLoader):
    """A base that collates each micro-batch alone. `options` is optional here."""

    def __init__(
        self, collate_fn: Any, options: poptorch.Options | None = None, **kwargs: Any
    ) -> None:
        collater: Any
        if kwargs.get("batch_sampler") is None:
            collater = CombinedBatchingCollater(collate_fn, kwargs.get("batch_size", 1))
        else:  # the base joins a sampler's micro-batches
            collater = functools.partial(_micro_batch, collate_fn)
        super().__init__(options or poptorch.Options(), collate_fn=collater, **kwargs)


class DataLoader(pyg_dataloader.DataLoader, CallLoader):
    """Also takes `options`, and the other arguments of `poptorch.DataLoader`."""


class FixedSizeDataLoader(pyg_dataloader.FixedSizeDataLoader, CallLoader):
    """Also takes `options`, and the other arguments of `poptorch.DataLoader`."""
