"""Scripted functions and modules inside a compiled function."""

import pytest
import torch
from torch import Tensor, nn

from twins import assert_compiles, batch, network, run_twins

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def test_a_scripted_module_trains_and_follows_its_mode_and_its_weights():
    def program(wrap):
        model = torch.jit.script(network(nn.BatchNorm1d(8), nn.Dropout(0.2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.item()

        for k in range(14):
            model.train(k < 8)
            if k == 6:
                getattr(model, "1").running_mean = torch.ones(8)
            yield step(*batch()), dict(model.state_dict())

    assert_compiles(program, programs=2, eager_calls=5)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.powers = 2.0, [1, 2]

    def forward(self, x: Tensor, shift: float = 0.0):
        for power in self.powers:
            x = x + x.pow(power)
        return x * self.gain + shift if x.sum() > 0 else x


def test_attributes_arguments_and_branches_are_those_of_each_call():
    def program(wrap):
        module = torch.jit.script(Scaled())
        function = wrap(lambda x, shift: module(x, shift=shift))
        for k in range(24):
            module.gain, module.powers = 2.0 + (k > 5), [1, 2 + (k > 10)]
            yield function(torch.ones(4) * (-0.5 if k == 15 else 1), float(k > 18))

    assert run_twins(program, strict=False).eager_calls < 20


def by_size(x: Tensor):
    return x.sum(0) * 2 if x.size(0) < 20 else x.sum(0)


def by_size_in_numpy(x):
    return x.sum(0) * (2 if len(x.numpy()) < 20 else 1)


@pytest.mark.parametrize("is_scripted", [True, False])
def test_sizes_that_are_read_outside_python_are_pinned(is_scripted):
    def program(wrap):
        inner = torch.jit.script(by_size) if is_scripted else by_size_in_numpy
        function = wrap(lambda x: inner(x.sin()))
        yield from (function(torch.randn(size, 3)) for size in (*range(3, 30), *[7] * 4))

    run_twins(program, strict=False)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        return x * self.calls


def listing(x: Tensor):
    values: list[float] = x.tolist()
    return x * values[0]


def filling(x: Tensor):
    return x * torch.tensor([2.0])


@pytest.mark.parametrize(
    ("source", "words"),
    [(Counting(), "prim::SetAttr"), (listing, "prim::tolist"), (filling, "aten::tensor")],
)
def test_what_the_interpreter_does_by_itself_is_an_obstacle(source, words):
    def program(wrap):
        scripted = torch.jit.script(source)
        return map(wrap(lambda x: scripted(x)), torch.randn(6, 4))

    run_twins(program, strict=False)
    with pytest.raises(RuntimeError, match=words):
        run_twins(program)
