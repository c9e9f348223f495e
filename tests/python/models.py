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


def scores_and_loss(output):
    return output if isinstance(output, tuple) else (output.logits, output.loss)


def three_steps(step, model):
    """The scores and the loss of each step, then how far the weights moved."""
    before = nn.utils.parameters_to_vector(model.parameters())
    results = [x.detach() for _ in range(3) for x in scores_and_loss(step())]
    return [*results, nn.utils.parameters_to_vector(model.parameters()).detach() - before.detach()]


def eager_steps(model, batch, dtype):
    model = copy.deepcopy(model).to(dtype)
    batch = {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        output = model(**batch)
        scores_and_loss(output)[1].backward()
        optimizer.step()
        return output

    return three_steps(step, model)


def check(model, batch):
    """Inference, then three training steps. Returns the seconds that training took to compile."""
    inference = poptorch.inferenceModel(model.eval())
    output, expected = inference(**batch), model(**batch)
    assert type(output) is type(expected)
    assert_close(scores_and_loss(output), scores_and_loss(expected), rtol=1e-3, atol=1e-3)
    assert tremula.inspect(inference).fallback_ops == []
    inference.destroy()

    for layer in model.modules():  # dropout stays off, since its masks would differ
        layer.training = isinstance(layer, nn.BatchNorm2d)
    references = [eager_steps(model, batch, dtype) for dtype in (torch.float32, torch.float64)]
    trainer = poptorch.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=1e-4))
    began = time.perf_counter()
    trainer.compile(**batch)
    seconds = time.perf_counter() - began
    # Training amplifies rounding, so eager's own distance from float64 sets the scale.
    for got, single, exact in zip(three_steps(lambda: trainer(**batch), model), *references):
        assert (got - exact).norm() <= 3 * (single - exact).norm() + 1e-3 * exact.norm()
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
