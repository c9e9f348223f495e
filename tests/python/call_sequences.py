"""Drives random calls and changes through a compiled function and its plain twin."""

import copy
import dataclasses
import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tremula
from twins import assert_same, frozen

optim = torch.optim
ROWS, WIDTH = 5, 3
SETTINGS = {"shift": 0.0}

# Large enough an epsilon that a gradient of mere rounding errors moves nothing.
OPTIMIZERS = [
    lambda p: optim.SGD(p, 0.05),
    lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01, foreach=True),
    lambda p: optim.SGD(p, 0.05, momentum=0.5, fused=True),
    lambda p: optim.Adam(p, 0.02, eps=1e-3, amsgrad=True),
    lambda p: optim.AdamW(p, 0.02, eps=1e-3, fused=True),
    lambda p: optim.Adagrad(p, 0.02, eps=1e-3),
    lambda p: optim.RMSprop(p, 0.005, eps=1e-2, centered=True),
    lambda p: optim.RAdam(p, 0.02, eps=1e-3),
    lambda p: optim.NAdam(p, 0.02, eps=1e-3, foreach=True),
    lambda p: optim.Adadelta(p),
    lambda p: optim.Adamax(p, 0.02, eps=1e-3),
    lambda p: optim.ASGD(p, 0.05),
]
SPARSE_OPTIMIZERS = [
    lambda p: optim.SGD(p, 0.05),
    lambda p: optim.Adagrad(p, 0.05, eps=1e-3),
    lambda p: optim.SparseAdam(p, 0.05, eps=1e-3),
]
LAYERS = [
    nn.Tanh,
    nn.Softplus,
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    lambda: nn.Dropout(0.25),
]
COMPILABLE = [
    "clip",
    "penalty",
    "checkpoint",
    "func",
    "target",
    "item",
    "noise",
    "written",
    "rebinds",
    "counter",
    "branch",
    "rows",
    "sparse",
    "autocast",
]
OTHERS = ["appends", "python_random", "numpy_random", "mask"]


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extras: dict


class World:
    """A user's program. All its choices come from the seed, so two of them stay alike."""

    def __init__(self, seed, wrap):
        self.random = choices = random.Random(seed)
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        SETTINGS["shift"] = 0.0
        self.features = set(choices.sample(COMPILABLE, choices.randint(0, 3)))
        self.features |= {choices.choice(OTHERS)} if choices.random() < 0.1 else set()
        self.form = choices.choice(["step", "step", "zero_last", "accumulate", "forward"])
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), choices.choice(LAYERS)())
        self.target = copy.deepcopy(self.model[0]).requires_grad_(False)
        self.table = nn.Embedding(ROWS, WIDTH, sparse="sparse" in self.features)
        self.optimizer = choices.choice(OPTIMIZERS)(self.model.parameters())
        self.table_optimizer = choices.choice(SPARSE_OPTIMIZERS[: 2 + self.table.sparse])(
            self.table.parameters()
        )
        self.scale, self.calls, self.samples, self.aliased = 1.0, 0, 4, False
        self.average, self.log, self.handles, self.kept, self.saved = (
            torch.zeros(()),
            [],
            [],
            [],
            None,
        )
        self.sizes_vary = seed % 4 == 3
        self.set_weight, weight = self._closure()
        self.call = wrap(lambda *args: self.step(weight(), *args))

    @staticmethod
    def _closure():
        weight = 1

        def change(value):
            nonlocal weight
            weight = value

        return change, lambda: weight

    def loss(self, weight, batch, other):
        has, x = self.features.__contains__, batch.x
        if has("written"):
            other.mul_(0.5)
        if has("rows") or has("sparse"):
            x = x + self.table(batch.extras["rows"])
        if has("noise"):
            x = x + 0.1 * torch.randn_like(x)
        y = checkpoint(self.model, x, use_reentrant=False) if has("checkpoint") else self.model(x)
        if has("autocast"):
            with torch.autocast("cpu", torch.bfloat16):  # of whole numbers, which round alike
                y = y + batch.x.round() @ torch.ones(WIDTH, WIDTH)
        goal = self.target(other) if has("target") else other
        loss = F.mse_loss(y * self.scale + SETTINGS["shift"], goal) * weight
        if has("penalty") and torch.is_grad_enabled():
            point = batch.x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(
                self.model[0](point).tanh().sum(), point, create_graph=True
            )
            loss = loss + slope.square().mean()
        if has("func"):
            loss = (
                loss
                + torch.func.vmap(torch.func.grad(lambda v: self.model[0](v).sin().sum()))(
                    batch.x
                ).mean()
            )
        if has("item"):
            loss = loss / (1 + loss.item())
        if has("branch") and batch.x[0, 0] > 1:
            loss = 2 * loss
        if has("mask"):
            loss = loss + y[batch.x > 0].sum()
        if has("python_random"):
            loss = loss * random.random()
        if has("numpy_random"):
            loss = loss * np.random.rand()
        return loss, y

    def update(self):
        if "clip" in self.features:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.table_optimizer.step()
        if "target" in self.features:
            for old, new in zip(self.target.parameters(), self.model[0].parameters()):
                old.lerp_(new.detach(), 0.1)

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)
        self.table_optimizer.zero_grad()

    def step(self, weight, batch, other):
        if self.form == "step":
            self.zero_grad()
        loss, y = self.loss(weight, batch, other)
        if self.form != "forward" and loss.requires_grad:
            loss.backward()
        if self.form in ("step", "zero_last"):
            self.update()
        if self.form == "zero_last":
            self.zero_grad()
        if "rebinds" in self.features:
            self.average = 0.9 * self.average + loss.detach()
        if "counter" in self.features:
            self.calls += 1
        if "appends" in self.features:
            self.log.append(loss.item())
        return {"loss": loss, "number": float(loss.detach()), "first": y.detach()[0]}

    def make_a_call(self):
        if self.sizes_vary:
            self.samples = self.random.choice([1, *range(2, 24)])
        x = torch.randn(self.samples, WIDTH)
        other = x if self.aliased else torch.randn(self.samples, WIDTH)
        result = self.call(Batch(x, {"rows": torch.randint(ROWS, (self.samples,))}), other)
        if self.form == "forward" and result["loss"].requires_grad:
            result["loss"].backward()
        if self.form in ("accumulate", "forward") and self.random.random() < 0.6:
            self.update()
            self.zero_grad()
        return result, x, other

    def change(self):
        choose, model, first = self.random.choice, self.model, self.model[0]
        group, parameter = self.optimizer.param_groups[0], choose([first.weight, first.bias])

        def load():
            if self.saved:
                model[0].load_state_dict(self.saved[0])
                self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))

        def without_grad():
            with torch.no_grad():
                self.kept += [self.make_a_call() for _ in range(3)]

        def hook(register, function):
            if parameter.requires_grad:
                self.handles.append(register(function))

        def scale_grad(p):
            p.grad.mul_(0.5)

        changes = {
            "mode": lambda: model.train(not model.training),
            "freeze": lambda: parameter.requires_grad_(not parameter.requires_grad),
            "layer": lambda: model.__setitem__(1, choose(LAYERS)()),
            "tensor": lambda: setattr(first, "bias", nn.Parameter(torch.randn(WIDTH))),
            "data": lambda: setattr(parameter, "data", torch.randn(parameter.shape)),
            "write": lambda: parameter.detach().numpy().__imul__(0.5),
            "lr": lambda: group.update(lr=group["lr"] * 0.7),
            "betas": lambda: "betas" in group and group.update(betas=(choose([0.5, 0.8]), 0.99)),
            "decay": lambda: group.update(weight_decay=choose([0, 0.1, 0.2])),
            "attribute": lambda: setattr(self, "scale", choose([0.5, 1.0, 1.5])),
            "global": lambda: SETTINGS.update(shift=self.random.random()),
            "closure": lambda: self.set_weight(choose([1, 2, 0.5])),
            "shape": lambda: setattr(self, "samples", choose([4, 6, 7])),
            "alias": lambda: setattr(self, "aliased", not self.aliased),
            "forward hook": lambda: hook(first.register_forward_hook, lambda _, __, y: y * 0.9),
            "gradient hook": lambda: hook(parameter.register_hook, lambda gradient: gradient * 2),
            "late hook": lambda: hook(parameter.register_post_accumulate_grad_hook, scale_grad),
            "no hook": lambda: self.handles and self.handles.pop().remove(),
            "save": lambda: setattr(
                self, "saved", copy.deepcopy([first.state_dict(), self.optimizer.state_dict()])
            ),
            "load": load,
            "zero": lambda: self.zero_grad(choose([True, False])),
            "keep a gradient": lambda: self.kept.append(parameter.grad),
            "seed": lambda: torch.manual_seed(choose([1, 2])),
            "eager step": lambda: self.kept.append(
                self.step(
                    1, Batch(torch.randn(4, WIDTH), {"rows": torch.arange(4)}), torch.ones(4, WIDTH)
                )
            ),
            "no_grad": without_grad,
        }
        changes[name := choose(list(changes))]()
        return name

    def run(self):
        for _ in range(self.random.randint(3, 5)):
            for _ in range(self.random.choice([1, 3, 4, 5]) + 6 * self.sizes_vary):
                yield self.make_a_call(), self.state()
            for _ in range(self.random.randint(1, 2)):
                yield self.change()
        yield self.make_a_call(), self.state(), torch.rand(1), random.random(), np.random.rand()

    def state(self):
        parts = self.model, self.target, self.table, self.optimizer, self.table_optimizer
        return *parts, self.average, self.calls, self.log, self.kept


def seen_by(world):
    seen = []
    try:
        for each in world.run():
            seen.append(frozen(each))
    except RuntimeError as error:  # which the twin must raise too
        seen.append(str(error))
    return seen


def check_sequence(seed):
    """Gives the facts of the compiled twin, and the number of its calls."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted = seen_by(World(seed, lambda function: function))
        got = seen_by(world := World(seed, tremula.compile))
    assert_same(got, wanted, 2e-3, f"{world.form} with {world.features}: ")
    assert not any("a bug" in str(case.obstacle) for case in world.call._cases)
    assert "a bug" not in str(getattr(world.call._sampler, "obstacle", ""))
    return tremula.inspect(world.call), world.call._compiled_calls
