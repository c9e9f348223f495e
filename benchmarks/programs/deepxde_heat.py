"""DeepXDE: a physics-informed network solves the heat equation on a rod with cold ends."""

import os

os.environ["DDE_BACKEND"] = "pytorch"  # which DeepXDE reads as it is imported

import deepxde as dde
import numpy as np
import torch
from harness import Run

import tremula


def residual(point: torch.Tensor, heat: torch.Tensor) -> torch.Tensor:
    return dde.grad.jacobian(heat, point, j=1) - dde.grad.hessian(heat, point, i=0, j=0) / 5


def main() -> None:
    run = Run(steps=5000)
    dde.config.set_random_seed(0)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, is_at_an_end: is_at_an_end),
        dde.icbc.IC(domain, lambda x: np.sin(np.pi * x[:, :1]), lambda _, is_first: is_first),
    ]
    data = dde.data.TimePDE(
        domain, residual, conditions, num_domain=400, num_boundary=40, num_initial=40
    )
    network = dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "Glorot normal")
    model = dde.Model(data, network)
    model.compile("adam", lr=1e-3)
    if run.uses_recipe:
        model.train_step = tremula.compile(model.train_step)
    with run.training(network.parameters()):
        model.train(iterations=run.steps)


if __name__ == "__main__":
    main()
