"""Backward passes through the results of compiled calls whose sizes vary."""

import functools
import gc
import math

import pytest
import torch
from test_backend import graphs_of
from test_compile_gradients import MIDDLES, VIEWS, Encoder, attempt, in_a_batch, penalty
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tremula
from tremula.torch.compile.autograd import compiled_node
from twins import batch, network, run_twins

SIZES = 9, 14, 11, 19, 13, 23, 17, 12, 21, 7, 26, 15  # none recurs, and the last four are compiled


@pytest.fixture
def rebuilt(monkeypatch):
    """It gets an item for each pass through a compiled call that PyTorch's own nodes make."""
    passes, real = [], compiled_node.Rebuilt
    monkeypatch.setattr(compiled_node, "Rebuilt", lambda *args: passes.append(1) or real(*args))
    return passes


def assert_shares_programs(program, eager_calls=8, tolerance=1e-4):
    facts = run_twins(program, tolerance=tolerance)
    assert facts.varying_sizes, facts
    assert facts.eager_calls <= eager_calls, facts
    return facts


def test_calls_of_other_sizes_come_before_one_backward_pass(rebuilt):
    def program(wrap):
        before, model = nn.Linear(4, 4), wrap(network(nn.BatchNorm1d(8), nn.Dropout(0.2)))
        optimizer = torch.optim.SGD([*before.parameters(), *model.parameters()], 0.01)
        for n in SIZES[:5]:
            optimizer.zero_grad()
            batches = batch(n), batch(n + 30), batch(3000 if n == SIZES[4] else n + 15)
            loss = sum(F.mse_loss(model(before(x)).mul_(2), y) for x, y in batches)
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
            yield loss, attempt(loss.backward), before, model

    assert_shares_programs(program)
    assert not rebuilt


def test_hooks_on_features_and_a_pass_that_stops_there(rebuilt):
    def program(wrap):
        model = wrap(Encoder())
        for n in SIZES:
            logits, features = model(x := batch(n)[0].requires_grad_())
            features.register_hook(lambda gradient: gradient * len(gradient))
            yield torch.autograd.grad(logits.sum(), [features, x], retain_graph=True)
            features.retain_grad()
            logits.square().mean().backward()
            yield features.grad, x.grad, model
            yield [y.untyped_storage().nbytes() for y in (logits, features, x.grad)]

    assert_shares_programs(program)
    assert not rebuilt


@pytest.mark.parametrize(
    "name", ["of a view", "several at once", "that was written", "of a saved operand"]
)
def test_a_write_to_a_view(name):
    def write_and_differentiate(results, written, x):
        results[written].mul_(3)
        sum(y.square().sum() for y in (*results, x)).backward()

    def program(wrap):
        layer = nn.Linear(4, 4)
        forward = wrap(lambda x: VIEWS[name](layer(x), x, layer.weight))
        for k, n in enumerate(SIZES):
            layer.zero_grad()
            leaf = batch(2 * n)[0].requires_grad_()
            results = forward(x := leaf * 1)
            outcome = attempt(functools.partial(write_and_differentiate, results, k % 2, x))
            yield outcome or [results, leaf.grad, layer]

    assert_shares_programs(program)


@pytest.mark.parametrize("name", ["dropout", "writes", "complex", "functions"])
def test_passes_with_and_without_a_program(name, rebuilt):
    def program(wrap):
        weight = torch.randn(4, 4, requires_grad=True)
        forward = wrap(lambda x: MIDDLES[name](x @ weight, weight).sin())
        for k, n in enumerate(SIZES):
            y = forward(x := batch(n)[0].requires_grad_())
            for _ in range(2):
                y.square().mean().backward(retain_graph=True)
            yield (penalty, in_a_batch)[k % 2](y, x), weight.grad, torch.rand(1)

    assert_shares_programs(program, tolerance=2e-3)
    assert len(rebuilt) == 4


def test_saved_tensors_with_merged_axes(rebuilt):
    def program(wrap):
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).double()
        forward = wrap(layer)
        for k, n in enumerate(SIZES):
            x = torch.randn(8 + 5 * k % 7, n, 8, dtype=torch.float64, requires_grad=True)
            (y := forward(x)).sin().sum().backward(retain_graph=True)
            yield y, x.grad, layer, k % 3 or in_a_batch(y, x)

    assert_shares_programs(program, tolerance=1e-8)
    assert len(rebuilt) == 1


def test_sizes_from_the_data_and_those_that_no_backward_program_serves(rebuilt):
    def program(wrap):
        model = network()
        forward = wrap(lambda x, mask: model(x[mask]) * len(x))
        for n, kept in zip((*SIZES, 8, 10, 16), (3, 8, 4, 9, 2, 14, 7, 5, 6, 4, 9, 3, 5, 1, 0)):
            x = batch(n)[0].requires_grad_()
            (y := forward(x, torch.randperm(n) < kept)).square().sum().backward()
            yield y, x.grad, model

    assert_shares_programs(program, eager_calls=9)  # an empty selection runs in PyTorch
    assert len(rebuilt) == 1


def test_a_backward_pass_after_the_function_is_gone(rebuilt):
    model = network()
    forward = tremula.compile(lambda x: model(x).square().sum(), strict=True)
    inputs = [batch(n)[0].requires_grad_() for n in SIZES]
    loss = sum(map(forward, inputs))
    assert tremula.inspect(forward).varying_sizes
    del forward
    gc.collect()
    wanted = torch.autograd.grad(sum(model(x).square().sum() for x in inputs), inputs)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), wanted)
    assert not rebuilt


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x, rows):
        context.shape, context.rows = x.shape, rows
        return x.flatten() / 2

    @staticmethod
    def backward(context, gradient):
        scale = 0.5 if context.rows < 25 else 7
        return gradient.view(gradient.shape[0] // 4, 4).view(context.shape) * scale, None


def test_functions_that_branch_on_a_size_in_their_backward_passes(rebuilt):
    def program(wrap):
        @wrap
        def forward(x):
            rows = len(x)
            return Halved.apply(x.sin(), rows), Halved.apply(x.cos(), rows)

        for n in SIZES:
            x = batch(n)[0].requires_grad_()
            yield [torch.autograd.grad(y.square().sum(), x) for y in forward(x)]

    assert_shares_programs(program, eager_calls=9)
    assert not rebuilt


# The back end. Its graphs are long enough to be worth a program.


def deep(x):
    for _ in range(30):
        x = x.sin() * 1.1
    return x


def with_arithmetic(layer, x):
    n = x.shape[0]
    y = layer(x).view(2 * n, 2)[: n // 2 + 3] * max(n, 15.0) / math.sqrt(n)
    return y + min(3, n % 5), 3 * n + 1, y.shape


GRAPHS = {
    "arithmetic": with_arithmetic,
    "checkpoint": lambda layer, x: [
        checkpoint(lambda x: layer(x).view(len(x), 2, 2).exp(), x, use_reentrant=False)
    ],
    "mask": lambda layer, x: [layer(x[x[:, 0] > x[:, 0].median()])],
}


def assert_last_graph_shares_programs(program):
    torch.compiler.reset()
    facts = graphs_of(program, tolerance=1e-3)[-1]
    assert facts.varying_sizes and not facts.pinned_sizes, facts
    assert facts.eager_calls <= 10, facts
    return facts


@pytest.mark.parametrize("name", GRAPHS)
def test_a_dynamic_graph(name, rebuilt, log):
    def program(wrap):
        layer = nn.Linear(4, 4)
        forward = wrap(lambda x: GRAPHS[name](layer, deep(x)))
        for n in SIZES:
            results = forward(batch(n)[0])
            results[0].square().sum().backward()
            yield results, layer

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_last_graph_shares_programs(program)
    assert not rebuilt and not log


def test_floats_of_a_dynamic_graph(log):
    def program(wrap):
        model = network(nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Dropout(0.2))
        forward = wrap(lambda x, gain: model(deep(x)) * gain)
        for n in SIZES:
            (y := forward(batch(n)[0], 1 / n)).square().sum().backward()
            yield y, model

    with torch._dynamo.config.patch(assume_static_by_default=False):
        assert_last_graph_shares_programs(program)
    assert not log


def test_axes_that_are_marked_as_dynamic():
    def program(wrap):
        forward = wrap(lambda x, y: deep(x @ y.T).softmax(1))
        for n in SIZES:
            x, y = (batch(n)[0] / 9).requires_grad_(), batch(5 + n * n % 11)[0]
            for tensor in (x, y):
                torch._dynamo.mark_dynamic(tensor, 0)
            yield torch.autograd.grad(forward(x, y).square().sum(), x)

    assert len(assert_last_graph_shares_programs(program).varying_sizes) == 2
