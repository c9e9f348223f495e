"""Fine-tunes a pretrained Hugging Face language model on a text file, and lets it write."""

import argparse
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import poptorch

LENGTH, MICRO_BATCH, ACCUMULATION = 64, 2, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=Path, nargs="?", default="/usr/share/common-licenses/GPL-3", help="in UTF-8"
    )
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--updates", type=int, default=24)
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    options = poptorch.Options().randomSeed(0)
    options.Training.gradientAccumulation(ACCUMULATION)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
    if len(tokens) < (needed := LENGTH * (MICRO_BATCH * ACCUMULATION + 4)):
        parser.error(f"{args.text} has {len(tokens)} tokens, but at least {needed} are needed")
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    held_out, rows = rows[:4], rows[4:]

    model = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
    scorer = poptorch.inferenceModel(model.eval())
    print(f"Held-out loss before: {scorer(input_ids=held_out, labels=held_out).loss:.3f}")

    optimizer = poptorch.optim.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0)
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    for _ in (bar := tqdm(range(args.updates), unit="update")):
        batch = rows[torch.randperm(len(rows))[: MICRO_BATCH * ACCUMULATION]]
        bar.set_postfix(loss=float(trainer(input_ids=batch, labels=batch).loss))

    # The scorer shares the module, so it gets the new weights, and so does the module itself.
    print(f"Held-out loss after:  {scorer(input_ids=held_out, labels=held_out).loss:.3f}")
    written = model.eval().generate(held_out[:1, :8], max_new_tokens=32, repetition_penalty=1.3)
    print(tokenizer.decode(written[0]))


if __name__ == "__main__":
    main()
