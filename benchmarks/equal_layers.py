"""How the start-up of `tremula.compile` grows with the number of equal layers.

Each figure is from a fresh process with an empty cache. Compiling is the time from the recorded
tape to its program, so it leaves out the calls that run in PyTorch and are recorded.
"""

import os
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from overheads import in_fresh_process

import tremula
from tremula.torch.compile.variant import Variant

LAYERS = (12, 120)


def seconds_compiling(layers: int, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    model = torch.nn.Sequential(
        *(torch.nn.TransformerEncoderLayer(64, 4, 128, 0, batch_first=True) for _ in range(layers))
    )
    optimizer, x = torch.optim.AdamW(model.parameters(), 1e-5), torch.randn(4, 16, 64)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    times: list[float] = []
    make = Variant.__init__

    def timed(*arguments: Any, **options: Any) -> None:
        start = time.perf_counter()
        make(*arguments, **options)
        times.append(time.perf_counter() - start)

    step()
    compiled = tremula.compile(step, strict=True)
    with mock.patch.object(Variant, "__init__", timed):
        while not times:
            compiled()
    return times[0]


def main() -> None:
    seconds = []
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as cache:
            seconds.append(in_fresh_process(seconds_compiling, layers, cache))
        print(f"{layers:3} equal layers compile in {seconds[-1]:.2f} s")
    print(f"The second takes {seconds[1] / seconds[0]:.1f} times as long as the first.")


if __name__ == "__main__":
    main()
