"""The layers that take most of the workloads' time, each alone, beside PyTorch's kernels."""

import copy

import torch
from timing import Call, seconds_per_call
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import poptorch
from tremula.profiles import measured_peak

LAYERS = {
    "Linear 256 to 1024, 2048 rows": (nn.Linear(256, 1024), (2048, 256)),
    "Linear 768 to 3072, 128 rows": (nn.Linear(768, 3072), (128, 768)),
    "5 x 5, 10 to 20 channels, 400 x 12 x 12": (nn.Conv2d(10, 20, 5), (400, 10, 12, 12)),
    "3 x 3, 64 channels, 16 x 24 x 24": (nn.Conv2d(64, 64, 3, padding=1), (16, 64, 24, 24)),
    "3 x 3, 512 channels, 16 x 3 x 3": (nn.Conv2d(512, 512, 3, padding=1), (16, 512, 3, 3)),
    "1 x 1, 256 channels, 16 x 14 x 14": (nn.Conv2d(256, 256, 1), (16, 256, 14, 14)),
}


class Alone(nn.Module):
    """The input is a weight, so it has a gradient and is kept in the layout that suits it."""

    def __init__(self, layer: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.layer, self.x = layer, nn.Parameter(torch.randn(shape))

    def forward(self) -> torch.Tensor:
        return poptorch.identity_loss(self.layer(self.x).square(), "mean")


def in_pytorch(model: Alone) -> Call:
    """Only the layer: no loss, and no update."""
    gradient, weights = torch.randn_like(model.layer(model.x)), list(model.parameters())
    return lambda: torch.autograd.grad(model.layer(model.x), weights, gradient)


def measure(name: str) -> None:
    model = Alone(*LAYERS[name])
    peers = {"eager": in_pytorch(copy.deepcopy(model))}
    if model.x.dim() == 4:
        last = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        peers["channels-last"] = in_pytorch(last)
    with FlopCounterMode(display=False) as counter:
        model().backward()
    train = poptorch.trainingModel(model)
    *theirs, ours = seconds_per_call(peers | {"tremula": train}).values()
    flops = counter.get_total_flops() / 1e9
    print(f"| {name} | {flops / ours:.0f} | {flops / min(theirs):.0f} |", flush=True)


def main() -> None:
    print(f"The peak is {measured_peak().flops_per_second / 1e9:.0f} GFLOP/s.")
    print("| Layer | Tremula, GFLOP/s | PyTorch |\n|---|---|---|")
    for name in LAYERS:
        measure(name)


if __name__ == "__main__":
    main()
