"""A compiled function beside debuggers, profilers, Dynamo and imports."""

import cProfile
import io
import pdb
import sys
import threading
import time

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import tremula
from twins import run_twins

X = torch.ones(16)
GAIN = 2


def debugger(typed):
    session = pdb.Pdb(stdin=io.StringIO(typed), stdout=io.StringIO(), nosigint=True, readrc=False)
    session.use_rawinput = False
    return session


def test_calls_at_a_debuggers_prompt(monkeypatch, log):
    function = tremula.compile(lambda x: x * GAIN)
    debugger("p function(X)\n" * 3 + "continue\n").set_trace()
    for gain in (3, 3, 3, 4):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert function(X)[0] == gain
    assert log == []


def test_a_breakpoint_in_a_compiled_function_is_hit():
    @tremula.compile
    def function(x):
        doubled = x * 2
        return doubled

    for _ in range(3):
        function(X)
    line = function.__wrapped__.__code__.co_firstlineno + 3
    session = debugger(f"break {line}\ncontinue\np doubled[0] + 40\ncontinue\n")
    session.set_trace()
    function(X)
    session.clear_all_breaks()
    sys.settrace(None)
    assert "tensor(42.)" in session.stdout.getvalue()


def test_pytorchs_profiler_keeps_its_stacks_and_sees_programs(tmp_path):
    def called_afterwards():
        return torch.ones(2)

    def early(x):
        return x + 1

    early, late = tremula.compile(early), tremula.compile(lambda x: x * 2)
    for _ in range(3):
        early(X)
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], with_stack=True) as profile:
        for _ in range(3):
            early(X), late(X)
        called_afterwards()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = (tmp_path / "trace.json").read_text()
    assert "called_afterwards" in trace
    assert "tremula::early" in trace


def test_pythons_profiler_goes_on():
    def called_afterwards():
        pass

    function = tremula.compile(lambda x: x * 2, strict=True)
    with cProfile.Profile() as profile:
        for _ in range(4):
            function(X)
        called_afterwards()
    assert tremula.inspect(function).eager_calls == 2
    assert any(entry.code is called_afterwards.__code__ for entry in profile.getstats())
    assert sys.getprofile() is None


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def branching_after_an_obstacle(x):
    with torch.inference_mode():
        time.time()
        result = branching(x)
    return result + x


def attending(x):
    heads = x.expand(1, 1, 8, 16)
    return flex_attention(heads, heads, heads)


@pytest.mark.filterwarnings("ignore:flex_attention")
@pytest.mark.parametrize("function", [branching, branching_after_an_obstacle, attending])
def test_higher_order_operators_run_in_pytorch(function, log):
    run_twins(lambda wrap: map(wrap(function), [X, -X, X, X]), strict=False)
    assert len(log) == 1


@pytest.mark.parametrize("backend", ["eager", "tremula"])
def test_a_step_calls_something_from_torch_compile(backend):
    def program(wrap):
        torch.compiler.reset()
        inner = torch.compile(torch.nn.ReLU(), backend=backend, fullgraph=True)
        return map(wrap(lambda x: inner(x).sum().item()), torch.randn(5, 3))

    run_twins(program, strict=False)


def test_a_module_that_the_call_imports_sees_no_patch(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text(
        "import torch\nGAIN = torch.tensor(3.0)\n"
        "FOUND = torch.from_numpy, type(torch), '__getattribute__' in vars(torch.Tensor)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    @tremula.compile(strict=True)
    def function(x):
        import imported_late

        return x * imported_late.GAIN

    assert [function(X)[0] for _ in range(5)] == [3] * 5
    module = sys.modules["imported_late"]
    module.GAIN = torch.tensor(4.0)
    assert function(X)[0] == 4
    assert (torch.from_numpy, type(sys), False) == sys.modules.pop("imported_late").FOUND


def test_an_operator_that_the_user_has_wrapped(monkeypatch):
    library = torch.library.Library("guest", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    library.impl("doubled", lambda x: x * 2, "CPU")
    monkeypatch.setattr(torch.ops.guest, "doubled", torch.compiler.disable(torch.ops.guest.doubled))
    run_twins(
        lambda wrap: map(wrap(lambda x: torch.ops.guest.doubled(x + 1)), [X] * 4), strict=False
    )


def test_threads_compile_side_by_side():
    results = []

    def work():
        for _ in range(3):
            function = tremula.compile(lambda x: float(x.sin().sum()) * GAIN)
            results.extend(function(X) for _ in range(5))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == pytest.approx([float(X.sin().sum()) * GAIN] * 45)
