"""In `forward`, tensors report the device "ipu", and all that takes a device goes on working."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch

X = torch.tensor([[1.0, 2.0], [3.0, 5.0]])


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer, self.constant = function, nn.Linear(2, 2), torch.ones(2)
        self.register_buffer("buffer", torch.ones(2))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
def test_all_tensors_are_on_one_ipu_in_forward_and_on_the_cpu_after_it(wrap):
    seen = []

    def look(model, x):
        tensors = x, model.layer(x), model.layer.weight, model.buffer, model.constant, torch.ones(1)
        seen.extend([(str(t.device), t.is_ipu, t.is_cpu) for t in tensors])
        return F.mse_loss(model.layer(x), x)

    result = wrap(model := Model(look))(X)
    assert set(seen) == {("ipu:0", True, False)}
    assert result.device == model.layer.weight.device == torch.device("cpu")


def guarded(_, x):
    if x.device.type != "ipu":
        assert (x > 0).all()
    return x.log()


def under_its_device(_, x):
    with x.device:
        return x + torch.ones(2) + torch.tensor([1.0, 2.0])


def with_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        is_on = torch.is_autocast_enabled(x.device.type)
        half = model.layer(x).to(torch.get_autocast_dtype(x.device.type))
        with torch.autocast(device_type=x.device.type, enabled=False):
            return half, model.layer(x), torch.tensor(is_on), model.layer(x).dtype == x.dtype


def with_a_generator(_, x):
    generator = torch.Generator(device=x.device)
    return x * isinstance(generator, torch.Generator)


@pytest.mark.parametrize(
    "function",
    [
        guarded,
        under_its_device,
        with_autocast,
        with_a_generator,
        lambda _, x: x + torch.zeros(2, device=x.device) + torch.arange(2, device=x.device.type),
        lambda _, x: x + torch.tensor([1, 2], device=x.device) + x.new_ones(2, device=x.device),
        lambda m, x: m.constant.to(x.device, torch.float64) + m.buffer.to(device=x.device) + x,
        lambda m, x: x.to(m.layer.weight.device).add(1).to(str(x.device)).cpu(),
        lambda m, x: m.layer.to(x.device)(x),
        lambda _, x: nn.Transformer.generate_square_subsequent_mask(2, x.device) + x,
        lambda _, x: torch.histc(x.int() if x.is_ipu else x, 3, 0, 6).float(),
    ],
)
def test_what_takes_a_device_gives_eager_results(function):
    model = Model(function)
    assert_close(poptorch.inferenceModel(model)(X), model(X))


def test_a_checkpoint_takes_the_same_branch_when_it_runs_again():
    def function(model, x):
        y = checkpoint(lambda x: (model.layer(x) * (1 + x.is_ipu)).sin(), x, use_reentrant=False)
        return poptorch.identity_loss(y, "sum")

    model = Model(function)
    [gradient] = torch.autograd.grad((model.layer(X) * 2).sin().sum(), model.layer.weight)
    expected = model.layer.weight.detach() - gradient
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(X)
    assert_close(model.layer.weight.detach(), expected)


def test_a_library_turns_autocast_off_by_the_name_of_the_device():
    config = transformers.LlamaConfig(hidden_size=16, num_attention_heads=2)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)

    def function(_, x):
        with torch.autocast("cpu", torch.bfloat16):
            return rotary(x, (x * 201).long())

    model = Model(function)
    assert_close(poptorch.inferenceModel(model)(X), model(X), rtol=0, atol=1e-4)
