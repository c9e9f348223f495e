"""PyTorch Geometric: two graph convolutions find each node's community from a few labels."""

import torch
from harness import Run
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

import tremula

NODES, FEATURES, COMMUNITIES = 800, 48, 5


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GCNConv(FEATURES, 32), GCNConv(32, COMMUNITIES)

    def forward(self, graph: Data) -> torch.Tensor:
        hidden = F.dropout(self.first(graph.x, graph.edge_index).relu(), 0.3, self.training)
        return self.second(hidden, graph.edge_index)


def random_graph() -> Data:
    y = torch.randint(COMMUNITIES, (NODES,))
    x = torch.randn(COMMUNITIES, FEATURES)[y] / 5 + torch.randn(NODES, FEATURES)
    links = (torch.rand(NODES, NODES) < torch.where(y == y[:, None], 0.02, 0.002)).triu(1)
    edges = (links | links.T).nonzero().T.contiguous()
    return Data(x, edges, y=y, is_known=torch.rand(NODES) < 0.2)


def main() -> None:
    run = Run(steps=4000)
    graph, model = random_graph(), Network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-3)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(graph)[graph.is_known], graph.y[graph.is_known])
        loss.backward()
        optimizer.step()
        return loss.item()

    if run.uses_recipe:
        step = tremula.compile(step)
    with run.training(model.parameters()):
        for index in range(run.steps):
            loss = step()
            if index % 500 == 0:
                print(f"step {index}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
