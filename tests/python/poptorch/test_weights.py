"""When weights move between the module and its executors."""

import copy
import functools
import gc
import io
import operator
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from support import (
    EagerTrainer,
    Function,
    WithLoss,
    assert_same_state,
    infer,
    linear_batch,
    linear_model,
)
from tremula.torch.state.module_copy import ModuleCopy


@pytest.fixture
def trained():
    """A model whose host weights are stale, its trainer, and what the weights should be."""
    model, batch = linear_model(), linear_batch()
    reference = copy.deepcopy(model)
    reference(*batch)[1].backward()
    torch.optim.SGD(reference.parameters(), 0.01).step()
    trainer = poptorch.trainingModel(model)
    trainer(*batch)
    return model, trainer, reference


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda m: m.net.weight + 0,
        lambda m: m.net.weight.data,
        lambda m: next(m.parameters()),
        lambda m: saved_and_loaded(m.state_dict())["net.weight"],
        lambda m: copy.deepcopy(m).net.weight,
        lambda m: pickle.loads(pickle.dumps(m)).net.weight,
    ],
)
def test_any_use_sees_the_training(trained, read):
    model, _, reference = trained
    assert_close(read(model).detach(), reference.net.weight)


def one_element(write):
    return lambda x: lambda: write(x, (50, 7))


def kept(alias):
    """The alias is older than the executor."""
    return lambda x: functools.partial(operator.setitem, alias(x), (50, 7), 9.0)


WRITES = {
    "in place": one_element(lambda x, at: x.detach().__setitem__(at, 9.0)),
    "data": one_element(lambda x, at: x.data.__setitem__(at, 9.0)),
    "NumPy": one_element(lambda x, at: x.detach().numpy().__setitem__(at, 9.0)),
    "new data": lambda x: lambda: setattr(x, "data", x.data.flip(0)),
    "kept data": kept(lambda x: x.data),
    "kept array": kept(lambda x: x.detach().numpy()),
    "kept DLPack tensor": kept(lambda x: torch.from_dlpack(x.detach())),
}


@pytest.mark.parametrize("target", ["weight", "mask"])
@pytest.mark.parametrize("write", WRITES)
def test_each_write_is_followed(write, target, log):
    def run(wrap):
        torch.manual_seed(0)
        layer = Function(lambda x: x @ (layer.weight * layer.mask))
        layer.weight, layer.mask = nn.Parameter(torch.rand(100, 30)), torch.ones(100, 30)
        action, model = WRITES[write](getattr(layer, target)), WithLoss(layer)
        call = wrap(model, torch.optim.SGD(model.parameters(), 0.001))
        for step in range(4):
            call(torch.rand(2, 100), torch.rand(2, 30))
            if step == 2:
                action()
        return model.state_dict()

    assert_close(run(lambda m, o: poptorch.trainingModel(m, None, o)), run(EagerTrainer))
    assert target == "mask" or log == []


def test_two_executors_both_see_a_write():
    mask, x = torch.ones(1000), torch.ones(1000)
    executors = [poptorch.inferenceModel(Function(lambda x: x * mask)) for _ in range(2)]
    for place in (300, 400):
        mask.data[place] = 0
        assert_close([executor(x) for executor in executors], [mask, mask])


def test_an_inference_model_keeps_its_own_weights_and_says_so(log):
    executor, x = poptorch.inferenceModel(layer := nn.Linear(100, 100)), torch.ones(1, 100)
    before = [executor(x) for _ in range(30)][-1]
    layer.weight.data[50, 7] = 9
    assert_close(executor(x), before)
    assert "copyWeightsToDevice()" in log[0]
    executor.copyWeightsToDevice()
    assert_close(executor(x), layer(x))


def test_explicit_copies_undo_nothing(trained):
    model, trainer, reference = trained
    trainer.copyWeightsToDevice()
    assert_same_state(model, reference)
    model.net.bias.data.zero_()
    trainer.copyWeightsToHost()
    assert_close(trainer(torch.zeros(2, 4), torch.zeros(2, 3))[0], torch.zeros(2, 3))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("when", ["before wrapping", "before the first call", "between calls"])
@pytest.mark.parametrize("take", [lambda x: x, torch.Tensor.detach, lambda x: x.detach().numpy()])
def test_an_earlier_reference_sees_the_training(take, when):
    model = linear_model()
    reference = take(model.net.weight) if when == "before wrapping" else None
    trainer = poptorch.trainingModel(model)
    if when == "between calls":
        trainer(*linear_batch())
    reference = take(model.net.weight) if reference is None else reference
    for _ in range(2):
        trainer(*linear_batch())
    assert_close(torch.tensor(reference), model.net.weight.detach())


def test_the_usual_loop_fetches_nothing(monkeypatch):
    model = WithLoss(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)))
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters()))
    trainer(*(batch := linear_batch())), model(*batch), model.state_dict()
    poptorch.inferenceModel(model)(*batch)
    with monkeypatch.context() as patch:
        patch.setattr(ModuleCopy, "download_some", lambda *_: pytest.fail("fetched"))
        assert trainer(*batch)[1] > trainer(*batch)[1]


def test_a_new_inference_model_can_be_pickled():
    model, batch = linear_model().eval(), linear_batch()
    assert_close(pickle.loads(pickle.dumps(poptorch.inferenceModel(model)))(*batch), model(*batch))


def test_inference_follows_its_trainer(trained):
    model, trainer, _ = trained
    inference, batch = poptorch.inferenceModel(model), linear_batch()
    for _ in range(3):
        assert_close(inference(*batch), trainer(*batch))


def test_load_state_dict_pushes(trained):
    _, trainer, _ = trained
    other, batch = linear_model(), linear_batch()
    trainer.load_state_dict(other.state_dict())
    assert_close(trainer(*batch), other(*batch))


def test_detaching_keeps_everything(trained):
    _, trainer, reference = trained
    batch = linear_batch()
    trainer.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        trainer.detachFromDevice()
    assert_close(trainer(*batch), reference(*batch))
    assert trainer.isAttachedToDevice()


def test_destroy_gives_the_module_back(trained):
    model, trainer, reference = trained
    with pytest.raises(RuntimeError, match="destroy"):
        poptorch.trainingModel(model)
    trainer.destroy()
    assert type(model) is type(reference)
    assert type(model.net.weight) is nn.Parameter
    assert_same_state(model, reference)


def test_training_outlives_a_dropped_executor():
    model, batch = linear_model(), linear_batch()
    before = model(*batch)[1]
    poptorch.trainingModel(model)(*batch)
    gc.collect()
    assert model(*batch)[1] < before


def test_buffers_persist_in_inference():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            self.total += x
            return self.total * 2

    model = Counter()
    inference = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(3))
    assert inference(torch.ones(3)).tolist() == [2, 4, 6]
    assert inference(torch.ones(3)).tolist() == [8, 10, 12]
    assert model.total.item() == 6
    model.total.zero_()
    for end in (inference.detachFromDevice, inference.destroy, lambda: None):
        start = model.total.item()
        assert inference(torch.ones(3))[-1] == 2 * start + 6
        end()
    assert model.total.item() == 9
    with pytest.raises(poptorch.Error, match="broadcastBuffers"):
        poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2))(torch.ones(2))


@pytest.mark.parametrize("dropped", [False, True])
def test_weights_come_back_in_the_middle_of_another_capture(dropped):
    model, (x, y) = linear_model(), linear_batch()
    reference = copy.deepcopy(model)
    trainers = [poptorch.trainingModel(m) for m in (model, reference)]
    for trainer in trainers:
        trainer(x, y)
    del trainer
    trainers.pop().destroy()

    def forward(x):
        if dropped:
            trainers.clear()
        return model.net(x)

    assert_close(infer(forward, x), reference.net(x))
    assert_same_state(model, reference)
