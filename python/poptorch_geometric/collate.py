"""Makes batches of a fixed size, and joins them for a call."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch_geometric.data import HeteroData

from poptorch._checks import expect
from poptorch._sampling import concatenated
from poptorch_geometric import _trimming
from poptorch_geometric._padding import padding_graphs
from poptorch_geometric._stores import (
    edge_counts,
    edge_stores,
    keep_node_counts,
    node_counts,
    node_stores,
)
from poptorch_geometric.fixed_size_options import FixedSizeOptions
from poptorch_geometric.pyg_collate import Collater
from tremula.errors import Error, located

__all__ = ["CombinedBatchingCollater", "FixedSizeCollater", "make_exclude_keys"]


def make_exclude_keys(include_keys: Iterable[str], data: Any) -> tuple[str, ...]:
    """The graph's other attributes."""
    return tuple({key for store in data.stores for key in store} - set(include_keys))


def _totals(counts_of: Callable[[Any], dict[Any, int]], graphs: list[Any]) -> dict[Any, int]:
    totals: Counter[Any] = Counter()
    for graph in graphs:
        totals.update(counts_of(graph))
    return totals


def _limits(given: Any, types: Iterable[Any], what: str) -> dict[Any, int]:
    if not isinstance(given, dict):
        return dict.fromkeys(types, given)
    if missing := [key for key in types if key not in given]:
        raise Error(f"The fixed sizes have no number of {what} for the type {missing[0]}. Add one.")
    return {key: given[key] for key in types}


def _room(limits: dict[Any, int], used: dict[Any, int], what: str) -> dict[Any, int]:
    for key, limit in limits.items():
        if used[key] > limit:
            raise Error(
                f"The batch has {used[key]} {what}{f' of type {key}' if key else ''}, but the "
                f"fixed size is {limit}. Raise num_{what}, or choose an over_size_strategy that "
                "trims."
            )
    return {key: limit - used[key] for key, limit in limits.items()}


class FixedSizeCollater(Collater):
    """Adds graphs of padding, until the batch has the sizes in `fixed_size_options`.

    The masks are `graphs_mask`, `nodes_mask` and `edges_mask`, and are true for what is real.
    Trimming drops random nodes or edges from a batch that has too many.
    """

    def __init__(
        self,
        fixed_size_options: FixedSizeOptions,
        add_masks_to_batch: bool = False,
        trim_nodes: bool = False,
        trim_edges: bool = False,
        follow_batch: Sequence[str] | None = None,
        exclude_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(follow_batch, exclude_keys)
        self.opts, self.add_masks_to_batch = fixed_size_options, add_masks_to_batch
        self.trim_nodes, self.trim_edges = trim_nodes, trim_edges

    def __call__(self, data_list: list[Any], seeds: dict[Any, int] | None = None) -> Any:
        """`seeds` counts the first nodes of a type, which trimming must keep."""
        if not isinstance(data_list, list):
            raise TypeError(
                located(f"The graphs come in a list, not a {type(data_list).__name__}.")
            )
        options, graphs, first = self.opts, data_list, data_list[0]
        if len(graphs) > options.num_graphs:
            raise Error(f"The batch has {len(graphs)} graphs. Raise num_graphs above that.")
        if isinstance(first, HeteroData):
            options.to_hetero(first.node_types, first.edge_types)
        most_nodes = _limits(options.num_nodes, node_stores(first), "nodes")
        most_edges = _limits(options.num_edges, edge_stores(first), "edges")
        if self.trim_nodes:
            spare = len(graphs) < options.num_graphs  # for the padding's edges to end at
            limits = {key: limit - spare for key, limit in most_nodes.items()}
            graphs = _trimming.trim_nodes(graphs, limits, seeds or {})
        if self.trim_edges:
            graphs = _trimming.trim_edges(graphs, most_edges)
        nodes, edges = _totals(node_counts, graphs), _totals(edge_counts, graphs)
        room = _room(most_nodes, nodes, "nodes"), _room(most_edges, edges, "edges")
        batch = super().__call__(graphs + padding_graphs(graphs, *room, options))
        if self.add_masks_to_batch:
            batch.graphs_mask = torch.arange(options.num_graphs) < len(graphs)
            for key, store in node_stores(batch).items():
                store.nodes_mask = torch.arange(most_nodes[key]) < nodes[key]
            for key, store in edge_stores(batch).items():
                store.edges_mask = torch.arange(most_edges[key]) < edges[key]
        return batch


class CombinedBatchingCollater:
    """Collates each `mini_batch_size` graphs alone, and joins all tensors on their first axis."""

    def __init__(self, collater: Callable[[Any], Any], mini_batch_size: int | None = None) -> None:
        self.collater, self.mini_batch_size = collater, mini_batch_size

    def __call__(self, batch: list[Any]) -> Any:
        size = self.mini_batch_size or len(batch)
        expect(
            len(batch) % size == 0,
            f"Invalid batch size: {len(batch)} graphs do not make micro-batches of {size}. Use "
            "drop_last=True.",
        )
        parts = [self.collater(batch[n : n + size]) for n in range(0, len(batch), size)]
        if len(parts) > 1:
            keep_node_counts(parts[0])
        return concatenated(parts)
