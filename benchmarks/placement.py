"""What pipelining, recomputation and off-chip tensors each gain."""

import functools
import multiprocessing
import os
import resource

import torch
from timing import seconds_per_call
from torch import nn
from workloads import Classifier, Tokens

import poptorch
import tremula


def encoder(layers: int) -> tuple[nn.Module, nn.Sequential]:
    body = nn.Sequential(
        *(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(layers))
    )
    return Classifier(Tokens(1000, 256, body)), body


def tokens(samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(1000, (samples, 128)), torch.randint(10, (samples,))


def pipelining() -> None:
    os.environ["TREMULA_PLACEMENT"] = "exact"
    calls, batch = {}, tokens(32)
    for strategy in (poptorch.PipelinedExecution, poptorch.ShardedExecution):
        model, body = encoder(4)
        poptorch.BeginBlock(body[2], ipu_id=1)
        options = poptorch.Options().setExecutionStrategy(
            strategy(poptorch.AutoStage.AutoIncrement)
        )
        options.Training.gradientAccumulation(16)
        calls[strategy.__name__] = functools.partial(poptorch.trainingModel(model, options), *batch)
    pipelined, sharded = seconds_per_call(calls).values()
    del os.environ["TREMULA_PLACEMENT"]
    print(f"Two stages: pipelined is {sharded / pipelined:.2f} times as fast as sharded")


def recomputation() -> None:
    for checkpoints in (False, True):
        model, body = encoder(12)
        for layer in body if checkpoints else ():
            layer.register_forward_hook(lambda _, __, out: poptorch.recomputationCheckpoint(out))
        trainer = poptorch.trainingModel(model)
        trainer.compile(*tokens(16))
        weights = sum(p.nbytes for p in model.parameters())
        activations = tremula.inspect(trainer).memory_bytes - weights
        print(f"12 layers, checkpoints={checkpoints}: {activations / 1e6:.0f} MB of activations")


def adam_peak(on_chip: bool) -> None:
    model = Classifier(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))))
    options = poptorch.Options()
    location = poptorch.TensorLocationSettings().useOnChipStorage(on_chip)
    options.TensorLocations.setOptimizerLocation(location)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters()))
    for _ in range(3):
        trainer(torch.randn(16, 2048), torch.randint(10, (16,)))
    state = 2 * sum(p.nbytes for p in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{state / 1e6:.0f} MB of Adam state, on_chip={on_chip}: {peak / 1e6:.0f} MB resident")


def main() -> None:
    for on_chip in (True, False):  # first, since a child starts with its parent's peak
        process = multiprocessing.get_context("spawn").Process(target=adam_peak, args=(on_chip,))
        process.start()
        process.join()
    pipelining()
    recomputation()


if __name__ == "__main__":
    main()
