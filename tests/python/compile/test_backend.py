"""`torch.compile(backend="tremula")`."""

import copy
import enum
import functools
import pickle

import pytest
import torch
from torch import nn
from torch._higher_order_ops import wrap as wrappers
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import tremula
from tremula.torch.compile.backend import backend
from twins import assert_same, batch, frozen, network


@pytest.fixture(autouse=True)
def _without_earlier_graphs():
    torch.compiler.reset()


def graphs_of(program, tolerance=1e-4):
    """Compares `program(wrap)` with its plain twin, and gives the facts of each graph."""
    graphs, seen = [], []

    def keeping(graph, inputs):
        graphs.append(backend(graph, inputs))
        return graphs[-1]

    for wrap in (lambda function: function, functools.partial(torch.compile, backend=keeping)):
        torch.manual_seed(0)
        seen.append([frozen(x) for x in program(wrap)])
    assert_same(seen[1], seen[0], tolerance)
    return [tremula.inspect(graph) for graph in graphs]


def training(forward, make_model=network, calls=6):
    """A program in which only `forward(model, x)` is wrapped."""

    def program(wrap):
        model, call = make_model(), wrap(forward)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(calls):
            optimizer.zero_grad()
            result = call(model, batch()[0])
            result.square().mean().backward()
            optimizer.step()
            yield result, model

    return program


def test_the_back_end_with_graph_breaks_and_changing_sizes(log):
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            hidden = self.first(x)
            branch = self.norm(hidden).tanh()
            torch._dynamo.graph_break()
            return self.first(hidden * branch).view(len(x), 2, 2).sum(1)

    def program(wrap):
        model = Broken()
        call = wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for samples in [4] * 4 + [6, 7] * 4:
            optimizer.zero_grad()
            call(batch(samples)[0]).square().mean().backward()
            optimizer.step()
            yield model
        with torch.no_grad():
            for _ in range(4):
                yield call.eval()(batch()[0])

    graphs = graphs_of(program)
    assert len(graphs) == 6
    assert all(graph.compilations for graph in graphs)
    assert log == []


def test_accelerate_can_name_the_back_end():
    from accelerate.utils import DynamoBackend, TorchDynamoPlugin

    assert TorchDynamoPlugin(backend="tremula").to_kwargs()["backend"] == "tremula"
    assert "TREMULA" not in DynamoBackend.list()


def test_accelerates_name_is_copied_where_enums_go_by_their_names(monkeypatch):
    from accelerate.utils import DynamoBackend

    # Python 3.11.2 has this, and no methods for copying.
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda x, _: (getattr, (type(x), x.name)))
    for method in ("__copy__", "__deepcopy__"):
        monkeypatch.delattr(enum.Enum, method, raising=False)
    ours = DynamoBackend("TREMULA")
    assert copy.deepcopy(ours) is ours
    assert pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_whole_training_step(kind, log):
    def program(wrap):
        model = network()
        optimizer = kind(model.parameters(), 0.01)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(Scaled.apply(checkpoint(model, x, use_reentrant=False), 2)[0], y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        for _ in range(7):
            yield step(*batch()), model

    assert graphs_of(program)[0].compilations
    assert log == []


class Scaled(torch.autograd.Function):
    """Its backward pass is not the derivative, and uses each way of keeping a value."""

    @staticmethod
    def forward(context, x, factor):
        result, place = (x * factor).tanh(), x.argmax()
        context.save_for_backward(x, result)
        context.factor, context.sign = factor, x.sign()
        context.mark_non_differentiable(place)
        return result, place

    @staticmethod
    def backward(context, gradient, _):
        x, result = context.saved_tensors
        return gradient * (x * result + context.sign) / context.factor, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return -gradient


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 3


def checkpointed(function, *args, **kwargs):
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() * 2


def under_modes(model, x):
    with torch.no_grad():
        target = model(x + 1)
    with torch.autocast("cpu", enabled=False):
        return model(x) - target


WRAPPED = {
    "function": lambda model, x: Scaled.apply(model(x), 3)[0],
    "function twice": lambda model, x: Scaled.apply(Scaled.apply(model(x), 2)[0], 3)[0],
    "identity": lambda model, x: Reversed.apply(model(x)),
    "in place": lambda model, x: DoubledInPlace.apply(model(x)),
    "checkpoint": checkpointed,
    "reentrant": lambda model, x: checkpoint(model[1:], model[0](x), use_reentrant=True),
    "keywords": lambda model, x: checkpointed(lambda x, shift: model(x + shift), x, shift=x * 2),
    "nested": lambda model, x: checkpointed(lambda x: Reversed.apply(checkpointed(model, x)), x),
    "region": lambda model, x: region(region(model(x))),
    "wrap": lambda model, x: wrappers.wrap(model, x),
    "modes": under_modes,
}


@pytest.mark.parametrize("name", WRAPPED)
def test_an_operator_that_only_wraps_is_compiled(name, log):
    (graph,) = graphs_of(training(WRAPPED[name]))
    assert (graph.eager_calls, graph.fallback_ops, log) == (2, [], [])


def test_hints_are_dropped(log):
    def program(wrap):
        call = wrap(lambda x: hints_wrapper(lambda x: x.sin() + 1, (x,), {}, hints={"a": 1}))
        return [call(torch.randn(3)) for _ in range(4)]

    assert graphs_of(program)[0].eager_calls == 2


def test_the_wrappers_for_modes_in_an_exported_graph():
    class Mixed(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                scale = x.sum()
            with torch.autocast("cpu"):
                product = x @ x
            return x * scale, product

    x = torch.eye(3).mul(2).requires_grad_()
    graph = torch.export.export(Mixed(), (x,)).graph_module
    assert "wrap_with_autocast" in graph.code
    assert "wrap_with_set_grad_enabled" in graph.code
    compiled = backend(graph, [x])
    for _ in range(4):
        got, wanted = compiled(x), Mixed()(x)
        assert_same(frozen(got), frozen(wanted))
        assert_same(*(torch.autograd.grad(y[0].sum(), x)[0] for y in (got, wanted)))
    assert tremula.inspect(compiled).eager_calls == 2


def selective(model, x):
    policy = functools.partial(create_selective_checkpoint_contexts, saves_all)
    return checkpointed(model, x, context_fn=policy)


def saves_all(*_, **__):
    return CheckpointPolicy.MUST_SAVE


@pytest.mark.parametrize(
    ("forward", "middle"),
    [
        (checkpointed, nn.Dropout),
        (checkpointed, lambda: nn.BatchNorm1d(8)),
        (selective, nn.Identity),
    ],
)
def test_a_checkpoint_repeats_its_work_as_in_eager(forward, middle):
    def program(wrap):
        model, call = network(middle()), wrap(forward)
        for _ in range(5):
            model.zero_grad()
            x = batch()[0]
            result = call(model, x)
            result.sum().backward()
            if isinstance(model[1], nn.Dropout):  # a program draws other numbers than eager
                hidden = model[3].weight.grad[0]
                yield torch.allclose(model[3].weight @ hidden + 6 * model[3].bias, result.sum(0))
            else:
                yield result, model

    assert graphs_of(program)


def test_a_checkpoint_may_count_its_calls():
    def program(wrap):
        count, layer = torch.zeros(()), nn.Linear(4, 4)

        def counted(x):
            count.add_(1)
            return layer(x).tanh()

        call = wrap(lambda x: checkpointed(counted, checkpointed(counted, x)))
        for _ in range(5):
            call(batch()[0]).sum().backward()
            yield count, layer

    assert graphs_of(program)


def test_a_checkpoint_keeps_no_activations():
    model, x, sizes = network(), batch()[0], []
    call = torch.compile(checkpointed, backend="tremula")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape), lambda x: x):
        call(model, x)
    assert (6, 4) in sizes
    assert (6, 8) not in sizes


def test_a_function_is_differentiated_twice():
    def program(wrap):
        call = wrap(lambda x: Scaled.apply(x, 2)[0])
        for twice in [False] * 4 + [True] * 2:
            x = torch.randn(3, requires_grad=True)
            (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=twice)
            yield torch.autograd.grad(slope.sum(), x) if twice else slope

    assert graphs_of(program)


def test_a_function_notices_a_change_to_what_it_saved():
    call = torch.compile(lambda x: Scaled.apply(x, 2)[0], backend="tremula")
    for _ in range(5):
        x = torch.randn(3, requires_grad=True) * 2
        result = call(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            result.sum().backward()


def test_a_function_under_a_transform():
    def program(wrap):
        call = wrap(torch.func.grad(lambda x: Reversed.apply(x.sin()).sum()))
        return [call(torch.randn(3)) for _ in range(4)]

    assert graphs_of(program)


def counting(x):
    start = torch.tensor(0), x
    return torch.while_loop(lambda k, x: k < 3, lambda k, x: (k + 1, x.sin()), start)[1]


def attending(x):
    heads = x.repeat(1, 1, 1, 4)
    return flex_attention(heads, heads, heads, score_mod=lambda score, b, h, q, k: score + q - k)


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (branching, "cond"),
        (lambda x: wrappers.wrap(branching, x), "cond"),
        (counting, "while_loop"),
        (attending, "flex_attention"),
    ],
)
def test_a_graph_with_another_operator_runs_in_pytorch(function, name, log):
    def program(wrap):
        call = wrap(lambda x: function(x) + 1)
        return [call(batch()[0]) for _ in range(5)]

    (graph,) = graphs_of(program)
    assert (graph.compilations, graph.eager_calls) == (0, 5)
    (warning,) = log
    assert name in warning
    assert __file__ in warning


def test_cond_is_trained():
    assert graphs_of(training(lambda model, x: branching(Reversed.apply(model(x)))))


def test_an_assignment_to_data():
    def forward(model, x):
        model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3) * 0.9
        return model(x)

    assert graphs_of(training(forward))


def test_an_assignment_to_data_leaves_the_old_memory_alone():
    def replace(weight, x):
        weight.data = x + weight.data
        return weight * 2

    def program(wrap):
        weight, call = torch.ones(3), wrap(replace)
        for _ in range(6):
            old = weight.detach()
            yield call(weight, torch.randn(3)), weight, old

    assert graphs_of(program)


def test_a_parameter_is_transposed_in_place():
    def forward(layer, x):
        with torch.no_grad():
            layer.weight.t_()
        return layer(x)

    assert graphs_of(training(forward, lambda: nn.Linear(4, 4)))


def test_a_float_that_changes_is_data(log):
    def program(wrap):
        call = wrap(lambda x, rate: x * (1 - rate) + rate)
        return [call(torch.randn(3), 0.9**k) for k in range(20)]

    assert graphs_of(program)[-1].eager_calls <= 3
    assert log == []


@pytest.mark.parametrize("make", [lambda x: x, lambda x: [[x], [2.0]]])
def test_a_tensor_is_made_of_an_item(make, log):
    def program(wrap):
        call = wrap(lambda x: torch.tensor(make(x.item())))
        return [call(torch.randn(1)) for _ in range(6)]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert graphs_of(program)[0].compilations
    assert log == []


def test_an_error_points_at_the_users_line():
    def look_up(table, places):
        table = table * 2
        return table[places] + 1

    call = torch.compile(look_up, backend="tremula")
    for _ in range(4):
        call(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError) as caught:
        call(torch.ones(3), torch.tensor([7]))
    lines = [f"{entry.path}:{entry.lineno + 1}" for entry in caught.traceback]
    assert f"{__file__}:{look_up.__code__.co_firstlineno + 2}" in f"{caught.value} {lines}"
