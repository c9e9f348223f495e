"""What changes around a compiled model is followed, or warned of. The fuzzer mixes these."""

import copy
import gc
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import poptorch
import tremula
from support import EagerTrainer, Function, WithLoss, assert_same_state, linear_batch, linear_model
from tremula.torch.private import fake_tensor

GAIN = 1.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)
        self.config = types.SimpleNamespace(scale=1.0)
        self.weights, self.mask, self.table = [1, 2], torch.ones(3), np.ones(3, "f")

    def forward(self, x):
        y = self.last(self.middle(self.first(x))) * self.config.scale * self.weights[1] * GAIN
        return y * self.mask * torch.from_numpy(self.table)


def twins(make_optimizer=lambda p: torch.optim.SGD(p, 0.1, momentum=0.5)):
    """A trainer that has made a step, and its eager twin."""
    model = WithLoss(Net())
    eager = EagerTrainer(reference := copy.deepcopy(model), make_optimizer(reference.parameters()))
    trainer = poptorch.trainingModel(model, optimizer=make_optimizer(model.parameters()))
    assert_steps_agree(trainer, eager)
    return trainer, eager


def assert_steps_agree(trainer, eager, samples=2):
    batch = linear_batch(samples)
    assert_close(trainer(*batch), eager(*batch)[0])
    assert_same_state(trainer.model, eager.model)


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


CHANGES = {
    "layer": lambda net: setattr(net, "middle", nn.Sigmoid()),
    "nested attribute": lambda net: setattr(net.config, "scale", 0.5),
    "list item": lambda net: net.weights.__setitem__(1, 3),
    "plain tensor": lambda net: net.mask.mul_(0.5),
    "plain tensor's data": lambda net: net.mask.data.mul_(0.5),
    "array": lambda net: net.table.fill(0.5),
    "global": lambda net: globals().update(GAIN=0.5),
    "freezing": lambda net: net.first.requires_grad_(False),
    "forward hook": lambda net: net.first.register_forward_hook(lambda *x: -x[2]),
    "forward pre-hook": lambda net: net.last.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "gradient hook": lambda net: net.first.weight.register_hook(torch.neg),
    "late hook": lambda net: net.first.weight.register_post_accumulate_grad_hook(halve_gradient),
    "pruning": lambda net: prune.l1_unstructured(net.first, "weight", 0.5),
    "parametrisation": lambda net: parametrize.register_parametrization(
        net.last, "bias", nn.Tanh()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_all_programs_follow_a_change(change, monkeypatch, log):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    trainer, eager = twins()
    for each in (trainer, eager):
        CHANGES[change](each.model.net)
    for samples in (2, 3, 2):
        assert_steps_agree(trainer, eager, samples)
    assert sum("is compiled again" in message for message in log) == 1


def test_a_tensor_replaced_by_its_like_needs_no_compilation(log):
    trainer, eager = twins(lambda p: torch.optim.SGD(p, 0.1))
    trainer.model.load_state_dict(copy.deepcopy(trainer.state_dict()), assign=True)
    trainer.setOptimizer(torch.optim.SGD(trainer.parameters(), 0.1))
    assert_steps_agree(trainer, eager)
    assert (tremula.inspect(trainer).compilations, log) == (1, [])


KEPT = {
    "copyWeightsToDevice()": lambda trainer: trainer.net.last.bias.data.zero_(),
    "destroy()": lambda trainer: trainer.eval(),
}


@pytest.mark.parametrize("way_out", KEPT)
def test_what_an_ipu_kept_is_kept_with_one_warning(way_out, log):
    model = WithLoss(nn.Sequential())
    model.net.last, model.net.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)
    eager = EagerTrainer(twin := copy.deepcopy(model), torch.optim.SGD(twin.parameters(), 0.1))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(3):
        assert_steps_agree(trainer, eager, 4)
        KEPT[way_out](trainer)
    (message,) = log
    assert way_out in message
    assert __file__ in message


def test_the_usual_loop_of_training_and_validation_is_quiet(log):
    model = WithLoss(nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.BatchNorm1d(3)))
    optimizer = poptorch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    validator = poptorch.inferenceModel(model.eval())
    for _ in range(3):
        model.train()
        trainer(*linear_batch())
        scheduler.step()
        trainer.setOptimizer(optimizer)
        model.eval()
        assert_close(validator(*(batch := linear_batch())), model(*batch))
    assert log == []


def test_executors_over_parts_see_each_others_training():
    shared = nn.Linear(4, 3)
    models = [WithLoss(shared), WithLoss(nn.Sequential(nn.Linear(4, 4), shared))]
    references = copy.deepcopy(models)
    trainers = [
        poptorch.trainingModel(m, None, torch.optim.SGD(m.parameters(), 0.1)) for m in models
    ]
    eagers = [EagerTrainer(m, torch.optim.SGD(m.parameters(), 0.1)) for m in references]
    part = poptorch.inferenceModel(shared)
    for which in (0, 1, 1, 0):
        batch = linear_batch()
        assert_close(trainers[which](*batch), eagers[which](*batch)[0])
        assert_close(part(batch[0]), references[0].net(batch[0]))


def test_functions_without_hooks_get_trained_weights():
    trainer, eager = twins()
    trainer(*(batch := linear_batch())), eager(*batch)
    with pytest.warns(UserWarning, match="copy construct"):
        assert_close(torch.tensor(trainer.net.last.bias), eager.model.net.last.bias)
    assert_close(nn.Parameter(trainer.net.last.weight), eager.model.net.last.weight)


def test_a_deep_copy_beside_training_is_of_one_update():
    model = Function(lambda x: poptorch.identity_loss(sum(model.counts) * x, "sum"))
    model.counts = nn.ParameterList(torch.zeros(1) for _ in range(20))
    trainer, done = poptorch.trainingModel(model), threading.Event()

    def train():
        while not done.is_set():
            trainer(torch.ones(1))

    trainer(torch.ones(1))
    (thread := threading.Thread(target=train)).start()
    try:
        copies = [copy.deepcopy(model) for _ in range(10)]
    finally:
        done.set(), thread.join()
    assert all(torch.cat([*each.counts]).unique().numel() == 1 for each in copies)


def test_an_optimizers_checkpoint_from_just_after_pruning():
    trainer, eager = twins(lambda p: poptorch.optim.AdamW(p, 0.1))
    optimizers = trainer._optimizer, eager.optimizer
    for each in (trainer, eager):
        CHANGES["pruning"](each.model.net)
    saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
    assert_steps_agree(trainer, eager)
    for optimizer, state in zip(optimizers, saved):
        optimizer.load_state_dict(state)
    assert_steps_agree(trainer, eager)


def test_weights_tied_by_their_memory_get_a_warning(log):
    model = WithLoss(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)))
    model.net[1].weight.data = model.net[0].weight.data
    poptorch.trainingModel(model)(*linear_batch())
    assert "share memory" in log[0]


def test_an_expanded_buffer_does_not_stop_the_weights_return():
    (model := linear_model()).register_buffer("positions", torch.arange(4).expand(3, 4))
    eager = EagerTrainer(twin := copy.deepcopy(model), torch.optim.SGD(twin.parameters(), 0.01))
    assert_steps_agree(poptorch.trainingModel(model), eager)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_trainer_that_is_collected_inside_a_shape_rule_hands_back_its_weights():
    trainer, eager = twins()
    trainer(*(batch := linear_batch())), eager(*batch)
    model = trainer.model
    with fake_tensor.in_kernel_invocation_manager(fake_tensor.FakeTensorMode()):
        del trainer
        gc.collect()
    assert_same_state(model, eager.model)
