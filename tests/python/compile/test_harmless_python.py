"""Small things that libraries do in every step: weak references, partials, keys and frames."""

import collections
import functools
import gc
import pickle
import sys
import types
import weakref
from io import StringIO
from pickle import dumps

import pytest
import torch
from torch import nn

import tremula
from twins import assert_compiles, changed_twice, run_twins

X = torch.arange(1.0, 5)


def assert_refused(function, words):
    with pytest.raises(RuntimeError, match=words):
        compiled = tremula.compile(function, strict=True)
        for _ in range(4):
            compiled(X)


def test_a_class_from_c_may_be_tested_for_but_not_called():
    def tested(x):
        return x * 2 if isinstance(x.shape[0], (int, StringIO)) else x

    assert_compiles(lambda wrap: map(wrap(tested), [X] * 5))
    assert_refused(lambda x: x * isinstance(StringIO(), StringIO), "StringIO")
    assert_refused(lambda x: x * len(functools.reduce(lambda *_: "", [1], StringIO)), "StringIO")


@pytest.mark.parametrize("make", [weakref.ref, weakref.proxy])
def test_a_new_weak_reference_leads_to_the_object_of_its_own_call(make):
    def program(wrap):
        box = types.SimpleNamespace()

        @wrap
        def step(layer, x):
            box.layer, box.dead = make(layer), weakref.ref(nn.Identity())
            box.result = weakref.ref(y := layer(x).detach())
            return y

        for _ in range(6):
            y = step(layer := nn.Linear(4, 2), X)
            found = box.layer() if make is weakref.ref else box.layer
            yield y, found.weight is layer.weight, box.result() is y, box.dead() is None

    assert_compiles(program)


def test_a_weak_reference_with_a_callback_is_refused():
    layer = nn.Linear(4, 2)
    assert_refused(lambda x: (x + 1, weakref.ref(layer, len)), "new ReferenceType|new weakref")


def test_a_proxy_is_followed_until_its_object_is_gone():
    class Settings:
        gain = 2

        def __add__(self, other):
            raise AssertionError("no code of the object's may run")

        __radd__ = __eq__ = __add__

    settings = Settings()
    proxy = weakref.proxy(settings)
    function = tremula.compile(lambda x: x * proxy.gain, strict=True)
    for gain in (2, 2, 2, 2, 3, 3, 3):
        settings.gain = gain
        torch.testing.assert_close(function(X), X * gain)
    assert tremula.inspect(function).eager_calls < 7
    del settings
    gc.collect()
    with pytest.raises(ReferenceError):
        function(X)


def test_new_wrappers_hold_the_values_of_their_own_call():
    def program(wrap):
        box, layer = nn.Identity(), nn.Linear(4, 2)
        queue_of = lambda x: collections.deque([x], maxlen=3)  # noqa: E731

        @wrap
        def step(x):
            box.recent = queue_of(x + 1)
            box.first = box.second = functools.partial(torch.add, x * 2, alpha=x.sum().item())
            box.first.name = "sum"
            box.method, box.part, box.names = layer.forward, slice(x.argmax().item()), {"a", "b"}

        for _ in range(6):
            step(torch.randn(4))
            yield box.first(X), box.first is box.second, box.first.name, box.method(X)
            yield box.part.stop, box.names, box.recent, box.recent.maxlen

    assert_compiles(program)


def test_a_partial_of_an_argument_holds_that_argument():
    def program(wrap):
        step = wrap(lambda x: (x * 2, functools.partial(torch.add, x)))
        for _ in range(5):
            x = torch.randn(4, requires_grad=True) * 2
            yield step(x)[1].args[0] is x

    run_twins(program)


@pytest.mark.parametrize("key_of", [lambda x: pickle.dumps(x), lambda x: dumps(x)])
def test_pickled_keys_follow_what_they_are_made_of(key_of):
    options = {"power": 1, "dtype": torch.float32}
    gains = {pickle.dumps(options | {"power": k}): 10 * k for k in (2, 3, 5)}
    function = lambda x: x * gains[key_of(options)]  # noqa: E731
    program = changed_twice(function, lambda value: options.update(power=value))
    assert_compiles(program, programs=3, eager_calls=7)
    assert pickle.dumps is dumps


def test_other_objects_are_not_pickled():
    box = types.SimpleNamespace(value=1)
    assert_refused(lambda x: x * len(pickle.dumps([box])), "pickles a SimpleNamespace")


def line_of_caller():
    return sys._getframe(1).f_lineno


def test_code_may_ask_for_its_callers_line():
    assert_compiles(lambda wrap: map(wrap(lambda x: x * line_of_caller()), [X] * 5))


def test_frames_outside_the_call_and_their_variables_are_refused():
    def variables():
        return sys._getframe(1).f_locals

    assert_refused(lambda x: x * sys._getframe(1).f_lineno, "_getframe")
    assert_refused(lambda x: x * sys._getframe(x.dim()).f_lineno, "_getframe")
    assert_refused(lambda x: x * len(variables()), "frames of its callers")


@pytest.mark.parametrize("limit", [9, 2**40])  # which might be an id
def test_ids_that_key_a_calls_own_table_let_other_objects_pass(limit):
    def total(a, b):
        memo = {}
        for x in (a, b):
            if id(x) not in memo:
                memo[id(x)] = x.sum()
        return sum(memo.values()).clamp(max=limit)

    def program(wrap):
        function, kept = wrap(total), [torch.randn(4) for _ in range(12)]
        yield from map(function, kept[:6], kept[6:])
        yield function(kept[0], kept[0])

    assert_compiles(program)


@pytest.mark.parametrize("size", [2, 2000])
def test_ids_in_a_lasting_table_are_guarded(size):
    def program(wrap):
        plain, special = torch.ones(4), torch.ones(4)
        table = dict.fromkeys((id(special), *range(size)))
        function = wrap(lambda x: x * 2 if id(x) in table else x * 3)
        yield from map(function, [plain] * 5 + [special] * 5 + [plain])

    run_twins(program)


def test_ids_that_are_stored_are_those_of_each_call():
    def program(wrap):
        def index(x):
            table = {}
            table[id(x)] = x * 2
            return table

        function, kept = wrap(index), [torch.ones(4), torch.ones(4)]
        for x in [kept[0]] * 5 + [kept[1]]:
            yield list(function(x)) == [id(x)]

    run_twins(program)
