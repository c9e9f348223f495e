"""Checks a Hugging Face or timm model against eager PyTorch.

As a program, it downloads and checks the pretrained ones. test_models.py uses tiny configurations.
"""

import copy
import time

import timm
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import poptorch
import tremula
from support import WithLoss, options


def text_batch(model, length, labels):
    tokens = torch.randint(5, model.config.vocab_size, (2, length))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.where(mask == 1, -100) if labels is None else labels,
    }


def check(model, batch, tolerance=1e-3):
    """Inference, then three training steps. Returns the seconds that training took to compile."""

    def scores_and_loss(output):
        return output if isinstance(output, tuple) else (output.logits, output.loss)

    def assert_near(got, expected):
        for x, y in zip(scores_and_loss(got), scores_and_loss(expected)):
            assert_close(x, y, rtol=tolerance, atol=tolerance * y.abs().max().item())

    inference = poptorch.inferenceModel(model.eval())
    output, expected = inference(**batch), model(**batch)
    assert type(output) is type(expected)
    assert_near(output, expected)
    assert tremula.inspect(inference).fallback_ops == []
    inference.destroy()

    for layer in model.modules():  # dropout stays off, since its masks would differ
        layer.training = isinstance(layer, nn.BatchNorm2d)
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=1e-4)
    trainer = poptorch.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=1e-4))
    began = time.perf_counter()
    trainer.compile(**batch)
    seconds = time.perf_counter() - began
    for _ in range(3):
        optimizer.zero_grad()
        expected = reference(**batch)
        scores_and_loss(expected)[1].backward()
        optimizer.step()
        assert_near(trainer(**batch), expected)
    before, got, wanted = (
        nn.utils.parameters_to_vector(m.parameters()) for m in (start, model, reference)
    )
    assert (got - wanted).norm() < 50 * tolerance * (wanted - before).norm()
    assert tremula.inspect(trainer).fallback_ops == []
    return seconds


def main():
    torch.manual_seed(0)
    images, labels = torch.randn(2, 3, 224, 224), torch.tensor([0, 1])
    resnet = WithLoss(
        timm.create_model("resnet50.a1_in1k", pretrained=True), nn.functional.cross_entropy
    )
    print(
        "resnet50.a1_in1k agrees; training compiled in "
        f"{check(resnet, {'x': images, 'y': labels}):.1f} s"
    )
    for name, kind in {
        "google/vit-base-patch16-224": "ImageClassification",
        "google-bert/bert-base-uncased": "MaskedLM",
        "openai-community/gpt2": "CausalLM",
        "google-t5/t5-small": "Seq2SeqLM",
    }.items():
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
        batch = (
            {"pixel_values": images, "labels": labels}
            if "vit" in name
            else text_batch(model, 128, None)
        )
        print(f"{name} agrees; training compiled in {check(model, batch):.1f} s")


if __name__ == "__main__":
    main()
