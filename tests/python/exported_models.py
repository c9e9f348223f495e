"""The classes that the stored exports in data/ refer to. They must stay importable."""

import dataclasses

import torch
from torch import nn

import poptorch


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3)
        )
        poptorch.BeginBlock(self.layers[3], ipu_id=1)

    def forward(self, x, y, scale=2.0):
        out = torch.special.bessel_j0(x.detach()[:, :3]) + self.layers(x) * scale
        return {"out": out, "loss": nn.functional.mse_loss(out, y), "fixed": torch.arange(2)}


def trainer():
    model, options = (
        Small(),
        poptorch.Options().deviceIterations(2).replicationFactor(2).randomSeed(3),
    )
    options.anchorTensor("bias", "Gradient___layers.3.bias")
    return poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), lr=0.01))


def batch():
    numbers = torch.arange(12 * 7.0).sin().view(12, 7)
    return numbers[:, :4], numbers[:, 4:]


class Trainer:
    """For `tremula.export`."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6), nn.Linear(6, 3))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()


@dataclasses.dataclass
class Labelled:
    x: torch.Tensor
    y: torch.Tensor


class Parts(nn.Module):
    """Its pickle names each class of ours that a model is likely to hold."""

    def __init__(self):
        super().__init__()
        self.layer = poptorch.BeginBlock(nn.Linear(4, 3), "first", ipu_id=0)
        self.activation = poptorch.BeginBlock(torch.tanh, "second", ipu_id=1)
        self.on_host = poptorch.CPU(torch.cos, "cos")
        self.scope, self.mode = (
            poptorch.NameScope("loss"),
            poptorch.MatMulSerializationMode.Disabled,
        )
        optim, weights = poptorch.optim, [nn.Parameter(torch.ones(1))]
        optimizers = optim.SGD, optim.Adam, optim.AdamW, optim.LAMB, optim.RMSprop
        self.kept = [
            *(kind(weights, lr=0.5) for kind in optimizers),
            poptorch.Options()
            .setExecutionStrategy(poptorch.ShardedExecution())
            .deviceIterations(3),
            poptorch.SerialPhasedExecution(poptorch.Phase("a"), poptorch.Phase("b")),
            poptorch.Block("third", ipu_id=2),
            poptorch.autocast(enabled=False),
            poptorch.MultiConv(),
            poptorch.TensorLocationSettings(),
        ]

    def forward(self, given):
        out = self.activation(self.layer(given.x)) + self.on_host(given.y)
        with self.scope:
            return nn.functional.mse_loss(out, given.y)


def parts_trainer():
    torch.manual_seed(0)
    model, options = Parts(), poptorch.Options()
    options.Training.gradientAccumulation(4)
    optimizer = poptorch.optim.LAMB(model.parameters(), lr=0.05)
    return poptorch.trainingModel(model, options, optimizer)


def plain_layer():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5), nn.GELU()).eval()
