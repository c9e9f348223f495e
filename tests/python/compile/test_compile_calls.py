"""The arguments and results of compiled functions."""

import collections
import copy
import dataclasses
import os
import pickle
import threading

import pytest
import torch
from torch import nn

import tremula
from twins import assert_compiles, batch, network, run_twins

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    scale: float


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_nested_arguments_and_results():
    def program(wrap):
        @wrap
        def f(record, *rest, named):
            total = record.x * record.scale + rest[0]["a"][1].first + named.inner.x
            return Plain(
                pair=Pair(total, [total.sum().item()]), record=Record(total + 1, 2.0), same=named
            )

        for _ in range(5):
            x, y, z = torch.randn(3, 2)
            named = Plain(inner=Plain(x=z), unread=object())
            result = f(Record(x, 3.0), {"a": [None, Pair(y, "text")]}, named=named)
            assert result.same is named
            yield result.pair.first, result.pair.second, result.record.x

    assert_compiles(program)


def test_hugging_faces_containers():
    from transformers import BatchEncoding, BertConfig, BertForMaskedLM

    def program(wrap):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = wrap(BertForMaskedLM(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)))
        for _ in range(4):
            ids = torch.randint(9, (2, 5))
            output = model(**BatchEncoding({"input_ids": ids, "labels": ids}))
            output.loss.backward()
            yield type(output), dict(output), output.logits, model

    assert_compiles(program, programs=3)


def test_written_and_aliased_arguments():
    def program(wrap):
        @wrap
        def f(a, b):
            a.mul_(2)
            return a, b + 1, b[1:]

        for pick in (
            lambda x: (x[:3], x[3:]),
            lambda x: (x[:3], x[1:4]),
            lambda x: (x[:3], x[2:5]),
            lambda x: (x[::2], x[1::2]),
            lambda x: [x[:3]] * 2,
        ):
            for _ in range(5):
                a, b = pick(x := torch.randn(6))
                same, total, view = f(a, b)
                assert same is a
                yield total, view.add_(1), x

    assert_compiles(program, programs=5, eager_calls=12)


@pytest.mark.parametrize(
    "form", [lambda x: x.T, lambda x: x[:, 1:3], lambda x: x[:1].expand(4, 4), lambda x: x[:0]]
)
def test_strides(form):
    def program(wrap):
        f = wrap(lambda x: (x.exp(), x.sum(0)))
        for _ in range(4):
            results = f(form(torch.randn(4, 4)))
            yield results, results[0].stride()

    assert_compiles(program)


def test_a_method_and_a_bound_method():
    class Agent:
        def __init__(self):
            self.model, self.steps, self.history = network(), 0, []

        def act(self, x):
            return self.model(x).argmax(1)

        compiled = tremula.compile(act, strict=True)

    agents = Agent(), Agent()
    bound = tremula.compile(agents[0].act, strict=True)
    for agent in agents * 3:
        x = batch(64)[0]
        agent.steps += 1
        agent.history.append(x)
        assert torch.equal(agent.compiled(x), agent.act(x))
        assert torch.equal(bound(x), agents[0].act(x))
    assert (
        tremula.inspect(agents[0].compiled).eager_calls == tremula.inspect(bound).eager_calls == 2
    )


def test_a_compiled_module_is_the_module():
    model = network(nn.Dropout()).eval()
    plain, x = copy.deepcopy(model), batch()[0]
    assert tremula.compile(model) is model
    assert type(model) is nn.Sequential
    assert list(model.state_dict()) == list(plain.state_dict())
    for _ in range(4):
        torch.testing.assert_close(model(x), plain(x))
    assert tremula.inspect(model).eager_calls == 2
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model[0].weight)
    for twin in twins:
        torch.testing.assert_close(twin(x), plain(x))
    torch.testing.assert_close(model[:1](x), model[0].bias.expand(6, 8))


def test_compiled_functions_inside_each_other():
    def program(wrap):
        model = wrap(network())
        outer = wrap(lambda x: model(x).detach() + 1)
        for _ in range(4):
            yield outer(batch()[0])

    assert_compiles(program)


def test_pinned_shapes_that_recur_are_compiled_and_rare_ones_are_not(log):
    f = tremula.compile(lambda x: x.tanh().sum() + 0 * hash(len(x)), strict=True)
    for length in [3, 5] * 4:
        torch.testing.assert_close(f(torch.ones(length)), torch.ones(length).tanh().sum())
    assert (tremula.inspect(f).compilations, tremula.inspect(f).eager_calls) == (2, 4)
    for length in [*range(10, 60)] * 5:
        f(torch.ones(length))
    assert tremula.inspect(f).compilations == 2
    for _ in range(2000):
        f(torch.ones(59))
    assert tremula.inspect(f).compilations == 3
    assert log == []


def test_programs_are_bounded_and_share_an_arena(monkeypatch):
    monkeypatch.setattr("tremula.torch.compile.function._MOST_CASES", 2)
    f, alone = (tremula.compile(lambda x: (x @ x.T).softmax(0).sum()) for _ in range(2))
    for length in (64, 40, 48, 56):
        for _ in range(3):
            f(torch.ones(length, 8))
            alone(torch.ones(64, 8))
    assert tremula.inspect(f).compilations == 4
    assert len(f._function.programs) == 2
    assert tremula.inspect(f).memory_bytes == tremula.inspect(alone).memory_bytes > 0


def test_profile():
    f, x = tremula.compile(lambda x: x @ x), torch.ones(32, 32)
    for _ in range(3):
        f(x)
    with tremula.profile(f) as profile:
        f(x), f(x)
    assert sum(kernel.flops for kernel in profile.kernels) == 2 * 2 * 32**3
    assert "test_compile_calls.py" in profile.kernels[0].line


def test_threads_take_turns():
    total = torch.zeros(())
    add = tremula.compile(lambda x: total.add_(x).item())
    for _ in range(3):
        add(torch.zeros(()))
    threads = [
        threading.Thread(target=lambda: [add(torch.ones(())) for _ in range(500)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total == 2000


def test_a_forked_child_does_without_openmp():
    f, x = tremula.compile(lambda x: (x @ x)[0, 0].item(), strict=True), torch.ones(256, 256)
    assert [f(x) for _ in range(4)] == [256] * 4
    if (child := os.fork()) == 0:
        os._exit(int(f(x) != 256))
    assert os.waitpid(child, 0)[1] == 0


def test_what_is_no_function():
    with pytest.raises(TypeError, match="a function, a method or a module"):
        tremula.compile(nn.Linear)


@pytest.mark.parametrize("reads_it", [False, True], ids=["its length", "its first rows"])
def test_a_batch_beside_the_data_set_that_it_is_a_slice_of(reads_it):
    def program(wrap):
        data = torch.randn(100, 3)
        step = wrap(lambda x: x * len(data) + (data[:4] if reads_it else 1))
        for start in [0] * 4 + list(range(0, 96, 4)):
            yield step(data[start : start + 4])

    assert run_twins(program, strict=False).eager_calls <= (28 if reads_it else 3)
