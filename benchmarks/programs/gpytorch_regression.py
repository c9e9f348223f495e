"""GPyTorch: a sparse variational Gaussian process fits a surface, in minibatches."""

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from harness import Run

import tremula


class Process(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_points: torch.Tensor) -> None:
        distribution = CholeskyVariationalDistribution(len(inducing_points))
        super().__init__(VariationalStrategy(self, inducing_points, distribution))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=3))

    def forward(self, x: torch.Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean(x), self.kernel(x))


def main() -> None:
    run = Run(steps=4000)
    inputs = torch.randn(5000, 3)
    targets = inputs[:, 0].sin() * inputs[:, 1] + torch.randn(5000) / 5
    likelihood, process = gpytorch.likelihoods.GaussianLikelihood(), Process(inputs[:32])
    bound = gpytorch.mlls.VariationalELBO(likelihood, process, len(inputs))
    optimizer = torch.optim.Adam(bound.parameters(), 0.01)

    def step(x: torch.Tensor, y: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = -bound(process(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    if run.uses_recipe:
        step = tremula.compile(step)
    with run.training(bound.parameters()):
        for index in range(run.steps):
            rows = torch.randint(len(inputs), (128,))
            loss = step(inputs[rows], targets[rows])
            if index % 500 == 0:
                print(f"step {index}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
