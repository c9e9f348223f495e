"""The recipes in docs/parts.md are lines of the benchmark's programs, which train as eager does."""

import multiprocessing
import re
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import tremula
from tremula.command import launcher

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "benchmarks/programs"
PROGRAMS = sorted(path.name for path in FOLDER.glob("*.py") if path.stem != "harness")
STEPS = 40


def in_a_child(start_method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as child:
        return child.submit(function, *arguments).result()


def trained(path, way, result):
    """Gives the weights' moves, and the number of steps that a program had a part in."""
    arguments = ["--steps", str(STEPS), "--result", str(result)]
    if way == "no edit":
        launcher.run(path, arguments, compiles=True)
        compiled = [tremula.autocompile()]
    else:
        compiled, compile = [], tremula.compile
        tremula.compile = lambda function: compiled.append(compile(function)) or compiled[-1]
        sys.argv = [path, *arguments, *["--recipe"] * (way == "recipe")]
        runpy.run_path(path, run_name="__main__")
    calls = [0]
    for facts in map(tremula.inspect, compiled):
        calls += [part.calls for part in facts.parts]
        calls += [STEPS - facts.eager_calls] if facts.compilations and not facts.parts else []
    return torch.load(result).numpy(), max(calls)


def trained_in_each_way(path, result):
    """The library is imported once, as that takes longer than the training does."""
    sys.path.insert(0, str(FOLDER))
    torch.set_num_threads(1)  # since OpenMP's threads do not survive a fork
    runpy.run_path(path)
    return [in_a_child("fork", trained, path, x, result) for x in ("eager", "recipe", "no edit")]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_compiled_and_trains_as_in_eager(name, tmp_path):
    # The libraries patch PyTorch, so they stay out of this process.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "tremula.torch.compile.parts.whole"])
    (wanted, _), *others = in_a_child(
        "forkserver", trained_in_each_way, str(FOLDER / name), tmp_path / "moves.pt"
    )
    for moves, compiled_steps in others:
        assert compiled_steps > STEPS // 3
        assert torch.tensor(moves - wanted).norm() < 1e-4 * torch.tensor(wanted).norm()


def test_each_recipe_is_a_line_of_its_program():
    page = (ROOT / "docs/parts.md").read_text()
    rows = re.findall(
        r"^\| \[.*\]\(\.\./benchmarks/programs/(.*?)\) \| `(.*?)`", page, re.MULTILINE
    )
    assert sorted(name for name, _ in rows) == PROGRAMS
    for name, line in rows:
        assert f"if run.uses_recipe: {line} " in " ".join((FOLDER / name).read_text().split())
