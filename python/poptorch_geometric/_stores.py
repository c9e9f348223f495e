"""Sees a graph as stores of nodes and stores of edges. A homogeneous one has one, under None."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch_geometric.data import HeteroData


def node_stores(graph: Any) -> dict[Any, Any]:
    return dict(graph.node_items()) if isinstance(graph, HeteroData) else {None: graph.stores[0]}


def edge_stores(graph: Any) -> dict[Any, Any]:
    return dict(graph.edge_items()) if isinstance(graph, HeteroData) else {None: graph.stores[0]}


def node_counts(graph: Any) -> dict[Any, int]:
    return {key: store.num_nodes or 0 for key, store in node_stores(graph).items()}


def keep_node_counts(graph: Any) -> Any:
    """Stores them, since tensors that are joined for a call no longer tell."""
    for key, count in node_counts(graph).items():
        node_stores(graph)[key].num_nodes = count
    return graph


def edge_counts(graph: Any) -> dict[Any, int]:
    return {
        key: store.edge_index.shape[-1] if "edge_index" in store else store.num_edges
        for key, store in edge_stores(graph).items()
    }


def ends(edge_type: Any) -> tuple[Any, Any]:
    """The types of its source and its target."""
    return (edge_type[0], edge_type[-1]) if edge_type else (None, None)


class Column(NamedTuple):
    """A tensor with an entry for each node, or for each edge."""

    store: Any  # the type of those
    name: str
    axis: int


def _fitting(graphs: Sequence[Any], stores_of: Any, counts_of: Any) -> Iterator[Column]:
    stores, counts = list(map(stores_of, graphs)), list(map(counts_of, graphs))
    for key, store in stores[0].items():
        for name, value in store.items():
            if torch.is_tensor(value) and value.dim():
                axis = graphs[0].__cat_dim__(name, value, store)
                lengths = (s[key][name].shape[axis] == n[key] for s, n in zip(stores, counts))
                if axis is not None and all(lengths):
                    yield Column(key, name, axis)


def columns(graphs: Sequence[Any]) -> tuple[list[Column], list[Column]]:
    """Those of nodes, and those of edges. Where the lengths leave it open, the name decides."""
    of_nodes = list(_fitting(graphs, node_stores, node_counts))
    of_edges = list(_fitting(graphs, edge_stores, edge_counts))

    def is_of_edges(column: Column) -> bool:
        if column.store is not None or column.name.startswith(("edge", "e_id")):
            return True
        # One entry for each graph is not one for each edge, though each has just one edge.
        return column not in of_nodes and any(edge_counts(g)[None] != 1 for g in graphs)

    of_edges = list(filter(is_of_edges, of_edges))
    return [column for column in of_nodes if column not in of_edges], of_edges
