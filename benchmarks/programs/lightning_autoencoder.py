"""Lightning: a variational autoencoder of points that lie near a curved surface."""

import lightning
import torch
from harness import Run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tremula


def perceptron(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU()
    return nn.Sequential(*hidden, nn.Linear(96, outputs))


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = perceptron(40, 2 * 6), perceptron(6, 40)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        (points,) = batch
        mean, log_variance = self.encoder(points).chunk(2, -1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = (self.decoder(code) - points).square().sum(-1).mean()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(-1).mean() / 2
        self.log("error", error, prog_bar=True)
        return error + divergence

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def main() -> None:
    run = Run(steps=5000)
    points = (torch.randn(8192, 4) @ torch.randn(4, 40) / 2).sin() + torch.randn(8192, 40) / 20
    module = Autoencoder()
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=run.steps, logger=False, enable_checkpointing=False
    )
    if run.uses_recipe:
        module.training_step = tremula.compile(module.training_step)  # type: ignore[method-assign]
    with run.training(module.parameters()):
        trainer.fit(module, DataLoader(TensorDataset(points), 32, shuffle=True))


if __name__ == "__main__":
    main()
