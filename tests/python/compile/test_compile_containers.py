"""Large and growing containers are guarded only as far as they are read."""

import collections
import dataclasses
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import tremula
from twins import assert_compiles, changed_twice

X = torch.arange(1.0, 5)


def large():
    rows = [[float(k)] * 100 for k in range(3000)]
    return {
        "list": rows,
        "tuple": tuple(rows),
        "dict": dict(enumerate(rows)),
        "deque": collections.deque(rows),
    }


@pytest.mark.parametrize("kind", large())
def test_a_large_container_is_guarded_as_far_as_it_is_read(kind):
    data = {"rows": large()[kind], "array": np.zeros(10**7)}
    function = tremula.compile(lambda x: x * data["rows"][7][0] + len(data["rows"]), strict=True)
    function(X)
    tracemalloc.start()
    try:
        for gain in (7, 7, 7, 2):
            data["rows"][7][0] = float(gain)
            data["rows"][8][0] += 1
            torch.testing.assert_close(function(X), X * gain + 3000)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert tremula.inspect(function).eager_calls == 3
    assert len(function._cases[0].guard.sources) < 500


@pytest.mark.parametrize(
    "read",
    [
        torch.tensor,
        lambda values: torch.Tensor(values),
        lambda values: torch.from_numpy(np.array(values)),
        lambda values: sum([0.0] + values),  # noqa: RUF005
        lambda values: max(*values),
        lambda values: torch.utils._pytree.tree_leaves(values)[5],
        lambda values: type(values) is list and values[:9][5],
    ],
)
def test_a_large_list_that_is_read_whole(read):
    def program(wrap):
        values = [0.0] * 1200
        change = lambda gain: values.__setitem__(5, float(gain))  # noqa: E731
        yield from changed_twice(lambda x: (x + 1, read(values) * 2), change)(wrap)

    assert_compiles(program, programs=3, eager_calls=6)


def test_too_many_values_are_refused(log):
    rows = large()["list"]
    function = tremula.compile(lambda x: x + sum(map(sum, rows)))
    for _ in range(3):
        torch.testing.assert_close(function(X), X + sum(map(sum, rows)))
    assert "over 200,000 Python values" in log[0]


def test_lists_that_only_grow():
    @dataclasses.dataclass
    class Meter:
        window: collections.deque

    def program(wrap):
        history, meter = {"loss": []}, Meter(collections.deque(maxlen=3))

        @wrap
        def step(x):
            history["loss"].append(x.sum().item())
            meter.window.extend(x[:2].tolist())

        for _ in range(8):
            yield step(torch.randn(4)), history, list(meter.window)

    assert_compiles(program)


def test_a_list_that_is_filled_and_cleared():
    def program(wrap):
        layer, features = nn.Linear(4, 2), []
        layer.register_forward_hook(lambda *call: features.append(call[2].detach()))
        function = wrap(lambda x: layer(x).detach() + features[0])
        for _ in range(5):
            yield function(torch.randn(4)), features
            features.clear()

    assert_compiles(program)
