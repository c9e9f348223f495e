"""What a capture must neither freeze nor leave behind."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
import tremula
from support import Function, WithLoss, assert_trains_like_eager, infer, linear_batch, options


class Plain:
    def __init__(self, x):
        self.x = x


class Slotted:
    __slots__ = ("x",)
    __init__ = Plain.__init__


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


MadeAtRunTime = type("Made", (Plain,), {"__module__": "abc"})


@pytest.mark.parametrize("kind", [Plain, Slotted, Frozen, MadeAtRunTime])
def test_tensors_inside_objects_are_inputs(kind):
    model = poptorch.inferenceModel(Function(lambda batch: kind(batch.x * 2)), options(2))
    batch = kind(torch.zeros(4))
    for _ in range(2):
        object.__setattr__(batch, "x", torch.randn(4))
        assert_close(model(batch).x, batch.x * 2)
    assert tremula.inspect(model).compilations == 1


def test_an_array_counts_by_its_values():
    model, array = poptorch.inferenceModel(Function(lambda x, a: x + torch.tensor(a))), np.zeros(2)
    for value in (1, 2):
        array[1] = value
        assert model(torch.ones(2), array).tolist() == [1, 1 + value]


def test_a_cache_among_the_arguments_grows():
    def extend(x, cache):
        cache.x = torch.cat([cache.x, x])
        return cache.x.sum()

    model, cache = poptorch.inferenceModel(Function(extend)), Plain(torch.ones(1))
    assert [model(torch.full((1,), n), cache) for n in (2.0, 3.0)] == [3, 6]
    assert cache.x.tolist() == [1, 2, 3]


def test_a_returned_distribution_has_real_tensors():
    normal = infer(lambda x: torch.distributions.Normal(x, x.exp()), x := torch.randn(3))
    assert_close(normal.log_prob(x), torch.distributions.Normal(x, x.exp()).log_prob(x))


def test_a_table_that_forward_caches_is_right_afterwards():
    class Positions(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(len(x)).sin()
            return x + self.table[: len(x)]

    compiled = poptorch.inferenceModel(model := Positions())
    for x in map(torch.randn, (4, 3, 6, 4)):
        assert_close([compiled(x), model(x)], [Positions()(x)] * 2)


def test_a_generator_that_the_engine_ignores_gets_a_warning(log):
    infer(lambda x: x.bernoulli(generator=torch.Generator()), torch.ones(1))
    assert ["generator=" in message for message in log] == [True]


def test_arithmetic_after_the_loss_gets_a_warning(log):
    model = WithLoss(nn.Linear(4, 3), lambda out, y: F.mse_loss(out, y) + out.square().mean())
    poptorch.trainingModel(model)(*linear_batch())
    assert "identity_loss" in log[0]


CONVERSIONS = {
    "fx": lambda net, x: torch.fx.symbolic_trace(net),
    "export": lambda net, x: torch.export.export(net, (x,)).module(),
    "script": lambda net, x: torch.jit.script(net),
    "trace": lambda net, x: torch.jit.trace(net, x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("how", CONVERSIONS)
def test_converted_modules_infer_and_train(how):
    net, batch = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 3)), linear_batch()
    converted = CONVERSIONS[how](copy.deepcopy(net), batch[0])
    assert_close(infer(converted, batch[0]), net(batch[0]))
    model, before = WithLoss(converted), WithLoss(net)(*batch)[1]
    trainer = poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), 0.1))
    trainer(*batch), before.backward(), torch.optim.SGD(net.parameters(), 0.1).step()
    assert_close(dict(converted.named_parameters()), dict(net.named_parameters()))


def filled(h):
    out = h.clone()
    out[h[:, 1].argmin(), 1:] = 0
    return out.masked_fill(h < 0, h.detach().mean())


SCALARS = {
    "index": lambda h: h - h[h[:, 0].argmax(), h[0].argmin()],
    "write": filled,
    "full": lambda h: h * torch.full((3,), h.detach().min()),
    "list": lambda h: h * torch.tensor([h[0, 0].detach(), 1.0, h[1, 1].detach()]),
    "clamp": lambda h: h.clamp(max=h.detach().mean()),
    "cumulative average": nn.BatchNorm1d(3, momentum=None),
}


@pytest.mark.parametrize("how", SCALARS)
def test_a_computed_scalar_that_fixes_no_shape(how):
    model = WithLoss(nn.Sequential(nn.Linear(4, 3), Function(copy.deepcopy(SCALARS[how]))))
    assert_trains_like_eager(model, linear_batch(8), (2, 1, 1))


def test_forward_over_reverse_derivatives():
    hessians = torch.func.vmap(torch.func.hessian(lambda p: p.sin().prod()))
    assert_close(infer(hessians, x := torch.rand(3, 2)), hessians(x))


def test_a_view_outlives_the_transposition_of_its_base():
    def gradient(x):
        with torch.enable_grad():
            base = (leaf := x.detach().requires_grad_()) * 2
            column = base[:, 1]
            base.t_(), column.mul_(5)
            return torch.autograd.grad(base.sum(), leaf)[0]

    assert_close(infer(gradient, torch.ones(2, 3)), gradient(torch.ones(2, 3)))


def test_a_lazily_negated_input():
    assert infer(torch.relu, torch.tensor([2j, -3j]).conj().imag).tolist() == [0, 3]


@pytest.mark.parametrize("make", [torch.optim.AdamW, poptorch.optim.LAMB, torch.optim.Adagrad])
def test_another_default_device_changes_nothing(make):
    model, batch, losses = WithLoss(nn.Linear(4, 3)), linear_batch(), []
    for device in ("cpu", "meta"):
        optimizer = make((twin := copy.deepcopy(model)).parameters())
        with torch.device(device):
            trainer = poptorch.trainingModel(twin, optimizer=optimizer)
            losses.append([trainer(*batch)[1] for _ in range(2)] + [twin.state_dict()])
    assert_close(*losses)


def test_a_runaway_loop_is_refused_at_its_line(monkeypatch):
    def endless(x):
        while True:
            x = x.tanh()

    monkeypatch.setenv("TREMULA_MAX_OPERATIONS", "300")
    with pytest.raises(poptorch.Error, match=r"limit of 300 .*MAX_OPERATIONS.*test_capture.py"):
        infer(endless, torch.ones(2))
