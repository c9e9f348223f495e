"""Drives random calls and changes through PopTorch executors, and through eager PyTorch.

The results must be equal, whether or not the user copies weights and sets the optimizer. The eager
twin has only two of an IPU's ways: an inference model's own weights, and a shared module's mode.
"""

import copy
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import poptorch
from support import EagerTrainer, WithLoss, joined, options
from twins import assert_same, frozen

WIDTH = 3
SHIFT = 0.0

# Large enough an epsilon that a gradient of mere rounding errors moves nothing.
OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, 0.05),
    lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01),
    lambda p: torch.optim.Adam(p, 0.02, eps=1e-3),
    lambda p: torch.optim.AdamW(p, 0.02, eps=1e-3),
    lambda p: torch.optim.RMSprop(p, 0.005, eps=1e-2, centered=True, momentum=0.5),
    lambda p: torch.optim.Adagrad(p, 0.02, eps=1e-3),
    lambda p: torch.optim.Adamax(p, 0.02, eps=1e-3),
    lambda p: poptorch.optim.SGD(p, 0.05, momentum=0.5, use_combined_accum=False),
    lambda p: poptorch.optim.Adam(p, 0.02, eps=1e-3),
    lambda p: poptorch.optim.AdamW(p, 0.02, eps=1e-3),
]
LAYERS = [
    nn.Tanh,
    nn.Softplus,
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.BatchNorm1d(WIDTH, eps=0.1, affine=False),
]


class Net(nn.Module):
    def __init__(self, layer, habits):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.scale, self.offset = 1.0, torch.zeros(WIDTH)
        self.habits, self.calls, self.means, self.average = habits, 0, [], torch.zeros(WIDTH)

    def forward(self, x, y, head=0):
        out = self.heads[head](self.body(x)) * self.scale + self.offset + SHIFT
        if "count" in self.habits:
            self.calls += 1
            out = out * min(1, self.calls / 6)
        if "draw" in self.habits:
            out = out + random.random() * torch.from_numpy(np.random.rand(WIDTH)).float()
        if "average" in self.habits:
            self.average = self.average / 2 + out.detach().mean(0) / 4
            out = out - self.average
        if "log" in self.habits:
            self.means.append(out.detach().mean())
        return out, F.mse_loss(out, y)


class Eager:
    """What a user does to each kind of model. In eager PyTorch, most of it is nothing."""

    def trainer(self, model, optimizer, counts):
        def call(x, y, *constants):
            trainer = EagerTrainer(model, optimizer, *counts, constants=constants)
            results = joined(trainer(x, y))
            model.zero_grad()  # or another optimizer would find those that this one leaves out
            return results

        return call

    def inference(self, model):
        return torch.no_grad()(model.__call__)

    def tell(self, executors, method, *args):
        pass

    def unseen(self, change, call):
        """A change that the call's executor ignores, as on an IPU."""
        result = call()
        change()
        return result

    def from_export(self, executor, model, optimizer, counts, arguments):
        return self.trainer(*copy.deepcopy([model, optimizer]), counts)(*arguments)


class Compiled:
    def trainer(self, model, optimizer, counts):
        return poptorch.trainingModel(model, options(*counts), optimizer)

    def inference(self, model):
        return poptorch.inferenceModel(model)

    def tell(self, executors, method, *args):
        for executor in executors:
            if executor.isAttachedToDevice() or method in ("setOptimizer", "destroy"):
                getattr(executor, method)(*args)

    def unseen(self, change, call):
        change()
        return call()

    def from_export(self, executor, model, optimizer, counts, arguments):
        with tempfile.TemporaryDirectory() as folder:
            executor.compileAndExport(path := Path(folder, "model"), *arguments)
            return poptorch.load(path)(*arguments)


class World:
    """A user's program. All its choices come from the seed, so two of them stay alike."""

    def __init__(self, seed, runner):
        self.random, self.runner = (choices := random.Random(seed)), runner
        self.data = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        globals()["SHIFT"] = 0.0
        self.is_careless = choices.random() < 0.5
        self.counts = choices.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
        habits = [x for x in ("count", "draw", "average", "log") if choices.random() < 0.1]
        self.model = model = Net(choices.choice(LAYERS)(), tuple(habits))
        heads = choices.choice([model.heads] * 3 + [model.heads[1]])
        self.optimizer = choices.choice(OPTIMIZERS)(
            [{"params": model.body[0].parameters()}, {"params": heads.parameters()}]
        )
        self.trainer = runner.trainer(model, self.optimizer, self.counts)
        sharer = WithLoss(nn.Sequential(model.heads[0], nn.Tanh()))
        self.sharer = runner.trainer(sharer, torch.optim.SGD(sharer.parameters(), 0.1), (1, 1))
        self.whole, self.part = (runner.inference(x) for x in (model, model.heads[0]))
        self.samples, self.head, self.handles, self.saved = 4, 0, [], None
        self.can_export, self.references = set(habits) <= {"log"}, []
        self.sizes = random.Random(seed) if seed % 3 == 2 else None  # each batch then has its own

    def draw(self, *shape):
        return torch.randn(shape, generator=self.data)

    def batch(self):
        if self.sizes:
            self.samples = self.sizes.randint(3, 20)
        return self.draw(2 * self.samples, WIDTH), self.draw(2 * self.samples, WIDTH), self.head

    def tell_of_a_write(self):
        trainers = () if self.is_careless else (self.trainer, self.sharer)
        self.runner.tell([*trainers, self.whole, self.part], "copyWeightsToDevice")

    def tell_of_settings(self):
        if not self.is_careless:
            self.runner.tell([self.trainer], "setOptimizer", self.optimizer)

    def fetch(self):
        if not self.is_careless:
            self.runner.tell([self.trainer, self.sharer], "copyWeightsToHost")

    def train(self):
        return self.trainer(*self.batch())

    def validate(self):
        self.model.eval()
        result = self.whole(*self.batch())
        self.model.train()
        return result

    def eager_step(self):
        self.fetch()
        self.model(*self.batch())[1].backward()
        self.optimizer.step()
        self.model.zero_grad()
        self.tell_of_a_write()

    def write(self, parameter):
        self.fetch()
        with torch.no_grad():
            self.random.choice([parameter, parameter.data, parameter.data[1:2]]).mul_(0.5)
        self.tell_of_a_write()

    def write_behind_the_validator(self, parameter):
        self.validate()
        result = self.runner.unseen(lambda: parameter.data.mul_(0.5), self.validate)
        self.tell_of_a_write()
        return result

    def train_in_the_validators_mode(self):
        self.validate(), self.train()
        result = self.runner.unseen(self.model.eval, self.train)
        self.model.train()
        return result

    def keep_reference(self, parameter):
        self.references.append(self.random.choice([parameter.detach(), parameter.data.numpy()]))

    def tie(self):
        self.model.heads[1].weight.data = self.model.heads[0].weight.data.t()
        self.can_export = False
        self.tell_of_a_write()

    def halve_gradients(self, optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.grad /= 2

    def replace_bias(self):
        layer, weights = self.model.body[0], self.optimizer.param_groups[0]["params"]
        old, layer.bias = layer.bias, nn.Parameter(self.draw(WIDTH), layer.bias.requires_grad)
        weights[:] = [layer.bias if weight is old else weight for weight in weights]
        self.optimizer.state.pop(old, None)
        self.tell_of_settings()

    def save(self):
        self.saved = copy.deepcopy([self.model.heads.state_dict(), self.optimizer.state_dict()])

    def load(self):
        if self.saved:
            self.fetch()
            self.model.heads.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
            self.tell_of_a_write()

    def set(self, **settings):
        self.random.choice(self.optimizer.param_groups).update(settings)
        self.tell_of_settings()

    def hook(self, register, function):
        self.handles.append(register(function))
        self.can_export = False

    def prune(self):
        if not prune.is_pruned(layer := self.model.body[0]):
            prune.l1_unstructured(layer, "weight", 3)
            self.can_export = False

    def export(self):
        if self.can_export:
            parts = self.trainer, self.model, self.optimizer, self.counts
            return self.runner.from_export(*parts, self.batch())

    def wrap_again(self):
        self.runner.tell([self.trainer], "destroy")
        self.trainer = self.runner.trainer(self.model, self.optimizer, self.counts)

    def act(self):
        choose, model, first = self.random.choice, self.model, self.model.body[0]
        parameter = choose([first.bias, model.heads[0].weight, model.heads[1].bias])
        actions = {
            "validate": self.validate,
            "infer on a part": lambda: self.part(self.draw(4, WIDTH)),
            "train a part": lambda: self.sharer(self.draw(4, WIDTH), self.draw(4, WIDTH)),
            "eager step": self.eager_step,
            "write": lambda: self.write(parameter),
            "own copy": lambda: self.write_behind_the_validator(parameter),
            "mode": lambda: model.body[1].train(not model.body[1].training).training,
            "kept mode": self.train_in_the_validators_mode,
            "reference": lambda: self.keep_reference(parameter),
            "tie": self.tie,
            "step hook": lambda: self.hook(
                self.optimizer.register_step_pre_hook, self.halve_gradients
            ),
            "reset": lambda: vars(model).update(calls=0, means=[], average=torch.ones(WIDTH)),
            "freeze": lambda: parameter.requires_grad_(not parameter.requires_grad).shape,
            "layer": lambda: model.body.__setitem__(1, choose(LAYERS)()),
            "tensor": self.replace_bias,
            "prune": self.prune,
            "lr": lambda: self.set(lr=choose([0.01, 0.03])),
            "decay": lambda: self.set(weight_decay=choose([0, 0.1])),
            "forget": lambda: self.optimizer.state.clear(),
            "attribute": lambda: setattr(model, "scale", choose([0.5, 1.0, 1.5])),
            "plain tensor": lambda: model.offset.add_(0.25),
            "global": lambda: globals().update(SHIFT=self.random.random()),
            "shape": lambda: setattr(self, "samples", choose([4, 5, 6])),
            "head": lambda: setattr(self, "head", 1 - self.head),
            "forward hook": lambda: self.hook(first.register_forward_hook, lambda *x: x[2] * 0.9),
            "gradient hook": lambda: (
                parameter.requires_grad and self.hook(parameter.register_hook, lambda x: x * 2)
            ),
            "no hook": lambda: bool(self.handles) and self.handles.pop().remove(),
            "save": self.save,
            "load": self.load,
            "export": self.export,
            "copy": lambda: copy.deepcopy(model.heads),
            "look": self.state,
            "detach": lambda: self.runner.tell([self.trainer], "detachFromDevice"),
            "destroy": lambda: self.runner.tell([choose([self.trainer, self.whole])], "destroy"),
            "wrap again": self.wrap_again,
        }
        return (name := choose(self.repertoire(actions))), actions[name]()

    def repertoire(self, actions):
        """A few actions for each sequence, so that they meet each other often."""
        if not hasattr(self, "_repertoire"):
            self._repertoire = self.random.sample(list(actions), 5)
            self._repertoire += ["save"] * ("load" in self._repertoire)
        return self._repertoire

    def run(self):
        for _ in range(4 if self.sizes else 0):  # after which sizes share programs
            yield self.train(), self.validate()
        for _ in range(3):
            for _ in range(self.random.randint(0, 2)):
                yield self.train(), list(map(torch.tensor, self.references))
            for _ in range(self.random.randint(1, 3)):
                yield self.act()
        yield self.train(), self.state()

    def state(self):
        model = self.model
        derived = model.body[0].weight.detach()
        return dict(model.state_dict()), derived, model.calls, model.means, model.average


def check_sequence(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted = [frozen(each) for each in World(seed, Eager()).run()]
        for number, each in enumerate(World(seed, Compiled()).run()):
            assert_same(frozen(each), wanted[number], 2e-3, f"step {number}: ")
