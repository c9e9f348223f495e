"""A program is used only once it has foretold a plain call."""

import builtins
import pickle
import subprocess
import sys

import pytest
import torch

import tremula
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.tape.digest import Digest
from twins import run_twins

X = torch.arange(1.0, 5)


def is_real(number):
    """It sees through a stand-in, as C code may."""
    return builtins.type(number) is float


def leaks():
    kept = {}
    return {
        "an operator": lambda x: x.sin() if is_real(x.sum().item()) else x.cos(),
        "a scalar": lambda x: x * (1 + is_real(x.sum().item())),
        "an operand": lambda x: [x.sin(), x.cos()][is_real(x.sum().item())] + 1,
        "a result": lambda x: is_real(x.sum().item()),
        "an effect": lambda x: kept.update(key=is_real(x.sum().item()) and x + 1),
    }


@pytest.mark.parametrize("name", leaks())
def test_a_recording_that_took_another_way_is_never_used(name, log):
    function, plain = tremula.compile(leaks()[name]), leaks()[name]
    results = [function(X) for _ in range(10)]
    torch.testing.assert_close(results[-3:], [plain(X)] * 3)
    assert tremula.inspect(function).eager_calls == 10
    assert len(log) == 1
    assert "did not do what the recorded one did" in log[0]


def test_a_call_on_another_path_neither_confirms_nor_refutes(log):
    def program(wrap):
        function = wrap(lambda x: x.sin() if x.sum().item() > 0 else x.cos())
        return map(function, [X, -X, X, X, X])

    assert run_twins(program).eager_calls == 3


def test_a_rare_path_in_the_first_call_does_not_stay():
    def program(wrap):
        return map(wrap(lambda x: x.sin() if x.sum() > 0 else x.cos()), [-X] + [X] * 9)

    assert run_twins(program).eager_calls == 5


def tape_of(gain=2.0, size=4):
    weight, recording, outcomes = torch.randn(size, requires_grad=True), Recording(), []

    def step(x):
        (weight * x * gain + torch.rand(size) + torch.tensor([1.0])).sum().backward()

    recording.call(step, (torch.randn(size),), {}, lambda x: outcomes.append(sum_up(recording, x)))
    return outcomes[0].tape


def digest_of(**options):
    return Digest(tape_of(**options)).key().hex()


def test_a_tape_is_plain_data():
    tape = tape_of()
    assert pickle.loads(pickle.dumps(tape)) == tape == tape_of()
    assert len({tape, tape_of(), tape_of(gain=3.0), tape_of(size=5)}) == 3
    assert digest_of() != digest_of(gain=3.0)
    script = "import test_prediction; print(test_prediction.digest_of())"
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}; {script}"]
    assert subprocess.check_output(command, text=True).strip() == digest_of()
