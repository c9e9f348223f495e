"""NumPy before a program and after it: inputs, draws, results and means."""

import threading
import types

import numpy as np
import pytest
import torch
from numpy.random import randint
from torch import nn

import tremula
from tremula.torch.effects import samplers
from twins import assert_compiles, run_twins

X = torch.arange(1.0, 5)


def arrays(count=7, shape=(3, 4)):
    return np.random.default_rng(0).normal(size=(count, *shape))


def on_each(function, inputs):
    return lambda wrap: map(wrap(function), inputs)


def assert_refused(function, words, inputs=(X,) * 4):
    run_twins(on_each(function, inputs), strict=False)
    with pytest.raises(RuntimeError, match=words):
        run_twins(on_each(function, inputs))


PREPARATIONS = {
    "cast": lambda x: x.astype("float32"),
    "axis": lambda x: x[None],
    "scaled": lambda x: (x - x.mean(0)) / (x.std() + 1e-3),
    "stacked": lambda x: np.stack([x, np.ones((3, 4)) - x.T.reshape(3, 4)]),
    "converted": lambda x: np.array(np.asarray(x), dtype=np.float32),
    "chosen": lambda x: np.where(x > 0, np.sqrt(abs(x)), x[0, 0])[x[:, 0].argsort()],
    "split": lambda x: np.split(x, 2, axis=1)[1] * float(x.astype("float32").max()),
}


@pytest.mark.parametrize("name", PREPARATIONS)
def test_an_input_is_prepared_anew_in_each_call(name):
    function = lambda x: torch.as_tensor(PREPARATIONS[name](x)) * 2  # noqa: E731
    assert_compiles(on_each(function, arrays()))


def test_a_write_through_a_view_reaches_the_users_array():
    def program(wrap):
        function = wrap(lambda x: torch.from_numpy(x[1:].T).add_(1).sum())
        for x in arrays():
            yield function(x), x

    assert_compiles(program)


def test_an_unchanging_input_may_be_kept_as_a_tensor_and_then_changed():
    def program(wrap):
        points, cache = np.ones(4, np.float32), {}
        function = wrap(lambda: cache.update(x=torch.as_tensor(points)) or cache["x"].sum())
        for k in range(8):
            points[0] = k > 5
            yield function(), cache["x"].data_ptr() == points.ctypes.data

    assert_compiles(program, eager_calls=4)


def test_shapes_branches_and_errors_that_follow_from_an_array_are_those_of_each_call():
    def function(x):
        try:
            scale = x[0, int(x[1, 1] * 3)]
        except IndexError:
            scale = 7.0
        return torch.tensor(x[x > 0]).sum() * scale * (2 if x[0, 0] > 0 else 3)

    run_twins(on_each(function, [*arrays(1)] * 4 + [*arrays(24)]), strict=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: np.add(x, 1, out=x),
        lambda x: np.cumsum(x, 0, None, x),
        lambda x: x[0].__iadd__(1),
        lambda x: x.T.sort(),
    ],
)
def test_numpy_may_not_change_an_array(change):
    def program(wrap):
        function = wrap(lambda x: (change(x), torch.tensor(x))[1])
        for x in arrays():
            yield function(x), x

    assert run_twins(program, strict=False).eager_calls == 7


def test_numpy_does_not_read_what_the_program_has_written():
    def program(wrap):
        weight, other = torch.zeros(2000), np.zeros(2000, np.float32)

        @wrap
        def step(array):
            weight.add_(1)
            return torch.tensor(array[:2] * 2)

        for array in [other] * 5 + [weight.numpy()] * 5:
            yield step(array)

    assert run_twins(program, strict=False).compilations == 1


def test_a_schedule_may_use_numpy():
    function = lambda k: X * np.exp(-k / 10) * np.clip(k / 4, 0, 2) * np.cos(np.pi * k)  # noqa: E731
    assert_compiles(on_each(function, range(12)), eager_calls=4)


DRAWS = {
    "module": lambda _: np.random.randint(100, size=5),
    "imported": lambda _: randint(0, 100, 5),
    "normal": lambda _: (np.random.randn(5) > 0) * 3,  # one of each pair is left over
    "generator": lambda box: box.own.integers(box.filled, size=5),
    "legacy": lambda box: box.legacy.permutation(100)[:5],
    "two": lambda box: box.own.choice(50, 5, replace=False) + box.legacy.randint(50),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_numpys_own_whichever_way_a_call_runs(name):
    def program(wrap):
        np.random.seed(0)
        box, data = nn.Identity(), arrays(100, (4,))
        box.own, box.legacy = np.random.default_rng(1), np.random.RandomState(2)

        @wrap
        def step(place):
            rows = torch.tensor(data[DRAWS[name](box)]) * np.random.beta(2, 2)
            return rows[place], torch.rand(())

        for k in range(16):
            box.filled, data[k] = 60 + k, k
            if k == 9:
                np.random.seed(5)
            try:
                yield step(torch.tensor([9 if k == 11 else 1]))  # which fails a check
            except IndexError:
                yield "out of range"
            yield np.random.rand(), box.own.random(), box.legacy.randn()
        yield type(box.own), np.random.randint is randint

    assert_compiles(program, programs=2, eager_calls=7)


def test_draws_that_decide_a_branch():
    def program(wrap):
        own = np.random.default_rng(0)
        function = wrap(lambda: X * 2 if own.random() < 0.5 else X + own.normal())
        yield from (function() for _ in range(30))

    assert_compiles(program, programs=2, eager_calls=5)


def test_another_threads_draw_is_not_repeated(monkeypatch):
    own, drawn = np.random.default_rng(0), []
    function = tremula.compile(lambda: torch.tensor(own.random(1)), strict=True)
    drawn += [function().item() for _ in range(4)]
    commit = samplers.Draws.commit

    def after_another_thread(draws):
        thread = threading.Thread(target=lambda: drawn.append(own.random()))
        thread.start(), thread.join()
        return commit(draws)

    monkeypatch.setattr(samplers.Draws, "commit", after_another_thread)
    result = function().item()
    assert [*drawn, result] == list(np.random.default_rng(0).random(6))


@pytest.mark.parametrize(
    "use",
    [
        lambda own: own.shuffle(np.arange(3)),
        lambda own: own.bit_generator.random_raw(),
        lambda own: own.random(out=np.zeros(2)),
        lambda own: own.random(2, float, np.zeros(2)),
        lambda own: own.choice(4, p=(X / 10).double().numpy().round(1)),
        lambda own: [*own.random(2)],
        lambda own: np.random.seed(own.integers(9)),
    ],
)
def test_other_uses_of_a_generator_run_in_pytorch(use):
    def program(wrap):
        own = np.random.default_rng(0)
        function = wrap(lambda: (use(own), X * own.random())[1])
        yield from (function() for _ in range(6))

    assert run_twins(program, strict=False).eager_calls == 6


RESULTS = {
    "array": lambda y: y.numpy(),
    "forced": lambda y: (y.clone().requires_grad_() * 2).numpy(force=True),
    "action": lambda y: np.clip(y.numpy().reshape(2, 2), -1, 1).squeeze()[0],
    "scalars": lambda y: (y.numpy().mean(), y.numpy().argmax(), float(y.numpy().std()) / 2),
    "list": lambda y: (y.numpy() > 0).astype(int).tolist(),
    "item": lambda y: y * 2 if float(y.abs().sum().numpy()) > 0 else y.sum().numpy().item(),
    "back": lambda y: torch.from_numpy(y.numpy()) + 1,
    "numbers": lambda y: np.array([y[0].item(), np.std(y.tolist())]),
    "mean": lambda y: np.mean(y.tolist()) if np.exp(np.sum(y.tolist())) > 0 else None,
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_may_leave_through_numpy(name):
    def program(wrap):
        function = wrap(lambda x: RESULTS[name](x * 2))
        results = [function(torch.randn(4)) for _ in range(6)]
        yield [
            [np.asarray(x) for x in result] if name == "scalars" else result for result in results
        ]
        yield [list(map(type, x)) if name == "scalars" else type(x) for x in results]

    assert_compiles(program)


def test_a_total_of_numpys_scalars_and_the_end_of_a_history():
    def program(wrap):
        box, history = nn.Identity(), []
        box.total = 0.0

        @wrap
        def step(x):
            box.total += x.sum().numpy()
            history.append(x.numpy().max())
            return history[-1]

        yield from ((step(torch.randn(4)), box.total, history) for _ in range(9))

    assert_compiles(program, eager_calls=4)


def test_an_array_shares_its_tensors_memory():
    def program(wrap):
        state = torch.zeros(4)
        function = wrap(lambda x: (state.numpy(), (y := x * 2), y.numpy(), state.add_(1))[:3])
        for _ in range(6):
            old, tensor, array = function(X)
            tensor += 1
            yield old, array

    assert_compiles(program)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * x.numpy().max(), "needs the answer"),
        (lambda x: 1 if x.numpy().sum() > 0 else 2, "needs the answer"),
        (lambda x: x.numpy()[x.numpy() > 2], "needs the answer"),
        (lambda x: 1 / float(x.numpy().sum()), "needs the answer"),
        (lambda x: int(x.numpy().sum()), "needs the answer"),
        (lambda x: (x + 0).numpy().fill(1), "needs the answer"),
        (lambda x: torch.tensor(x.numpy() * 2), "needs the answer"),
        (lambda x: ((y := x + 1).numpy().copy(), y.zero_()), "later writes"),
        (lambda x: np.median([x.sum().item(), 1]), "test_numpy_edges.py"),
    ],
)
def test_what_numpy_cannot_do_after_the_program(function, words):
    assert_refused(function, words)


def test_numpy_raises_where_it_is_told_to():
    state = types.SimpleNamespace(total=torch.zeros(()))

    @tremula.compile
    def function(x):
        logarithm = np.log(x.numpy())
        state.total += torch.ones(64).sin().sum()
        return logarithm

    for _ in range(5):
        function(X)
    before = state.total.item()
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        function(-X)
    assert state.total.item() == before and tremula.inspect(function).compilations == 1


def test_numpys_functions_are_its_own_afterwards():
    box, mean = nn.Identity(), np.mean
    function = tremula.compile(lambda x: (setattr(box, "reduce", np.mean), x * 2), strict=True)
    for _ in range(4):
        function(X)
        assert box.reduce is mean is np.mean
