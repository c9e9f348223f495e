"""Backward passes through the tensors that outlive a compiled call."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from twins import assert_compiles, batch, network, run_twins


def test_gradients_of_a_compiled_module():
    def program(wrap):
        before, model = nn.Linear(4, 4), wrap(network(nn.BatchNorm1d(8), nn.Dropout(0.2)))
        model[0].weight.register_hook(lambda gradient: 2 * gradient)
        optimizer = torch.optim.SGD([*before.parameters(), *model.parameters()], 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            # Both calls are in flight at once.
            loss = sum(F.mse_loss(model(before(x)).mul_(2), y) for x, y in (batch(), batch()))
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
            yield loss, before, model

    assert_compiles(program, programs=2)


def test_results_that_get_no_gradient_and_arguments_that_depend_on_each_other():
    def program(wrap):
        heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
        f = wrap(lambda a, b: (heads[0](a * b), (0 * heads[1](b)).sqrt()))
        for _ in range(5):
            x = batch()[0].requires_grad_()
            a = x.sin()
            f(a, a.exp())[0].sum().backward()
            yield x.grad, heads

    assert_compiles(program, programs=2)


def test_an_argument_that_came_from_the_same_weights(log):
    def program(wrap):
        cell = wrap(nn.RNNCell(4, 4))
        for _ in range(4):
            state = None
            for _ in range(3):
                state = cell(batch()[0], state)
            state.sum().backward()
            yield cell

    run_twins(program, strict=False)
    assert len(log) <= 1


@pytest.mark.parametrize("first", [0, 4])
def test_a_second_derivative_through_a_compiled_call(log, first):
    def program(wrap):
        model = wrap(network(nn.BatchNorm1d(8), nn.Dropout(0.2)))
        for number in range(7):
            x = batch()[0].requires_grad_()
            loss = model(x).square().sum()
            if number >= first:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
            yield model

    run_twins(program, strict=False, tolerance=1e-3)
    assert len(log) == 1
    assert "differentiated twice" in log[0]
