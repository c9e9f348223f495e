"""Trains distilgpt2 with LoRA on many lengths, longest first: memory and compile times."""

import argparse
import random
import statistics
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import poptorch

LONGEST = 208


class Tuned(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.net: Any = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.net(tokens, labels=tokens, use_cache=False).loss
        return poptorch.identity_loss(loss, "none")


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    lengths = [LONGEST, *random.Random(0).sample(range(9, LONGEST), parser.parse_args().count - 1)]
    model = Tuned().train()
    trained = [p for p in model.parameters() if p.requires_grad]
    step = poptorch.trainingModel(model, optimizer=poptorch.optim.AdamW(trained, 1e-4))
    compiling, memory = [], []
    for length in lengths:
        tokens, times = torch.randint(50_000, (1, length)), [time.perf_counter()]
        for _ in range(2):
            step(tokens)
            times.append(time.perf_counter())
        compiling.append((times[1] - times[0]) - (times[2] - times[1]))
        memory.append(resident_megabytes())
    print(f"The longest alone: {memory[0]:.0f} MB, and {compiling[0]:.2f} s to compile.")
    print(
        f"{len(lengths)} lengths: at most {max(memory):.0f} MB, and a median of "
        f"{statistics.median(compiling[1:]):.2f} s for each further one."
    )


if __name__ == "__main__":
    main()
