"""An export goes on as its function would, or is refused: state, optimizers and arguments."""

import collections
import dataclasses
import functools
import inspect
import types

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import poptorch
import tremula

X = torch.tensor([1.0, -2.0, 3.0, 0.5])
BATCHES = [X * scale for scale in (9.0, 1.0, -3.0, 0.5)] * 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.tremula"


def assert_goes_on(step, path):
    tremula.export(step, path, X)
    loaded = tremula.load(path)
    for x in BATCHES:
        assert_close(loaded(x)["output"], step(x), rtol=1e-4, atol=1e-5)
    return loaded


def assert_refused(step, path, words):
    with pytest.raises(poptorch.Error, match=words):
        tremula.export(step, path, X)
    assert not path.exists()


# Tensors that get new memory.


def assign_data(weights, grads):
    for weight, grad in zip(weights, grads):
        weight.data = weight.data - 0.001 * grad


def write_data(weights, grads):
    for weight, grad in zip(weights, grads):
        weight.data.sub_(0.001 * grad)


def set_storage(weights, grads):
    with torch.no_grad():
        for weight, grad in zip(weights, grads):
            weight.set_(weight - 0.001 * grad)


def assign_vector(weights, grads):
    flat = nn.utils.parameters_to_vector
    nn.utils.vector_to_parameters(flat(weights).detach() - 0.001 * flat(grads), weights)


@pytest.mark.parametrize("update", [assign_data, write_data, set_storage, assign_vector])
def test_an_update_past_autograd(update, path):
    model = nn.Linear(4, 2)

    def step(x):
        loss, weights = model(x).square().sum(), list(model.parameters())
        update(weights, torch.autograd.grad(loss, weights))
        return loss.detach()

    loaded = assert_goes_on(step, path)
    assert_close(loaded.state_dict()["model.weight"], model.weight)


def test_tensors_that_swap_their_data(path):
    a, b = torch.zeros(4), torch.ones(4)

    def step(x):
        a.data, b.data = b.data, a.data
        return a.add_(x) * 1

    assert_goes_on(step, path)


@pytest.mark.parametrize("waits", [False, True])
def test_a_gradient_that_is_handed_on_without_an_operator(waits, path):
    weight, state = torch.ones(4, requires_grad=True), {"waiting": torch.ones(4)}
    weight.grad = torch.zeros(4)

    def step(x):
        old, weight.grad = weight.grad, x * 2
        if waits:
            old, state["waiting"] = state["waiting"], old
        return old

    assert_goes_on(step, path)


def test_a_large_array_is_a_variable(path):
    table = np.arange(2000, dtype=np.float32)
    assert_goes_on(lambda x: x + torch.from_numpy(table)[:4], path)


@pytest.mark.parametrize("shares_new_memory", [False, True])
def test_tensors_that_come_to_share_memory(shares_new_memory, path):
    a, b = torch.zeros(4), torch.ones(4)

    def step(x):
        result = a.add_(x) * b
        if shares_new_memory:
            a.data = x + 1
        b.data = a.data
        return result

    assert_refused(step, path, "view of another tensor")


# Numbers in Python, which the recorded call happens to leave as they were.


def peak_in(make, get, put):
    holder = make(20.0)

    def step(x):
        peak = max(get(holder), x.sum().item())
        put(holder, peak)
        return x / peak

    return step


@dataclasses.dataclass(slots=True)
class Slotted:
    peak: float


def set_peak(holder, peak):
    holder.peak = peak


def set_first(holder, peak):
    holder[0] = peak


def rotate(holder, peak):
    holder.append(peak)
    del holder[0]


@pytest.mark.parametrize(
    ("make", "get", "put"),
    [
        (lambda x: types.SimpleNamespace(peak=x), lambda h: h.peak, set_peak),
        (Slotted, lambda h: h.peak, set_peak),
        (lambda x: Slotted((x,)), lambda h: h.peak[0], lambda h, x: set_peak(h, (x,))),
        (
            lambda x: Slotted(Slotted(x)),
            lambda h: h.peak.peak,
            lambda h, x: set_peak(h, Slotted(x)),
        ),
        (lambda x: {0: x}, lambda h: h[0], set_first),
        (lambda x: [x], lambda h: h[0], set_first),
        (lambda x: [x], lambda h: h[0], rotate),
        (lambda x: [x] * 2000, lambda h: h[-1], lambda h, x: h.append(x)),
        (lambda x: [x] * 2000, lambda h: h[-3], lambda h, x: h.append(x)),
        (lambda x: collections.deque([x] * 3, 3), lambda h: h[0], lambda h, x: h.append(x)),
        (lambda x: collections.deque([x] * 2000, 2000), lambda h: h[0], lambda h, x: h.append(x)),
        (lambda x: np.array([x]), lambda h: float(h[0]), set_first),
    ],
)
def test_a_maximum_in_python_is_refused(make, get, put, path):
    assert_refused(peak_in(make, get, put), path, "cannot be exported")


def test_the_refusal_names_the_number(path):
    peak = 20

    def step(x):
        nonlocal peak
        peak = max(peak, x.argmax().item())
        return x / peak

    assert_refused(step, path, "computes peak in Python.*Keep it in a tensor")


def test_objects_that_take_turns_are_refused(path):
    turns = [Slotted(1.0), Slotted(1.0), Slotted(2.0)]

    def step(x):
        turns.append(turns.pop(0))
        return x * turns[-1].peak

    assert_refused(step, path, "moves turns")


def test_a_log_that_is_only_written_and_one_whose_end_is_read(path):
    losses, totals, last = [], [torch.zeros(4) for _ in range(2000)], Plain(0, 0)

    def step(x):
        total = totals[-1] + totals[-2] * 0.5 + x
        totals.append(total)
        last.loss = total.sum().item()
        losses.append(last.loss)
        return total

    assert_goes_on(step, path)


def test_a_log_that_is_read_is_refused(path):
    losses = [1.0]

    def step(x):
        losses.append(x.sum().item())
        return x * sum(losses) / len(losses)

    assert_refused(step, path, "losses")


# Branches on counts.


def warming_up(count):
    def step(x):
        count.add_(1)
        return x * 2 if count > 100 else x * count / 50

    return step


def test_a_branch_that_a_count_will_leave_is_refused(path):
    assert_refused(warming_up(torch.zeros(())), path, r"call 100 of.*test_exported_state\.py")


def test_a_branch_that_a_count_has_passed(path):
    assert_goes_on(warming_up(torch.tensor(100)), path)


def test_a_branch_on_a_count_that_python_replaces(path):
    state = {"count": torch.tensor(0)}

    def step(x):
        state["count"] = state["count"] + 1
        return -x if state["count"].item() % 4 == 0 else x

    assert_refused(step, path, "call 3 of")


# Optimizers and schedulers.


def training(make_optimizer, make_scheduler=None):
    torch.manual_seed(0)
    model = nn.Linear(4, 3, bias=False)
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)

    def closure(x):
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        return loss

    def step(x):
        loss = optimizer.step(functools.partial(closure, x))
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss.item())
        elif scheduler:
            scheduler.step()
        return model.weight.detach().clone()

    step(X)
    return step


def subclasses(module, base):
    kinds = (x for name, x in vars(module).items() if inspect.isclass(x) and name[0] != "_")
    return [kind for kind in kinds if issubclass(kind, base) and kind is not base]


def name_of(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(
            (kind, {})
            for kind in subclasses(optim, optim.Optimizer)
            if kind not in (optim.LBFGS, optim.SparseAdam)
        ),
        (optim.RAdam, {"foreach": True, "weight_decay": 0.1, "betas": (0.8, 0.9999)}),
        (optim.ASGD, {"foreach": True, "t0": 5}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    ],
    ids=name_of,
)
def test_pytorchs_optimizers(kind, settings, path):
    make = functools.partial(kind, lr=0.01, **settings)
    exported, plain = training(make), training(make)
    tolerance = {"rtol": 1e-2, "atol": 1e-3} if kind.__name__ == "Muon" else {}  # it has bfloat16
    assert_close(tremula.export(exported, path, X), plain(X), **tolerance)
    loaded = tremula.load(path)
    for x in BATCHES:
        expected = plain(x)
        assert_close(loaded(x)["output"], expected, **tolerance)
        assert_close(exported(x), expected, **tolerance)


def test_a_setting_that_is_fixed_in_the_program_is_checked(path):
    tremula.export(training(optim.Rprop), path, X)
    (loaded := tremula.load(path)).load_state_dict({"optimizer.param_groups.0.etas.1": 2.0})
    with pytest.raises(poptorch.Error, match="another path"):
        loaded(X)


def test_lbfgs_is_refused(path):
    assert_refused(training(functools.partial(optim.LBFGS, max_iter=2)), path, "cannot be exported")


def test_sparse_adam(path):
    table = nn.Embedding(5, 4, sparse=True)
    optimizer = optim.SparseAdam(table.parameters())

    def step(x):
        optimizer.zero_grad()
        table(x.abs().long() % 5).square().sum().backward()
        optimizer.step()
        return table.weight.detach().clone()

    step(X)
    assert_goes_on(step, path)


class Decaying(optim.Optimizer):
    """It counts in Python, as most optimizers outside PyTorch do."""

    def __init__(self, weights, pauses_at=0):
        super().__init__(weights, {"lr": 0.01})
        self.pauses_at = pauses_at

    def step(self, closure):
        closure()
        for group in self.param_groups:
            group["lr"] *= 0.9
            for weight in group["params"]:
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                if state["step"] != self.pauses_at:
                    weight.data.add_(weight.grad, alpha=-group["lr"] / state["step"] ** 0.5)


def test_an_optimizers_numbers_are_carried_and_saved(path):
    step = training(Decaying)
    assert_goes_on(step, path).save(path)
    assert_close(tremula.load(path)(X)["output"], step(X))


def test_an_optimizer_that_branches_on_its_count_is_refused(path):
    assert_refused(training(functools.partial(Decaying, pauses_at=9)), path, "call 7 of")


SCHEDULERS = {
    "LambdaLR": lambda _: [lambda step: 0.9**step],
    "MultiplicativeLR": lambda _: [lambda _: 0.9],
    "StepLR": lambda _: [5],
    "MultiStepLR": lambda _: [[5, 8]],
    "ExponentialLR": lambda _: [0.9],
    "CosineAnnealingLR": lambda _: [5],
    "CosineAnnealingWarmRestarts": lambda _: [5],
    "CyclicLR": lambda _: [0.001, 0.01, 3],
    "OneCycleLR": lambda _: [0.01, 20],
    "SequentialLR": lambda x: [[lr_scheduler.ConstantLR(x), lr_scheduler.LinearLR(x)], [5]],
}


@pytest.mark.parametrize("kind", subclasses(lr_scheduler, lr_scheduler.LRScheduler), ids=name_of)
def test_a_scheduler_inside_the_function_is_refused(kind, path):
    def make(optimizer):
        if kind is lr_scheduler.ChainedScheduler:
            return kind([lr_scheduler.LinearLR(optimizer)])
        return kind(optimizer, *SCHEDULERS.get(kind.__name__, lambda _: [])(optimizer))

    step = training(functools.partial(optim.SGD, lr=0.01, momentum=0.9), make)
    assert_refused(step, path, "outside the function")


# Arguments and results.

Pair = collections.namedtuple("Pair", ["x", "y"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    y: object


class Plain:
    def __init__(self, x, y):
        self.x, self.y, self.name = x, y, "batch"


@pytest.mark.parametrize(
    ("pack", "unpack", "names"),
    [
        (Pair, tuple, ("x", "y")),
        (Frozen, lambda b: (b.x, b.y), ("x", "y")),
        (Plain, lambda b: (b.x, b.y), ("x", "y")),
        (lambda x, y: Slotted([x, {"y": y}]), lambda b: (b.peak[0], b.peak[1]["y"]), None),
        (lambda x, y: collections.UserDict(x=x, y=y), lambda b: (b["x"], b["y"]), ("x", "y")),
        (
            lambda x, y: [Frozen(Plain(x, 1), collections.deque([y]))],
            lambda b: (b[0].x.x, b[0].y[0]),
            ("0.x.x", "0.y.0"),
        ),
    ],
)
def test_tensors_in_an_argument_are_inputs(pack, unpack, names, path):
    def function(batch):
        x, y = unpack(batch)
        return x * 2 + y

    batch = pack(X, X)
    assert_close(tremula.export(function, path, batch), X * 3)
    assert all(tensor is X for tensor in unpack(batch))
    loaded = tremula.load(path)
    assert loaded.inputs == tuple(f"batch.{name}" for name in names or ("peak.0", "peak.1.y"))
    assert_close(loaded(-X, X + 1)["output"], 1 - X)


def test_a_batch_of_graphs_is_an_input(path):
    geometric = pytest.importorskip("torch_geometric.data")
    graph = geometric.Data(x=X, edge_index=torch.tensor([[0, 1], [1, 2]]))
    tremula.export(lambda graph: graph.x[graph.edge_index[0]], path, graph)
    assert tremula.load(path)(torch.tensor([[3, 2], [0, 0]]), -X)["output"].tolist() == [-0.5, -3]


def test_a_trainer_among_the_arguments_is_state(path):
    model = nn.Linear(4, 1)
    trainer = Plain(model, optim.Adam(model.parameters()))
    trainer.total = torch.zeros(())

    def step(given):
        trainer = given["trainer"]
        trainer.y.zero_grad()
        (loss := trainer.x(given["batch"].x).square().sum()).backward()
        trainer.y.step()
        return trainer.total.add_(loss.detach()) * 1

    step({"trainer": trainer, "batch": Plain(X, None)})
    tremula.export(step, path, {"trainer": trainer, "batch": Plain(X, None)})
    loaded = tremula.load(path)
    assert loaded.inputs == ("given.batch.x",)
    for x in BATCHES:
        assert_close(loaded(x)["output"], step({"trainer": trainer, "batch": Plain(x, None)}))


@pytest.mark.parametrize("write", [lambda b: b.x.mul_(2), lambda b: setattr(b, "x", b.x * 2)])
def test_a_write_to_an_object_is_refused_but_made(write, path):
    batch = Plain(X.clone(), None)
    with pytest.raises(poptorch.Error, match=r"writes to an argument.*functools\.partial"):
        tremula.export(write, path, batch)
    assert_close(batch.x, X * 2)
    tremula.export(functools.partial(write, batch), path)
    (loaded := tremula.load(path))()
    assert any(torch.equal(x, X * 8) for x in loaded.state_dict().values())


def test_a_constant_number_is_an_output_too(path):
    tremula.export(lambda x: {"sum": x.sum(), "count": len(x), "rate": 0.1}, path, X)
    results = tremula.load(path)(-X)
    assert {name: x.item() for name, x in results.items()} == {"sum": -2.5, "count": 4, "rate": 0.1}
