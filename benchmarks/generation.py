"""Decodes with Hugging Face's `generate`: eager, and compiled with a static or a growing cache."""

import argparse
import copy
import time
from typing import Any

import torch
import transformers

import tremula

PROMPT = "The aspen is a poplar that grows almost anywhere, and its leaves"
TOKENS = 128


def tokens_per_second(model: Any, prompt: Any, **options: Any) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    tokens = model.generate(**prompt, do_sample=False, **lengths, **options)
    return TOKENS / (time.perf_counter() - start), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache", choices=["static", "dynamic"], default="static")
    name, cache = (args := parser.parse_args()).model, args.cache
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    for dtype in torch.float32, torch.bfloat16:
        eager: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        ours = copy.deepcopy(eager)
        ours.forward = tremula.compile(ours.forward)
        rounds = [
            (
                tokens_per_second(eager, prompt),
                tokens_per_second(ours, prompt, cache_implementation=cache),
            )
            for _ in range(5)
        ]
        (_, wanted), (_, got) = rounds[-1]
        alike = int((wanted == got).cumprod(1).sum()) - prompt.input_ids.numel()
        theirs, own = (max(speed for speed, _ in each) for each in zip(*rounds))
        print(
            f"{dtype}: {own:.1f} tokens/s, {own / theirs:.2f} times eager's {theirs:.1f}.",
            f"The first {alike} of {TOKENS} tokens are eager's.",
            f"With compiling: {rounds[0][1][0]:.1f} tokens/s.",
        )


if __name__ == "__main__":
    main()
