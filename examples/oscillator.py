"""Solves a damped oscillator's equation with a physics-informed network, and plots the solution.

The network sees no data: only u'' + 2 d u' + w^2 u = 0, with u(0) = 1 and u'(0) = 0. The plot
needs `pip install matplotlib`.
"""

import argparse
import math
import time

import torch
from matplotlib import pyplot
from torch import Tensor, nn

import tremula

DAMPING, FREQUENCY, POINTS = 1.5, 16.0, 256


def exact(t: Tensor) -> Tensor:
    turn = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return (-DAMPING * t).exp() * ((turn * t).cos() + DAMPING / turn * (turn * t).sin())


def derivative(u: Tensor, t: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--plot", default="oscillator.png", help="the file to write")
    args = parser.parse_args()
    torch.manual_seed(0)
    hidden = [layer for width in (1, 48, 48) for layer in (nn.Linear(width, 48), nn.Tanh())]
    network = nn.Sequential(*hidden, nn.Linear(48, 1))
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, args.steps)

    def solution(t: Tensor) -> Tensor:
        return network(8 * t - 4)

    @tremula.compile
    def step() -> float:
        t = torch.cat([torch.zeros(1, 1), torch.rand(POINTS - 1, 1)]).requires_grad_()
        u = solution(t)
        speed = derivative(u, t)
        residual = (derivative(speed, t) + 2 * DAMPING * speed) / FREQUENCY**2 + u
        loss = 10 * residual.square().mean() + (u[0, 0] - 1) ** 2 + (speed[0, 0] / FREQUENCY) ** 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    start = time.perf_counter()
    for number in range(1, args.steps + 1):
        loss = step()
        schedule.step()
        if number % 3000 == 0:
            print(f"Step {number}: loss {loss:.1e} ({time.perf_counter() - start:.1f} s)")

    t = torch.linspace(0, 1, 400)[:, None]
    learned = solution(t).detach()
    pyplot.plot(t, exact(t), linewidth=5, color="lightgrey", label="exact")
    pyplot.plot(t, learned, label="learned")
    pyplot.gca().set(xlabel="time", ylabel="displacement")
    pyplot.legend()
    pyplot.savefig(args.plot)
    print(f"The largest error is {(learned - exact(t)).abs().max():.4f}. The plot is {args.plot}.")


if __name__ == "__main__":
    main()
