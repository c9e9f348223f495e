"""poptorch_geometric's batches: fixed in size, and with the real graphs unchanged."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import ClusterData
from torch_geometric.nn import GCNConv, global_add_pool
from torch_geometric.sampler import NeighborSampler, SamplerOutput
from torch_geometric.utils import k_hop_subgraph

import poptorch
import tremula
from poptorch_geometric import (
    FixedSizeDataLoader,
    FixedSizeOptions,
    FixedSizeStrategy,
    OverSizeStrategy,
)
from poptorch_geometric.cluster_loader import FixedSizeClusterLoader
from poptorch_geometric.collate import FixedSizeCollater
from poptorch_geometric.neighbor_loader import FixedSizeNeighborLoader
from support import options


def graph(nodes, edges, number=0):
    """Each edge's attribute names its ends, by their features."""
    x, edge_index = torch.rand(nodes, 3), torch.randint(nodes, (2, edges))
    return Data(x, edge_index, x[edge_index, 0].T, y=torch.tensor([number]), name=f"g{number}")


def graphs(count=12):
    return [graph(3 + n % 4, 4 + n % 5, n) for n in range(count)]


def assert_edges_kept_their_ends(batch):
    real = batch.edges_mask
    assert_close(batch.x[batch.edge_index[:, real], 0].T, batch.edge_attr[real])
    assert not batch.nodes_mask[batch.edge_index[:, ~real]].any()


@pytest.mark.parametrize("spare_nodes", [1, 2, 9])
def test_padding_leaves_the_real_graphs_alone(spare_nodes):
    given = graphs(3)
    plain = Batch.from_data_list(given)
    sizes = FixedSizeOptions(plain.num_nodes + spare_nodes, 40, 7, 5.0, 6.0, 7, {"name": "none"})
    batch = FixedSizeCollater(sizes, add_masks_to_batch=True)(given)
    assert (len(batch.x), batch.num_edges, batch.num_graphs) == (sizes.num_nodes, 40, 7)
    assert_close(batch.x[batch.nodes_mask], plain.x)
    assert_close(batch.edge_index[:, batch.edges_mask], plain.edge_index)
    assert (batch.x[~batch.nodes_mask] == 5).all() and (batch.edge_attr[-1] == 6).all()
    assert batch.y.tolist() == [0, 1, 2, 7, 7, 7, 7] and batch.name[2:4] == ["g2", "none"]
    assert_edges_kept_their_ends(batch)
    assert len(given) == 3


def test_a_graph_with_as_many_edges_as_nodes():
    batch = FixedSizeCollater(FixedSizeOptions(6, 9))([graph(4, 4)])
    assert (len(batch.x), len(batch.edge_attr), len(batch.y)) == (6, 9, 2)


def test_trimming():
    given = graphs(4)
    collate = FixedSizeCollater(FixedSizeOptions(12, 6, 5), True, trim_nodes=True, trim_edges=True)
    for _ in range(10):
        batch = collate(given)
        assert (len(batch.x), batch.num_edges) == (12, 6) and batch.ptr.diff().min() >= 1
        assert_edges_kept_their_ends(batch)
    assert [g.num_nodes for g in given] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("sizes", "words"),
    [((5, 50, 3), "Raise num_nodes"), ((50, 5, 3), "Raise num_edges"), ((7, 50, 3), "by one")],
)
def test_too_little_room(sizes, words):
    with pytest.raises(poptorch.Error, match=words):
        FixedSizeCollater(FixedSizeOptions(*sizes))(graphs(2))


@pytest.mark.parametrize("shuffle", [False, True])
def test_packing_gives_each_graph_once(shuffle):
    loader = FixedSizeDataLoader(
        graphs(), 5, shuffle, FixedSizeOptions(14, 30, 5), FixedSizeStrategy.StreamPack
    )
    batches = list(loader)
    assert sorted(torch.cat([b.y[b.graphs_mask] for b in batches]).tolist()) == list(range(12))
    assert len(batches) < 8 and {len(b.x) for b in batches} == {14}


def test_a_graph_that_is_too_large_to_pack():
    def numbers(strategy):
        given, packing = [graph(3, 3, 1), graph(30, 3, 2)], FixedSizeStrategy.StreamPack
        loader = FixedSizeDataLoader(given, 3, False, FixedSizeOptions(9, 9, 3), packing, strategy)
        return [b.y[b.graphs_mask].tolist() for b in loader]

    assert numbers(OverSizeStrategy.Skip) == [[1]]
    assert numbers(OverSizeStrategy.TrimNodes) == [[1], [2]]
    with pytest.raises(poptorch.Error, match="Graph 1 alone"):
        numbers(OverSizeStrategy.Error)


def test_heterogeneous_graphs():
    def shop(users, items):
        data = HeteroData(y=torch.ones(1))
        data["user"].x, data["item"].num_nodes = torch.rand(users, 2), items
        data["user", "buys", "item"].edge_index = torch.tensor([[0, 1], [items - 1, 0]])
        return data

    (batch,) = FixedSizeDataLoader([shop(2, 3), shop(4, 5)], 3)
    assert (len(batch["user"].x), batch["item"].num_nodes, len(batch.y)) == (9, 11, 3)
    assert batch["buys"].edge_index.tolist() == [[0, 1, 2, 3, 6], [2, 0, 7, 3, 8]]
    assert batch["item"].nodes_mask.sum() == 8 and batch["buys"].edges_mask.sum() == 4


@pytest.mark.parametrize("strategy", list(FixedSizeStrategy))
def test_a_model_sees_no_padding(strategy):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = GCNConv(3, 2)

        def forward(self, data):
            return global_add_pool(self.layer(data.x, data.edge_index), data.batch, data.num_graphs)

    net, given, opts = Net(), graphs(), options(iterations=2)
    expected, model = net(Batch.from_data_list(given)), poptorch.inferenceModel(net, opts)
    batches = list(FixedSizeDataLoader(given, 4, fixed_size_strategy=strategy, options=opts))
    assert_close(torch.cat([model(b)[b.graphs_mask] for b in batches]), expected)
    assert tremula.inspect(model).compilations == 1


@pytest.mark.parametrize("strategy", FixedSizeStrategy)
@pytest.mark.parametrize("mode", [poptorch.DataLoaderMode.Sync, poptorch.DataLoaderMode.Async])
def test_a_calls_batch_has_the_node_count_of_one_micro_batch(strategy, mode):
    loader = FixedSizeDataLoader(
        graphs(),
        4,
        fixed_size_options=FixedSizeOptions(30, 40, num_graphs=4),
        fixed_size_strategy=strategy,
        options=options(iterations=2),
        mode=mode,
    )
    assert {(batch.num_nodes, len(batch.x)) for batch in loader} == {(30, 60)}


def test_a_number_in_a_graph_is_followed():
    model = poptorch.inferenceModel(Scaled())
    assert [model(Data(torch.ones(1), scale=n)).item() for n in (2, 3)] == [2, 3]


class Scaled(torch.nn.Module):
    def forward(self, data):
        return data.x * data.scale


def test_clusters(monkeypatch):
    monkeypatch.setattr(ClusterData, "_metis", lambda self, _, nodes: torch.arange(nodes) % 4)
    clusters = ClusterData(graph(20, 60), 4, log=False)
    batches = list(FixedSizeClusterLoader(clusters, FixedSizeOptions(12, 40), batch_size=2))
    assert [(len(b.x), b.nodes_mask.sum(), b.num_edges) for b in batches] == [(12, 10, 40)] * 2
    assert_edges_kept_their_ends(batches[0])


class OneHop(NeighborSampler):
    """PyTorch Geometric's own needs a compiled package."""

    def __init__(self, data):
        self._data = data

    edge_permutation = None

    def sample_from_nodes(self, inputs):
        seeds, edge_index = inputs.node, self._data.edge_index
        around, _, _, is_inside = k_hop_subgraph(seeds, 1, edge_index)
        nodes = torch.cat([seeds, around[~torch.isin(around, seeds)]])
        numbers = (
            torch.zeros(self._data.num_nodes).long().index_copy(0, nodes, torch.arange(len(nodes)))
        )
        row, column = numbers[edge_index[:, is_inside]]
        edges = is_inside.nonzero()[:, 0]
        return SamplerOutput(nodes, row, column, edges, metadata=(inputs.input_id, None))


def test_trimmed_neighbourhoods_keep_their_seeds():
    data = graph(30, 200)
    loader = FixedSizeNeighborLoader(
        data,
        [-1],
        batch_size=3,
        fixed_size_options=FixedSizeOptions(8, 12),
        neighbor_sampler=OneHop(data),
    )
    assert len(loader) == 10
    for number, batch in enumerate(loader):
        assert_close(batch.x[: batch.batch_size], data.x[3 * number : 3 * number + 3])
        assert_edges_kept_their_ends(batch)
