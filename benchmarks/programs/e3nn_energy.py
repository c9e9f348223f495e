"""e3nn: an equivariant network learns an energy that depends on the angles in a cluster."""

import torch
from e3nn import o3
from e3nn.math import soft_one_hot_linspace
from e3nn.nn import FullyConnectedNet
from harness import Run
from torch import nn

import tremula


class Energy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True)
        self.radial = FullyConnectedNet([8, 32, 4], nn.functional.silu)
        hidden = o3.Irreps("8x0e + 8x1o + 8x2e")
        self.spread = o3.FullyConnectedTensorProduct(self.harmonics.irreps_out, "4x0e", hidden)
        self.pair = o3.FullyConnectedTensorProduct(hidden, hidden, "0e")

    def forward(self, neighbours: torch.Tensor) -> torch.Tensor:
        distances = neighbours.norm(dim=-1)
        basis = soft_one_hot_linspace(distances, 0, 4, 8, basis="gaussian", cutoff=False)
        features = self.spread(self.harmonics(neighbours), self.radial(basis)).mean(1)
        return self.pair(features, features).squeeze(-1)


def main() -> None:
    run = Run(steps=4000)
    clusters = torch.randn(2000, 6, 3)
    directions = nn.functional.normalize(clusters, dim=-1)
    energies = (directions @ directions.mT).square().mean((1, 2))
    model = Energy()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def step(x: torch.Tensor, y: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    if run.uses_recipe:
        step = tremula.compile(step)
    with run.training(model.parameters()):
        for index in range(run.steps):
            rows = torch.randint(len(clusters), (32,))
            loss = step(clusters[rows], energies[rows])
            if index % 500 == 0:
                print(f"step {index}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
