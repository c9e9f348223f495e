"""A training model follows what is done to its optimizer, as eager PyTorch does."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import poptorch
import tremula
from support import EagerTrainer, WithLoss, assert_same_state, joined, linear_batch, options

Mode = poptorch.OutputMode
KINDS = [
    functools.partial(torch.optim.SGD, momentum=0.9),
    torch.optim.Adam,
    poptorch.optim.AdamW,
    torch.optim.Adagrad,
]


def two_layers():
    return WithLoss(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)))


def compare(make, between=lambda *_: None, counts=(1, 1, 1), calls=4):
    """`make` gives a model's optimizer, and `between` gets both, and each call's number."""
    model, batch = two_layers(), linear_batch(12)
    reference = copy.deepcopy(model)
    optimizer, eager = make(model), EagerTrainer(reference, make(reference), *counts)
    trainer = poptorch.trainingModel(model, options(*counts), optimizer)
    for call in range(calls):
        assert_close(trainer(*batch), joined(eager(*batch)))
        between(model, optimizer, call), between(reference, eager.optimizer, call)
    assert_same_state(model, reference)
    assert all(weight.grad is None for weight in model.parameters())
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_a_scheduler_needs_no_set_optimizer(kind, log):
    def make(model):
        optimizer = kind(model.parameters(), lr=0.1)
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trainer = compare(make, lambda _, optimizer, __: optimizer.scheduler.step())
    assert tremula.inspect(trainer).compilations == 1
    assert not log


def test_settings_that_are_written_in_place_are_followed():
    def make(model):
        betas = torch.tensor(0.9), torch.tensor(0.99)
        return torch.optim.Adam(model.parameters(), torch.tensor(0.1), betas)

    def between(_, optimizer, call):
        group = optimizer.param_groups[0]
        (group["lr"] if call % 2 else group["betas"][0]).mul_(0.5)

    compare(make, between)


def test_an_attribute_of_a_traced_optimizer_is_followed():
    class Descent(torch.optim.Optimizer):
        rate = 0.1

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= self.rate * weight.grad

    compare(lambda m: Descent(m.parameters(), {}), lambda _, o, n: setattr(o, "rate", n / 10))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_weight_is_trained_only_once_the_optimizer_holds_it(kind, log):
    def between(model, optimizer, call):
        model.zero_grad()
        if call == 1:
            optimizer.add_param_group({"params": model.net[0].parameters(), "lr": 0.03})

    compare(lambda model: kind(model.net[2].parameters(), lr=0.1), between)
    assert not log


def test_a_weight_that_replaces_one_of_the_optimizers_is_not_trained():
    def between(model, _, call):
        model.zero_grad()
        if call == 1:
            model.net[2].bias = nn.Parameter(torch.ones(3))

    compare(lambda model: torch.optim.Adam(model.parameters(), 0.1), between)


def add_hooks(model, optimizer):
    def before(optimizer, *_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.param_groups[0]["lr"] *= 0.9

    def after(*_):
        model.net[0].weight.data.clamp_(-0.3, 0.3)

    return optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)


def hooked(kind, model):
    add_hooks(model, optimizer := kind(model.parameters(), lr=0.1))
    return optimizer


@pytest.mark.parametrize("counts", [(1, 1, 1), (3, 2, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_hooks_change_gradients_settings_and_weights_at_each_update(kind, counts, log):
    compare(functools.partial(hooked, kind), counts=counts)
    assert not log


@pytest.mark.parametrize("kind", KINDS)
def test_moments_survive_hooks_that_come_and_go(kind):
    def between(model, optimizer, call):
        if call % 3 == 0:
            model.handles = add_hooks(model, optimizer)
        elif call % 3 == 1:
            for handle in model.handles:
                handle.remove()

    trainer = compare(lambda m: kind(m.parameters(), lr=0.1), between, (2, 1, 1), calls=6)
    assert tremula.inspect(trainer).compilations == 2


def test_a_hook_may_change_the_model_and_remove_itself():
    def make(model):
        def hook(*_):
            model.net[1] = nn.ReLU()
            handle.remove()

        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        handle = optimizer.register_step_pre_hook(hook)
        return optimizer

    compare(make, counts=(3, 1, 1), calls=2)


def test_a_hook_of_all_optimizers_runs():
    with register_optimizer_step_post_hook(lambda o, *_: o.param_groups[0].update(lr=0.01)):
        compare(lambda model: torch.optim.SGD(model.parameters(), 0.1), counts=(2, 1, 1))


@pytest.mark.parametrize("base", KINDS[1:])
def test_a_subclass_steps_in_its_own_way(base):
    class EveryOther(base):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls % 2:
                super().step()

    compare(lambda model: EveryOther(model.parameters(), lr=0.1), counts=(3, 1, 1))


def test_an_instance_steps_in_its_own_way():
    def between(_, optimizer, call):
        if call == 1:
            step = optimizer.step
            optimizer.step = functools.wraps(step)(lambda: [step(), step()])

    compare(lambda model: torch.optim.Adam(model.parameters(), 0.1), between)


@pytest.mark.parametrize("mode", [Mode.All, Mode.Final, Mode.Sum, Mode.EveryN])
def test_a_hook_that_does_nothing_changes_no_output_or_anchor(mode):
    def results(model, has_hook):
        opts = options(4, 1, 2, mode, 2 if mode == Mode.EveryN else None)
        opts.anchorTensor("gradient", "Gradient___net.0.bias", Mode.EveryN, 4)
        opts.anchorTensor("bias", "UpdatedVar___net.0.bias", Mode.All)
        optimizer = poptorch.optim.SGD(model.parameters(), 0.1, 0.9, 0.5, loss_scaling=8)
        if has_hook:
            optimizer.register_step_post_hook(lambda *_: None)
        trainer = poptorch.trainingModel(model, opts, optimizer)
        return trainer(*batch), [*map(trainer.getAnchoredTensor, ("gradient", "bias"))]

    model, batch = two_layers(), linear_batch(16)
    assert_close(results(copy.deepcopy(model), True), results(model, False))


def test_half_weights_with_a_hook_keep_float32_moments():
    model, batch = two_layers().half(), [x.half() for x in linear_batch()]
    twin, seen = copy.deepcopy(model), set()
    for each in (model, twin):
        optimizer = torch.optim.Adam(each.parameters(), 0.01)
        if each is model:
            weight = model.net[0].weight
            optimizer.register_step_post_hook(lambda *_, w=weight: seen.add(w.grad.dtype))
        trainer = poptorch.trainingModel(each, optimizer=optimizer)
        trainer(*batch), trainer(*batch), trainer.destroy()
    assert_same_state(model, twin, 2e-3)
    assert seen == {torch.float16}


def test_small_steps_after_a_hook_are_rounded_at_random():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4096).half())

        def forward(self, x):
            return poptorch.identity_loss(self.weight * x, "sum")

    optimizer, opts = torch.optim.SGD((model := Sum()).parameters(), 1e-4), options()
    optimizer.register_step_post_hook(lambda *_: None)
    opts.Precision.enableStochasticRounding(True)
    poptorch.trainingModel(model, opts, optimizer)(torch.ones(1).half())
    assert 1 - model.weight.double().mean().item() == pytest.approx(1e-4, rel=0.2)


def test_a_new_optimizer_takes_the_moments_of_one_with_hooks():
    model, batch = two_layers(), linear_batch()
    reference = copy.deepcopy(model)
    eager = EagerTrainer(reference, torch.optim.Adam(reference.parameters(), 0.1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: None)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(3):
        trainer(*batch), eager(*batch)
        trainer.setOptimizer(torch.optim.Adam(model.parameters(), 0.1))
    assert_same_state(model, reference)


def test_a_checkpoint_of_an_optimizer_with_hooks_resumes():
    def start():
        optimizer = hooked(poptorch.optim.AdamW, model := two_layers())
        return model, optimizer, poptorch.trainingModel(model, optimizer=optimizer)

    batch, (model, optimizer, trainer), resumed = linear_batch(), start(), start()
    trainer(*batch), trainer(*batch)
    resumed[0].load_state_dict(model.state_dict())
    resumed[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    trainer(*batch), resumed[2](*batch)
    assert_same_state(resumed[0], model)


def test_what_cannot_be_given_is_refused(tmp_path):
    class NeedsClosure(torch.optim.SGD):
        def step(self, closure):
            return closure()

    model = two_layers()
    with pytest.raises(poptorch.Error, match="no closure"):
        poptorch.trainingModel(model, optimizer=NeedsClosure(model.parameters()))
    trainer = poptorch.trainingModel(model, optimizer=hooked(torch.optim.SGD, model))
    with pytest.raises(poptorch.Error, match="step hooks"):
        trainer.compileAndExport(tmp_path / "model", *linear_batch())


def test_when_strict_hooks_are_ignored_and_all_weights_are_trained(monkeypatch, log):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    model, batch = two_layers(), linear_batch()
    reference = copy.deepcopy(model)
    add_hooks(model, optimizer := torch.optim.SGD(model.net[2].parameters(), 0.1))
    poptorch.trainingModel(model, optimizer=optimizer)(*batch)
    EagerTrainer(reference, torch.optim.SGD(reference.parameters(), 0.1))(*batch)
    assert_same_state(model, reference)
    assert not log


def test_dampening_without_momentum_is_ignored(log):
    compare(lambda model: torch.optim.SGD(model.parameters(), 0.1, dampening=0.5))
    assert not log
