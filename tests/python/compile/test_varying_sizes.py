"""Calls whose sizes seldom recur share a few programs, and have the effect of the plain calls."""

import functools
import math
import random
import types

import pytest
import torch
import transformers
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

import tremula
from size_sequences import check_sequence
from twins import assert_compiles, batch, network, run_twins

SIZES = 17, 11, 23, 9, 14, 21, 12, 19, 26, 10, 13, 16, 25, 20, 15, 18, 5, 31, 50, 7
WARM_UP = 8  # calls: four that show that the sizes vary, three samples, and a trial


def calls_of(function, sizes=SIZES):
    def program(wrap):
        compiled = wrap(function)
        for n in sizes:
            yield compiled(torch.randn(n, 4))

    return program


def assert_shares_programs(program, programs=3, eager_calls=WARM_UP + 3):
    facts = assert_compiles(program, programs, eager_calls)
    assert facts.varying_sizes
    assert facts.pinned_sizes == []
    return facts


USES = {
    "first of several": lambda x: torch.ones(len(x), 3) * x.view(len(x), -1)[:, :1],
    "in a tuple": lambda x: torch.full((x.size(0),), 2.0) + x.new_zeros(x.shape[:-1]),
    "shapes added": lambda x: x.view(x.size()[:-1] + (2, 2)).sum(1),  # noqa: RUF005
    "arithmetic": lambda x: x / math.sqrt(len(x)) + 1 / x.numel() + len(x) % 3,
    "in a tensor": lambda x: torch.tensor(x.shape) + torch.tensor([len(x), 3]),
    "returned": lambda x: (x.sum(), len(x), x.shape),
    "an index": lambda x: x[len(x) // 2 :] + x[len(x) - 1],
    "chunks": lambda x: [part + 1 for part in x.chunk(2)],
    "drawn": lambda x: F.dropout(x) + torch.randint(len(x), (4,)) + torch.randperm(len(x))[:, None],
    "distributions": lambda x: Normal(x, 1).rsample().sum(1) + Categorical(logits=x).entropy(),
    "a fallback": lambda x: torch.linalg.svdvals(x),
    "written in place": lambda x: (x.mul_(2).sum(), x + 0),
    "from a tensor": lambda x: (
        torch.arange(x.abs().sum().long()).sum() + x[: (x > 0).sum() // 4].sum()
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_size_is_followed(use):
    facts = run_twins(calls_of(USES[use]))
    assert facts.eager_calls <= WARM_UP + 4, facts
    assert facts.pinned_sizes == []


def test_a_whole_step():
    def program(wrap):
        model = network(nn.BatchNorm1d(8, eps=0.1), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        seen = types.SimpleNamespace(samples=0)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            seen.samples += len(x)
            return loss.item()

        for n in SIZES:
            yield step(*batch(n)), model, optimizer, seen.samples

    assert_shares_programs(program, programs=4)


@pytest.mark.parametrize("limit", [24, 40])
def test_a_slice_that_no_sample_clamps(limit):
    run_twins(calls_of(lambda x: x[:limit].sum(0), [*range(8, 20), 23, 24, 25, 39, 41, 60]))


def test_a_stride_that_hides_the_size_in_all_samples():
    sizes = [*range(34, 46), 32, 33, 64, 65, 20, 100]
    run_twins(calls_of(lambda x: x[::32].sum(0) + F.max_pool1d(x.T, 2, 32).sum(), sizes))


def test_sizes_that_are_equal_at_first():
    def program(wrap):
        f = wrap(lambda a, b: (a @ b.T).mean(0) * len(a))
        for k, n in enumerate(SIZES * 2):
            yield f(torch.randn(n, 4), torch.randn(n if k < 12 else SIZES[-k % 17], 4))

    facts = assert_shares_programs(program, programs=6, eager_calls=WARM_UP + 8)
    assert len(facts.varying_sizes) == 2


def test_each_side_of_a_branch_on_a_size_is_compiled():
    f = calls_of(lambda x: x.sin() if len(x) > 15 else x.cos(), SIZES * 3)
    assert_shares_programs(f, programs=6, eager_calls=2 * WARM_UP)


def test_no_rows_and_one_row():
    def function(x):
        return x.squeeze().sum(0), x.mean(), x.var(0) if len(x) else None

    run_twins(calls_of(function, [*SIZES, 1, 0, 2, 1, 0, 3]), strict=False)


def test_a_mask_with_any_number_of_hits():
    def program(wrap):
        f = wrap(lambda x, mask: (x[mask].mean(0), x[mask].tanh()))
        for hits in (*SIZES[:14], 0, 1, 32, 2):
            yield f(torch.randn(32, 4), torch.randperm(32) < hits)

    assert_shares_programs(program)


def test_an_index_into_the_padding_is_out_of_range():
    f = tremula.compile(lambda x, rows: x[rows].sum())
    for n in SIZES:
        f(torch.ones(n, 4), torch.tensor([0, n - 1]))
    before = tremula.inspect(f).eager_calls
    assert f(torch.ones(22, 4), torch.tensor([-22, 21])) == 8
    assert tremula.inspect(f).eager_calls == before
    with pytest.raises(IndexError, match="22"):
        f(torch.ones(22, 4), torch.tensor([0, 22]))


def test_an_earlier_calls_nan_never_shows():
    f = tremula.compile(lambda x: (x.T @ x, x.amax(0)))
    for n in SIZES:
        f(torch.full((n, 4), math.nan))
    x = torch.randn(6, 4)
    torch.testing.assert_close(f(x), (x.T @ x, x.amax(0)))


def test_a_result_has_no_padding_in_its_storage():
    f = tremula.compile(lambda x: x.tanh())
    for n in SIZES:
        assert f(torch.ones(n, 4)).untyped_storage().nbytes() == n * 16


def test_a_pinned_size_names_its_line(log):
    def f(x):
        return x * len([None] * len(x))

    facts = run_twins(calls_of(f, range(5, 30)), strict=False)
    line = f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert facts.pinned_sizes == [line]
    assert "more than arithmetic or comparisons" in log[0]
    assert line in log[0]


def test_inspect_and_the_profile_show_each_size():
    f = tremula.compile(lambda x: x.tanh().sum())
    with tremula.profile(f):
        for n in SIZES:
            f(torch.ones(2, n))
    with tremula.profile(f) as profile:
        f(torch.ones(2, 22))
    (size,) = tremula.inspect(f).varying_sizes
    assert size.name == "argument 0.shape[1]"
    assert max(size.bounds) >= max(SIZES)
    assert size.used == sum(SIZES[WARM_UP:]) + 22
    assert size.padding == 1 - size.used / size.padded
    assert str(size) in str(profile)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.ones(n, 3),
        lambda n: torch.ones(6 * n).view(n, -1),
        lambda n: torch.Tensor(n, 3).zero_(),
        lambda n: torch.FloatTensor(n).zero_(),
        functools.partial(lambda zeros, n: zeros(n, 3), functools.partial(torch.zeros)),
    ],
)
def test_an_int_that_changes_may_be_a_size(make):
    def program(wrap):
        f = wrap(make)
        for n in (2, 3, 4, 5, 5, 5, *SIZES):
            yield f(n)

    run_twins(program, strict=False)


def test_batches_of_graphs():
    def program(wrap):
        first, second = GCNConv(4, 8), GCNConv(8, 2)
        model = nn.ModuleList([first, second])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(graphs):
            optimizer.zero_grad()
            h = second(first(graphs.x, graphs.edge_index).tanh(), graphs.edge_index)
            loss = global_mean_pool(h, graphs.batch).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        sizes = random.Random(0)
        for _ in range(20):
            nodes = [sizes.randrange(5, 30) for _ in range(4)]
            edges = [torch.randint(n, (2, sizes.randrange(n, 3 * n))) for n in nodes]
            graphs = [Data(torch.randn(n, 4), each) for n, each in zip(nodes, edges)]
            yield step(Batch.from_data_list(graphs)), model

    facts = assert_shares_programs(program, eager_calls=WARM_UP + 4)
    assert len(facts.varying_sizes) >= 3  # nodes, edges, and those that are no self-loops


def test_generating_with_a_growing_cache():
    def program(wrap):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
        model = transformers.LlamaForCausalLM(config).double().eval()
        model.forward = wrap(model.forward)
        for length in (5, 9):
            prompt = torch.randint(3, 50, (1, length))
            yield model.generate(prompt, min_new_tokens=24, max_new_tokens=24, do_sample=False)

    assert_shares_programs(program, eager_calls=WARM_UP + 4)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_step_at_random_sizes(seed):
    check_sequence(seed)


def test_an_index_that_was_out_of_range_in_every_sample():
    def function(x, index):
        try:
            return x.sin()[index.sum().item()]
        except IndexError:
            return x.sum()

    def program(wrap):
        compiled, x = wrap(function), torch.arange(4.0)
        return (compiled(x, torch.tensor([k])) for k in (6, 6, 6, *range(7, 24), 3))

    run_twins(program, strict=False)
