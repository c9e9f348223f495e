"""Training speed beside hand ports to PyTorch, as ratios from one run."""

import argparse
import copy
import functools
from typing import Any

import torch
from timing import Call, seconds_per_call
from workloads import WORKLOADS, Batch, Classifier, Workload

import poptorch
import tremula


def hand_port(
    workload: Workload,
    model: torch.nn.Module,
    batch: Batch,
    channels_last: bool = False,
    compiled: bool = False,
) -> Call:
    """With every fair advantage: merged micro-batches and a fused optimizer."""
    model, (inputs, labels) = copy.deepcopy(model), batch
    if channels_last:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    optimizer = getattr(torch.optim, workload.optimizer)(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def call() -> None:
        for part in zip(inputs.split(workload.per_update), labels.split(workload.per_update)):
            optimizer.zero_grad()
            forward(*part).backward()
            optimizer.step()

    return call


def prepared(
    workload: Workload, model: torch.nn.Module, batch: Batch, alone: bool = True
) -> "functools.partial[Any]":
    """A call of the trainer, which is its `func`."""
    options = poptorch.Options().deviceIterations(workload.iterations)
    options.replicationFactor(workload.replicas)
    options.Training.gradientAccumulation(workload.accumulation)
    if alone:
        options.Distributed.disable()
    if workload.half:
        model, batch = model.half(), (batch[0].half(), batch[1])
        options.Precision.enableStochasticRounding(True)
    optimizer = getattr(poptorch.optim, workload.optimizer)(model.parameters(), lr=1e-4)
    return functools.partial(poptorch.trainingModel(model, options, optimizer), *batch)


def measure(name: str, with_compile: bool) -> None:
    workload = WORKLOADS[name]
    model, batch = Classifier(workload.network()), workload.batch()
    calls = {"eager": hand_port(workload, model, batch)}
    if batch[0].dim() == 4:
        calls["channels-last"] = hand_port(workload, model, batch, channels_last=True)
    if with_compile:
        calls["torch.compile"] = hand_port(workload, model, batch, compiled=True)
    train = prepared(workload, model, batch)
    train()
    if fallbacks := tremula.inspect(train.func).fallback_ops:
        raise SystemExit(f"{name} is not native: {fallbacks}")
    seconds = seconds_per_call(calls | {"tremula": train})
    ours, best = seconds["tremula"], min(calls, key=seconds.__getitem__)
    print(f"| {name} | {len(batch[0]) / ours:,.0f} | {seconds[best] / ours:.2f} | {best} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    print("| Model | Samples/s | Times the best PyTorch | Which is | ")
    print("|---|---|---|---|")
    for name in args.only:
        torch.manual_seed(0)
        measure(name, not args.no_compile)


if __name__ == "__main__":
    main()
