"""Backward passes through the tensors that outlive a compiled call."""

import functools
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tremula
from twins import assert_compiles, batch, network, run_twins

CALLS = 5  # the later ones use the program
SHARPNESS = 2.0


def attempt(action):
    """What it gives, or which of autograd's errors it raises."""
    try:
        return action()
    except RuntimeError as error:
        kinds = "a second time", "modified by an inplace", "is a view", "leaf Variable"
        return next((kind for kind in kinds if kind in str(error)), None) or error


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), network()

    def forward(self, x):
        features = self.body(x).tanh()
        return self.head(features + x.sin()), features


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


def test_an_argument_that_came_from_the_same_weights():
    def program(wrap):
        cell = wrap(nn.GRUCell(4, 4))
        for _ in range(CALLS):
            state = torch.zeros(6, 4, requires_grad=True) * 1
            for _ in range(3):
                state = cell(batch()[0], state)
            state.sum().backward()
            yield cell

    assert_compiles(program, programs=2)


def test_a_state_that_the_last_call_stored():
    class Counter(nn.Linear):
        def forward(self, x):
            self.state = super().forward(x + self.state).tanh()
            return self.state * 2

    def program(wrap):
        layer = Counter(4, 4)
        call = wrap(layer)
        for _ in range(CALLS):
            layer.state = layer.bias.expand(6, 4) * 1
            sum(call(batch()[0]).square().sum() for _ in range(3)).backward()
            yield layer

    assert_compiles(program, programs=3)


def test_features_that_a_forward_hook_stores():
    def program(wrap):
        model, stored = network(nn.ReLU(inplace=True)), {}
        model[0].register_forward_hook(lambda _, __, y: stored.update(features=y))
        call = wrap(model)
        for _ in range(CALLS):
            score, seen = call(batch()[0])[:, 1].sum(), []
            features = stored.pop("features")
            features.register_hook(
                lambda gradient, seen=seen: seen.append(gradient) or 3 * gradient
            )
            features.retain_grad()
            score.backward()
            yield seen, features.grad, model

    assert_compiles(program, programs=3)


def test_a_backward_pass_that_stops_at_features_and_goes_on_later():
    def program(wrap):
        model = wrap(Encoder())
        for _ in range(CALLS):
            logits, features = model(batch()[0].requires_grad_())
            (gradient,) = torch.autograd.grad(logits.square().sum(), features)
            features.backward(gradient)
            yield gradient, model

    assert_compiles(program, programs=3)


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("retains", [False, True])
def test_two_towers(shares, retains):
    def program(wrap):
        trunk, towers = nn.Linear(4, 4), nn.ModuleList([network(), network()])

        @wrap
        def forward(x):
            x = trunk(x).tanh() if shares else x
            return [tower(x).sum() for tower in towers]

        for _ in range(CALLS):
            first, second = forward(batch()[0])
            first.backward(retain_graph=retains)
            yield attempt(second.backward), attempt(second.backward), trunk, towers[0]

    assert_compiles(program, programs=4)


def test_only_what_a_pass_runs_is_freed_and_checked():
    def program(wrap):
        actor, critic = network(), network()
        forward = wrap(lambda x: actor(x).sum() + critic(x).sum())
        for _ in range(CALLS):
            loss = forward(batch()[0])
            for part in (actor, critic):
                yield torch.autograd.grad(loss, list(part.parameters()))
                with torch.no_grad():
                    part[2].weight.mul_(0.9)
            yield attempt(loss.backward)

    assert_compiles(program, programs=3)


def test_a_graph_that_saves_nothing_can_be_used_twice():
    def program(wrap):
        weight = torch.randn(4, requires_grad=True)
        forward = wrap(lambda x: (x + weight).sum())
        for _ in range(CALLS):
            loss = forward(batch()[0])
            loss.backward()
            loss.backward()
            yield weight.grad

    assert_compiles(program, programs=2)


VIEWS = {
    "of a result": lambda h, x, w: (h, h[1:3].T),
    "of a hidden base": lambda h, x, w: (h[:4], h[2:]),
    "of a view": lambda h, x, w: (flat := h.view(-1), flat[::2]),
    "alone": lambda h, x, w: (h[:, 0], h.sum()),
    "of an argument": lambda h, x, w: (x[1], h),
    "of a weight": lambda h, x, w: (w.T, h),
    "several at once": lambda h, x, w: h.chunk(2),
    "one of several": lambda h, x, w: (h.unbind()[1], h + 1),
    "of a base that was written": lambda h, x, w: (h[1], h.mul_(2)),
    "that was written": lambda h, x, w: (h[1].mul_(w[0]), h),
    "of a saved result": lambda h, x, w: (y := h.exp(), y[0]),
    "of a saved operand": lambda h, x, w: (h[0], h.sin()),
    "of a saved constant": lambda h, x, w: (row := torch.tensor([1.0, 2, 3, 4]), h * row),
    "detached": lambda h, x, w: (h.detach(), h.sin()),
    "without a gradient": lambda h, x, w: (zeros := torch.zeros(6, 4), zeros[1]),
    "of a Function": lambda h, x, w: (Reversal.apply(h, 2), h),
}


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("name", VIEWS)
def test_a_write_to_a_view(name, written):
    def write_and_differentiate(results, x, scale):
        results[written].mul_(scale)
        sum(y.square().sum() for y in (*results, x)).backward()

    def program(wrap):
        layer, scale = nn.Linear(4, 4), torch.tensor(3.0, requires_grad=True)
        forward = wrap(lambda x: VIEWS[name](layer(x), x, layer.weight))
        for _ in range(CALLS):
            layer.zero_grad()
            leaf, scale.grad = batch()[0].requires_grad_(), None
            results = forward(x := leaf * 1)
            outcome = attempt(functools.partial(write_and_differentiate, results, x, scale))
            yield outcome or [results, leaf.grad, scale.grad, layer]

    assert_compiles(program, programs=4)


def test_leaves_that_the_call_makes():
    def program(wrap):
        model = network()

        @wrap
        def forward(x, y):
            x, unseen = x.clone().requires_grad_(), torch.ones(3, requires_grad=True)
            return x, model(x + y.requires_grad_()) * unseen, unseen.exp()

        for _ in range(CALLS):
            x, result, other = forward(batch()[0], y := batch()[0])
            (result.sum() + other.sum()).backward()
            yield x.grad, x.is_leaf, y.grad, model

    assert_compiles(program, programs=5)


def test_a_residual_that_holds_a_derivative():
    def program(wrap):
        model = network(nn.SiLU())

        @wrap
        def residual(x):
            u = model(x.requires_grad_())
            return torch.autograd.grad(u.sum(), x, create_graph=True)[0][:, :3] - u

        for _ in range(CALLS):
            residual(x := batch()[0]).square().sum().backward()
            yield x.grad, model

    assert_compiles(program, programs=2)


def test_a_step_that_also_returns_live_graphs():
    def program(wrap):
        maker, judge, probe = nn.Linear(4, 4), network(), nn.Linear(3, 1)

        @wrap
        def step(x):
            judge.zero_grad()
            made = maker(x).tanh()
            scores = judge(made.detach())
            (loss := scores.square().mean()).backward()
            return made, loss / 2, probe(scores).sum()

        for _ in range(CALLS):
            made, loss, probed = step(batch()[0])
            made.sum().backward()
            yield torch.autograd.grad(probed, probe.weight, retain_graph=True), maker, judge
            yield attempt(loss.backward), attempt(probed.backward)

    assert_compiles(program, programs=5, eager_calls=3)


def test_a_step_that_keeps_its_graph_and_updates_the_weights():
    def program(wrap):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := model(x).sum()).backward(retain_graph=True)
            optimizer.step()
            return loss

        for _ in range(CALLS):
            loss = step(batch()[0])
        yield model[0].weight, attempt(loss.backward)

    assert_compiles(program, programs=3, eager_calls=3)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.gain = gain
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient.neg() * context.gain, None


def bump(x):
    return 1 / (1 + SHARPNESS * torch.abs(x)) ** 2


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        result, context.sign = x.sigmoid(), x.sign()
        context.save_for_backward(x, result)
        return result, x.argmax()

    @staticmethod
    def backward(context, gradient, _):
        x, result = context.saved_tensors
        return gradient * bump(x) * result * context.sign


def overwritten(h, w):
    h = h.clone()
    row = h[0]
    h[1:3] *= w[0]
    return h.mul_(w[1]).relu_() + row


def partly_constant(h, w):
    with torch.no_grad():
        scale = h.abs().mean()
    return h * h.detach() / scale * torch.tensor([1.0, 2, 3, 4]).add_(scale)


MIDDLES = {
    "silu": lambda h, w: F.silu(h),
    "group norm": lambda h, w: F.group_norm(h, 1, w[0], w[1]),
    "layer norm": lambda h, w: F.layer_norm(h, (4,), w[0]),
    "dropout": lambda h, w: F.dropout(h, 0.3) * torch.randn_like(h),
    "writes": overwritten,
    "constants": partly_constant,
    "indices": lambda h, w: h[h.argsort(0)[:, 0]] * w.max(0).values,
    "pieces": lambda h, w: torch.cat([a * b for a, b in zip(h.split(2, 1), w[0].chunk(2))], 1),
    "complex": lambda h, w: (torch.complex(h, h) * torch.complex(w[0], w[1]).conj()).real,
    "conjugate": lambda h, w: (torch.complex(h, h) * torch.complex(h, -h).detach().conj()).imag,
    "functions": lambda h, w: Reversal.apply(Spike.apply(h)[0], 0.5) * w[0],
}


def penalty(y, x):
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def in_a_batch(y, x):
    return torch.autograd.grad(y, x, torch.randn(2, *y.shape), is_grads_batched=True)


def under_vmap(y, x):
    return torch.vmap(lambda seed: torch.autograd.grad(y, x, seed))(torch.randn(2, *y.shape))


@pytest.mark.parametrize("differentiate", [penalty, in_a_batch, under_vmap])
@pytest.mark.parametrize("name", MIDDLES)
def test_a_pass_that_no_program_serves(name, differentiate):
    def program(wrap):
        model, weight = network(nn.BatchNorm1d(8)), torch.randn(4, 4, requires_grad=True)
        forward = wrap(lambda x: model(MIDDLES[name](x @ weight, weight)))
        for _ in range(4):
            y = forward(x := batch()[0].requires_grad_())
            yield differentiate(y, x), weight.grad, model, torch.rand(1)

    assert_compiles(program, programs=2, tolerance=2e-3)


def test_a_second_derivative_reaches_the_features():
    def program(wrap):
        model = wrap(Encoder())
        for _ in range(4):
            logits, features = model(x := batch()[0].requires_grad_())
            features.retain_grad()
            with torch.no_grad():
                model.body.bias.add_(1)  # no node saves it
            yield penalty(logits, x), features.grad, model

    assert_compiles(program, programs=3)


def test_a_second_derivative_through_a_loop():
    def program(wrap):
        layer = nn.GRU(4, 4)
        forward = wrap(lambda x: layer(x[:, None])[0])
        for _ in range(4):
            yield penalty(forward(x := batch()[0].requires_grad_()), x), layer

    assert_compiles(program, programs=2)


def test_a_second_derivative_under_autocast():
    def program(wrap):
        model = wrap(nn.Sequential(nn.Conv1d(6, 2, 3), nn.GELU(), nn.Linear(2, 2)))
        for _ in range(4):
            with torch.autocast("cpu"):
                y = model(x := batch()[0].requires_grad_())
            yield penalty(y.float(), x), model

    assert_compiles(program, programs=2, tolerance=2e-2)


def test_a_second_derivative_through_the_back_ends_checkpoint(log):
    model = network(nn.SiLU())

    def forward(x):
        return checkpoint(lambda x: model(x * (x > -1)).exp(), x.sin(), use_reentrant=False)

    compiled = torch.compile(forward, backend="tremula")
    for _ in range(4):
        x, found = batch()[0].requires_grad_(), []
        for call in (forward, compiled):
            model.zero_grad()
            found.append((penalty(call(x), x), model[0].weight.grad))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert log == []


def test_a_second_derivative_has_the_large_mask_of_its_call():
    forward = tremula.compile(lambda x: F.dropout(x, 0.5) ** 2, strict=True)
    for _ in range(4):
        y = forward(x := torch.ones(10_000, requires_grad=True))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], 2 * y)


@pytest.mark.parametrize(("period", "warnings"), [(1, 1), (4, 0)])
def test_only_a_habit_of_second_derivatives_ends_compiling(log, period, warnings):
    def program(wrap):
        model = wrap(network())
        for number in range(1, 17):
            y = model(x := batch()[0].requires_grad_())
            yield y.sum().backward() if number % period else penalty(y, x), model

    run_twins(program, strict=False, tolerance=1e-3)
    assert ["differentiated twice" in line for line in log] == [True] * warnings


@pytest.mark.parametrize(
    "around",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: FlopCounterMode(display=False)],
)
def test_a_backward_pass_in_other_surroundings(around):
    def program(wrap):
        model = wrap(network())
        for _ in range(4):
            loss = model(batch()[0]).sum()
            with around() as entered:
                yield torch.autograd.grad(loss, list(model.parameters()))
            yield entered and getattr(entered, "get_total_flops", int)()

    assert_compiles(program, programs=2)


def test_a_backward_pass_inside_another_compiled_function():
    def program(wrap):
        model, finish = wrap(network()), wrap(lambda y: y.square().sum().backward())
        for _ in range(CALLS):
            yield finish(model(batch()[0])), model

    run_twins(program, strict=False)


def test_odd_gradients_and_weights_that_get_other_memory():
    def program(wrap):
        model = wrap(network())
        for seed in [torch.ones(()).expand(6, 3), torch.randn(3, 6).T] * 3:
            y = model(batch()[0])
            model[0].bias.data = model[0].bias.data + 1
            y.backward(seed)
            yield model

    assert_compiles(program, programs=2)


def test_a_function_keeps_the_number_of_its_own_call():
    def program(wrap):
        model = network()
        forward = wrap(lambda x, gain: Reversal.apply(model(x), gain))
        for k in range(1, 9):
            x = batch()[0].requires_grad_()
            y = forward(x, 0.1 * k) * forward(x, 0.3 / k)
            yield penalty(y, x) if k == 8 else y.sum().backward(), model

    assert_compiles(program, programs=3, eager_calls=5)


def test_a_function_reads_a_global_when_its_backward_runs(monkeypatch):
    def program(wrap):
        forward = wrap(lambda x: Spike.apply(x)[0])
        for k in range(CALLS):
            monkeypatch.setitem(globals(), "SHARPNESS", 2.0)
            y = forward(x := batch()[0].requires_grad_())
            monkeypatch.setitem(globals(), "SHARPNESS", 2.0 + k)
            yield torch.autograd.grad(y.sum(), x)

    assert_compiles(program, programs=2)


class Decaying(torch.autograd.Function):
    """Its second output adds a gradient, even where it gets none."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2, x * 3

    @staticmethod
    def backward(context, first, second):
        return first + (second + context.saved_tensors[0])


def test_a_function_whose_output_gets_no_gradient():
    def program(wrap):
        forward = wrap(lambda x: Decaying.apply(x))
        for _ in range(CALLS):
            first, _ = forward(x := batch()[0].requires_grad_())
            yield torch.autograd.grad(first.sum(), x)

    assert_compiles(program)


def test_an_empty_argument_gets_a_gradient():
    def program(wrap):
        model = wrap(network())
        for _ in range(CALLS):
            model(x := batch(0)[0].requires_grad_()).sum().backward()
            yield x.grad, model

    assert_compiles(program, programs=2)


def logging_function(h, seen):
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            seen.append(gradient.norm())
            return gradient

    return Logged.apply(h)


class Reporting(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seen):
        context.seen = seen
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.seen.append(gradient.norm())
        return gradient, None


def hooked(h, seen):
    h.register_hook(seen.append)
    return h * 2


def hooked_leaf(h, seen):
    leaf = torch.ones(3, requires_grad=True)
    leaf.register_hook(seen.append)
    return h * leaf


def recomputing(reentrant):
    def middle(h, seen):
        return checkpoint(lambda h: seen.append(1) or h.sin(), h, use_reentrant=reentrant)

    return middle


@pytest.mark.parametrize(
    "middle",
    [logging_function, Reporting.apply, hooked, hooked_leaf, recomputing(False), recomputing(True)],
)
def test_python_in_a_backward_pass_runs_then_and_only_then(middle):
    def program(wrap):
        model, seen = network(), []
        forward = wrap(lambda x: middle(model(x), seen))
        for _ in range(CALLS):
            y = forward(batch()[0])
            yield len(seen)
            y.sum().backward()
            yield seen, model

    run_twins(program, strict=False)


def test_a_backward_pass_frees_what_was_saved():
    model = tremula.compile(network(), strict=True)
    gc.disable()
    try:
        for _ in range(CALLS):
            y = model(x := batch()[0])
            y.sum().backward()
            argument, result = (
                weakref.ref(x.untyped_storage()),
                weakref.ref(y.grad_fn.metadata.setdefault("mark", nn.Identity())),
            )
            del x
        assert argument() is None
        del y
        assert result() is None
    finally:
        gc.enable()


_RANDOM_OPERATORS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a @ b / 3,
    lambda a, b: a.tanh(),
    lambda a, b: a.T,
    lambda a, b: a[:1].expand(3, 3),
    lambda a, b: a.detach() * b,
    lambda a, b: (a + 1).mul_(b),
    lambda a, b: a.sort().values,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    def program(wrap):
        rng, weights = random.Random(seed), [torch.randn(3, 3, requires_grad=True) for _ in "ab"]
        steps = [
            (rng.choice(_RANDOM_OPERATORS), rng.randrange(n), rng.randrange(n))
            for n in range(3, 12)
        ]
        shown = rng.sample(range(3, 12), 4)

        @wrap
        def forward(x):
            values = [x, *weights]
            for operator, a, b in steps:
                values.append(operator(values[a], values[b]))
            return [values[k] for k in shown]

        for _ in range(CALLS):
            results = forward(x := torch.randn(3, 3, requires_grad=True))
            live = [y for y in results if y.requires_grad]
            for _ in range(3):
                loss = sum(y.sin().sum() for y in rng.sample(live, rng.randint(1, 2)))
                wanted = rng.sample([x, *weights, *live], 3)
                options = rng.choice([{}, {"retain_graph": True}, {"create_graph": True}])
                yield (found := attempt_gradients(loss, wanted, **options))
                if "create_graph" in options and not isinstance(found, str):
                    total = loss + sum(y.square().sum() for y in found if y is not None)
                    yield attempt_gradients(total, [x, *weights, *live], retain_graph=True)

    assert run_twins(program, strict=False, tolerance=1e-3).compilations


def attempt_gradients(loss, wanted, **options):
    return attempt(lambda: torch.autograd.grad(loss, wanted, allow_unused=True, **options))


def test_weights_get_new_data_between_the_two_passes():
    def program(wrap):
        layer, gain = nn.Linear(4, 3), nn.Parameter(torch.randn(3))
        forward = wrap(lambda x: layer(x) * gain)
        for _ in range(5):
            result = forward(x := torch.randn(2, 4, requires_grad=True))
            layer.weight.data, gain.data = layer.weight.data + 1, gain.data + 1
            yield torch.autograd.grad(result.sum(), x)

    assert_compiles(program, programs=2)
