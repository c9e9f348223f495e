"""Fits the cost model's constants to this machine, by racing the schedules that they lead to.

Each constant in turn is halved and doubled, and keeps the value under which the layers below run
fastest. The result is a value for TREMULA_COSTS; the defaults are in src/target/costs.h.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import poptorch
import tremula._engine as _engine

Costs = dict[str, float]
LEAST_GAIN = 1.015  # below this, a difference is noise


class Attention(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = x.unflatten(-1, (-1, 64)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def perceptron(width: int, inner: int) -> list[nn.Module]:
    return [nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)]


def bottleneck(width: int, inner: int, groups: int = 1) -> list[nn.Module]:
    middle = nn.Conv2d(inner, inner, 3, padding=1, groups=groups)
    return [nn.Conv2d(width, inner, 1), nn.ReLU(), middle, nn.ReLU(), nn.Conv2d(inner, width, 1)]


# The layers, how often they repeat, their input's shape, and whether they train.
JOBS: list[tuple[list[nn.Module], int, tuple[int, ...], bool]] = [
    (perceptron(512, 2048), 4, (96, 512), False),
    (perceptron(320, 1280), 2, (600, 320), False),
    (perceptron(640, 1792), 1, (448, 640), True),
    (perceptron(224, 896), 1, (1700, 224), True),
    (bottleneck(768, 192), 4, (1, 768, 16, 16), False),
    (bottleneck(192, 48), 3, (1, 192, 48, 48), False),
    (bottleneck(384, 96), 1, (6, 384, 24, 24), True),
    (bottleneck(48, 288, 288), 3, (1, 48, 32, 32), False),
    (bottleneck(32, 192, 192), 1, (8, 32, 40, 40), True),
    ([nn.Linear(128, 128), Attention()], 1, (1, 2560, 128), True),
]


class Stack(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return poptorch.identity_loss(super().forward(x).square(), "mean")


def compiled(job: Any, costs: Costs) -> tuple[Callable[[], object], str]:
    """A call, and its plan."""
    layers, repeats, shape, trains = job
    os.environ["TREMULA_COSTS"] = setting(costs)
    model = Stack(*(copy.deepcopy(layer) for _ in range(repeats) for layer in layers))
    executor = (poptorch.trainingModel if trains else poptorch.inferenceModel)(model)
    executor(x := torch.randn(shape))
    executable = executor._program("A plan").executable
    assert isinstance(executable, _engine.Executable)
    return lambda: executor(x), executable.plan_text()


def setting(costs: Costs) -> str:
    return " ".join(f"{name}={value:g}" for name, value in costs.items())


def speedup(old: Callable[[], object], new: Callable[[], object], seconds: float) -> float:
    """They take turns call by call, so that a noisy machine slows them alike."""
    ratios: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(ratios) < 7:
        start = time.perf_counter()
        old()
        middle = time.perf_counter()
        new()
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return statistics.median(ratios)


def main() -> None:
    costs = _engine.scheduling_costs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(costs), help="by default, all constants")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each comparison")
    args = parser.parse_args()
    best = [compiled(job, costs) for job in JOBS]
    for name in args.names:
        for factor in (0.5, 2):
            trial = costs | {name: costs[name] * factor}
            others = [compiled(job, trial) for job in JOBS]
            gains = [
                1 if old[1] == new[1] else speedup(old[0], new[0], args.seconds)
                for old, new in zip(best, others)
            ]
            mean = statistics.geometric_mean(gains)
            each = " ".join(f"{gain:.2f}" for gain in gains)
            print(f"{name}={trial[name]:g}: {mean:.3f} ({each})", flush=True)
            if mean > LEAST_GAIN:
                costs, best = trial, others
                break
    print(f"TREMULA_COSTS='{setting(costs)}'")


if __name__ == "__main__":
    main()
