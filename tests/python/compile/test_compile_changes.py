"""A compiled function follows what changes in Python, and runs in PyTorch where it cannot."""

import contextvars
import copy
import functools
import json
import math
import os
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import tremula
from call_sequences import check_sequence
from twins import assert_compiles, batch, network, run_twins

FACTOR = 1
SETTINGS = types.ModuleType("settings")
VARIABLE = contextvars.ContextVar("variable")


class Base:
    factor = 1

    def scaled(self, x):
        return x * Base.factor


class Derived(Base):
    __slots__ = ("slot",)

    def __call__(self, x):
        return super().scaled(x)

    @property
    def doubled(self):
        return 2 * self.value


@functools.cache
def shared():
    return Base()


def closure():
    factor = 1

    def change(value):
        nonlocal factor
        factor = value

    return lambda x: x * factor, change


def places():
    """Each is a function, and a way to change the number that it multiplies by."""
    o, items, array, name = Derived(), {"key": [1]}, np.ones(1), "dyn" + "amic"
    weight, space, defaults = (
        nn.Parameter(torch.ones(1), False),
        types.SimpleNamespace(),
        lambda x, k=1: x * k,
    )
    layers = nn.Sequential(nn.Identity())

    def setter(owner, name):
        return functools.partial(setattr, owner, name)

    return {
        "global": (lambda x: x * FACTOR, setter(sys.modules[__name__], "FACTOR")),
        "closure": closure(),
        "module": (lambda x: x * getattr(SETTINGS, name), setter(SETTINGS, name)),
        "getattr": (lambda x: x * getattr(o, name), setter(o, name)),
        "vars": (lambda x: x * sum(vars(o).values()), setter(o, name)),
        "property": (lambda x: x * o.doubled, setter(o, "value")),
        "slot": (lambda x: x * o.slot, setter(o, "slot")),
        "class": (o, setter(Base, "factor")),
        "method": (lambda x: o.scaled(x), lambda k: setattr(o, "scaled", lambda x: x * k)),
        "item": (lambda x: x * items["key"][0], functools.partial(items["key"].__setitem__, 0)),
        "namespace": (lambda x: x * space.k, setter(space, "k")),
        "default": (defaults, lambda k: setattr(defaults, "__defaults__", (k,))),
        "array": (lambda x: x * torch.from_numpy(array) * array.sum(), array.fill),
        "tensors_attribute": (lambda x: x * getattr(weight, "scale", 1), setter(weight, "scale")),
        "data": (
            lambda x: x * weight,
            lambda k: setattr(weight, "data", torch.full((1,), float(k))),
        ),
        "cached": (lambda x: x * shared().own, setter(shared(), "own")),
        "context": (lambda x: x * VARIABLE.get(), VARIABLE.set),
        "environment": (
            lambda x: x * int(os.environ["A_FACTOR"]),
            lambda k: os.environ.update(A_FACTOR=str(k)),
        ),
        "hook": (layers, lambda k: layers[0].register_forward_hook(lambda _, __, y: y * k)),
    }


@pytest.mark.parametrize("place", places())
def test_a_change_between_calls_is_followed(place):
    def program(wrap):
        function, change = places()[place]
        function = wrap(function)
        for factor in (2, 3, 5):
            change(factor)
            for _ in range(4):
                yield function(torch.ones(2))

    assert_compiles(program, programs=3, eager_calls=6)


def test_numbers_that_keep_changing_become_data():
    def program(wrap):
        state = types.SimpleNamespace(calls=0, total=0.0, last=None)

        @wrap
        def f(x, temperature):
            state.calls += 1
            state.total += x.sum().item()
            state.last = x.softmax(0) / temperature
            return x * state.calls, round(state.total / state.calls, 2), state.calls % 7

        for k in range(1, 25):
            yield f(torch.randn(3), 1 / k), vars(state)
        json.dumps([state.calls, state.total])

    assert_compiles(program, eager_calls=8)


def test_an_update_in_every_third_call():
    def program(wrap):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x, number):
            model(x).square().mean().backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

        for number in range(30):
            step(torch.randn(6, 4), number)
            yield model

    assert_compiles(program, programs=4, eager_calls=12)


def test_replaced_tensors_and_layers_need_no_program():
    def program(wrap):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        for _ in range(6):
            yield step(batch()[0]), model, optimizer
            model[1] = nn.Tanh()
            model.load_state_dict(network().state_dict())
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    assert_compiles(program)


def test_numpy_arguments_and_a_list_that_only_grows():
    def program(wrap):
        table, sums = torch.randn(9, 2), []

        @wrap
        def f(rows, scales):
            nonlocal sums
            chosen = table[rows] * torch.from_numpy(scales) + torch.tensor(
                scales, dtype=torch.float32
            )
            sums += [chosen.sum().item()]
            sums.append(len(rows))
            return chosen, rows

        np.random.seed(0)
        for _ in range(9):
            chosen, same = f(rows := np.random.permutation(9)[:4], np.random.rand(2))
            assert same is rows
            yield chosen, sums

    assert_compiles(program, programs=2, eager_calls=4)


def test_a_branch_that_seldom_changes_is_compiled():
    def program(wrap):
        table = torch.arange(3.0)
        f = wrap(lambda rows: table[rows] if rows.max() < 3 else -table)
        for row in [1, 2, 0, 1, 7, 2, 8, 1, 9, 7]:
            yield f(torch.tensor([row]))

    assert_compiles(program, programs=2, eager_calls=5)


def refused():
    seen, numbers, own = [], iter(range(100)), np.random.default_rng(0)

    def seeded(x):
        torch.manual_seed(1)
        return x + torch.rand(4)

    return {
        "appends to the list seen": lambda x: (seen.append(x.sum().item()), list(seen)),
        r"calls print\(\)": lambda x: print(object),
        r"calls getrandbits\(\)": lambda x: x * random.getrandbits(4),
        r"calls time\(\)": lambda x: x * (time.time() > 0),
        "NumPy's random numbers": lambda x: np.random.shuffle([1, 2]),
        "bit_generator of one of NumPy's": lambda x: own.bit_generator.random_raw(),
        "numbers, a range_iterator": lambda x: x * next(numbers),
        "tensor's numpy": lambda x: x * x.numpy().max(),
        "depends on the data": lambda x: torch.linalg.lstsq(x[:, None], x[:, None])[1].sum(),
        "more than arithmetic": lambda x: f"{x.sum().item():.2f}",
        "uses a computed number": lambda x: json.dumps({"loss": round(x.sum().item(), 2)}),
        "computed number for more": lambda x: str(x),
        "branches on the data": lambda x: x * math.prod(2 if positive else 3 for positive in x > 0),
        r"calls manual_seed\(\)": seeded,
        "on meta": lambda x: x.to("meta").sum().dim(),
        "argument 1, which is different in each": lambda x, array: (
            x * float(np.median(array + 1) + array[0])
        ),
        "argument 1, which is different": lambda x, text: x * len(text),
    }


@pytest.mark.parametrize("cause", refused())
def test_what_cannot_be_compiled_runs_in_pytorch(cause, log, capsys):
    def program(wrap):
        random.seed(0), np.random.seed(0)
        function = wrap(refused()[cause])
        for k in range(24):
            other = np.arange(2) + k if cause.endswith("each") else "x" * k
            yield function(torch.randn(4), *[other] * cause.startswith("argument"))
        yield capsys.readouterr().out

    assert run_twins(program, strict=False).eager_calls > 12
    assert len(log) == 1
    with pytest.raises(RuntimeError, match=rf"{cause}.*test_compile_changes.py:\d+"):
        run_twins(program, strict=True)


def test_a_recording_leaves_nothing_behind():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    classes = [nn.Linear, torch.Tensor, nn.Parameter, type(optimizer)]

    @tremula.compile
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        raise ValueError(max(float(x.sum()), 0))

    before = [dict(vars(kind)) for kind in classes], dict(optimizer.param_groups[0]), set(globals())
    for _ in range(3):
        with pytest.raises(ValueError):
            step(batch()[0])
    assert [dict(vars(kind)) for kind in classes] == before[0]
    assert all(value is before[1][key] for key, value in optimizer.param_groups[0].items())
    assert (set(globals()), sys.getprofile()) == (before[2], None)


@pytest.mark.parametrize("seed", range(12))
def test_random_sequences_of_calls_and_changes(seed):
    check_sequence(seed)
