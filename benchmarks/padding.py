"""What padding costs: a step at a bound against the same step compiled for its exact sizes."""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from timing import seconds_per_call
from torch import nn
from torch_geometric.nn import GCNConv

import tremula
from tremula.core.sizes.bounds import Ladder, rounded_up, with_counts

Batch = tuple[torch.Tensor, ...]


class Convolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GCNConv(64, 64) for _ in range(3))

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x, edges).relu()
        return x


def rows() -> tuple[nn.Module, Callable[[int], Batch], range]:
    layers = nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers), lambda n: (torch.randn(n, 128),), range(385, 449)


def graphs() -> tuple[nn.Module, Callable[[int], Batch], range]:
    def make(n: int) -> Batch:
        return torch.randn(n, 64), torch.randint(n, (2, 4 * n))

    return Convolutions(), make, range(769, 897)


def texts() -> tuple[nn.Module, Callable[[int], Batch], range]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2), lambda n: (torch.randn(8, n, 128),), range(97, 113)


def images() -> tuple[nn.Module, Callable[[int], Batch], range]:
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
    return nn.Sequential(*layers), lambda n: (torch.randn(4, 3, 32, n),), range(49, 57)


def step_of(model: nn.Module) -> Callable[..., float]:
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step(*batch: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = model(*batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def only_tight_bounds(ladder: Ladder[Any], symbols: Sequence[int], *_: float) -> list[int] | None:
    """Left alone, it would begin with looser ones, and end with exact ones for sizes that recur."""
    return None if ladder.rungs else with_counts(ladder.varying, list(map(rounded_up, symbols)))


def race(make_workload: Callable[[], tuple[nn.Module, Callable[[int], Batch], range]]) -> None:
    model, make, sizes = make_workload()
    padded, costs, gains = tremula.compile(step_of(model), strict=True), [], []
    for n in [*sizes[:8], *sizes[:8]]:
        padded(*make(n))
    for quarter in range(4):
        batch = make(sizes[(2 * quarter + 1) * len(sizes) // 8])
        exact, eager = tremula.compile(step_of(model), strict=True), step_of(model)
        for _ in range(4):
            exact(*batch)
        before = tremula.inspect(padded).eager_calls
        steps = {"padded": padded, "exact": exact, "eager": eager}
        times = seconds_per_call(
            {k: functools.partial(f, *batch) for k, f in steps.items()}, 5, 0.1
        )
        assert tremula.inspect(padded).eager_calls == before
        costs.append(times["padded"] / times["exact"])
        gains.append(times["eager"] / times["padded"])
    print(
        f"{make_workload.__name__:7} sizes {sizes[0]} to {sizes[-1]}: "
        f"{statistics.mean(costs):.2f} times the exact step's time, at worst {max(costs):.2f}; "
        f"{statistics.mean(gains):.2f} times as fast as eager"
    )


def main() -> None:
    workloads = {each.__name__: each for each in (rows, graphs, texts, images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads))
    with mock.patch.object(Ladder, "next_bounds", only_tight_bounds):
        for name in parser.parse_args().names:
            race(workloads[name])


if __name__ == "__main__":
    main()
