"""Published architectures, with random weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import transformers
from torch import nn

CLASSES = 10


class Model(NamedTuple):
    network: Callable[[], nn.Module]
    inputs: Callable[[int], torch.Tensor]
    training_batch: int


class TextClassifier(nn.Module):
    def __init__(self, config: transformers.PretrainedConfig) -> None:
        super().__init__()
        self.body = transformers.AutoModel.from_config(config)
        self.head = nn.Linear(config.hidden_size, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(tokens).last_hidden_state[:, -1])


def vision(name: str, batch: int) -> Model:
    network = functools.partial(timm.create_model, name, num_classes=CLASSES)
    return Model(network, lambda n: torch.randn(n, 3, 224, 224), batch)


def text(kind: str, sizes: tuple[int, ...], tokens: int, batch: int, **settings: float) -> Model:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    config = transformers.AutoConfig.for_model(kind, **dict(zip(names, sizes)), **settings)
    return Model(lambda: TextClassifier(config), lambda n: torch.randint(4096, (n, tokens)), batch)


BERT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
LLAMA = {"vocab_size": 4096, "use_cache": False, "max_position_embeddings": 4096}
MODELS = {
    "ResNet-50": vision("resnet50", 4),
    "MobileNetV3": vision("mobilenetv3_large_100", 8),
    "EfficientNet-B0": vision("efficientnet_b0", 8),
    "ConvNeXt-Atto": vision("convnext_atto", 8),
    "ViT-Tiny": vision("vit_tiny_patch16_224", 8),
    "MiniLM": text("bert", (6, 384, 1536, 12), 128, 8, **BERT),
    "Llama-256": text("llama", (6, 576, 1536, 9), 256, 2, num_key_value_heads=3, **LLAMA),
    "Llama-4096": text("llama", (2, 256, 688, 4), 4096, 1, **LLAMA),
}
