"""Pyro: variational inference for a regression whose groups have intercepts of their own."""

import pyro
import torch
from harness import Run
from pyro.distributions import LogNormal, Normal
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import tremula

FEATURES, GROUPS, ROWS = 6, 12, 600


def model(x: torch.Tensor, group: torch.Tensor, y: torch.Tensor) -> None:
    slopes = pyro.sample("slopes", Normal(0.0, 1.0).expand([FEATURES]).to_event(1))
    spread = pyro.sample("spread", LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", LogNormal(0.0, 1.0))
    with pyro.plate("groups", GROUPS):
        intercepts = pyro.sample("intercepts", Normal(0.0, spread))
    with pyro.plate("rows", ROWS):
        pyro.sample("y", Normal(x @ slopes + intercepts[group], noise), obs=y)


def main() -> None:
    run = Run(steps=4000)
    x, group = torch.randn(ROWS, FEATURES), torch.randint(GROUPS, (ROWS,))
    y = x @ torch.randn(FEATURES) + torch.randn(GROUPS)[group] + torch.randn(ROWS) / 3
    guide = AutoNormal(model)
    guide(x, group, y)  # which makes its weights
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    step = svi.step
    if run.uses_recipe:
        step = tremula.compile(svi.step)
    with run.training(guide.parameters()):
        for index in range(run.steps):
            loss = step(x, group, y)
            if index % 500 == 0:
                print(f"step {index}: loss {loss / ROWS:.4f}")


if __name__ == "__main__":
    main()
