"""Numbers and arrays that are data follow Python's rules, and no stand-in outlives its call."""

import collections
import decimal
import heapq
import io
import json
import math
import pickle
import queue
import sqlite3
import statistics
import struct

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tremula
from twins import assert_compiles, run_twins

X = torch.arange(1.0, 5)
NAN, INF = math.nan, math.inf


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except tremula.Error:
        raise
    except Exception as error:
        return type(error).__name__


def calls(function, values):
    return lambda wrap: (outcome(compiled, x) for compiled in [wrap(function)] for x in values)


def items(function, values, dtype=None):
    return calls(lambda x: function(x.item()), [torch.tensor(x, dtype=dtype) for x in values])


def guarded(function, fallback=-1.0):
    def handled(n):
        try:
            return function(n)
        except (ArithmeticError, ValueError):
            return fallback

    return handled


BYTES = torch.tensor([3, 200], dtype=torch.uint8)
HALVES = torch.tensor([1.0, 2000.0], dtype=torch.float16)


def clamp_gradient(n):
    x = torch.tensor([0.0, 1.0, 2.0, 3.0, NAN], requires_grad=True)
    return torch.autograd.grad(x.clamp(0, n).sum(), x)


# Each function gets four ordinary values, and then some odd ones.
CASES = {
    "min of an int": (lambda n: X.add(X, alpha=min(1, 1 / n)), [0.1, 0.2, 0.3, 0.4, 4.0, 0.5, 8.0]),
    "min's type": (lambda n: (min(1, n), max(n, 0) + 1), [2.0, 3.0, 4.0, 5.0, 0.5, -1.0]),
    "min with ints": (lambda n: BYTES * min(1, n), [2.0, 3.0, 4.0, 5.0, 0.5]),
    "max of a NaN": (lambda n: (X * max(1.0, n), X * max(n, 1.0)), [2.0, 3.0, 4.0, 5.0, NAN]),
    "max of several": (lambda n: X * max([1.0, n, -n]), [2.0, 3.0, 4.0, 5.0, -7.0, 0.0]),
    "negative power": (lambda n: X * 2**n, [3, 2, 1, 0, -1, -2]),
    "large power": (lambda n: X * (10**n % 7), [1, 2, 3, 4, 30]),
    "large product": (lambda n: X * (n * n * n), [1, 2, 3, 4, 2**40]),
    "fractional power": (lambda n: n**0.5, [1.0, 2.0, 3.0, 4.0, -1.0]),
    "power of a tensor": (lambda n: n**X + X**n, [1.0, 2.0, 3.0, 4.0, 0.5]),
    "division": (guarded(lambda n: X * (1 / n)), [1, 2, 3, 4, 0, 5]),
    "division at first": (guarded(lambda n: 1 / n), [0, 1, 2, 3, 4, 0]),
    "unhandled division": (lambda n: 7 // n + 7 % n, [1, 2, -3, 4, 0]),
    "overflow": (guarded(lambda n: math.exp(n), INF), [1.0, 2.0, 3.0, 4.0, 800.0]),
    "domain": (guarded(lambda n: X * math.log(n)), [1.0, 2.0, 3.0, 4.0, 0.0, -1.0]),
    "int of a NaN": (guarded(lambda n: int(n) + round(n)), [1.5, 2.5, -3.5, 4.0, NAN, INF]),
    "bytes divided": (lambda n: BYTES / n, [200, 210, 220, 230, 256, 300]),
    "bytes multiplied": (lambda n: BYTES * n, [1, 2, 3, 4, 300]),
    "bytes filled": (lambda n: BYTES.masked_fill(BYTES > 3, n), [1, 2, 3, 4, 300]),
    "halves scaled": (lambda n: X[:2].add(HALVES, alpha=n), [1.0, 2.0, 3.0, 4.0, 90.0]),
    "halves multiplied": (lambda n: HALVES / 1000 * n / n, [1.0, 2.0, 3.0, 4.0, 7e4]),
    "halves filled": (lambda n: torch.full_like(HALVES, n), [1.0, 2.0, 3.0, 4.0, 1e6]),
    "clamp's gradient": (clamp_gradient, [0.5, 1.5, 2.5, 0.7, 1.0, 2.0, -1.0]),
    "where": (lambda n: torch.where(X > 2, n, 0), [1.0, 2.0, 3.0, 4.0, -INF]),
    "type": (lambda n: [x for x in (n, X) if type(x) is float], [1.0, 2.0, 3.0, 4.0, 5.0]),
    "in a tensor": (lambda n: torch.tensor([n, 1]), [1.0, 2.0, 3.0, 4.0, 5.0]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_number_from_a_tensor(name):
    function, values = CASES[name]
    facts = run_twins(items(function, values, None if type(values[0]) is int else torch.float64))
    assert facts.eager_calls < len(values) - 1


@pytest.mark.parametrize("name", CASES)
def test_a_number_that_keeps_changing(name):
    function, values = CASES[name]
    values = values[:4] + values
    assert run_twins(calls(function, values)).eager_calls < len(values) - 1


def test_a_failed_division_leaves_the_weights():
    def program(wrap):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (model(x) * (1 / (x > 0).sum().item())).backward()
            optimizer.step()

        for x in [X] * 4 + [-X, X]:
            yield outcome(step, x), model

    assert_compiles(program, programs=2, eager_calls=5)


def test_a_handled_index_error():
    def look_up(rows):
        try:
            return X[rows]
        except IndexError:
            return X.new_zeros(1)

    facts = run_twins(calls(look_up, torch.tensor([[9], [0], [1], [2], [3], [9], [1]])))
    assert facts.eager_calls == 4


def test_numpys_floats_stay_numpys():
    def function(weight):
        return X * weight.item() + X * (weight / 2), weight + 1

    assert_compiles(calls(function, np.linspace(0.1, 1, 8)))
    run_twins(calls(lambda weight: X * weight.clip(0, 3), np.arange(6.0)), strict=False)


def test_a_running_mean_is_computed_once_for_each_step():
    def mean_of(rows):
        mean = 0.0
        for count, row in enumerate(rows, 1):
            mean += (row.sum().item() - mean) / count
        return mean, rows * mean

    assert_compiles(calls(mean_of, torch.randn(4, 60, 2)))


def saved(value):
    torch.save({"value": value}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["value"]


def through_a_database(value):
    return sqlite3.connect(":memory:").execute("select ?", [value]).fetchone()


def through_a_queue(value):
    (waiting := queue.SimpleQueue()).put(value)
    return waiting.get()


USES = {
    "statistics": lambda n: statistics.mean([n, 1]),
    "torch.save": saved,
    "pickle": lambda n: pickle.loads(pickle.dumps(n)),
    "json": lambda n: json.dumps({"value": n}),
    "Counter": lambda n: json.dumps(collections.Counter([n, n])),
    "sqlite": through_a_database,
    "queue": through_a_queue,
    "struct": lambda n: struct.pack("d", n),
    "Decimal": lambda n: str(decimal.Decimal(n)),
    "deque": lambda n: list(collections.deque(range(9), int(n))),
    "heapq": lambda n: heapq.nsmallest(1, [n, 3]),
    "NumPy": lambda n: (np.float32(2) * n, np.where(True, n, np.float32(1)).dtype),
    "format": lambda n: "%.1f %s" % (n, n),  # noqa: UP031
    "sizes": lambda n: torch.split(torch.arange(9), [int(n), 9 - int(n)]),
    "FloatTensor": lambda n: torch.FloatTensor([n]),
}


@pytest.mark.parametrize("values", [[1, 1, 1, 1, 2], [1.5, 1.5, 1.5, 1.5, 2.5]])
@pytest.mark.parametrize("name", USES)
def test_other_code_gets_a_real_number(name, values):
    def program(wrap):
        function = wrap(lambda x: USES[name](x.item()))
        return (function(torch.tensor(value)) for value in values)

    run_twins(program, strict=False)


def test_a_number_that_escapes_is_real_afterwards():
    @tremula.compile
    def function(x):
        raise ValueError(x.sum().item(), x.long().sum().item() + 1)

    with pytest.raises(ValueError) as caught:
        function(X)
    assert json.dumps(caught.value.args) == "[10.0, 11]"


@pytest.mark.parametrize(
    "use",
    [
        torch.FloatTensor,
        torch.Tensor,
        torch.as_tensor,
        lambda array: X * array,
        lambda array: torch.from_numpy(np.stack([array, array]) * 2),
        lambda array: torch.tensor([array.sum(), *array]),
        lambda array: type(array) is np.ndarray and bytes(array),
    ],
)
def test_an_array_that_keeps_changing(use):
    arrays = np.random.default_rng(0).random((8, 4), np.float32)
    run_twins(lambda wrap: map(wrap(lambda array: use(array)), arrays), strict=False)


def test_a_checkpoint_that_is_run_again_after_the_call():
    def program(wrap):
        weight = torch.ones(4, requires_grad=True)
        forward = wrap(lambda n: checkpoint(lambda w: w.sin() * n, weight, use_reentrant=False))
        for n in range(5):
            yield torch.autograd.grad(forward(n / 2).sum(), weight)

    run_twins(program, strict=False)


@pytest.mark.parametrize("reads_rate", [False, True])
def test_a_helper_that_needs_real_numbers_leaves_the_others_data(reads_rate):
    def order(value):
        return json.dumps(heapq.nsmallest(1, collections.deque([value, 2])))

    def program(wrap):
        optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(4))])

        @wrap
        def step(x):
            optimizer.zero_grad()
            text = order(optimizer.param_groups[0]["lr"] if reads_rate else 1)
            (loss := (weight * x).sum()).backward()
            optimizer.step()
            return text, loss.item()

        for k in range(1, 6):
            optimizer.param_groups[0].update(lr=0.1 / k, betas=(0.1 * k, 0.9))
            yield step(X), weight

    assert run_twins(program, strict=False).eager_calls == (5 if reads_rate else 3)


@pytest.mark.parametrize("number", [300, -56])
def test_bytes_are_compared_with_a_wrapped_number(number):
    assert_compiles(calls(lambda x: (x < number, x == number), [BYTES, BYTES + 41] * 2))


def test_a_changing_factor_allows_a_second_backward_pass():
    def program(wrap):
        add, x = wrap(lambda x, n: x.add(x, alpha=n)), torch.ones(2, requires_grad=True)
        for n in range(5):
            total = add(x, n / 2).sum()
            yield [torch.autograd.grad(total, x) for _ in range(2)]

    run_twins(program, strict=False)


def test_an_array_that_is_kept_is_the_users_own():
    last = collections.deque([None])
    function = tremula.compile(lambda array: last.__setitem__(0, array))
    for k in range(4):
        function(array := np.full(2, k))
        assert last[0] is array
