"""Settings and state. test_training.py checks the formulas."""

import copy

import pytest
import torch

import poptorch
import tremula
from support import (
    EagerTrainer,
    WithLoss,
    assert_same_state,
    assert_trains_like_eager,
    linear_batch,
    linear_model,
)


def test_when_strict_new_values_wait_for_set_optimizer(monkeypatch, log):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    model, batch = linear_model(), linear_batch()
    reference = copy.deepcopy(model)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.1)
    eager = EagerTrainer(reference, torch.optim.AdamW(reference.parameters(), lr=0.1))
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for change in ({"lr": 0.01}, {"betas": (0.5, 0.7)}, {"weight_decay": 0.5}, {}):
        optimizer.param_groups[0].update(change)
        trainer(*batch), eager(*batch)
        trainer.setOptimizer(optimizer)
        eager.optimizer.param_groups[0].update(change)
    assert_same_state(model, reference)
    assert tremula.inspect(trainer).compilations == 1
    assert not log


def test_groups_have_their_own_settings():
    def make(parameters):
        weight, bias = parameters
        return torch.optim.SGD(
            [{"params": weight, "momentum": 0.9}, {"params": bias, "lr": 0.3}], lr=0.1
        )

    assert_trains_like_eager(linear_model(), linear_batch(), optimizer=make, calls=3)


def test_clipping_equals_clip_grad_norm():
    model, batch = linear_model(), linear_batch()
    reference = copy.deepcopy(model)
    reference(*batch)[1].backward()
    assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1) > 0.1
    torch.optim.SGD(reference.parameters(), lr=1).step()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1, max_grad_norm=0.1, loss_scaling=64)
    poptorch.trainingModel(model, optimizer=optimizer)(*batch)
    assert_same_state(model, reference)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("SGD", {"momentum": 0.9}), ("Adam", {}), ("LAMB", {}), ("RMSprop", {"centered": True})],
)
def test_a_checkpoint_resumes_exactly(kind, settings, tmp_path):
    def start():
        model = linear_model()
        optimizer = getattr(poptorch.optim, kind)(model.parameters(), lr=0.05, **settings)
        return model, optimizer, poptorch.trainingModel(model, optimizer=optimizer)

    batch, (model, optimizer, trainer) = linear_batch(), start()
    trainer(*batch), trainer(*batch)
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "checkpoint")
    resumed, resumed_optimizer, resumed_trainer = start()
    weights, moments = torch.load(tmp_path / "checkpoint")
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(moments)
    trainer(*batch), resumed_trainer(*batch)
    assert_same_state(resumed, model, tolerance=0)


def test_what_cannot_be_honoured_is_refused(monkeypatch):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    model = linear_model()
    with pytest.raises(AssertionError, match="Adagrad is not supported"):
        poptorch.trainingModel(model, optimizer=torch.optim.Adagrad(model.parameters()))
    with pytest.raises(ValueError, match="amsgrad"):
        poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters(), amsgrad=True))
    trainer = poptorch.trainingModel(model)
    trainer(*linear_batch())
    with pytest.raises(poptorch.Error, match="cannot change"):
        trainer.setOptimizer(torch.optim.Adam(model.parameters()))


def test_an_optimizer_of_other_weights_gets_a_warning(log):
    model = linear_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.net = torch.nn.Linear(4, 3)
    poptorch.trainingModel(model, optimizer=optimizer)(*linear_batch())
    assert "none of the model's weights" in log[0]


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW, poptorch.optim.AdamW])
@pytest.mark.parametrize("key", ["maximize", "decoupled_weight_decay"])
def test_a_key_of_one_group_is_honoured(make, key):
    def grouped(parameters):
        weight, bias = parameters
        groups = [{"params": weight, key: True}, {"params": bias, key: False}]
        return make(groups, lr=0.1, weight_decay=0.5)

    assert_trains_like_eager(linear_model(), linear_batch(), optimizer=grouped)


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
def test_an_infinite_bias_masks_a_class(make):
    model = WithLoss(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1)))
    model.net[0].bias.data[0] = -torch.inf
    assert_trains_like_eager(model, linear_batch(), optimizer=lambda p: make(p, 0.01))


def test_lamb_without_a_weight_norm_steps_as_adam_does():
    model, batch = linear_model(), linear_batch()
    adam = torch.optim.Adam((reference := copy.deepcopy(model)).parameters(), 0.01, eps=1e-6)
    lamb = poptorch.optim.LAMB(
        model.parameters(), 0.01, eps=1e-6, weight_decay=0, max_weight_norm=0
    )
    poptorch.trainingModel(model, optimizer=lamb)(*batch), EagerTrainer(reference, adam)(*batch)
    assert_same_state(model, reference)


def test_dampening_gets_a_warning(log):
    optimizer = torch.optim.SGD((model := linear_model()).parameters(), 0.1, 0.9, dampening=0.5)
    poptorch.trainingModel(model, optimizer=optimizer)(*linear_batch())
    assert ["dampening" in message for message in log] == [True]
