"""A function that cannot be compiled whole has its runs of statements compiled."""

import bdb
import inspect
import math
import os
import pickle
import sys
import tempfile
import time
import traceback

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tremula
from tremula.source.sites import sites_of
from tremula.torch.compile.parts import splitter
from tremula.torch.compile.parts.loops import LoopFinder
from tremula.torch.compile.parts.plan import Plan, give_sites
from twins import batch, network, run_twins


@pytest.fixture(autouse=True)
def unlimited_budget():
    """In place of the usual fixture, under which a whole loop would be recorded."""


def training():
    model = network()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def descend(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def in_parts(program, least_calls):
    facts = run_twins(program, strict=False)
    assert max((part.calls for part in facts.parts), default=0) >= least_calls, facts
    return facts


def test_a_loop_that_slices_its_batches_and_resets_its_sum():
    def program(wrap):
        model, optimizer = training()
        inputs, targets = (torch.cat(x) for x in zip(*(batch() for _ in range(200))))
        size = len(inputs) // 200

        @wrap
        def train():
            total, sums = 0.0, []
            for start in range(0, len(inputs), size):
                x, y = inputs[start : start + size], targets[start : start + size]
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
                total += loss.item()
                if start % (20 * size) == 0:
                    sums.append(total)
                    total = 0
            return sums

        yield train(), model.state_dict()

    facts = in_parts(program, 150)
    assert len(facts.parts) == 1 and not facts.varying_sizes


def test_the_loop_of_a_function_that_is_called_once(log):
    def program(wrap):
        model, optimizer = training()

        @wrap
        def train(batches):
            total = 0
            for index, (x, y) in enumerate(batches):
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                if index % 10 == 9:
                    continue
                loss.backward()
                optimizer.step()
                total += loss.item()
                if index == 55:
                    break
            else:
                total = None
            return total, index, loss.detach()

        yield train([batch() for _ in range(60)]), model, optimizer

    assert in_parts(program, 20).eager_calls == 0
    assert log == []


def test_a_loop_in_a_callee_of_a_function_that_is_called_once():
    def program(wrap):
        model, optimizer = training()

        def step(x, y):
            return descend(model, optimizer, x, y)

        def fit():
            return [step(*batch()) for _ in range(50)]

        yield wrap(lambda: fit())(), model

    in_parts(program, 20)


def test_the_statements_around_an_obstacle(log):
    def program(wrap):
        model, optimizer = training()

        @wrap
        def step(x, y):
            first = descend(model, optimizer, x, y)
            is_late = time.time() < 0
            if is_late:
                unbound = 1
            second = descend(model, optimizer, x + first, y)
            return second, unbound if is_late else None

        for _ in range(20):
            yield step(*batch()), model

    facts = in_parts(program, 8)
    assert len(facts.parts) == 2
    assert facts.eager_calls < 12
    assert len(log) == 1


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.__scale = network(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), 2

    def forward(self, x):
        time.time()
        return (self.net(x) * self.__scale).sin().cos()


class Derived(Base):
    def forward(self, x):
        h = x.sin().cos().tanh().exp().sqrt().log1p().neg().abs()
        time.time()
        scale = [1 + k for k in range(len(x))][-1]
        return super().forward(h.sin().cos().tanh().exp().sqrt().log1p().neg().abs()) * scale


def test_methods_keep_super_and_private_names():
    def program(wrap):
        model = wrap(Derived())
        for _ in range(30):
            (y := model(batch()[0])).sum().backward()
            yield y, model

    assert len(in_parts(program, 8).parts) >= 2


def test_closures_share_their_cells_with_a_part():
    def program(wrap):
        (model, optimizer), total = training(), 0.0

        @wrap
        def step(x, y):
            nonlocal total
            loss = None

            def report():
                return loss, total, time.time() > 0

            loss = descend(model, optimizer, x, y)
            total += loss
            return report()

        for _ in range(24):
            yield step(*batch()), total

    in_parts(program, 8)


def test_a_generator_goes_on_between_its_parts():
    def program(wrap):
        model, optimizer = training()

        def losses():
            for _ in range(8):
                loss = descend(model, optimizer, *batch())
                time.time()
                yield loss

        total = wrap(lambda: sum(losses()))
        for _ in range(10):
            yield total(), model

    in_parts(program, 8)


@pytest.mark.parametrize("bad_call", range(17, 23))  # plain, probed, recorded, tried and compiled
def test_an_exception_has_the_plain_lines_and_locals(bad_call):
    def program(wrap):
        model, optimizer = training()

        @wrap
        def train(rows):
            try:
                for row in rows:
                    x, y = batch()
                    stage = "indexing"
                    x = x[row]
                    stage = "learning"
                    F.mse_loss(model(x), y[:1]).backward()
                    optimizer.step()
            except IndexError as error:
                entries = traceback.extract_tb(error.__traceback__)
                return stage, y, [(x.name, x.lineno) for x in entries]

        yield train([torch.tensor([99 * (k == bad_call - 1)]) for k in range(30)]), model

    run_twins(program, strict=False)


def test_a_debugger_sees_each_line():
    model, optimizer = training()

    @tremula.compile
    def train():
        for _ in range(30):
            F.mse_loss(model(torch.ones(6, 4)), torch.ones(6, 3)).backward()
            optimizer.step()

    class Lines(bdb.Bdb):
        def user_line(self, frame):
            lines.extend([frame.f_lineno] * (frame.f_code.co_name == "train"))

    train()
    before, lines = tremula.inspect(train).parts[0].calls, []
    Lines().runcall(train)
    assert sys.gettrace() is None
    assert lines.count(max(lines)) == 30
    assert tremula.inspect(train).parts[0].calls == before


def test_lbfgs_has_its_closure_compiled():
    def program(wrap):
        model, (x, y) = network().double(), map(torch.Tensor.double, batch())
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=40, history_size=2)

        @wrap
        def step():
            def closure():
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                loss.backward()
                return loss

            return optimizer.step(closure).item()

        yield step(), step(), model

    in_parts(program, 20)


def test_an_edited_file_is_not_split(tmp_path):
    text = "def f(x):\n    time.time()\n    return x" + ".sin()" * 10 + "\n"
    (path := tmp_path / "edited.py").write_text(text.replace("sin", "cos"))
    exec(compile(text, str(path), "exec"), names := {"time": time})
    f, x = tremula.compile(names["f"]), torch.ones(3)
    assert all(torch.equal(f(x), names["f"](x)) for _ in range(12))
    assert tremula.inspect(f).parts == []


def timed_step(model, optimizer, x, y):
    time.time()
    return descend(model, optimizer, x, y)


def test_a_split_function_is_plain_when_called_by_itself():
    f, arguments = tremula.compile(timed_step), (*training(), *batch())
    for _ in range(12):
        f(*arguments)
    (part,) = tremula.inspect(f).parts
    timed_step(*arguments)
    assert tremula.inspect(f).parts[0].calls == part.calls
    assert pickle.loads(pickle.dumps(f))(*arguments) > 0


def test_a_folder_lasts_as_long_as_its_variable():
    model, optimizer = training()

    @tremula.compile
    def step(x, y):
        descend(model, optimizer, x, y)
        folder = tempfile.TemporaryDirectory()
        path = folder.name
        import gc

        return gc and os.path.exists(path)

    assert all(step(*batch()) for _ in range(16))
    assert tremula.inspect(step).parts


def waves(x: torch.Tensor, is_odd: bool) -> torch.Tensor:
    for _ in range(3):
        x = x.sin().cos().tanh()
        if is_odd:
            print()
    return x


def test_other_compilers_take_a_function_that_has_sites():
    x, source = torch.ones(3), inspect.getsource(waves)
    wanted, (sites,) = waves(x, False), give_sites([waves.__code__]).values()
    sites.on.update(range(sites.body.count))
    assert inspect.getsource(waves) == source
    whole = torch.compile(waves, backend="eager", fullgraph=True)
    for function in whole, torch.jit.script(waves):
        assert torch.equal(function(x, False), wanted)
    broken = tremula.compile(torch.compile(waves, backend="eager"))
    assert all(torch.equal(broken(x, True), wanted) for _ in range(8))


def test_explain_lists_every_obstacle():
    model, optimizer = training()
    numbers = iter(range(100))

    def noisy(x):
        return (model(x) + time.time() * 0).sin().cos().tanh().exp().sqrt()

    @tremula.compile
    def step(x, y):
        descend(model, optimizer, x, y)
        scale = next(numbers)
        with torch.no_grad():
            target = noisy(x.sin().cos().tanh().exp())
        return descend(model, optimizer, x, target) * scale

    for _ in range(30):
        step(*batch())
    found = tremula.explain(step)
    clock, iterator = (
        next(x for x in found.obstacles if word in x.cause) for word in ("time()", "range_iterator")
    )
    assert [call.rpartition(" in ")[2] for call in clock.calls] == ["step", "noisy"]
    assert iterator.kind == "an object whose state cannot be guarded"
    assert all(x.way_out and 0 < x.share < 1 for x in found.obstacles)
    assert len(found.parts) == 2
    assert clock.calls[-1] in str(found)


def test_a_program_outlives_the_splitting_of_its_callee():
    def callee(x):
        if x.dim() == 1:
            time.time()
        return x.sin().cos().tanh().exp().sqrt().log1p().neg().abs().sum()

    whole, split = tremula.compile(lambda x: callee(x)), tremula.compile(callee)
    for function, x in (whole, torch.ones(2, 2)), (split, torch.ones(2)):
        for _ in range(12):
            function(x)
    before = tremula.inspect(whole).eager_calls
    whole(torch.ones(2, 2))
    assert tremula.inspect(split).parts
    assert tremula.inspect(whole).eager_calls == before


@pytest.mark.parametrize("use", ["retain", "retain and read", "read", "hook", "tag", "read a tag"])
@pytest.mark.parametrize("follows_an_obstacle", [False, True])
def test_a_tensor_from_an_earlier_graph_is_the_callers_own(use, follows_an_obstacle):
    """Each local that a part takes over in the middle of a forward pass is such a tensor."""

    def program(wrap):
        weight = torch.ones(3, requires_grad=True)

        @wrap
        def f(h):
            if follows_an_obstacle:
                time.time()
            if use == "hook":
                h.register_hook(lambda grad: grad * 3)
            if use == "tag":
                h.tag = 5
            if "retain" in use:
                h.retain_grad()
            if use == "retain and read":
                h.sum().backward(retain_graph=True)
            return (
                getattr(h, "tag", 0) if use == "read a tag" else h.grad if "read" in use else None
            )

        for k in range(12):
            h = weight * k
            if use == "read" and k % 8 < 2:
                h.retain_grad()
                h.square().sum().backward(retain_graph=True)
            if use == "read a tag" and k % 8 < 2:
                h.tag = k + 1
            yield f(h)
            h.sum().backward()
            yield h.grad if h.retains_grad else None, weight.grad, vars(h)

    run_twins(program, strict=False)


def test_a_callee_that_makes_two_steps_in_each_call():
    def program(wrap):
        first, second = training(), training()

        def step(x, y):
            return descend(*first, x, y), descend(*second, x, y)

        yield wrap(lambda: [step(*batch()) for _ in range(40)])(), first, second

    in_parts(program, 20)


@pytest.mark.parametrize("through", ["a lambda", "its own step"])
def test_the_closure_of_lbfgs_behind_code_that_can_have_no_parts(through):
    def program(wrap):
        model, (x, y) = network().double(), (x.double() for x in batch())
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.2, max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x).sin(), y)
            loss.backward()
            return loss

        step = wrap((lambda f: optimizer.step(f)) if through == "a lambda" else optimizer.step)
        for _ in range(16):
            yield step(closure).item(), model

    facts = in_parts(program, 12)
    assert [part.function for part in facts.parts] == ["closure"]
    assert facts.eager_calls <= 10


def test_a_loop_takes_from_an_iterator_and_appends_to_a_dict_of_lists():
    def program(wrap):
        model, optimizer = training()

        @wrap
        def train(batches, history, model, optimizer):
            for _ in range(60):
                x, y = next(batches)
                loss = F.mse_loss(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                history["loss"].append(loss.item())
            return history

        yield train((batch() for _ in range(60)), {"loss": []}, model, optimizer), model

    (part,) = in_parts(program, 20).parts
    first, last = map(int, part.lines.rpartition(":")[2].split("-"))
    assert last - first == 4


def test_the_end_of_an_epoch_does_not_make_the_loop_over_epochs_a_step():
    finder, plan = LoopFinder(), Plan()

    def epoch():
        for _ in range(4):  # so the steps that are compared lie in two epochs
            finder.note_step(plan)

    def run():
        for _ in range(5):
            epoch()

    run()
    assert {part.body.code.co_name for part in plan.parts.values()} == {"epoch"}


def test_a_run_that_leaves_many_results_has_its_busiest_callee_compiled():
    def program(wrap):
        model, optimizer = training()

        def features(x):
            hidden = model(x)
            for _ in range(6):
                hidden = hidden.sin() * 0.9 + 0.1
            return hidden

        @wrap
        def terms(x):
            time.time()
            hidden = features(x)
            return [hidden * k for k in range(8)]

        for _ in range(20):
            optimizer.zero_grad()
            (sum(terms(batch()[0])) / 28).square().mean().backward()
            optimizer.step()
        yield model.state_dict()

    assert [part.function for part in in_parts(program, 5).parts] == ["features"]


def test_the_site_of_a_retired_part_goes_off_unless_another_function_needs_it(monkeypatch):
    monkeypatch.setattr(splitter, "_LEAST_TIMED", math.inf)  # so that no clock decides

    def step(x):
        y = x.sin().cos().tanh().exp().sqrt().log1p().neg().abs().sin()
        time.time()
        return y

    first, x = tremula.compile(step), torch.ones(2)
    wanted = step(x)
    for _ in range(1100):
        first(x)
    sites = sites_of(step.__code__)
    assert [number in sites.on for number in range(3)] == [True, False, True]
    (other := Plan()).add(sites, sites.body.statements[1:])
    for _ in range(4):
        torch.testing.assert_close(first(x), wanted)
    assert 1 in sites.on and other.parts


def test_a_fused_update_by_itself_is_not_recorded_at_once():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @tremula.compile
    def step(x, y):
        optimizer.zero_grad()
        F.mse_loss(model(x).sin().cos(), y).backward()
        time.time()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    for calls, parts in (40, 1), (1000, 2):
        for _ in range(calls):
            step(*batch())
        assert len(tremula.inspect(step).parts) == parts
