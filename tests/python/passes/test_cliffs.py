"""Operations whose cost must follow their job. Plans are counted, and nothing is timed."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
import tremula
from support import EagerTrainer, Function, WithLoss, assert_same_state, infer, joined, options


def bytes_moved(model, *args):
    model(*args)
    with tremula.profile(model) as profile:
        model(*args)
    return sum(kernel.bytes for kernel in profile.kernels)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8]
)
@pytest.mark.parametrize("shape", [(3, 7), (5, 3000), (700, 60)])
def test_sorting_is_stable_with_nan_largest(dtype, shape):
    x = (torch.randn(shape) * 30).to(dtype)
    if dtype.is_floating_point:
        specials = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0], dtype=dtype)
        x.view(-1)[torch.randperm(x.numel())[:12]] = specials.repeat(2)

    def orders(x):
        return [
            x.argsort(dim=d, descending=way, stable=True) for d in (0, 1) for way in (False, True)
        ]

    def extremes(x):
        return [x.topk(2, d, way).indices for d in (0, 1) for way in (False, True)]

    wanted = orders(x)
    assert_close(infer(orders, x), wanted)
    assert_close(infer(extremes, x), [order.narrow(n // 2, 0, 2) for n, order in enumerate(wanted)])


@pytest.mark.parametrize("shape", [(100_000,), (37, 3000), (3000, 37), (3, 50, 700)])
def test_scans(shape):
    def scans(x):
        return [(x.cumsum(d), (x / 999 + 1).cumprod(d), x.cummax(d)[0]) for d in range(x.dim())]

    x = torch.randn(shape)
    assert_close(infer(scans, x), scans(x), rtol=1e-4, atol=1e-4)


def test_a_long_check_names_its_first_culprit():
    index = torch.zeros(400_000, dtype=torch.int64)
    index[150_000], index[300_000] = 11, -4
    with pytest.raises(poptorch.Error, match="Index 11 is out of range"):
        infer(lambda x, index: x.index_select(0, index), torch.ones(5), index)


def test_sampling_with_replacement_follows_the_weights():
    weights = torch.tensor([0.0, 1, 0, 3, 4, 0]).repeat(2000)
    drawn = infer(lambda p: torch.multinomial(p, 80_000, True), weights)
    assert_close((drawn % 6).bincount(minlength=6) / 10_000, weights[:6], rtol=0.05, atol=0)


def recurrence(x):
    out = torch.zeros_like(x)
    for i in range(1, len(x)):
        out[i] = (out[i - 1] + x[i]).tanh()
    return out


def overlap_and_add(frames):
    signal = frames.new_zeros(frames.numel() // 2 + 32)
    for i, frame in enumerate(frames):
        signal[32 * i : 32 * i + 64] += frame
    return signal


def gradient_of_rows(x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        out = torch.zeros_like(x)
        for i in range(len(x)):
            out[i] = x[i].tanh() * i
        return torch.autograd.grad(out, x, x.detach())[0]


@pytest.mark.parametrize("function", [recurrence, overlap_and_add, gradient_of_rows])
def test_slices_written_in_a_loop_cost_only_themselves(function):
    x = torch.randn(60, 64)
    model = poptorch.inferenceModel(Function(function))
    assert_close(model(x), function(x))
    assert bytes_moved(model, x) < 20 * x.nbytes


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 512, 16))

    def forward(self, position, key, choice):
        self.keys.index_copy_(1, position, key)
        return self.keys[:, :8].sum(1).index_select(0, choice)


@pytest.mark.parametrize("compiled", [poptorch.inferenceModel, tremula.compile])
def test_a_cache_is_written_in_place(compiled):
    eager, model = Cache(), compiled(Cache())
    for n in range(6):
        args = torch.tensor([n]), torch.randn(4, 1, 16), torch.tensor([3, 0])
        assert_close(model(*args), eager(*args))
    assert bytes_moved(model, *args) < eager.keys.nbytes / 4
    # PopTorch undoes a failing call, and a compiled function stops where the plain one does.
    for each in [model, eager] if compiled is tremula.compile else [model]:
        with pytest.raises(Exception, match=r"out of (range|bounds)"):
            each(torch.tensor([7]), args[1], torch.tensor([3, 4]))
    assert_close(model(*args), eager(*args))


class Pairs(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(20_000, 8, padding_idx=3, sparse=sparse)

    def forward(self, ids):
        return self.table(ids[:, 0]) * self.table(ids[:, 1:]).sum(1)


@pytest.mark.parametrize("sparse", [False, True])
def test_an_update_without_decay_costs_only_its_rows(sparse):
    model, ids, y = WithLoss(Pairs(sparse)), torch.randint(40, (32, 3)) * 3, torch.randn(32, 8)
    twin = copy.deepcopy(model)
    twin.net.table.sparse = False
    optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (model, twin)]
    ours = poptorch.trainingModel(model, options(2, 2), optimizers[0])
    eager = EagerTrainer(twin, optimizers[1], 2, 2)
    assert bytes_moved(ours, ids, y) < model.net.table.weight.nbytes / 2
    eager(ids, y), eager(ids, y)
    assert_same_state(model, twin)
    for optimizer in optimizers:
        optimizer.param_groups[0]["weight_decay"] = 0.1
    ours.setOptimizer(optimizers[0])
    ours(ids, y), eager(ids, y)
    assert_same_state(model, twin)


def test_a_large_constant_result():
    a = torch.randn(300, 300)
    assert_close(infer(lambda x: (x, F.gelu(a @ a)), a)[1], F.gelu(a @ a), rtol=1e-4, atol=1e-4)


def test_the_least_recently_used_program_goes(monkeypatch):
    monkeypatch.setattr("poptorch._step.session._MOST_PROGRAMS", 3)
    model = poptorch.inferenceModel(Function(lambda x: x.cumsum(0)))
    for length, compilations in zip([2, 3, 4, 2, 5, 2, 4, 3], [1, 2, 3, 3, 4, 4, 4, 5]):
        assert_close(model(torch.ones(length)), torch.arange(length) + 1.0)
        assert tremula.inspect(model).compilations == compilations


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (3, 96, 256), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(96, 8) / 100)

    def forward(self, x):
        by_row, by_group, packed = self.weight
        groups = by_group.view(96, 8, 32).float() * self.scales[..., None]
        return (
            F.linear(x, by_row.to(x.dtype)) * self.scales[:, 0]
            + F.linear(x, groups.view(96, 256))
            + torch.ops.aten._weight_int8pack_mm(x, packed, self.scales[:, 1].contiguous())
        )


def test_narrow_weights_are_widened_inside_a_product():
    model, x = tremula.compile(eager := Quantized()), torch.randn(1, 256)
    assert_close([model(x) for _ in range(3)][-1], eager(x), rtol=1e-4, atol=1e-4)
    assert bytes_moved(model, x) < 1.5 * eager.weight.nbytes


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(1))


@pytest.mark.parametrize(("samples", "accumulation"), [(4, 7), (64, 1), (211, 1)])
def test_folding_and_tiles_pass_through_a_recurrent_layer(
    samples, accumulation, tmp_path, monkeypatch
):
    monkeypatch.setenv("TREMULA_DUMP", str(tmp_path))
    monkeypatch.setenv("TREMULA_THREADS", "2")
    model = WithLoss(Reader())
    twin, x, y = (
        copy.deepcopy(model),
        *(torch.randn(samples * accumulation, *s) for s in ((5, 8), (3,))),
    )
    ours = poptorch.trainingModel(
        model, options(1, accumulation), torch.optim.SGD(model.parameters(), 1)
    )
    eager = EagerTrainer(twin, torch.optim.SGD(twin.parameters(), 1), 1, accumulation)
    assert_close(ours(x, y), joined(eager(x, y)))
    assert_same_state(model, twin)
    plan = next(tmp_path.rglob("*plan.txt")).read_text()
    assert "7 iterations" not in plan if accumulation > 1 else "2 workers" in plan
