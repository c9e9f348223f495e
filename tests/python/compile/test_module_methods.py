"""`tremula.compile(model)` also serves a model that is used through its other methods."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tremula
from twins import batch, network, run_twins


def squashed(values):
    time.time()  # an obstacle
    values = (values - values.mean()) / (values.std() + 1)
    return (values.tanh() * values.sigmoid() + values.cos() * values.sin()).exp().mean()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spread = network(), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return self.distribution(x).mean

    def distribution(self, x):
        return torch.distributions.Normal(self.body(x), self.spread.exp(), validate_args=False)

    @torch.enable_grad()
    def evaluate(self, x, actions):
        found = self.distribution(x)
        return -found.log_prob(actions).mean() - 0.1 * found.entropy().mean()

    def timed(self, x, _):
        return squashed(self.body(x))

    def fit(self, optimizer):
        for _ in range(30):
            optimizer.zero_grad()
            self.evaluate(*batch()).backward()
            optimizer.step()

    def first_row(self, x, _):
        return self.spread[0]


def training(method, calls=24):
    def program(wrap):
        policy = wrap(Policy())
        optimizer = torch.optim.SGD(policy.parameters(), 0.05)
        for k in range(calls):
            policy.body.requires_grad_(k != 20 or method == "timed")
            optimizer.zero_grad()
            (loss := getattr(policy, method)(*batch())).backward()
            optimizer.step()
            yield loss, policy

    return program


def test_a_method_is_compiled_and_its_calls_are_counted_once():
    facts = run_twins(training("evaluate"), strict=False)
    (part,) = [x for x in facts.parts if x.function == "evaluate"]
    assert part.calls >= 15
    assert facts.eager_calls == 24 - sum(x.calls for x in facts.parts)


def test_a_callee_with_an_obstacle_is_split():
    facts = run_twins(training("timed"), strict=False)
    assert "squashed" in [x.function for x in facts.parts]


def test_a_method_that_is_too_small_counts_as_eager():
    facts = run_twins(training("first_row", 8), strict=False)
    assert (facts.compilations, facts.eager_calls) == (0, 8)


def test_a_method_that_only_forward_calls_has_no_program_of_its_own():
    policy = tremula.compile(Policy())
    for _ in range(10):
        policy(batch()[0])
    facts = tremula.inspect(policy)
    assert (facts.compilations > 0, facts.parts, facts.eager_calls) == (True, [], 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_uses_its_own_weights_in_pytorch(duplicate):
    policy, data = tremula.compile(Policy()), batch()
    for _ in range(10):
        before = policy.evaluate(*data)
    other, facts = duplicate(policy), tremula.inspect(policy)
    other.spread.data += 1
    assert not torch.allclose(other.evaluate(*data), before)
    assert tremula.inspect(policy) == facts
    assert b"tremula" not in pickle.dumps(policy)


def test_a_method_that_trains_in_a_loop():
    def program(wrap):
        policy = wrap(Policy())
        policy.fit(torch.optim.SGD(policy.parameters(), 0.05))
        yield policy

    facts = run_twins(program, strict=False)
    assert [part.calls >= 20 for part in facts.parts if part.function == "fit"] == [True]
    assert facts.eager_calls == 0


def test_threads_share_a_method_while_it_is_split():
    policy, data = Policy().requires_grad_(False), batch()
    wanted = policy.timed(*data)
    tremula.compile(policy)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: policy.timed(*data), range(400)))
    torch.testing.assert_close(torch.stack(results), wanted.expand(400))
