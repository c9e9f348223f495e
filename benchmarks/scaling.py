"""Training on 1 to N threads, beside eager PyTorch on as many.

It needs only an installed Tremula, PyTorch and torchvision. The names of published.py's models also
work, with timm and transformers: those take 32 samples for each update, or one long sequence.
"""

import argparse
import copy
import functools
import itertools
import math
import os
from typing import Any

import torch
from timing import Call, seconds_per_call
from training import hand_port, prepared
from workloads import WORKLOADS, Batch, Classifier, Workload

import tremula
import tremula._engine as _engine
from tremula.inspection import executor_behind
from tremula.machine import describe_machine

DEFAULT_MODELS = ["mnist_cnn", "resnet18", "bert_mini"]
SAMPLES = 32


def load(name: str) -> tuple[Workload, Batch]:
    if name in WORKLOADS:
        return WORKLOADS[name], WORKLOADS[name].batch()
    from published_models import CLASSES, MODELS

    network, inputs, usual_batch = MODELS[name]
    x = inputs(SAMPLES if usual_batch > 1 else 1)
    return Workload(network, x.shape[1:], len(x)), (x, torch.randint(CLASSES, (len(x),)))


def compiled_for(threads: int, workload: Workload, model: torch.nn.Module, batch: Batch) -> Any:
    os.environ["TREMULA_THREADS"] = str(threads)
    train = prepared(workload, copy.deepcopy(model), batch)
    train()
    return train


def on_threads(threads: int, call: Call) -> None:
    torch.set_num_threads(threads)
    call()


def measure(name: str, counts: list[int], with_eager: bool) -> tuple[Any, list[float]]:
    """The trainer of one thread, and the speed-ups."""
    workload, batch = load(name)
    model = Classifier(workload.network())
    calls = {f"Tremula {n}": compiled_for(n, workload, model, batch) for n in counts}
    if with_eager:
        port = hand_port(workload, model, batch, channels_last=batch[0].dim() == 4)
        calls |= {f"eager {n}": functools.partial(on_threads, n, port) for n in counts}
    seconds = seconds_per_call(calls, rounds=3)
    predictions = tremula.predict_scaling(calls["Tremula 1"].func, counts[1:])
    for n, predicted in zip(counts, [1, *(p.speedup for p in predictions)]):
        ours = seconds[f"Tremula {n}"]
        speedup = seconds["Tremula 1"] / ours
        row = f"| {name} | {n} | {ours * 1e3:,.1f} | {speedup:.2f} | {predicted:.2f} |"
        if eager := seconds.get(f"eager {n}"):
            row += f" {seconds['eager 1'] / eager:.2f} | {eager / ours:.2f} |"
        print(row, flush=True)
    return calls["Tremula 1"].func, [seconds["Tremula 1"] / seconds[f"Tremula {n}"] for n in counts]


def fit(measured: list[tuple[Any, list[float]]], counts: list[int]) -> None:
    """Finds the constants of src/target/interconnect.h whose worst prediction is best."""
    samples = []
    for trainer, speedups in measured:
        program = executor_behind(trainer, "fit")._programs("fit").latest
        samples.append((_engine.time_plans(program.executable, counts, 3), speedups))

    def worst_error(constants: tuple[float, ...]) -> float:
        costs = _engine.Interconnect()
        costs.handover_seconds, costs.line_seconds = (ns * 1e-9 for ns in constants[:2])
        costs.bytes_per_second = constants[2] * 1e9
        worst = 0.0
        for plans, speedups in samples:
            seconds = [math.fsum(t for *_, t, _ in plan.replay(costs)) for plan in plans]
            worst = max(worst, *(abs(seconds[0] / t / s - 1) for t, s in zip(seconds, speedups)))
        return worst

    grid = itertools.product([50, 100, 200, 400], [1, 2, 4, 6, 8, 10, 14, 20], [50, 100, 200, 400])
    best = min(grid, key=worst_error)
    print("A handover takes {} ns, a line {} ns, and memory gives {} GB/s.".format(*best))
    print(f"The worst prediction is then off by {worst_error(best):.0%}.")


def predict(name: str, counts: list[int], rows: int) -> None:
    workload, batch = load(name)
    trainer: Any = prepared(workload, Classifier(workload.network()), batch).func
    trainer.compile(*batch)
    for prediction in tremula.predict_scaling(trainer, counts):
        print(f"{name}: {prediction.table(rows)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT_MODELS)
    parser.add_argument("--threads", type=int, nargs="+", help="default: 2, 4, ... and all")
    parser.add_argument("--predict", action="store_true", help="only predict, for any threads")
    parser.add_argument("--fit", action="store_true", help="fit the prediction to the run")
    parser.add_argument("--rows", type=int, default=5, help="of each prediction's bottlenecks")
    parser.add_argument("--no-eager", action="store_true")
    args = parser.parse_args()
    machine = describe_machine()
    print(", ".join(machine.values()))
    if args.predict:
        for name in args.names:
            predict(name, args.threads or [16, 64], args.rows)
        return
    most = int(machine["Threads"])
    counts = sorted({1, *(args.threads or [most, *(2**k for k in range(most.bit_length()))])})
    print("| Model | Threads | ms a call | Speed-up | Predicted | Eager's | Times eager |")
    if args.fit:
        return fit([measure(name, counts, not args.no_eager) for name in args.names], counts)
    for name in args.names:
        measure(name, counts, not args.no_eager)


if __name__ == "__main__":
    main()
