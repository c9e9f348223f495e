"""An executor follows each kind of place that `forward` reads, and nothing that only logs."""

import collections
import contextvars
import functools
import gc
import logging
import os
import queue
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
import tremula
from poptorch._step import reads
from support import Function

X = torch.arange(1.0, 5)
GAIN = 1.0


def helper(x):
    return x * GAIN


def class_attribute():
    class Config:
        scale = 1.0

    return lambda x: x * Config.scale, lambda: setattr(Config, "scale", 2.0)


def class_attribute_by_a_computed_name():
    class Config:
        scale_1 = 1.0

    name = "scale_" + str(1)
    return lambda x: x * getattr(Config, f"{name[:-1]}1"), lambda: setattr(Config, name, 2.0)


def inherited_attribute(changed):
    class Base(nn.Module):
        scale = 1.0

    class Layer(Base):
        def forward(self, x):
            return x * self.scale

    layer = Layer()
    owner = {"base": Base, "class": Layer, "instance": layer}[changed]
    return layer, lambda: setattr(owner, "scale", 2.0)


def method():
    class Layer(nn.Module):
        def scaled(self, x):
            return x

        def forward(self, x):
            return self.scaled(x)

    return Layer(), lambda: setattr(Layer, "scaled", lambda _, x: 2 * x)


def global_of_a_module():
    config = types.ModuleType("config")
    config.scale = 1.0
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 2.0)


def global_of_a_helper_in_a_dict():
    table = {"helper": helper}
    return lambda x: table["helper"](x), lambda: globals().update(GAIN=2.0)


def slot():
    class Config:
        __slots__ = ("scale",)

    (config := Config()).scale = 1.0
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 2.0)


def set_of_flags():
    flags = {"other"}
    return lambda x: x * (2 if "double" in flags else 1), lambda: flags.add("double")


def deque():
    scales = collections.deque([1.0], maxlen=1)
    return lambda x: x * scales[0], lambda: scales.appendleft(2.0)


def object_in_a_list():
    class Config:
        def __init__(self):
            self.scale = 1.0

    configs = [Config()]
    return lambda x: x * configs[0].scale, lambda: setattr(configs[0], "scale", 2.0)


def new_attribute_of_a_namespace():
    config = types.SimpleNamespace()
    return lambda x: x * getattr(config, "scale", 1), lambda: setattr(config, "scale", 2.0)


class Aliased:
    """As Hugging Face's configurations are."""

    aliases = types.MappingProxyType({"scale": "gain"})

    def __init__(self):
        self.gain, self.step = 1.0, 0

    def __getattribute__(self, name):
        return super().__getattribute__(Aliased.aliases.get(name, name))


def alias():
    config = Aliased()
    return lambda x: x * config.scale, lambda: setattr(config, "gain", 2.0)


def closure_under_a_decorator():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 2.0

    return torch.no_grad()(lambda x: x * scale), change


def keyword_of_a_partial():
    add = functools.partial(torch.add, other=1.0)
    return add, lambda: add.keywords.update(other=2.0)


def context_variable():
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda x: x * scale.get(), lambda: scale.set(2.0)


def setting_after_what_cannot_be_followed():
    class Broken(set):
        def __len__(self):
            raise RuntimeError

    config = types.SimpleNamespace(scale=1.0)
    parts = collections.deque([(x for x in ()), sys.getrefcount, config])
    outer = collections.deque([Broken(), parts])

    def forward(x):
        torch.manual_seed(0), os.getcwd()
        return x * outer[1][2].scale

    return forward, lambda: setattr(config, "scale", 2.0)


CASES = {
    case.__name__: case
    for case in (
        *(class_attribute, class_attribute_by_a_computed_name, method, global_of_a_module),
        *(global_of_a_helper_in_a_dict, slot, set_of_flags, deque, object_in_a_list),
        *(new_attribute_of_a_namespace, closure_under_a_decorator, keyword_of_a_partial),
        *(alias, context_variable, setting_after_what_cannot_be_followed),
    )
} | {
    f"attribute_set_on_the_{owner}": functools.partial(inherited_attribute, owner)
    for owner in ("base", "class", "instance")
}


@pytest.mark.parametrize("sees_frames", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_change_is_followed(case, sees_frames, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    monkeypatch.setattr(reads, "can_see_frames", lambda: sees_frames)
    forward, change = CASES[case]()
    executor = poptorch.inferenceModel(model := Function(forward))
    assert_close(executor(X), before := model(X))
    change()
    assert not torch.equal(model(X), before)
    for _ in range(2):
        assert_close(executor(X), model(X))
    assert tremula.inspect(executor).compilations == 2


def test_an_environment_variable_is_followed(monkeypatch, log):
    executor = poptorch.inferenceModel(Function(lambda x: x * int(os.getenv("FACTOR", "1"))))
    executor(X)
    monkeypatch.setenv("FACTOR", "2")
    assert_close(executor(X), X * 2)
    assert "os.environ['FACTOR']" in log[0]


def test_a_setting_of_a_gradient_is_followed():
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -Reverse.strength

    model = Function(lambda x: poptorch.identity_loss(Reverse.apply(model.weight) * x, "sum"))
    model.weight = nn.Parameter(torch.zeros(4))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    trainer(X)
    Reverse.strength = 2.0
    trainer(X)
    assert_close(model.weight.detach(), 3 * X)


@pytest.mark.parametrize("strict", ["0", "1"])
def test_only_an_ipu_keeps_an_attribute_that_two_executors_differ_in(strict, monkeypatch):
    monkeypatch.setenv("TREMULA_STRICT", strict)

    class Layer(nn.Module):
        scale = 1.0

        def forward(self, x):
            return x * self.scale

    first, second = (poptorch.inferenceModel(Layer()) for _ in range(2))
    first(X)
    Layer.scale = 2.0
    assert_close(second(X), X * 2)
    assert_close(first(X), X if strict == "1" else X * 2)
    assert Layer.scale == 2.0


def test_logs_and_counters_cause_no_compilation(log):
    history, jobs, calls, config = [], queue.Queue(), collections.Counter(), Aliased()

    class Layer(nn.Module):
        made = 0

        def __init__(self):
            super().__init__()
            self.step, self.seen, self.scale_1 = 0, 0, 2.0

        def forward(self, x):
            history.append(len(x)), jobs.put(None), logging.getLogger("model").debug("forward")
            self.seen += 1
            calls["forward"] += 1
            return x * getattr(self, f"scale_{1}") * config.scale

    executors = [poptorch.inferenceModel(model := Layer()), poptorch.inferenceModel(model)]
    for step in range(3):
        for executor in executors:
            assert_close(executor(X), X * 2)
        model.step, model.seen, Layer.made, config.step = step, 0, step, step
        history.append(None), jobs.put(None)
    assert [tremula.inspect(x).compilations for x in executors] == [1, 1]
    assert not any("compiled again" in message for message in log)


def test_a_capture_that_fails_leaves_python_as_it_was():
    config = types.ModuleType("config")

    class Layer(nn.Module):
        def forward(self, x):
            return x * config.absent

    members, profiler = set(vars(Layer)), sys.getprofile()
    with pytest.raises(AttributeError, match="absent"):
        poptorch.inferenceModel(Layer())(X)
    assert (set(vars(Layer)), type(config)) == (members, types.ModuleType)
    assert (sys.getprofile(), gc.isenabled()) == (profiler, True)
