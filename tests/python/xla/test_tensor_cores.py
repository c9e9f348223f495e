"""What a GPU's tensor cores are given. On a CPU, a plain attention stands in for cuDNN's."""

import copy
import functools
import json
import re

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from torch import nn
from torch.testing import assert_close

import poptorch
from support import Function, infer, options
from tremula.core import devices
from tremula.xla import compiler

CALL = re.compile(
    r'"stablehlo.custom_call"\((.*?)\) \{call_target_name = "(__cudnn.*?)", '
    r"(.*)\} : \((.*)\) -> \((.*)\)"
)
TYPES = {"f16": jnp.float16, "bf16": jnp.bfloat16, "f32": jnp.float32}


def settings_in(attributes):
    text = re.search(r'backend_config = "(.*?)"', attributes)[1].replace(r"\22", '"')
    return json.loads(text)["cudnn_fmha_backend_config"]


def described(types):
    found = re.findall(r"tensor<([\dx]+)x(\w+)>", types)
    return [jax.ShapeDtypeStruct([*map(int, s.split("x"))], TYPES[t]) for s, t in found]


def plain_attention(settings, is_backward, is_trained, q, k, v, *rest):
    """As in the FlashAttention paper, where the backward pass starts from the statistics."""
    dtype, scale = q.dtype, settings["fmha_scale"]
    q, k, v, *rest = (x.astype(jnp.float32) for x in (q, k, v, *rest))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * scale + sum(rest[2:-1] if is_backward else rest)
    if settings["mask_type"] == "CAUSAL":
        scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)
    statistics = rest[0] if is_backward else jax.nn.logsumexp(scores, -1)
    weights, workspace = jnp.exp(scores - statistics[..., None]), jnp.zeros(0, jnp.uint8)
    if not is_backward:
        result = jnp.einsum("bnts,bsnh->bnth", weights, v).astype(dtype)
        return result, *[statistics] * is_trained, workspace
    given, rows = rest[1], jnp.einsum("btnh,btnh->bnt", rest[1], rest[-1])
    to_scores = weights * (jnp.einsum("btnh,bsnh->bnts", given, v) - rows[..., None]) * scale
    gradients = (
        jnp.einsum("bnts,bsnh->bnth", to_scores, k),
        jnp.einsum("bnts,btnh->bnsh", to_scores, q),
        jnp.einsum("bnts,btnh->bnsh", weights, given),
    )
    return *(x.astype(dtype) for x in gradients), workspace


def with_plain_attention(text):
    functions = []

    def stand_in(call):
        operands, target, attributes, given, made = call.groups()
        kind = settings_in(attributes), "Backward" in target, made.count("tensor") == 3
        lowered = jax.jit(functools.partial(plain_attention, *kind)).lower(*described(given))
        body = lowered.as_text().split("\n", 1)[1].rsplit("}", 1)[0].replace("public", "private")
        prefix = f"@attention{len(functions)}_"
        functions.append(body.replace("@", prefix))
        return f"func.call {prefix}main({operands}) : ({given}) -> ({made})"

    return CALL.sub(stand_in, text).rsplit("}", 1)[0] + "".join(functions) + "}"


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """The text of each that is compiled."""
    texts, load, lowering_for = [], compiler.load, compiler.lowering_for
    is_real = devices.environment.device() == "cuda"

    def noting(text, *rest):
        texts.append(text)
        return load(text if is_real else with_plain_attention(text), *rest)

    def fusing(*arguments):
        return lowering_for(*arguments)._replace(cudnn_attention=True)

    monkeypatch.setattr(compiler, "load", noting)
    if not is_real:
        monkeypatch.setenv("TREMULA_DEVICE", "xla-cpu")
        monkeypatch.setattr(compiler, "lowering_for", fusing)
    return texts


def calls_in(text):
    return [
        (target.removeprefix("__cudnn$fmha"), settings_in(attributes)["mask_type"])
        for _, target, attributes, *_ in CALL.findall(text)
    ]


class Attention(nn.Module):
    def __init__(self, attend, queries=6, keys=6, features=8, key_heads=4):
        super().__init__()
        self.attend = attend
        self.q = nn.Parameter(torch.randn(3, 4, queries, features))
        self.k, self.v = (nn.Parameter(torch.randn(3, key_heads, keys, features)) for _ in "kv")

    def forward(self, x, mask):
        result = self.attend(self.q * x, self.k * x, self.v * x, mask)
        return result, poptorch.identity_loss((result * x * self.q.detach()).float(), "sum")


def attending(mask_of=lambda mask: None, **settings):
    return lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask_of(mask), **settings)


def trained(model, batch, accumulation=1):
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1)
    trainer = poptorch.trainingModel(model, options(1, accumulation).randomSeed(1), optimizer)
    return trainer(*batch)[0], trainer.state_dict()


PLAIN = [("Softmax", "NO_MASK"), ("SoftmaxBackward", "NO_MASK")]
CAUSAL = [("Softmax", "CAUSAL"), ("SoftmaxBackward", "CAUSAL")]
BIASED = [("ScaleBiasSoftmax", "NO_MASK"), ("ScaleBiasSoftmaxBackward", "NO_MASK")]


def lower(diagonal):
    return lambda _: torch.ones(6, 6, dtype=torch.bool).tril(diagonal)


ATTENTIONS = {
    "plain": (attending(), {"keys": 10}, PLAIN),
    "odd lengths": (attending(), {"queries": 5, "keys": 7}, PLAIN),
    "causal": (attending(is_causal=True, scale=0.2), {}, CAUSAL),
    "causal mask": (attending(lower(0)), {}, CAUSAL),
    "nearly causal": (attending(lower(1)), {}, BIASED),
    "causal, more keys": (attending(is_causal=True), {"keys": 10}, BIASED),
    "shared heads": (attending(enable_gqa=True), {"key_heads": 2}, PLAIN),
    "each head's mask": (attending(lambda mask: mask), {}, BIASED),
    "padding": (attending(lambda mask: mask[:, :1, :1]), {}, BIASED),
    "odd lengths with a mask": (attending(lambda mask: mask), {"queries": 5}, []),
    "a bias": (attending(lambda mask: mask.float() * 2), {}, []),
    "dropout": (attending(dropout_p=0.5), {}, []),
    "odd features": (attending(), {"features": 12}, []),
    "negative scale": (attending(scale=-0.3), {}, []),
}


@pytest.mark.parametrize(
    ("name", "dtype", "accumulation"),
    [(name, torch.float16, 1) for name in ATTENTIONS]
    + [("causal", torch.bfloat16, 2), ("padding", torch.bfloat16, 2)],
)
def test_attention_trains_as_on_the_cpu(name, dtype, accumulation, modules, monkeypatch):
    attend, sizes, expected_calls = ATTENTIONS[name]
    model = Attention(attend, **sizes).to(dtype)
    mask = torch.rand(3 * accumulation, 4, model.q.shape[2], model.k.shape[2]) < 0.6
    mask[1, :, 0] = False  # such a row gives zeros
    batch = torch.rand(len(mask), 1, 1, 1).to(dtype) + 0.5, mask
    actual = trained(copy.deepcopy(model), batch, accumulation)
    assert calls_in(modules[0]) == expected_calls
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    tolerance = 8 * torch.finfo(dtype).eps
    assert_close(actual, trained(model, batch, accumulation), atol=tolerance, rtol=tolerance)


def test_inference_and_float32(modules):
    q, k, v = torch.randn(3, 2, 4, 6, 8).half()
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float())
    actual = infer(F.scaled_dot_product_attention, q, k, v)
    assert_close(actual.float(), expected, atol=3e-3, rtol=3e-3)
    assert calls_in(modules[-1]) == PLAIN[:1]
    assert_close(infer(F.scaled_dot_product_attention, q.float(), k.float(), v.float()), expected)
    assert calls_in(modules[-1]) == []


def test_attention_that_xla_refuses_is_compiled_plainly(monkeypatch, log):
    load = compiler.load

    def refusing(text, *rest):
        if calls_in(text):
            raise jax.errors.JaxRuntimeError("No execution plans support the graph")
        return load(text, *rest)

    monkeypatch.setattr(compiler, "load", refusing)
    x = torch.randn(2, 4, 6, 8).half()
    expected = F.scaled_dot_product_attention(x, x, x)
    assert_close(infer(F.scaled_dot_product_attention, x, x, x), expected, atol=3e-3, rtol=3e-3)
    assert any("without cuDNN" in line for line in log)


def as_protobuf(setting):
    """Its JSON may quote a whole number, and leave out a default."""
    if isinstance(setting, dict):
        fields = {name: as_protobuf(x) for name, x in setting.items()}
        return {
            k: x
            for k, x in fields.items()
            if x not in ("0", "False", "0.0", [], "PRIMITIVE_TYPE_INVALID")
        }
    if isinstance(setting, list):
        return [as_protobuf(x) for x in setting]
    return f"{setting:.6}" if isinstance(setting, float) else str(setting)


def contracts_in(text):
    """All that XLA reads of each call to cuDNN."""
    module, found = compiler.parse(text), []
    for function in module.body.operations:
        for op in (op for region in function.regions for op in region.blocks[0]):
            if "__cudnn" in str(getattr(op, "call_target_name", "")):
                names = "call_target_name", "api_version", "operand_layouts", "result_layouts"
                settings = json.loads(op.backend_config.value)
                types = [str(x.type) for x in (*op.operands, *op.results)]
                found.append(([str(op.attributes[x]) for x in names], types, as_protobuf(settings)))
    return found


@pytest.mark.parametrize("name", ["plain", "causal", "each head's mask"])
def test_the_calls_are_those_that_jax_makes(name, modules, monkeypatch):
    attend, sizes, _ = ATTENTIONS[name]
    batch = torch.ones(3, 1, 1, 1).half(), torch.ones(3, 4, 6, 6, dtype=torch.bool)
    trained(Attention(attend, **sizes).half(), batch)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "should_export_dbias", lambda *_: False, raising=False)
    causal = {"mask_type": cudnn.MaskType.CAUSAL, "scale": 0.2}

    def loss(*operands):
        settings = causal if name == "causal" else {"scale": 8**-0.5}
        return cudnn.dot_product_attention(*operands, seed=0, **settings).sum()

    operands = described(CALL.search(modules[0])[4])
    traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(*operands)
    expected = contracts_in(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(expected) == 2
    assert contracts_in(modules[0]) == expected


def contractions_in(text, kind):
    """The precision of each, and the type of its factors."""
    return re.findall(rf'stablehlo\.{kind}".*precision (\w+)>.* : \(tensor<[\dx]*(\w+)>', text)


class Convolving(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return y, poptorch.identity_loss(y.float(), "sum")


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("size", [1, 200, 6e4])
def test_half_convolutions_overflow_as_on_the_cpu(size, accumulation, modules, monkeypatch):
    """The weights' gradient stops at 65,504 for each micro-batch."""
    model = Convolving(8, 4, 3).half()
    nn.init.uniform_(model.weight, 0, 0.2)
    batch = [(size * torch.rand(2 * accumulation, 8, 18, 18)).half()]
    actual = trained(copy.deepcopy(model), batch, accumulation)
    types = [dtype for _, dtype in contractions_in(modules[0], "convolution")]
    assert types == ["f16", "f16" if accumulation == 1 else "f32"]
    assert actual[1]["weight"].isfinite().all()
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    assert_close(actual, trained(model, batch, accumulation), atol=2e-3, rtol=2e-3)


def test_float32_follows_pytorchs_switches_between_calls(modules, monkeypatch, request):
    def rounded():
        kinds = "dot_general", "convolution"
        return [[x for x, _ in contractions_in(modules[-1], k)].count("DEFAULT") for k in kinds]

    def function(x):
        return torch.fft.rfft(x).abs(), F.conv2d(x, x[:, :, :3, :3]), x @ x

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    executor, x = poptorch.inferenceModel(Function(function)), torch.randn(2, 2, 16, 16)
    for products, convolutions in [(False, True), (True, False), (False, False)]:
        torch.backends.cuda.matmul.allow_tf32 = products
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", convolutions)
        assert_close(executor(x), function(x), atol=0.1, rtol=0.01)
        assert rounded() == [products, convolutions]  # never the Fourier transform
