"""Trains distilgpt2 with LoRA on many lengths, longest first: compilations, time and memory."""

import argparse
import copy
import random
import statistics
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import poptorch
import tremula

LONGEST = 208
REPEATS = 4


class Tuned(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.net: Any = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.net(tokens, labels=tokens, use_cache=False).loss
        return poptorch.identity_loss(loss, "none")


def trainer(model: Tuned) -> poptorch.PoplarExecutor:
    trained = [p for p in model.parameters() if p.requires_grad]
    return poptorch.trainingModel(model, optimizer=poptorch.optim.AdamW(trained, 1e-4))


def seconds(step: poptorch.PoplarExecutor, length: int) -> float:
    tokens, start = torch.randint(50_000, (1, length)), time.perf_counter()
    step(tokens)
    return time.perf_counter() - start


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def cost_of_padding(step: poptorch.PoplarExecutor, twin: Tuned, length: int) -> float:
    """As a factor. An executor's first shape always has an exact program."""
    exact = trainer(twin)
    times = []
    for _ in range(REPEATS):
        for each in step, exact:
            seconds(each, length)
        times.append((step.getLatency()[0], exact.getLatency()[0]))
    exact.destroy()
    return min(x for x, _ in times) / min(x for _, x in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--compared", type=int, default=8, help="lengths, with exact programs")
    given = parser.parse_args()
    lengths = [LONGEST, *random.Random(0).sample(range(9, LONGEST), given.count - 1)]
    model = Tuned().train()
    step = trainer(model)
    first, second, memory = [], [], []
    for length in lengths:
        first.append(seconds(step, length))
        second.append(seconds(step, length))
        memory.append(resident_megabytes())
    starts = [a - b for a, b in zip(first, second)]
    facts = tremula.inspect(step)
    print(f"The longest alone: {memory[0]:.0f} MB, and {starts[0]:.2f} s to compile.")
    print(
        f"{len(lengths)} lengths, twice each: {facts.compilations} compilations, "
        f"{sum(first + second):.0f} s in all, and at most {max(memory):.0f} MB."
    )
    print(f"A further length starts in a median of {statistics.median(starts[1:]):.2f} s.")
    for size in facts.varying_sizes:
        print(f"{size.name} has the bounds {size.bounds}, and {size.padding:.0%} of padding.")
    twin, compared = copy.deepcopy(model), sorted(lengths[-given.compared :])
    costs = [cost_of_padding(step, twin, length) for length in compared]
    each = ", ".join(f"{cost:.2f} at {length}" for length, cost in zip(compared, costs))
    print(f"A step at its bound costs {statistics.mean(costs):.2f} times an exact one: {each}.")


if __name__ == "__main__":
    main()
