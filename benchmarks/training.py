"""Training speed beside hand ports to PyTorch, as ratios from one run."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from workloads import WORKLOADS, Batch, Classifier, Workload

import poptorch
import tremula

Call = Callable[[], object]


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
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def call() -> None:
        for part in zip(inputs.split(workload.per_update), labels.split(workload.per_update)):
            optimizer.zero_grad()
            forward(*part).backward()
            optimizer.step()

    return call


def trainer_for(workload: Workload, model: torch.nn.Module) -> poptorch.PoplarExecutor:
    options = poptorch.Options().deviceIterations(workload.iterations)
    options.Training.gradientAccumulation(workload.accumulation)
    return poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), lr=1e-4))


def seconds_per_call(calls: dict[str, Call], rounds: int = 5) -> dict[str, float]:
    """The contenders take turns, so that a noisy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.1)  # the last contender's threads stop spinning
            call()
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < 0.4:
                call()
                count += 1
            times[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure(name: str, with_compile: bool) -> None:
    workload = WORKLOADS[name]
    model, batch = Classifier(workload.network()), workload.batch()
    calls = {"eager": hand_port(workload, model, batch)}
    if batch[0].dim() == 4:
        calls["channels-last"] = hand_port(workload, model, batch, channels_last=True)
    if with_compile:
        calls["torch.compile"] = hand_port(workload, model, batch, compiled=True)
    trainer, start = trainer_for(workload, model), time.perf_counter()
    trainer.compile(*batch)
    compiling = time.perf_counter() - start
    if fallbacks := tremula.inspect(trainer).fallback_ops:
        raise SystemExit(f"{name} is not native: {fallbacks}")
    seconds = seconds_per_call(calls | {"tremula": lambda: trainer(*batch)})
    ours, best = seconds["tremula"], min(calls, key=seconds.__getitem__)
    print(
        f"| {name} | {len(batch[0]) / ours:,.0f} | {seconds[best] / ours:.2f} | {best} | "
        f"{compiling:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    print("| Model | Samples/s | Times the best PyTorch | Which is | Compiles in, s |")
    print("|---|---|---|---|---|")
    for name in args.only:
        torch.manual_seed(0)
        measure(name, not args.no_compile)


if __name__ == "__main__":
    main()
