"""Sizes that keep changing share padded programs, and give what eager PyTorch gives."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
import tremula
from poptorch._step.sizes import family, sharing
from support import (
    EagerTrainer,
    Function,
    WithLoss,
    assert_same_state,
    joined,
    linear_batch,
    linear_model,
    options,
)

SIZES = 12, 5, 9, 7, 11, 3, 6, 12, 7
SHARED = 4  # compilations: three exact ones, and a padded one


def compilations(executor):
    return tremula.inspect(executor).compilations


def train_like_eager(model, batches, counts=(1, 1, 1), opts=None, prepare=lambda optimizer: None):
    reference = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(x.parameters(), 0.05, momentum=0.5) for x in (reference, model)]
    list(map(prepare, optimizers))
    eager = EagerTrainer(reference, optimizers[0], *counts)
    trainer = poptorch.trainingModel(model, opts or options(*counts), optimizers[1])
    for batch in batches:
        assert_close(trainer(*batch), joined(eager(*batch)), rtol=1e-4, atol=1e-4)
    assert_same_state(model, reference, 1e-4)
    return trainer


def infer_like_eager(function, batches):
    executor = poptorch.inferenceModel(Function(function))
    for batch in batches:
        assert_close(executor(*copy.deepcopy(batch)), function(*batch))
    return executor


def vectors(sizes=SIZES):
    return [(torch.randn(n),) for n in sizes]


@pytest.mark.parametrize("counts", [(1, 1, 1), (2, 3, 1), (1, 2, 2)])
def test_batches_of_many_sizes_share_a_program_with_their_own_statistics_and_means(counts):
    model = WithLoss(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)))
    batches = [linear_batch(n * math.prod(counts)) for n in SIZES]
    trainer = train_like_eager(model, batches, counts)
    assert compilations(trainer) == SHARED
    (size,) = tremula.inspect(trainer).varying_sizes
    (bound,) = size.bounds
    assert size.name == "x.shape[0]"
    assert size.padding == pytest.approx(1 - (7 + 11 + 3 + 6 + 7) / (5 * bound))


def test_three_recurring_sizes_keep_their_exact_programs():
    trainer = train_like_eager(linear_model(), [linear_batch(n) for n in (8, 5, 3) * 3])
    assert (compilations(trainer), tremula.inspect(trainer).varying_sizes) == (3, [])


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(16, 8)
        self.mix, self.head = nn.Conv1d(8, 8, 3, padding=1), nn.Linear(8, 20)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        logits = self.head(self.mix(x.mT).mT)
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def test_the_batch_and_the_length_vary_apart():
    shapes = (4, 13), (3, 7), (5, 9), (2, 11), (5, 5), (6, 16), (4, 4), (3, 10)
    batches = [(torch.randint(20, (2 * rows, length)),) for rows, length in shapes]
    trainer = train_like_eager(Language(), batches, (2, 1, 1))
    names = {x.name for x in tremula.inspect(trainer).varying_sizes}
    assert names == {"tokens.shape[0]", "tokens.shape[1]"}
    assert compilations(trainer) <= SHARED + 1


USES = {
    "a constant of no formula": lambda x: x * math.log(len(x)) + len(x) % 3,
    "constant results": lambda x: (x + 1, torch.arange(len(x)), len(x)),
    "complex results": lambda x: torch.complex(x, -x),
    "ends": lambda x: (x[-1], x.flip(0), x[1:] - x[:-1], x.cumsum(0), x.sort()[0], x.var()),
    "an operator in PyTorch": lambda x: torch.frexp(x)[0].sum() + x,
    "a division of integers": lambda x: 100 // (x.abs().long() + 1),
}


@pytest.mark.parametrize("name", USES)
def test_uses_of_a_size_that_share(name):
    assert compilations(infer_like_eager(USES[name], vectors())) == SHARED


SURPRISES = {
    "a branch": lambda x: x.sin() if len(x) == 6 else x.cos(),
    "a constant": lambda x: x * (3 if len(x) == 6 else 2),
    "constants that part": lambda x: x * len(x) + (1 if len(x) == 6 else len(x)),
    "an offset": lambda x: x[1 if len(x) == 6 else 2 :].sum() + x[len(x) == 11 :][0],
    "a limit": lambda x: x[: max(len(x) - 2, 2)] * 2,
    "a table": lambda x: x * torch.tensor([len(x) == 6, 2.0]).sum(),
    "a loop": lambda x: sum(x[k] * k for k in range(len(x))),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_a_size_that_python_treats_otherwise_gets_its_own_result(name):
    infer_like_eager(SURPRISES[name], vectors((12, 5, 9, 7, 6, 3, 7)))


def test_a_size_of_one_and_one_past_the_bound():
    batches = [linear_batch(n) for n in (1, 12, 5, 9, 7, 1, 2, 900, 800)]
    assert compilations(train_like_eager(linear_model(), batches)) == SHARED + 2


def test_a_written_input_is_copied_back():
    executor = poptorch.inferenceModel(Function(lambda x: x.mul_(2).sum()), options(2))
    for n in SIZES:
        x = torch.randn(2 * n, 3)
        doubled = 2 * x
        assert_close((executor(x), x), (doubled.view(2, -1).sum(1), doubled))
    assert compilations(executor) == SHARED


@pytest.mark.parametrize("mode", ["Final", "Sum", "EveryN"])
def test_output_modes(mode):
    opts = options(4, 1, 2, poptorch.OutputMode[mode], 2 if mode == "EveryN" else None)
    executor = poptorch.inferenceModel(Function(lambda x: x.softmax(1)), opts)
    for n in SIZES:
        x = torch.randn(4, 2, 3, n)
        y = x.softmax(3)
        wanted = {"Final": y[-1], "Sum": y.sum(0), "EveryN": y[1::2]}[mode]
        assert_close(executor(x.view(-1, n)), wanted.reshape(-1, n))
    assert compilations(executor) == SHARED


def test_a_failed_check_names_its_own_culprit_and_limit():
    function = Function(lambda x, index: x[index])
    executor = poptorch.inferenceModel(function)
    for (x,) in vectors():
        assert_close(executor(x, torch.tensor([2, -1])), x[[2, -1]])
    for size, index in (6, 6), (10, 40), (8, -9):
        messages = []
        for each in executor, poptorch.inferenceModel(function):
            with pytest.raises(poptorch.Error, match=f"of size {size}") as failure:
                each(torch.randn(size), torch.tensor([0, index]))
            messages.append(str(failure.value))
        assert messages[0] == messages[1]
    assert compilations(executor) == SHARED


def test_random_bits_are_those_of_the_exact_program():
    model = Function(lambda x: F.dropout(x) + torch.rand_like(x))
    executor = poptorch.inferenceModel(model, options(2))
    for n in SIZES[:5]:
        executor(x := torch.randn(4, n))
    results = []
    for each in executor, poptorch.inferenceModel(model, options(2)):
        torch.manual_seed(1)
        results.append(each(x))
    assert torch.equal(*results)
    assert compilations(executor) == SHARED


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x * self.calls)
        return x + random.random() + torch.from_numpy(np.random.rand(len(x))).float()


def test_python_in_forward_has_its_effects_at_each_size():
    outcomes, batches = [], vectors([2 * n for n in SIZES])
    model, reference = Habits(), Habits()
    executor = poptorch.inferenceModel(model, options(2))
    for call in executor, lambda x: torch.cat([reference(half) for half in x.chunk(2)]):
        random.seed(0), np.random.seed(0)
        outcomes.append([call(*batch) for batch in batches])
    assert_close((outcomes[0], model.seen), (outcomes[1], reference.seen))
    assert compilations(executor) == SHARED


def test_an_optimizer_that_steps_on_the_host():
    batches = [linear_batch(2 * n) for n in SIZES]
    hook = lambda optimizer: optimizer.register_step_pre_hook(lambda *_: None)  # noqa: E731
    assert compilations(train_like_eager(linear_model(), batches, (2, 1, 1), None, hook)) == SHARED


def test_an_export_has_the_exact_sizes_of_the_last_call(tmp_path):
    trainer = train_like_eager(linear_model(), [linear_batch(n) for n in SIZES])
    trainer.save(tmp_path / "model")
    batch, loaded = linear_batch(SIZES[-1]), poptorch.load(tmp_path / "model")
    for _ in range(2):
        assert_close(loaded(*batch), trainer(*batch))
    assert compilations(loaded) == 1


def test_a_frequent_size_earns_its_own_program(monkeypatch):
    monkeypatch.setattr(family, "_FOR_A_COMPILATION", 0)
    executor = infer_like_eager(torch.sin, vectors(SIZES))
    assert compilations(executor) == SHARED
    for (x,) in vectors([11] * 200):
        assert_close(executor(x), x.sin())
    assert compilations(executor) == SHARED + 1


def test_forgotten_sizes_are_captured_again_and_still_share(monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_SHARED", 2)
    assert compilations(infer_like_eager(torch.sin, vectors(SIZES * 2))) == SHARED
