"""Operations that repeat are lowered once. The IR must be what lowering each of them gives."""

import gc

import pytest
import torch
from torch import nn

import tremula
from random_models import random_case
from test_fuzz import cases
from tremula.core.function import Function
from tremula.torch.tape.operations import Operations
from tremula.torch.tape.repeats import Repeats
from tremula.torch.tape.replay import Replay
from twins import assert_compiles
from written_steps.runner import check_seed


class Recorded(BaseException):
    pass


@pytest.fixture
def tapes(monkeypatch, tmp_path):
    """Those that are replayed for whole calls, each with its generators."""
    found, commit = [], Replay.commit

    def noting(replay):
        found.append((replay.tape, replay._generators))
        return commit(replay)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Replay, "commit", noting)
    return found


def record(function, *arguments):
    """Calls it until its IR is made, and spares the machine code."""

    def stop(*_, **__):
        raise Recorded

    compiled = tremula.compile(function, strict=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Recorded):
        patch.setattr(Function, "compile", stop)
        for _ in range(10):
            compiled(*arguments)


def replayed(tape, generators, copies):
    """The IR's text, with its source lines, and how many operations were lowered."""
    lowered, add = [], Operations.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Operations, "add", lambda self, x: (lowered.append(x), add(self, x)))
        if not copies:
            patch.setattr(Repeats, "add", lambda self, x, **_: self._operations.add(x))
        replay = Replay(tape, generators)
        replay.bind()
        replay.play(tape.entries)
        replay.commit()
    return replay.finish([]).text(), len(lowered)


def count_copies(tapes):
    count = 0
    for tape in list(tapes):
        (text, fewer), (wanted, all_of_them) = (replayed(*tape, x) for x in (True, False))
        assert text.splitlines() == wanted.splitlines()
        count += all_of_them - fewer
    return count


@pytest.mark.parametrize("seed", cases(16))
def test_a_random_model_gets_the_same_ir_with_copies(seed, tapes):
    case = random_case(seed)
    optimizer = torch.optim.Adam(case.model.parameters())

    def step(x, y):
        for _ in range(2):
            optimizer.zero_grad()
            case.model(x, y)[1].backward()
            optimizer.step()

    record(step, *case.batches[0])
    assert count_copies(tapes) > 0


def test_written_steps_get_the_same_ir_with_copies(tapes):
    for seed in cases(12):
        check_seed(seed)
    assert count_copies(tapes) > 0


def test_more_equal_layers_need_no_more_lowering(tapes):
    def lowered(layers):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, 0) for _ in range(layers)))
        optimizer = torch.optim.AdamW(model.parameters())

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        record(step, torch.randn(3, 2, 8))
        return replayed(*tapes[-1], copies=True)[1]

    assert lowered(6) == lowered(3)


def shifted(x):
    rows = x.clone()
    rows[0].add_(rows[1])
    rows[1].add_(rows[1])
    rows[1].add_(rows[2])
    return rows


def by_constant_masks(x):
    first, second = torch.tensor([True, False, True]), torch.tensor([False, True, True])
    return x[first], x[second]


def pooled_twice(x):
    images = [(x * k).view(1, 3, 3).requires_grad_() for k in (1, -1)]
    total = sum(nn.functional.max_pool2d(image, 2, 1).square().sum() for image in images)
    return torch.autograd.grad(total, images)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 / (x * 0.0), 1 / (x * -0.0)),
        lambda x: ((x > 0) + 1, (x > 0) + 1.0, (x > 0) + True),
        lambda x: (x * x, x * x.t(), x * x.clone(), x * (x + 1)),
        lambda x: (x.t().clone().t() + 1, x.exp().t() + 1, x[0].expand(3, 3).clone() + 1),
        lambda x: (x.view(torch.int32) + 1, x.int() + 1),
        shifted,
        by_constant_masks,
        pooled_twice,
    ],
)
def test_operations_that_only_look_alike_are_told_apart(function, tapes):
    def program(wrap):
        compiled = wrap(function)
        for _ in range(5):
            yield compiled(torch.randn(3, 3))

    assert_compiles(program)
    count_copies(tapes)


def test_a_copied_check_follows_the_assumptions_and_has_its_own_line(tapes):
    def step(table, first, second):
        rows = table[first], table[second]
        if second.max() < 4:
            return rows, table[second.clone()]

    record(step, torch.randn(4, 2), torch.tensor([0, 1]), torch.tensor([2, 3]))
    assert count_copies(tapes) > 0
    checks = [x for x in replayed(*tapes[-1], copies=True)[0].splitlines() if " = check " in x]
    line = step.__code__.co_firstlineno
    assert ["another path" in x for x in checks] == [False, False, True, False]
    assert f"test_repeats.py:{line + 1}" in checks[1]
    assert f"test_repeats.py:{line + 3}" in checks[3]


def test_ordinary_layers_need_no_fake_tensors(monkeypatch):
    """Their imports take seconds."""
    model = nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, 0, nn.SiLU()),
        *(nn.ELU(), nn.LeakyReLU(), nn.ReLU6(), nn.Softplus(), nn.Mish(), nn.GELU()),
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x).tril(), x / x.std()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    monkeypatch.setattr(Operations, "_trace", lambda _, entry: pytest.fail(entry.name))
    record(step, torch.randn(3, 2, 8))


def test_kernels_that_differ_in_one_detail_stay_apart():
    def step(a, b, c, d, e, f):
        full = torch.ones_like(a)
        return (
            *(1 / torch.where(x > 0, x, zero) for x, zero in ((a, 0.0), (b, -0.0))),
            *(c.sum(0), d.amax(0), e.sum(1)),
            *(a[:2] - b[:2], c[2:] - d[:2], e[:2] - e[:2], f.t() * full, f * d),
        )

    inputs = torch.randn(6, 4, 4, generator=torch.Generator().manual_seed(0))
    inputs = [x.clone() for x in inputs]
    compiled = tremula.compile(step, strict=True)
    for _ in range(5):
        torch.testing.assert_close(compiled(*inputs), step(*inputs))
    assert tremula.inspect(compiled).compilations == 1


@pytest.mark.parametrize("collects", [True, False])
def test_the_collector_is_left_as_it_was_if_compiling_fails(collects):
    (gc.enable if collects else gc.disable)()
    try:
        record(torch.exp, torch.ones(3))
        assert gc.isenabled() == collects
    finally:
        gc.enable()
