"""What XLA makes of published models' training steps for an H100. scripts/h100-check runs it."""

import collections
import functools
import re

import h100
import pytest
import torch
from torch import nn

import poptorch
from support import WithLoss, options
from tremula.xla import compiler

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

LAYERS, LENGTH, SAMPLES, ITERATIONS = 2, 1024, 6, 2


class Text(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.body = transformers.AutoModel.from_config(config)
        self.head = nn.Linear(config.hidden_size, 10)

    def forward(self, tokens):
        return self.head(self.body(tokens).last_hidden_state.mean(1))


def model_and_input(name, length):
    if name == "resnet50":
        return timm.create_model(name, num_classes=10), torch.randn(
            SAMPLES * ITERATIONS, 3, 224, 224
        )
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
    sizes |= {
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": 8192,
    }
    if name == "bert":
        config = transformers.BertConfig(**sizes, attention_probs_dropout_prob=0)
    else:
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, use_cache=False)
    return Text(config), torch.randint(512, (SAMPLES * ITERATIONS, length))


class Lowered(BaseException):
    """Spares compiling for the CPU."""


@functools.cache
def step(name, dtype, length=LENGTH):
    def stop(*arguments):
        raise Lowered(*arguments)

    model, x = model_and_input(name, length)
    model = WithLoss(model, nn.functional.cross_entropy).to(dtype)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=1e-5)
    trainer = poptorch.trainingModel(model, options(ITERATIONS), optimizer)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Lowered) as stopped:
        patch.setattr(compiler, "to_module", stop)
        patch.setattr(torch.backends.cudnn, "allow_tf32", True)  # PyTorch's default
        trainer(x.to(dtype) if x.is_floating_point() else x, torch.randint(10, x.shape[:1]))
    return h100.compiled(*stopped.value.args)


def library_calls(text):
    """Each one's name, and the types of its operands."""
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    calls = re.findall(r'custom-call\((.*?)\), .*custom_call_target="__(cu[^"]*)"', text)
    return [(name, [types.get(x) for x in re.findall(r"%[^ ,]+", given)]) for given, name in calls]


MODELS = ["resnet50", "bert", "llama"]
HALVES = [(name, torch.float16) for name in MODELS] + [("llama", torch.bfloat16)]


@pytest.mark.parametrize(("name", "dtype"), HALVES)
def test_products_and_convolutions_take_halves(name, dtype):
    text, half = step(name, dtype).text, {torch.float16: "f16", torch.bfloat16: "bf16"}[dtype]
    calls = library_calls(text)
    assert len(calls) > 20
    assert [call for call in calls if call[1][:2] != [half, half]] == []
    assert " convolution(" not in text


@pytest.mark.parametrize(("name", "dtype"), HALVES[1:])
def test_attention_is_cudnns(name, dtype):
    counts = collections.Counter(call for call, _ in library_calls(step(name, dtype).text))
    assert counts["cudnn$fmhaSoftmax"] == counts["cudnn$fmhaSoftmaxBackward"] == LAYERS


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_no_activation_is_transposed_between_convolutions(dtype):
    moved = re.findall(
        r"= b?f\d+\[([\d,]+)\]\S* (?:transpose|copy)\(", step("resnet50", dtype).text
    )
    shapes = [[int(n) for n in shape.split(",")] for shape in moved]
    assert shapes  # those of weights, none of which has such an axis
    assert [s for s in shapes if SAMPLES in s and len(s) > 2 and 224 not in s] == []


@pytest.mark.parametrize("name", MODELS[1:])
def test_memory_is_linear_in_the_length(name):
    short, long = step(name, torch.float16), step(name, torch.float16, 4 * LENGTH)
    assert long.temporary_bytes < 4.2 * short.temporary_bytes


@pytest.mark.parametrize("name", MODELS)
def test_quotients_are_ieees(name):
    """Each is made in float64, where the PTX rounds to nearest."""
    compiled = step(name, torch.float16)
    h100.check(*compiled[:3])
    assert not re.findall(r'stablehlo\.(?:divide|sqrt)".*f(?:16|32)>\)', compiled.module.text)
    assert re.search(r"(div|rcp)\.rn\.f64", compiled.kernels)


@pytest.mark.parametrize("name", MODELS[1:])
def test_a_call_is_one_cuda_graph(name):
    launches = step(name, torch.float16).launches
    assert re.findall(r"^\d+: (\w+)", launches, re.MULTILINE) == ["kCommandBuffer"]
    assert "kWhile" in launches
