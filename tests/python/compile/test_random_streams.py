"""A compiled call draws what the plain one draws, and leaves the generator where that would."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tremula
from tremula.torch.tape import twister
from twins import assert_compiles

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout of a transpose": lambda x: F.dropout(x.T, 0.75),
    "mask of integers": lambda x: torch.empty_like(x, dtype=torch.int32).bernoulli_(),
    "masks that are certain": lambda x: (x.clone().bernoulli_(0), x.clone().bernoulli_(1)),
    "mask of a slice": lambda x: x.clone()[::2, 1:].bernoulli_(0.1),
    "new mask": lambda x: torch.bernoulli(x.T, 0.2),
    "probabilities": lambda x: (x.T.bernoulli(), x.double().bernoulli(), x.half().bernoulli()),
    "spread probabilities": lambda x: x.T.clone().bernoulli_(x[:, 0]),
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True),
    "uniform": lambda x: (torch.rand(x.shape), torch.rand_like(x.T), x.clone().uniform_(-2, 3)),
    "other uniform": lambda x: (torch.rand_like(x.double()), x.bfloat16().uniform_(1, 2)),
    "normal": lambda x: (torch.randn(x.shape), torch.randn_like(x.T), x.half().normal_(1, 2)),
    "normal of a slice": lambda x: x.clone()[:, 1:].normal_(),
    "normal with tensors": lambda x: (torch.rand(1), torch.normal(x, x.flip(0)), torch.rand(1)),
    "complex": lambda x: torch.randn(x.shape, dtype=torch.complex64),
    "into a given tensor": lambda x: torch.rand(x.shape, out=torch.empty_like(x)),
    "integers": lambda x: (torch.randint_like(x.T, 9), torch.randperm(x.numel())),
    "counts": lambda x: (torch.poisson(x), x.multinomial(2), x.clone().exponential_()),
}


def assert_same_stream(function, shape):
    compiled, x = tremula.compile(function, strict=True), torch.rand(shape)
    runs = []
    for each in function, compiled:
        torch.manual_seed(5)
        # The odd draw between calls makes later ones start anywhere in the generator's block.
        runs.append([(each(x), torch.randn(1), torch.get_rng_state()) for _ in range(6)])
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=0)
    assert tremula.inspect(compiled).eager_calls <= 3


@pytest.mark.parametrize("shape", [(3, 5), (67, 101)])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_pytorchs(name, shape):
    assert_same_stream(DRAWS[name], shape)


def test_pytorch_draws_masks_itself_if_its_method_is_another(monkeypatch):
    monkeypatch.setattr(twister, "agrees_with_pytorch", lambda: False)
    monkeypatch.delattr(twister, "draw_mask")
    assert_same_stream(lambda x: (F.dropout(x, 0.5), torch.rand_like(x)), (67, 101))


@pytest.mark.parametrize("count", [1, 311, 312, 313, 2496, 20_001])
@pytest.mark.parametrize("used", [0, 1, 623, 624])
def test_the_engine_continues_a_generator_from_any_place(used, count):
    ours, theirs = torch.Generator().manual_seed(2), torch.Generator().manual_seed(2)
    for generator in ours, theirs:
        torch.rand(used, generator=generator)
    mask = torch.empty(count, dtype=torch.bool)
    twister.draw_mask(ours, mask.data_ptr(), count, 0.4)
    assert torch.equal(mask, torch.rand(count, dtype=torch.float64, generator=theirs) < 0.4)
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_a_mask_is_decided_by_the_last_bit_of_its_fraction():
    fraction = torch.rand(50, dtype=torch.float64, generator=torch.Generator().manual_seed(3))[37]
    mask = torch.empty(50, dtype=torch.bool)
    for probability, wanted in (fraction.item(), False), (fraction.item() + 2**-53, True):
        twister.draw_mask(torch.Generator().manual_seed(3), mask.data_ptr(), 50, probability)
        assert mask[37] == wanted


def test_draws_that_are_too_large_to_make_together():
    assert_same_stream(lambda x: [torch.rand(900_000)[-5:] + x for _ in range(4)], (5,))


def test_two_generators_take_turns():
    def program(wrap):
        own = torch.Generator().manual_seed(1)
        draw = wrap(lambda: [torch.rand(5000, generator=x) for x in (own, None, own, None)])
        for _ in range(5):
            yield draw(), own.get_state(), torch.get_rng_state()

    assert_compiles(program, eager_calls=3, tolerance=0)


def test_a_transformer_with_dropout_trains_as_in_pytorch():
    def program(wrap):
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = (layer(x) - x.roll(1, 1)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        for _ in range(6):
            yield step(torch.randn(4, 80, 16)), layer

    assert_compiles(program, eager_calls=3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_layer_repeats_its_mask(reentrant):
    layer = tremula.compile(nn.Dropout(0.5))
    for _ in range(6):
        x = torch.ones(90, 90, requires_grad=True)
        y = checkpoint(layer, x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y)


def test_dropout_leaves_a_step_in_tiles_of_samples(monkeypatch, tmp_path):
    def program(wrap):
        layers = [(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.2)) for _ in range(3)]
        model = nn.Sequential(*(layer for three in layers for layer in three))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, labels):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()

        for _ in range(5):
            yield step(torch.randn(4096, 32), torch.randint(32, (4096,))), model

    monkeypatch.setenv("TREMULA_DUMP", str(tmp_path))
    monkeypatch.setenv("TREMULA_THREADS", "2")
    assert_compiles(program, eager_calls=3)
    (tiled,) = tmp_path.glob("*/*tile_samples.txt")
    assert tiled.read_text().count("host_call") == 1
    assert "workers=" in tiled.read_text()
