"""What the Python of `forward` counts, draws and stores has its effect in each micro-batch."""

import collections
import copy
import itertools
import math
import random
import types
from random import uniform

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch
import tremula
from support import EagerTrainer, Function, assert_same_state, joined, options
from twins import assert_same, frozen

STEP = 0
CASES = {}
SETTINGS = {"config", "table", "length"}  # which the host leaves alone


def case(**state):
    """The function is the middle of a `forward`, and its module starts with these attributes."""

    def register(function):
        CASES[function.__name__] = function, state
        return function

    return register


class Net(nn.Module):
    made = 0

    def __init__(self, middle, state):
        super().__init__()
        self.layer, self.middle, self.names = nn.Linear(4, 4), middle, list(state)
        vars(self).update(state)

    def forward(self, x, y):
        out = self.middle(self, self.layer(x))
        return out, F.mse_loss(out, y)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.strength, None


@case(step=0)
def warm_up(self, x):
    self.step += 1
    return x * min(1, self.step / 5)


@case(step=0)
def annealing(self, x):
    self.step = self.step + 1
    return x * math.cos(self.step) + np.exp(-self.step / 10)


@case(step=0.0)
def counter_in_a_gradient(self, x):
    self.step += 0.25
    return Reverse.apply(x, self.step)


@case()
def global_and_class_counters(self, x):
    global STEP
    STEP += 1
    Net.made += 2
    return x * STEP / Net.made


@case(counts=collections.Counter(calls=0), config=types.SimpleNamespace(pair=(1, [2.0])))
def counters_in_containers(self, x):
    self.counts["calls"] += 1
    self.config.pair = self.config.pair[0] + 1, [self.config.pair[1][0] / 2]
    return x * self.counts["calls"] / self.config.pair[0] + self.config.pair[1][0]


@case(position=0, table=torch.arange(160.0).view(40, 4) / 160)
def counter_as_a_place(self, x):
    rows = self.table[self.position : self.position + 2] + self.table[self.position]
    self.position += 1
    return x.roll(self.position, 1) + rows + torch.tensor(self.position) / 40


@case(step=0, has_spoken=False)
def branches_that_only_print(self, x):
    self.step += 1
    if self.step % 3 == 0 or not self.has_spoken:
        print("Step")
        self.has_spoken = True
    return x


@case()
def draws(self, x):
    share = np.random.beta(2, 2)
    return x * random.random() + uniform(0, 1) * share + random.choice([1, 2, 3]) * np.sqrt(share)


@case(drop=0.0)
def layer_drop_of_zero(self, x):
    for _ in range(3):
        if not (self.training and random.uniform(0, 1) < self.drop):
            x = x.tanh()
    return x


@case()
def drawn_arrays(self, x):
    noise = np.random.randn(*x.shape).astype(np.float32) * 0.1
    noise[0, np.random.randint(4)] = 0
    mask = torch.tensor(np.random.rand(4) > 0.5, dtype=x.dtype)
    return x[:, np.random.permutation(4)] * mask + torch.from_numpy(np.tanh(noise)) + noise.mean()


@case()
def shuffled_list(self, x):
    random.shuffle(order := [0, 1, 2, 3])
    return x[:, order] + torch.tensor(random.sample(range(9), 4))


@case(own=random.Random(1), numpys=np.random.default_rng(2), old=np.random.RandomState(3))
def own_generators(self, x):
    return x * self.own.gauss(1, 0.1) + self.numpys.integers(3) + self.old.rand()


@case(generator=torch.Generator().manual_seed(1))
def pytorchs_generator(self, x):
    noise = torch.empty_like(x).uniform_(generator=self.generator)
    return x * noise + torch.randn(4, generator=self.generator)


@case(last=None, figures={})
def stored_tensors(self, x):
    self.last = x.detach(), len(x)
    self.figures["mean"] = x.mean().detach()
    return x


@case(history=[], recent=collections.deque(maxlen=2), by_name={"sums": []}, step=0)
def appended_tensors(self, x):
    self.step += 1
    self.history.append({"out": x.detach(), "step": self.step})
    self.recent.append(x[0].detach())
    self.by_name["sums"].append(x.sum().detach())
    return x


@case(state=torch.zeros(2, 4), steps=torch.zeros(()))
def carried_tensors(self, x):
    out = x + self.state
    self.state, self.steps = out.detach() / 2, self.steps + 1
    return out / self.steps


@case(window=[torch.zeros(2, 4), torch.ones(2, 4)])
def sliding_window(self, x):
    self.window = [self.window[1], x.detach()]
    return x + self.window[0]


@case(total=torch.zeros(4))
def plain_tensor_written_in_place(self, x):
    self.total += x.detach().mean(0)
    return x + self.total / 10


@case(total=0)
def sum_that_starts_as_a_number(self, x):
    self.total += x.detach().mean()
    return x


@case()
def old_constructors(self, x):
    noise = torch.FloatTensor(np.random.randn(2, 4)).type(torch.FloatTensor)
    return x + noise * torch.Tensor([random.random()]) + torch.Tensor(np.random.rand(4))


@case(counts=np.zeros(4))
def array_as_a_counter(self, x):
    self.counts[1:] += 0.5
    self.counts += 1
    return x * torch.from_numpy(self.counts).float() / self.counts[0]


@case(step=0)
def counter_in_bodies(self, x):
    self.step += 1
    with torch.no_grad():
        (y,) = poptorch.for_loop(2, lambda a: a / self.step, [x])
        (y,) = poptorch.cond(y.sum() > 0, lambda a: a / self.step, [y], torch.neg, [y])
    step = self.step
    return checkpoint(lambda a: (a * step).tanh(), x, use_reentrant=False) + y / self.step


@case(length=0)
def constant_cache(self, x):
    if x.shape[1] > self.length:
        self.length, self.table = x.shape[1], torch.arange(x.shape[1]).cos()
    return x * self.table


SAME_PROGRAM = list(CASES)


@case(step=0)
def branch_on_a_counter(self, x):
    self.step += 1
    return x.tanh() if self.step > 4 else x


@case()
def branch_on_a_draw(self, x):
    return x.flip(1) if random.random() < 0.5 else x


@case(state=None)
def state_that_starts_as_none(self, x):
    out = x if self.state is None else x + self.state
    self.state = out.detach() / 2
    return out


@case(is_first=True)
def first_call_differs(self, x):
    scale, self.is_first = 2 if self.is_first else 1, False
    return x * scale


@case(step=0, saved=torch.zeros(2, 4))
def stored_in_one_branch_and_read_in_another(self, x):
    self.step += 1
    if self.step % 2:
        self.saved = x.detach()
        return x
    return x + self.saved


@case(sizes=[])
def list_that_is_read(self, x):
    self.sizes.append(len(x))
    return x / min(len(self.sizes), 3)


@case()
def array_shuffled_in_place(self, x):
    np.random.shuffle(order := np.arange(2))
    return x[order]


def history(name, counts, wrap):
    """Results and Python's state after each call. Before the last, the host resets that state."""
    globals()["STEP"] = Net.made = 0
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    middle, state = CASES[name]
    model = Net(middle, copy.deepcopy(state))
    call = wrap(model, torch.optim.SGD(model.parameters(), 0.05))
    seen, data = [], torch.randn(3, 2, 2 * math.prod(counts), 4)
    for number, batch in enumerate(data):
        if number == 2:
            vars(model).update(copy.deepcopy({x: state[x] for x in state.keys() - SETTINGS}))
        out = call(*batch)
        kept = [vars(model)[x] for x in model.names if "generator" not in name]
        seen.append(frozen([out, kept, STEP, Net.made, random.random(), np.random.rand()]))
    return [seen, frozen(dict(model.state_dict()))], call


def check(name, counts):
    def eager(model, optimizer):
        return lambda *batch: joined(EagerTrainer(model, optimizer, *counts)(*batch))

    wanted, _ = history(name, counts, eager)
    found, call = history(name, counts, lambda m, o: poptorch.trainingModel(m, options(*counts), o))
    assert_same(found, wanted, 1e-4)
    return tremula.inspect(call).compilations


@pytest.mark.parametrize("counts", [(1, 1), (2, 2)])
@pytest.mark.parametrize("name", SAME_PROGRAM)
def test_one_program_serves(name, counts, log):
    compilations = check(name, counts)
    assert compilations == 1 or (name, counts) == ("sum_that_starts_as_a_number", (1, 1))
    assert log == []


@pytest.mark.parametrize("name", sorted(CASES.keys() - SAME_PROGRAM))
def test_each_device_iteration_may_take_its_own_branch(name):
    assert check(name, (3, 1)) > 1


def test_a_branch_within_one_update_is_refused_and_changes_nothing():
    model, x = Net(branch_on_a_counter, {"step": 0}), torch.ones(3, 4)
    trainer = poptorch.trainingModel(model, options(1, 3))
    trainer(x, x)
    before = copy.deepcopy(model)
    line = branch_on_a_counter.__code__.co_firstlineno + 3
    with pytest.raises(poptorch.Error, match=rf"branches on a counter.*forward.py:{line}"):
        trainer(x, x)
    assert model.step == 3
    assert_same_state(model, before)
    model.step = 4
    trainer(x, x)


def test_a_draw_that_would_compile_for_ever_is_refused(monkeypatch):
    monkeypatch.setattr("poptorch._step.session._MOST_QUICK_COMPILATIONS", 2)
    executor = poptorch.inferenceModel(Function(lambda x: x.repeat(random.randint(1, 999))))
    with pytest.raises(poptorch.Error, match="compiled again for almost each call"):
        [executor(torch.ones(1)) for _ in range(9)]


def test_an_iterator_as_a_counter_is_refused():
    count = itertools.count()
    with pytest.raises(poptorch.Error, match=r"'count', an itertools\.count"):
        poptorch.inferenceModel(Function(lambda x: x * next(count)))(torch.ones(1))


def test_compiling_and_a_failed_call_count_nothing():
    model = Net(warm_up, {"step": 0})
    model.layer = nn.Embedding(3, 4)
    executor = poptorch.inferenceModel(model)
    executor.compile(torch.tensor([0]), y := torch.ones(1, 4))
    with pytest.raises(poptorch.Error):
        executor(torch.tensor([3]), y)
    assert model.step == 0


def test_a_number_that_the_host_keeps_changing_becomes_data(log):
    model = Function(lambda x: (x * model.settings["beta"], model.settings["beta"]))
    executor = poptorch.inferenceModel(model)
    for beta in (0.5, 1.5, 2.5, 3.5):
        model.settings = {"beta": beta}
        assert_close(executor(torch.ones(2)), model(torch.ones(2)))
    assert (tremula.inspect(executor).compilations, log) == (2, [])


def test_a_tensor_that_is_overwritten_before_it_is_read_needs_no_compilation():
    def forward(x):
        model.batch["image"] = x
        return model.batch["image"] * 2

    executor = poptorch.inferenceModel(model := Function(forward))
    for x in torch.rand(3, 2):
        model.batch = {"image": -x}
        assert_close([executor(x), model.batch["image"]], [x * 2, x])
    assert tremula.inspect(executor).compilations == 1


def test_a_hook_collects_features_and_a_pruned_weight_is_the_latest_forwards():
    def run(wrap):
        torch.manual_seed(0)
        model, features = Net(lambda _, x: x, {}), []
        prune.l1_unstructured(model.layer, "weight", 0.5)
        model.layer.register_forward_hook(lambda *x: features.append(x[2].detach()))
        call = wrap(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            call(*torch.randn(2, 4, 4))
        return features, model.layer.weight.detach()

    found = run(lambda model, optimizer: poptorch.trainingModel(model, options(2), optimizer))
    assert_close(found, run(lambda model, optimizer: EagerTrainer(model, optimizer, 2)))


def test_a_buffer_may_be_replaced_by_its_like():
    def forward(x):
        model.count = model.count + 1
        return x * model.count

    (model := Function(forward)).register_buffer("count", torch.zeros(()))
    assert poptorch.inferenceModel(model, options(3))(torch.ones(3)).tolist() == [1, 2, 3]
    assert model.count == 3


@pytest.mark.parametrize("name", ["warm_up", "draws", "carried_tensors", "branch_on_a_counter"])
def test_an_export_refuses_results_that_depend_on_python(name, tmp_path):
    executor = poptorch.inferenceModel(Net(*CASES[name]))
    with pytest.raises(poptorch.Error, match="an export cannot hold"):
        executor.compileAndExport(tmp_path, *torch.ones(2, 2, 4))


@pytest.mark.parametrize("name", ["layer_drop_of_zero", "appended_tensors"])
def test_an_export_goes_on_with_pythons_other_effects(name, tmp_path):
    middle, state = CASES[name]
    model, batch = Net(middle, copy.deepcopy(state)), torch.randn(2, 2, 4)
    poptorch.inferenceModel(model).compileAndExport(tmp_path, *batch)
    loaded = poptorch.load(tmp_path)
    assert_close(loaded(*batch), wanted := model(*batch))
    assert_same(*(frozen([vars(x)[key] for key in state]) for x in (loaded.model, model)), 1e-5)
    assert_close(tremula.load(tmp_path / "model.poptorch")(*batch)["output.0"], wanted[0])


def test_under_strict_python_runs_once(monkeypatch):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    executor, batch = poptorch.inferenceModel(Net(warm_up, {"step": 0})), torch.ones(2, 2, 4)
    assert_close(executor(*batch), executor(*batch))
    assert executor.step == 1
