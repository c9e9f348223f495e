"""Hugging Face's Trainer: a small BERT tells whether a sequence has more low tokens than high."""

import tempfile

import torch
from harness import Run
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import tremula


def main() -> None:
    run = Run(steps=1000)
    sequences = torch.randint(1, 201, (4096, 25))
    examples = [{"input_ids": x, "label": int((x <= 100).sum() > 12)} for x in sequences]
    config = BertConfig(
        vocab_size=201,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=256,
    )
    model = BertForSequenceClassification(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=run.steps,
            per_device_train_batch_size=16,
            learning_rate=2e-4,
            logging_steps=100,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        trainer = Trainer(model, arguments, train_dataset=examples)
        if run.uses_recipe:
            trainer.training_step = tremula.compile(trainer.training_step)
        with run.training(model.parameters()):
            trainer.train()


if __name__ == "__main__":
    main()
