"""The first call, a trivial call, peak memory, threads and Ctrl-C, each in a fresh process."""

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import re
import signal
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # PyTorch's optimizers import it, which takes seconds
from timing import seconds_per_call
from training import hand_port, prepared
from workloads import WORKLOADS, Classifier

import poptorch

LARGE = ("resnet18", "bert_mini")


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def first_call(name: str, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    workload = WORKLOADS[name]
    model, batch, start = Classifier(workload.network()), workload.batch(), time.perf_counter()
    prepared(workload, model, batch)()
    return time.perf_counter() - start


def trivial_call(training: bool) -> float:
    model = Classifier(torch.nn.Linear(4, 4))
    executor = (poptorch.trainingModel if training else poptorch.inferenceModel)(model)
    x, y = torch.ones(1, 4), torch.tensor([1])
    return min(timeit.repeat(lambda: executor(x, y), number=2000)) / 2000


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(name: str, eager: bool) -> int:
    """Beyond that of the imports."""
    workload, before = WORKLOADS[name], _status_bytes("VmRSS")
    train = (hand_port if eager else prepared)(
        workload, Classifier(workload.network()), workload.batch()
    )
    for _ in range(5):
        train()
    return _status_bytes("VmHWM") - before


def scaling(name: str) -> list[float]:
    """Speeds with all cores, and with four threads for each, as multiples of one thread's."""
    workload, calls, cores = WORKLOADS[name], {}, len(os.sched_getaffinity(0))
    for threads in (1, cores, 4 * cores):
        os.environ["TREMULA_THREADS"] = str(threads)
        calls[str(threads)] = train = prepared(
            workload, Classifier(workload.network()), workload.batch()
        )
        train()
    one, *others = seconds_per_call(calls).values()
    return [one / seconds for seconds in others]


def longest_wait_for_ctrl_c(name: str) -> float:
    """Of twenty presses, at different moments of a call that takes seconds."""
    workload = WORKLOADS[name]
    longer = dataclasses.replace(workload, iterations=50 * workload.iterations)
    train = prepared(longer, Classifier(longer.network()), longer.batch())
    train()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    waits = []
    for delay in (n / 41 for n in range(1, 21)):
        signal.setitimer(signal.ITIMER_REAL, delay)
        pressed = time.perf_counter() + delay
        with contextlib.suppress(KeyboardInterrupt):
            train()
        waits.append(time.perf_counter() - pressed)
    return max(waits)


def main() -> None:
    for name in WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (in_fresh_process(first_call, name, cache) for _ in range(2))
        print(f"{name}: first call {cold:.2f} s cold, {cached:.2f} s cached", flush=True)
    for training in (False, True):
        print(f"trivial call, {training=}: {in_fresh_process(trivial_call, training) * 1e6:.0f} us")
    for name in LARGE:
        ours, eager = (in_fresh_process(peak_memory, name, e) / 1e6 for e in (False, True))
        speeds = in_fresh_process(scaling, name)
        print(
            f"{name}: peak {ours:.0f} MB, eager {eager:.0f} MB; scaling",
            *map("{:.2f}".format, speeds),
        )
        print(f"{name}: Ctrl-C within {in_fresh_process(longest_wait_for_ctrl_c, name):.2f} s")


if __name__ == "__main__":
    main()
