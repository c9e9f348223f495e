"""What a compiled function spends stays within a share of its eager work, plus a start."""

import itertools
import sys
import types

import pytest
import torch
from torch import nn

import tremula
from tremula.torch.compile import meter
from tremula.torch.compile.budget import Budget
from tremula.torch.compile.case import Case
from twins import batch, network, run_twins


@pytest.fixture(autouse=True)
def unlimited_budget(monkeypatch):
    """In place of the usual fixture: here only the first program is had for nothing."""
    monkeypatch.setattr(Budget, "START", 0)


@pytest.fixture
def counts(monkeypatch):
    counts = {"record": 0, "match": 0}

    def counting(name, method):
        def counted(*args):
            counts[name] += name == "match" or args[4] is not None  # a glance has no funds
            return method(*args)

        return counted

    for name in counts:
        monkeypatch.setattr(Case, name, counting(name, getattr(Case, name)))
    return counts


def training_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def test_a_debt_is_repaid_by_a_share_of_the_work_and_by_savings():
    budget = Budget()
    budget.spend(10)
    budget.earn(eager=4 / Budget.SHARE)
    assert budget.balance == pytest.approx(-6)
    assert not budget.covers()
    budget.earn(eager=0, saved=7)
    assert budget.covers()
    assert not budget.covers(2)
    unlimited = Budget(is_unlimited=True)
    unlimited.spend(1e30)
    assert unlimited.covers(1e30)


def test_a_write_to_a_few_rows_earns_no_more_for_a_larger_table():
    def eager_estimate(rows):
        table = torch.zeros(rows, 4)
        f = tremula.compile(lambda k, x: table.index_add_(0, k, x)[0, 0].item(), strict=True)
        f(torch.arange(2), torch.ones(2, 4))
        return f._cases[0].work.eager

    assert eager_estimate(10) == eager_estimate(100_000)


def test_a_step_is_recorded_once_and_compiled_on_credit(counts, log):
    def program(wrap):
        step = wrap(training_step(model := network()))
        for _ in range(6):
            yield step(*batch()), model

    facts = run_twins(program, strict=False)
    assert (counts["record"], facts.compilations, facts.eager_calls, log) == (1, 1, 3, [])


@pytest.mark.parametrize(("operators", "eager_calls"), [(8, 2), (100, 3)])
def test_only_a_short_first_call_is_recorded(operators, eager_calls, log):
    function = tremula.compile(lambda x: sum(x * k for k in range(operators // 2)))
    for _ in range(5):
        function(torch.ones(2))
    assert (tremula.inspect(function).eager_calls, log) == (eager_calls, [])


def test_a_counter_is_found_on_credit():
    f = tremula.compile(lambda x, number: x * number)
    assert [f(torch.ones(()), k) for k in range(12)] == list(range(12))
    assert tremula.inspect(f).eager_calls == 3


def test_the_first_programs_savings_pay_for_the_second():
    step = tremula.compile(training_step(network()))
    for compilations in (1, 2):
        for _ in range(4):
            step(*batch(6)), step(*batch(5))
        assert tremula.inspect(step).compilations == compilations
        for _ in range(600):
            step(*batch(6))


def test_training_has_credit_after_evaluation():
    model, x = tremula.compile(network()), batch()[0]
    for compilations, has_gradients in enumerate([False, True], 1):
        with torch.set_grad_enabled(has_gradients):
            for _ in range(4):
                model(x)
        assert tremula.inspect(model).compilations == compilations


def test_a_refused_function_is_recorded_once_and_seldom_checked(counts, log, capsys):
    f = tremula.compile(lambda x: print(object))
    for _ in range(2000):
        f(torch.ones(2))
    assert capsys.readouterr().out.count("\n") == tremula.inspect(f).eager_calls == 2000
    assert (counts["record"], len(log)) == (1, 1)
    assert counts["match"] < 100


def test_an_obstacle_after_a_branch_is_not_met_again_and_again(counts, log, capsys):
    f = tremula.compile(lambda x: print(object) if x.sum() > 0 else None)
    for _ in range(500):
        f(torch.ones(2))
    assert (counts["record"], len(log)) == (2, 1)


def test_a_function_is_compiled_once_its_obstacle_has_gone(capsys):
    state, inner = types.SimpleNamespace(is_verbose=True), training_step(network())
    step = tremula.compile(lambda *x: print(object) if state.is_verbose else inner(*x))
    for _ in range(30):
        step(*batch())
    state.is_verbose = False
    for _ in range(30):
        step(*batch())
    assert tremula.inspect(step).compilations == 1


def test_a_program_is_used_again_after_many_misses():
    step = tremula.compile(training_step(network()))
    for samples in [6] * 4 + [*range(10, 110)] + [6] * 30:
        step(*batch(samples))
    before = tremula.inspect(step).eager_calls
    step(*batch(6))
    assert tremula.inspect(step).eager_calls == before


def test_calls_that_skip_the_guards_count_towards_a_program():
    step = tremula.compile(training_step(network()))
    for samples in [6] * 500 + [*range(10, 110)] + [5] * 300:
        step(*batch(samples))
    assert tremula.inspect(step).compilations == 2


def test_sizes_that_a_program_would_not_speed_up_are_sampled_once(counts, log):
    f = tremula.compile(lambda x: x.tanh().sum())
    for length in [*range(1, 40)] * 10:
        f(torch.ones(length))
    assert counts["record"] == 1
    assert "Its sizes vary, and its calls have not yet earned a program" in log[0]


def test_a_size_that_no_argument_shows_is_sampled_once_too(counts, log):
    state = types.SimpleNamespace()
    f = tremula.compile(lambda: state.x.tanh().sum())
    for length in range(1, 400):
        state.x = torch.ones(length)
        f()
    assert counts["record"] == 1  # after the first call's
    assert "Its sizes vary" in log[0]


def test_sizes_that_vary_get_their_first_programs_on_credit(counts):
    step = tremula.compile(training_step(network()))
    for samples in range(20, 60):
        step(*batch(samples))
    assert counts["record"] == 3
    assert tremula.inspect(step).eager_calls == 8


def test_a_mode_that_keeps_changing_is_not_compiled_for_each_value(monkeypatch):
    monkeypatch.setattr(Budget, "START", 1e9)
    dropout = tremula.compile(nn.Dropout())
    for k in range(300):
        dropout.p = (1 + k // 5) / 100
        dropout(torch.ones(4))
    assert tremula.inspect(dropout).compilations == 3


def test_a_loop_of_steps_is_observed_only_at_first(counts, log):
    profilers = []

    def program(wrap):
        step = training_step(model := network())

        @wrap
        def epoch(x, y):
            losses = [step(x, y) for _ in range(30)]
            profilers.append(sys.getprofile())
            return losses

        for _ in range(5):
            yield epoch(*batch()), model

    (part,) = run_twins(program, strict=False).parts
    assert (part.function, part.calls > 120) == ("step", True)
    assert (counts["record"], set(profilers), log) == (1, {None}, [])


def halve_until_small(x):
    while x.max() > 1:
        x = x / 2
    return x


def test_a_loop_that_depends_on_data_is_compiled_if_strict(log):
    for strict in (False, True):
        f = tremula.compile(halve_until_small, strict=strict)
        assert [f(torch.tensor(2.0**60)) for _ in range(4)] == [1] * 4
        assert tremula.inspect(f).compilations == strict
    assert len(log) == 1
    assert "branches on the data many times" in log[0]


def test_a_long_loop_without_tensors_is_observed_only_at_first(monkeypatch, log):
    monkeypatch.setattr(meter, "_STEP_OPERATORS", 10)
    f = tremula.compile(lambda x: x + sum(abs(k) for k in range(20_000)))
    assert [f(torch.zeros((), dtype=torch.int64)) for _ in range(4)] == [199_990_000] * 4
    assert "calls very many functions" in log[0]


def test_an_obstacle_is_not_met_again_for_each_shape(counts, capsys):
    f = tremula.compile(lambda x: print(object))
    for length in [*range(1, 6)] * 10:
        f(torch.ones(length))
    assert counts["record"] == 1


def test_a_long_call_earns_its_program(monkeypatch, counts):
    monkeypatch.setattr(meter, "_STEP_OPERATORS", 10)
    monkeypatch.setattr(Budget, "SHARE", 1)
    f = tremula.compile(lambda x: sum(x * k for k in range(50)))
    calls = next(k for k in range(2000) if f(torch.ones(())) and tremula.inspect(f).compilations)
    assert calls > 50
    assert counts["record"] <= 3


def test_a_recording_may_stop_at_any_operator(monkeypatch):
    def program(wrap):
        step = wrap(training_step(model := network(nn.BatchNorm1d(8), nn.Dropout())))
        for _ in range(3):
            yield step(*batch()), model

    for last in range(1, 100, 7):
        numbers = itertools.count(1)

        def count(_, numbers=numbers, last=last):
            if next(numbers) == last:
                raise meter.Refusal(meter.Kind.LENGTH, "It is long.")

        monkeypatch.setattr(meter.Meter, "_count_operator", count)
        assert run_twins(program, strict=False, tolerance=1e-6).compilations == 0


def test_a_program_that_is_slower_than_pytorch_is_dropped(log):
    tables = [[0.5] * 30 for _ in range(30)]
    f = tremula.compile(lambda x: x + tables[0][0])
    assert [f(torch.ones(())) for _ in range(20)] == [1.5] * 20
    assert tremula.inspect(f).eager_calls >= 19
    assert "save less time than its checks" in log[0]


def test_a_layer_that_is_too_small_for_an_autograd_node_is_dropped(log):
    def program(wrap):
        layer = wrap(nn.Linear(4, 3))
        for _ in range(8):
            layer(batch()[0]).sum().backward()
            yield layer

    assert run_twins(program, strict=False).eager_calls == 7
    assert "save less time" in log[0]


def test_calls_that_wait_for_the_budget_raise_no_false_alarm(log):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @tremula.compile
    def step(x, number):
        model(x).square().mean().backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()

    for number in range(60):
        step(batch()[0], number)
    assert (tremula.inspect(step).compilations, log) == (2, [])  # the second, for its number


def test_products_of_many_sizes_are_recorded_once(counts):
    layer = nn.Linear(512, 512)
    function = tremula.compile(lambda batch: layer(batch.rows.tanh()).sum().backward())
    for rows in itertools.islice(itertools.cycle(range(200, 212)), 36):
        function(types.SimpleNamespace(rows=torch.ones(rows, 512)))
    assert counts["record"] <= 1
    assert tremula.inspect(function).compilations == 0


def test_a_lasting_change_gets_a_program_in_debt(counts):
    step = tremula.compile(training_step(model := network(nn.Dropout())))
    for k in range(200):
        model.train(k < 4)
        step(*batch())
    assert (counts["record"], tremula.inspect(step).compilations) == (2, 2)
    assert tremula.inspect(step).eager_calls < 120


def test_changes_that_never_end_get_ever_fewer_programs():
    dropout = nn.Dropout()
    f = tremula.compile(lambda x: sum(dropout(x) for _ in range(10)))
    for k in range(1200):
        dropout.p = (1 + k // 20) / 1000
        f(torch.ones(4))
    assert 2 <= tremula.inspect(f).compilations <= 4


def test_a_rare_branch_leaves_the_credit_for_numbers():
    inner = training_step(network())

    @tremula.compile
    def step(x, y, number, scale):
        return inner(x * scale, y) + (1 if number % 12 else x.sum().item())

    for number in range(1, 40):
        step(*batch(), number, 1.0)
    before = tremula.inspect(step).eager_calls
    for number in range(40, 80):
        step(*batch(), number, 1 / number)
    assert tremula.inspect(step).eager_calls - before < 12
