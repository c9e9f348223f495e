"""Drives random calls and changes through PopTorch executors, and through eager PyTorch.

A careless user leaves out `copyWeightsToDevice` or `setOptimizer`. The results may then differ, but
only after a warning.
"""

import copy
import random
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import poptorch
from support import EagerTrainer, WithLoss, joined, logged, options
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
    def __init__(self, layer):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.scale, self.offset = 1.0, torch.zeros(WIDTH)

    def forward(self, x, y, head=0):
        out = self.heads[head](self.body(x)) * self.scale + self.offset + SHIFT
        return out, F.mse_loss(out, y)


class Eager:
    """What a user does to each kind of model. In eager PyTorch, most of it is nothing."""

    def trainer(self, model, optimizer, counts):
        def call(x, y, *constants):
            trainer = EagerTrainer(model, optimizer, *counts, constants=constants)
            return joined(trainer(x, y))

        return call

    def inference(self, model):
        return torch.no_grad()(model.__call__)

    def tell(self, executors, method, *args):
        pass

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

    def from_export(self, executor, model, optimizer, counts, arguments):
        with tempfile.TemporaryDirectory() as folder:
            executor.compileAndExport(path := Path(folder, "model"), *arguments)
            return poptorch.load(path)(*arguments)


class World:
    """A user's program. All its choices come from the seed, so two of them stay alike."""

    def __init__(self, seed, runner):
        self.random, self.runner = (choices := random.Random(seed)), runner
        self.data = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed)
        globals()["SHIFT"] = 0.0
        self.is_careless = choices.random() < 0.15
        self.counts = choices.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
        self.model = model = Net(choices.choice(LAYERS)())
        self.optimizer = choices.choice(OPTIMIZERS)(
            [{"params": model.body[0].parameters()}, {"params": model.heads.parameters()}]
        )
        self.trainer = runner.trainer(model, self.optimizer, self.counts)
        sharer = WithLoss(nn.Sequential(model.heads[0], nn.Tanh()))
        self.sharer = runner.trainer(sharer, torch.optim.SGD(sharer.parameters(), 0.1), (1, 1))
        self.whole, self.part = (runner.inference(x) for x in (model, model.heads[0]))
        self.samples, self.head, self.handles, self.saved = 4, 0, [], None
        self.is_picklable = True

    def draw(self, *shape):
        return torch.randn(shape, generator=self.data)

    def batch(self):
        return self.draw(2 * self.samples, WIDTH), self.draw(2 * self.samples, WIDTH), self.head

    def tell_of_a_write(self):
        if not self.is_careless:
            everyone = self.trainer, self.sharer, self.whole, self.part
            self.runner.tell(everyone, "copyWeightsToDevice")

    def tell_of_settings(self):
        if not self.is_careless:
            self.runner.tell([self.trainer], "setOptimizer", self.optimizer)

    def fetch(self):
        self.runner.tell([self.trainer, self.sharer], "copyWeightsToHost")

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
            self.random.choice([parameter, parameter.data]).mul_(0.5)
        self.tell_of_a_write()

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
        self.is_picklable = False

    def prune(self):
        if not prune.is_pruned(layer := self.model.body[0]):
            prune.l1_unstructured(layer, "weight", 3)
            self.is_picklable = False

    def export(self):
        if self.is_picklable:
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
            "mode": lambda: self.is_careless and model.train(not model.training).training,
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
        for _ in range(3):
            for _ in range(self.random.randint(0, 2)):
                yield self.trainer(*self.batch())
            for _ in range(self.random.randint(1, 3)):
                yield self.act()
        yield self.trainer(*self.batch()), self.state()

    def state(self):
        return dict(self.model.state_dict())


def check_sequence(seed):
    """Says whether a warning excused a difference."""
    with warnings.catch_warnings(), logged() as log:
        warnings.simplefilter("ignore")
        wanted = [frozen(each) for each in World(seed, Eager()).run()]
        world = World(seed, Compiled())
        for number, each in enumerate(world.run()):
            try:
                assert_same(frozen(each), wanted[number], 2e-3, f"step {number}: ")
            except AssertionError:
                # Two executors that were compiled with different settings each keep their own.
                excuse = "on an IPU" if world.is_careless else "a change since compiling"
                if any(excuse in message for message in log):
                    return True
                raise
    return False
