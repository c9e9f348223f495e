"""What a compiled step may contain. Each is compared with the plain function."""

import copy
import math
import signal
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tremula
from twins import assert_compiles, batch, network, run_twins

optim = torch.optim


def training(loss_of, model_of=network, optimizer_of=None, calls=5):
    def program(wrap):
        model = model_of()
        optimizer = (optimizer_of or (lambda p: optim.SGD(p, 0.05, momentum=0.9)))(
            model.parameters()
        )

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            optimizer.step()
            return loss

        for _ in range(calls):
            yield step(*batch()), model, optimizer

    return program


def mse(model, x, y):
    return F.mse_loss(model(x), y)


OPTIMIZERS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True, "fused": True}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.AdamW, {"lr": torch.tensor(0.01)}),
    (optim.Adagrad, {"lr_decay": 0.1, "fused": True}),
    *(
        (kind, {"foreach": foreach})
        for foreach in (False, True)
        for kind in (
            optim.Adadelta,
            optim.Adafactor,
            optim.Adagrad,
            optim.Adamax,
            optim.ASGD,
            optim.NAdam,
            optim.RAdam,
            optim.RMSprop,
            optim.Rprop,
        )
    ),
]


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS)
def test_optimizers_under_a_scheduler(kind, settings):
    def program(wrap):
        model = nn.Linear(4, 3)
        optimizer = kind(model.parameters(), **copy.deepcopy({"lr": 0.01} | settings))
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(x, y):
            mse(model, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(9):
            step(*batch())
            scheduler.step()
            yield model, optimizer

    # Its first five steps have a formula of their own.
    assert_compiles(program, *((2, 6) if kind is optim.RAdam else (1, 3)))


def test_muon():
    program = training(mse, lambda: nn.Linear(4, 3, bias=False), lambda p: optim.Muon(p, 0.01))
    assert_compiles(program, tolerance=5e-3)  # it computes in bfloat16


def test_every_number_of_a_group_is_data():
    def program(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters(), 0.01)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            mse(model, x, y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        for k in range(1, 7):
            optimizer.param_groups[0].update(
                lr=0.1 / k, betas=(0.1 * k, 0.9 + 0.01 * k), eps=1e-3 * k, weight_decay=0.1 * k
            )
            yield step(*batch()), model, optimizer

    assert_compiles(program)


def penalised(model, x, y):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


def each_samples_jacobian(model, x, y):
    return torch.func.vmap(torch.func.jacrev(model))(x).square().mean()


def with_a_hook(model, x, y):
    hidden = model[0](x)
    hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return F.mse_loss(model[1:](hidden), y)


def checkpointed(reentrant):
    def loss(model, x, y):
        def noisy(x):
            return F.dropout(model(x), 0.5)

        return F.mse_loss(checkpoint(noisy, x.requires_grad_(), use_reentrant=reentrant), y)

    return loss


def through_python_numbers(model, x, y):
    error = model(x) - y
    size = max(math.sqrt(float(error.detach().square().mean())), 0.1)
    return (error / size).square().mean() * (1 + (error > 0).sum().item() / len(x))


def of_a_distribution(model, x, y):
    policy = torch.distributions.Normal(model(x), 0.5)
    return -policy.log_prob(y).mean() + policy.rsample().square().mean()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def attending(model, x, y):
    query = model[0](x).view(1, 2, 6, 4)
    key = query[:, :1].cos()
    return (
        F.scaled_dot_product_attention(query, key, key.sin(), is_causal=True, enable_gqa=True)
        .square()
        .mean()
    )


LOSSES = {
    "create_graph": penalised,
    "func": each_samples_jacobian,
    "hook": with_a_hook,
    "checkpoint": checkpointed(False),
    "reentrant": checkpointed(True),
    "item": through_python_numbers,
    "distribution": of_a_distribution,
    "function": lambda model, x, y: F.mse_loss(Doubling.apply(model(x)), y),
    "tensor_of_tensors": lambda model, x, y: (
        mse(model, x, y) * torch.tensor([x[0, 0], y[0, 1].item()]).sum()
    ),
    "attention": attending,
    "sampling": lambda model, x, y: F.cross_entropy(
        model(x), torch.multinomial(y.softmax(1), 1)[:, 0]
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    assert_compiles(training(LOSSES[name]))


def test_autocast():
    def loss(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return mse(model, x, y)

    assert_compiles(training(loss), tolerance=2e-2)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(4, 3, num_layers=2, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0][:, 1:4]


MODELS = {
    "batch_norm": lambda: network(nn.BatchNorm1d(8), nn.Dropout(0.3)),
    "spectral_norm": lambda: network(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "weight_norm": lambda: network(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
    "transformer": lambda: network(nn.TransformerEncoderLayer(8, 2, 8)),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "channels_last": lambda: network(
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last),
        nn.Flatten(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    assert_compiles(training(mse, MODELS[name]))


def test_second_derivative_of_a_recurrent_layer():
    assert_compiles(training(penalised, lambda: Recurrent(nn.GRU), calls=3))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embeddings_touch_only_their_rows(layer, kind):
    def program(wrap):
        table = layer(20_000, 4, sparse=True)
        optimizer = kind(table.parameters(), 0.1)

        @wrap
        def step(rows):
            optimizer.zero_grad()
            (table(rows).sum(0).sin() * table(rows[:1])).sum().backward()
            optimizer.step()

        for _ in range(5):
            yield step(torch.randint(9, (4, 3))), table, optimizer
            optimizer.param_groups[0]["lr"] *= 0.9

    assert assert_compiles(program).memory_bytes < 20_000


def test_target_network_and_averaged_weights():
    def program(wrap):
        model = network()
        target, optimizer = copy.deepcopy(model), optim.Adam(model.parameters(), 0.01)
        average = optim.swa_utils.AveragedModel(
            model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9)
        )

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            mse(model, x, y + target(x).detach()).backward()
            optimizer.step()
            for old, new in zip(target.parameters(), model.parameters()):
                old.data = 0.9 * old.data + 0.1 * new.data
            average.update_parameters(model)

        for _ in range(5):
            yield step(*batch()), model, target, average

    assert_compiles(program)


def test_gradients_accumulate_and_the_optimizer_steps_outside():
    def program(wrap):
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1)
        accumulate = wrap(lambda x, y: mse(model, x, y).backward())
        for _ in range(6):
            for _ in range(3):
                yield accumulate(*batch()), model
            optimizer.step()
            optimizer.zero_grad()

    assert_compiles(program, programs=2, eager_calls=6)


def test_tensors_stay_the_users_own():
    model = network()
    optimizer = optim.SGD(model.parameters(), 0.1)
    weight, view = model[0].weight, model[0].weight.detach().numpy()

    @tremula.compile(strict=True)
    def step(x, y):
        optimizer.zero_grad()
        mse(model, x, y).backward()
        optimizer.step()

    kept = []
    for _ in range(6):
        before = weight.detach().clone()
        step(*batch())
        kept += [
            (weight.grad, weight.grad.clone()),
            (model[0].bias.grad.numpy(), model[0].bias.grad.clone()),
        ]
        torch.testing.assert_close(torch.from_numpy(view), before - 0.1 * weight.grad)
    assert model[0].weight is weight
    assert all(torch.equal(torch.as_tensor(held), then) for held, then in kept)
    stale = mse(model, *batch())
    step(*batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_loss_whose_graph_is_spent():
    model = network()

    @tremula.compile(strict=True)
    def step(x, y):
        (loss := mse(model, x, y)).backward()
        return loss

    for _ in range(4):
        with pytest.raises(RuntimeError, match="a second time"):
            step(*batch()).backward()


def test_a_checkpoint_recomputes_a_large_mask():
    weight = torch.ones(10_000, requires_grad=True)

    @tremula.compile(strict=True)
    def step():
        result = checkpoint(lambda w: F.dropout(w * w, 0.5), weight, use_reentrant=False)
        return result.detach(), *torch.autograd.grad(result.sum(), weight)

    for _ in range(4):
        result, gradient = step()
        assert torch.equal(2 * result, gradient)


def test_generators_and_forks():
    def program(wrap):
        generator = torch.Generator().manual_seed(3)

        @wrap
        def draw():
            with torch.random.fork_rng([]):
                first = torch.rand(3)
            return first, torch.rand(3), torch.randperm(5, generator=generator)

        for _ in range(5):
            yield draw(), torch.rand(1), torch.rand(1, generator=generator)

    assert_compiles(program)


def test_an_optimizer_that_looks_for_gpus_as_lightning_makes_it(monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

    def program(wrap):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        step = wrap(lambda x: (model(x).sum().backward(), optimizer.step()))
        for _ in range(5):
            step(torch.randn(6, 4))
            yield model

    assert_compiles(program)


def test_a_gradient_scaler():
    def program(wrap):
        model, scaler = network(), torch.amp.GradScaler("cpu", growth_interval=3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()

        for k in range(16):
            x, y = batch()
            step(x, y / 0 if k in (7, 11) else y)
            yield list(model.parameters()), scaler.state_dict()

    assert_compiles(program, programs=2, eager_calls=5)


def test_ctrl_c_leaves_a_whole_step():
    model, first, last = nn.Linear(256, 256), torch.zeros(()), torch.zeros(())
    optimizer = torch.optim.Adam(model.parameters())

    @tremula.compile(strict=True)
    def step(x):
        first.add_(1)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        last.add_(1)

    x = torch.randn(256, 256)
    for _ in range(4):
        step(x)
    for milliseconds in range(5, 25):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(milliseconds / 1000, signal.raise_signal, [signal.SIGINT]).start()
            while True:
                step(x)
        assert first == last == optimizer.state[model.weight]["step"]
    assert first > 4 >= tremula.inspect(step).eager_calls


def test_lbfgs_runs_in_pytorch(log):
    def program(wrap):
        model, (x, y) = network(), batch()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        step = wrap(lambda: optimizer.step(closure).item())
        for _ in range(10):
            yield step()

    assert run_twins(program, strict=False).eager_calls == 10
    assert len(log) == 1


def test_an_index_out_of_range_stops_the_step_where_pytorch_does():
    tables = nn.ModuleList([nn.Embedding(5, 2), nn.Embedding(3, 2)])
    optimizer = optim.SGD(tables.parameters(), 0.1)

    @tremula.compile(strict=True)
    def step(rows):
        for table in tables:
            optimizer.zero_grad()
            table(rows).sum().backward()
            optimizer.step()

    for _ in range(4):
        step(torch.tensor([1]))
    first, second = (table.weight.detach().clone() for table in tables)
    with pytest.raises(IndexError, match="index out of range in self"):
        step(torch.tensor([4]))
    first[4] -= 0.1
    torch.testing.assert_close([table.weight for table in tables], [first, second])


def test_an_error_that_the_function_handles():
    def program(wrap):
        @wrap
        def factor(x):
            try:
                return torch.linalg.cholesky(x)
            except torch.linalg.LinAlgError:
                return torch.zeros(2, 2)

        for sign in (1, 1, 1, -1, 1):
            yield factor(sign * torch.eye(2))

    assert run_twins(program).eager_calls == 3
