"""A compiled step's speed in two processes on loopback, as a multiple of the plain step's."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import tremula

Step = Callable[[torch.Tensor, torch.Tensor], None]
ROUNDS, STEPS = 7, 40


def step_of(uses_ddp: bool) -> Step:
    torch.manual_seed(0)
    layers = [x for _ in range(4) for x in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    network = nn.Sequential(*layers, nn.Linear(32, 4))
    model = DistributedDataParallel(network) if uses_ddp else network
    weights = list(network.parameters())
    optimizer = torch.optim.AdamW(weights)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if not uses_ddp:
            flat = torch.cat([w.grad.flatten() for w in weights if w.grad is not None])
            dist.all_reduce(flat)
            for weight, total in zip(weights, flat.split([w.numel() for w in weights])):
                weight.grad = total.view_as(weight) / 2
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    return step


def seconds_of(step: Step) -> tuple[float, float]:
    """On the clock, and of this process's CPU time."""
    x, y = torch.randn(16, 32), torch.randint(4, (16,))
    start, cpu = time.perf_counter(), time.process_time()
    for _ in range(STEPS):
        step(x, y)
    return time.perf_counter() - start, time.process_time() - cpu


def compare(rank: int, store: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    for name, uses_ddp in (("DistributedDataParallel", True), ("all_reduce", False)):
        steps = step_of(uses_ddp), tremula.compile(step_of(uses_ddp))
        rounds = [[seconds_of(step) for step in steps] for _ in range(1 + ROUNDS)][1:]
        clock, cpu = (statistics.median(a[k] / b[k] for a, b in rounds) for k in range(2))
        if rank == 0:
            print(f"{name}: {clock:.2f} times as fast, and {cpu:.2f} by CPU time")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(compare, (Path(folder) / "store",), nprocs=2)
