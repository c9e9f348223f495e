"""A slice of the steps that a grammar writes. FUZZ_CASES=first:end runs others."""

import pytest

import tremula
from test_fuzz import cases
from written_steps.runner import check_seed


@pytest.mark.parametrize(("is_split", "count"), [(False, 40), (True, 12)])
def test_written_steps_equal_their_plain_twins_and_are_often_compiled(is_split, count):
    outcomes = {seed: check_seed(seed, is_split) for seed in cases(count)}
    failures = [f"Seed {seed}: {outcome}" for seed, outcome in outcomes.items() if outcome.aspect]
    assert not failures, "\n".join(failures)
    assert sum(outcome.is_compiled for outcome in outcomes.values()) >= 0.4 * len(outcomes)


def test_a_compiler_that_repeats_its_first_result_is_caught(monkeypatch):
    def careless(function, compile=tremula.compile):
        results = []

        def step(*arguments):
            results.append(function(*arguments))
            return results[0]

        return compile(step)

    monkeypatch.setattr(tremula, "compile", careless)
    assert all(check_seed(seed).aspect for seed in range(3))
