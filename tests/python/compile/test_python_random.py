"""Draws from Python's `random` are its own, whichever way a call runs."""

import random
from random import random as imported

import pytest
import torch
from torch import nn

import tremula
from twins import assert_compiles, run_twins

X = torch.arange(1.0, 5)

DRAWS = {
    "random": lambda box: X * random.random() + imported(),
    "bounds that change": lambda box: (
        X + random.randint(0, box.most) * random.uniform(-1, box.most)
    ),
    "gauss": lambda box: X * random.gauss(0, 1),  # one of each pair is left over
    "own": lambda box: X * box.own.random() - box.own.randrange(9) * box.own.betavariate(2, 3),
    "choice": lambda box: X * random.choice([0.5, 1.5, 2.5]),
    "sample": lambda box: X[torch.tensor(random.sample(range(4), 3))],
    "choices": lambda box: torch.tensor(random.choices(range(9), k=4)) * X,
}


def drawing(draw):
    def program(wrap):
        random.seed(0)
        box = nn.Identity()
        box.own, box.rates = random.Random(1), [float(k) for k in range(2000)]
        step = wrap(lambda place: draw(box)[place])
        for k in range(16):
            box.most = 50 + k
            if k == 9:
                random.seed(5)
                box.rates.reverse()
            try:
                yield step(torch.tensor([9 if k == 11 else 1]))  # which fails a check
            except IndexError:
                yield "out of range"
            yield random.getstate() if k % 2 else None, box.own.getstate()
        yield type(box.own), random.random is imported

    return program


@pytest.mark.parametrize("name", DRAWS)
def test_draws_of_numbers_are_compiled(name):
    assert_compiles(drawing(DRAWS[name]), programs=2, eager_calls=7)


def test_a_population_that_changes():
    run_twins(drawing(lambda box: X * random.choice(box.rates)))


def test_a_draw_that_decides_a_branch():
    def program(wrap):
        random.seed(0)
        function = wrap(lambda: X.flip(0) if random.random() < 0.5 else X * 2)
        yield from (function() for _ in range(30))

    assert_compiles(program, programs=2, eager_calls=6)


def shuffled(box):
    random.shuffle(order := [0, 1, 2, 3])
    return X[order]


def through_a_chosen_list(box):
    lists = [[1.0], [2.0]]
    random.choice(lists).append(3.0)
    return X * len(lists[0])


@pytest.mark.parametrize(
    "draw",
    [
        shuffled,
        lambda box: X.roll(random.randint(0, 1000)),
        lambda box: X * sum(1 for _ in range(6) if random.random() < 0.5),
        through_a_chosen_list,
        lambda box: random.choice([X, -X]),
        lambda box: X * (random.seed(box.most) or random.random()),
        lambda box: X * random.random() * random.getrandbits(4),
    ],
)
def test_other_draws_run_in_pytorch(draw):
    assert run_twins(drawing(draw), strict=False).eager_calls == 16


def test_a_loop_of_random_branches_is_not_recorded_path_by_path():
    step = tremula.compile(lambda: [X + 1 for _ in range(6) if random.random() < 0.5], strict=True)
    with pytest.raises(RuntimeError, match="too many branches"):
        for _ in range(3):
            step()
