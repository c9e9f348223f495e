"""What changes around a compiled model is followed. The fuzzer mixes these."""

import copy
import gc
import threading
import types
from collections import OrderedDict, UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import poptorch
import tremula
from support import (
    EagerTrainer,
    Function,
    WithLoss,
    assert_same_state,
    linear_batch,
    linear_model,
    options,
)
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
    is_data = change in ("nested attribute", "list item", "global")
    assert sum("is compiled again" in message for message in log) == 1 - is_data


def test_a_tensor_replaced_by_its_like_needs_no_compilation(log):
    trainer, eager = twins(lambda p: torch.optim.SGD(p, 0.1))
    trainer.model.load_state_dict(copy.deepcopy(trainer.state_dict()), assign=True)
    trainer.setOptimizer(torch.optim.SGD(trainer.parameters(), 0.1))
    assert_steps_agree(trainer, eager)
    assert (tremula.inspect(trainer).compilations, log) == (1, [])


def normalised_twins():
    model = WithLoss(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    eager = EagerTrainer(twin := copy.deepcopy(model), torch.optim.SGD(twin.parameters(), 0.1))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert_steps_agree(trainer, eager, 4)
    return trainer, eager


@pytest.mark.parametrize("is_shared", [False, True])
def test_modes_are_followed(is_shared, log):
    trainer, eager = normalised_twins()
    if is_shared:
        (validator := poptorch.inferenceModel(trainer.model.eval()))(*linear_batch())
    for mode in (False, True):
        for model in (trainer.model, eager.model):
            model.train().net[1].train(mode)
        assert_steps_agree(trainer, eager, 4)
    trainer.eval(), eager.model.eval()
    assert_steps_agree(trainer, eager, 4)
    assert log == []
    assert not is_shared or validator.isCompiled()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_switch_to_another_executors_mode_is_ignored_with_one_warning(is_dropped, log):
    trainer, eager = normalised_twins()
    validators = [poptorch.inferenceModel(trainer.model.eval())]
    validators[0](*linear_batch())
    if is_dropped:
        validators.clear(), gc.collect()
    for samples in (4, 4, 5):
        assert_steps_agree(trainer, eager, samples)
    assert sum("own train() or eval()" in message for message in log) == 1


def test_an_inference_models_own_eval():
    (executor := poptorch.inferenceModel(nn.Sequential(nn.Dropout(1.0))))(x := torch.ones(2))
    executor.eval()
    assert_close(executor(x), x)


def test_under_strict_writes_and_modes_wait(monkeypatch, log):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    trainer, eager = normalised_twins()
    trainer.eval().net[0].bias.data.zero_()
    assert_steps_agree(trainer, eager, 4)
    assert log == []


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


def test_moments_that_are_cleared_just_after_loading_stay_cleared():
    trainer, eager = twins(lambda p: poptorch.optim.AdamW(p, 0.1))
    for optimizer in (trainer._optimizer, eager.optimizer):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.state.clear()
    assert_steps_agree(trainer, eager)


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


@pytest.mark.parametrize("when", [0, 1])
def test_weights_that_are_tied_by_their_memory_get_both_updates(when, log):
    def run(wrap):
        torch.manual_seed(0)
        model = WithLoss(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 3)))
        call = wrap(model, torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5))
        for step in range(3):
            if step == when:
                model.net[1].weight.data = model.net[0].weight.data.t()
            call(*linear_batch(4))
        return model.state_dict()

    found = run(lambda model, optimizer: poptorch.trainingModel(model, options(2), optimizer))
    assert_close(found, run(lambda *given: EagerTrainer(*given, 2)), rtol=1e-4, atol=1e-4)
    assert log == []


def test_a_written_buffer_in_anothers_memory_is_refused():
    model = Function(lambda x: model.whole.add_(x) + model.part)
    model.register_buffer("whole", torch.zeros(2)), model.register_buffer("part", model.whole[1:])
    with pytest.raises(poptorch.Error, match="'whole' and 'part' share memory"):
        poptorch.inferenceModel(model)(torch.ones(2))


def test_a_later_batch_has_its_own_graphs():
    from torch_geometric.data import Batch, Data

    model = Function(lambda batch: torch.stack([x.x.sum() for x in batch.to_data_list()]))
    split, whole = (poptorch.inferenceModel(x) for x in (model, Function(lambda b: b.x.sum())))
    for sizes in ((2, 4), (3, 3), (2, 4)):
        batch = Batch.from_data_list([Data(x=torch.ones(n, 1)) for n in sizes])
        assert_close([split(batch), whole(batch)], [model(batch), batch.x.sum()])
    assert [tremula.inspect(x).compilations for x in (split, whole)] == [2, 1]


@pytest.mark.parametrize("kind", [type("Batch", (dict,), {}), OrderedDict, UserDict])
def test_a_mapping_has_its_own_attributes(kind):
    executor = poptorch.inferenceModel(model := Function(lambda batch: batch["x"] * batch.scale))
    for scale in (1, 2):
        (batch := kind(x=torch.ones(2))).scale = scale
        assert_close(executor(batch), model(batch))


def test_a_tensor_whose_values_are_not_used_may_be_replaced():
    executor = poptorch.inferenceModel(model := Function(lambda x: x * len(model.table)))
    for length in (2, 2, 3):
        model.table = torch.rand(length)
        assert executor(torch.ones(1)) == length
    assert tremula.inspect(executor).compilations == 2


def test_a_dict_has_its_own_order():
    executor = poptorch.inferenceModel(model := Function(lambda x: torch.cat([*x.values()])))
    for names in ("ab", "ba"):
        parts = {name: torch.full([2], ord(name)) for name in names}
        assert_close(executor(parts), model(parts))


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
