"""A second run takes its programs from the disk cache, and never gets a stale one."""

import dataclasses
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.utils.checkpoint import checkpoint

import executor_sequences
import poptorch
import tremula
from call_sequences import check_sequence
from tremula.torch.capture.origins import Origin
from tremula.torch.compile.budget import Budget
from tremula.torch.tape import cache
from tremula.torch.tape import entries as tapes
from tremula.torch.tape.digest import Digest
from tremula.torch.tape.replay import Replay
from twins import assert_same, batch, frozen, network
from warm_cache import entries, from_a_warm_cache
from written_steps.runner import check_seed


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TREMULA_NO_CACHE", raising=False)
    return tmp_path / "tremula"


@pytest.fixture
def replays(monkeypatch):
    made, original = [], Replay.__init__

    def counted(self, *args):
        made.append(self)
        original(self, *args)

    monkeypatch.setattr(Replay, "__init__", counted)
    return made


def run(program, wrap=None):
    """What `program(wrap)` sees, and the plans and facts of what it has compiled."""
    wrapped = []

    def compiled(function):
        wrapped.append(tremula.compile(function, strict=True))
        return wrapped[-1]

    torch.manual_seed(0)
    seen = [frozen(x) for x in program(wrap or compiled)]
    programs = [x for each in wrapped for x in each._function.programs.values()]
    assert programs or wrap
    return seen, [x.executable.plan_text() for x in programs], [*map(tremula.inspect, wrapped)]


def assert_same_run(got, wanted):
    assert_same(got[0], wanted[0], tolerance=0)
    assert got[1:] == wanted[1:]


def training(wrap):
    model = network(nn.Dropout(0.3))
    optimizer = torch.optim.AdamW(model.parameters())

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        (loss := (model(x + torch.randn_like(x)) - y).square().mean()).backward()
        optimizer.step()
        return loss.item()

    yield from (step(*batch()) for _ in range(6))
    yield model


def forward_only(wrap):
    model = network()
    forward = wrap(lambda x: model(x))
    for _ in range(5):
        forward(batch()[0]).square().sum().backward()
        yield model


def checkpointed(wrap):
    model = network(nn.Dropout())

    @wrap
    def step(x):
        checkpoint(model, x, use_reentrant=False).sum().backward()

    for _ in range(5):
        yield step(batch()[0]), model, torch.rand(1)


def routines_and_fallbacks(wrap):
    def function(x):
        factor = torch.linalg.qr(x.double(), mode="complete")[1].abs()
        return factor, x.sort(descending=True), x.cumsum(0), torch.special.zeta(x.abs() + 2, 1.5)

    return map(wrap(function), torch.randn(4, 5, 3))


@pytest.mark.parametrize("program", [training, forward_only, checkpointed, routines_and_fallbacks])
def test_a_second_run_compiles_nothing_and_has_the_same_bits_and_warnings(program, replays, log):
    cold, files, warnings = run(program), entries(), list(log)
    assert {name.rpartition(".")[2] for name, _ in files} == {"tape", "plan", "kernels"}
    assert bool(warnings) == (program is routines_and_fallbacks)
    replays.clear()
    assert_same_run(run(program), cold)
    assert (replays, entries(), list(log)) == ([], files, warnings * 2)
    assert_same(cold[0], run(program, lambda function: function)[0])


def test_programs_take_over_at_the_same_calls_from_a_warm_cache(monkeypatch):
    """They round otherwise than PyTorch, so an earlier one would change a seeded run's bits."""

    def facts():
        function = tremula.compile(lambda x: x.sin().sum())
        for size in [2, 3, 4, 5, 6] * 8:
            function(torch.ones(size))
        return tremula.inspect(function)

    monkeypatch.setattr(Budget, "START", 100_000.0)
    cold = facts()
    assert 1 <= cold.compilations < 5
    assert facts() == cold


def test_another_process_finds_the_entries_and_loads_no_lowering():
    script = (
        "import sys, torch, tremula\n"
        "weight = torch.ones(3, requires_grad=True)\n"
        "step = tremula.compile(lambda x: (x * weight).exp().sum().backward(), strict=True)\n"
        "for _ in range(5): step(torch.zeros(3) + 1)\n"
        "print(weight.grad.tolist(), 'tremula.torch.capture.ops' in sys.modules)"
    )
    cold = subprocess.check_output([sys.executable, "-c", script], text=True)
    files = entries()
    warm = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert cold.endswith("True\n")
    assert (warm, entries()) == (cold.replace("True", "False"), files)


# The ingredients of the key, each with its values: those on the tape, and those around it.
WORK = {
    "gain": [2.0, 3.0, 2, 0.0, -0.0],
    "table": [(1.0, 2.0, 3.0), (1.0, 2.0, 4.0), (1.0, 3.0, 2.0)],
    "rows": [5, 6],
    "dtype": [torch.float32, torch.float64],
    "is_transposed": [False, True],
    "offset": [None, 0, 3],  # of the second argument in the first one's memory
    "axis": [0, 1],
    "function": [torch.sin, torch.cos],
    "returned": [0, 1],
    "probability": [0.25, 0.5],
}
SURROUNDINGS = {
    "threads": [1, 2],
    "default_dtype": [torch.float32, torch.float64],
    "precision": ["highest", "medium"],
    "TREMULA_VECTORS": ["", "portable"],
    "TREMULA_THREADS": ["", "3"],
    "TREMULA_COSTS": ["", "tile_reads=0.01"],
    "TREMULA_DIRECT_CONVOLUTIONS": ["", "1"],
    "torch": ["2.9.0", "2.9.99"],
    "tremula": ["0.1.0", "0.1.1"],
    "source_time": [1, 2],
}


def program_of(choice):
    def function(x, other):
        x.mul_(choice["gain"])
        y = choice["function"](other) + torch.tensor(choice["table"], dtype=x.dtype)
        y = nn.functional.dropout(y, choice["probability"])
        both = (y @ x.T).cumsum(choice["axis"]), (x @ y.T).cumsum(choice["axis"])
        return both[choice["returned"]], x.signbit()

    def program(wrap):
        compiled, rows = wrap(function), choice["rows"]
        for _ in range(4):
            memory, other = (torch.randn(rows * 3 + 3, dtype=choice["dtype"]) for _ in range(2))
            other = other if choice["offset"] is None else memory[choice["offset"] :]
            x = memory[:-3].view(3, rows).T if choice["is_transposed"] else memory[:-3].view(-1, 3)
            yield compiled(x, other[: rows * 3].view(rows, 3)), x

    return program


@pytest.fixture
def surround(monkeypatch):
    threads = torch.get_num_threads()

    def apply(choice):
        torch.set_num_threads(choice["threads"])
        torch.set_default_dtype(choice["default_dtype"])
        torch.set_float32_matmul_precision(choice["precision"])
        monkeypatch.setattr(torch, "__version__", choice["torch"])
        monkeypatch.setattr(tremula, "__version__", choice["tremula"])
        sources = [("tracer.py", 100, choice["source_time"])]
        monkeypatch.setattr(cache, "_source_files", lambda: sources)
        monkeypatch.setattr(cache, "_LOADED_SOURCES", sources)
        for name in filter(str.isupper, choice):
            monkeypatch.setenv(name, choice[name])

    yield apply
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("seed", range(2))
def test_one_changed_ingredient_never_gets_a_stale_program(seed, surround, replays, monkeypatch):
    r, ingredients = random.Random(seed), WORK | SURROUNDINGS
    base = {name: r.choice(values) for name, values in ingredients.items()} | {
        "precision": "highest"
    }
    surround(base)
    first = run(program_of(base))
    for name, values in ingredients.items():
        choice = base | {name: r.choice([x for x in values if x is not base[name]])}
        surround(choice)
        replays.clear()
        got = run(program := program_of(choice))
        assert replays, f"{name} is not in the key"
        with monkeypatch.context() as patch:
            patch.setenv("TREMULA_NO_CACHE", "1")
            assert_same_run(got, run(program))
        tolerance = 0.1 if name == "precision" else 1e-4
        assert_same(got[0], run(program, lambda function: function)[0], tolerance, name)
    surround(base)
    replays.clear()
    assert_same_run(run(program_of(base)), first)
    assert not replays


def changed(value):
    """Each copy of a part of a tape that differs in one field, at any depth."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name != "data":  # a constant's checksum stands for it
                for other in changed(getattr(value, field.name)):
                    yield dataclasses.replace(value, **{field.name: other})
    elif isinstance(value, tapes.Owner):  # its place is only for the launch
        yield from (tapes.Owner(value.place, *rest) for rest in changed(value[1:]))
    elif isinstance(value, tuple):
        make = getattr(type(value), "_make", tuple)
        for k, item in enumerate(value):
            yield from (make([*value[:k], other, *value[k + 1 :]]) for other in changed(item))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, torch.dtype):
        yield torch.int8
    elif value is not None:
        yield value + ("x" if isinstance(value, str) else 1)


def test_each_field_of_a_tape_is_in_its_digest():
    origin, single = Origin("a.py:1", "layer", 0, 0), torch.float32
    constant = tapes.Constant.of(torch.ones(2))
    new = tapes.Buffer(0, 8, False, tapes.Layout((2,), (1,), 0, single), constant)
    view, mark = tapes.View(new, (2,), (1,), 0, single), tapes.Mark(0, 0)
    args, kwargs = (view, 1.5, tapes.GeneratorArgument(0)), (("dtype", single),)
    operation = tapes.Operation("aten.x", args, kwargs, (view,), (view,), single, 0, origin)
    scan = tapes.Scan((view,), 1, False, (view,), (operation,), (view,), (view,), origin)
    checks = tapes.Assumption(view, constant, origin), tapes.Finite((view,), origin)
    regions = [tapes.Region(tapes.Buffer(k, 8, True), (tapes.Owner(0, view),)) for k in (0, 1)]
    tape = tapes.Tape((operation, scan, *checks, mark, tapes.Rewind(mark)), tuple(regions))
    keys = [Digest(x).key() for x in (tape, *changed(tape))]
    assert len(set(keys)) == len(keys) > 250


def lookup_at(file, line):
    namespace = {}
    source = "\n" * line + "def lookup(table, places): return table[places].exp()"
    exec(compile(source, file, "exec"), namespace)
    return namespace["lookup"]


def test_code_that_has_moved_keeps_its_program_and_shows_its_new_lines(replays):
    table, places = torch.ones(4), torch.tensor([1, 2])
    for file, line in ("first.py", 3), ("second.py", 8):
        replays.clear()
        lookup = tremula.compile(lookup_at(file, line), strict=True)
        for _ in range(3):
            lookup(table, places)
        with tremula.profile(lookup) as profile:
            lookup(table, places)
        assert {kernel.line for kernel in profile.kernels} - {""} == {f"{file}:{line + 1}"}
    assert (len(replays), len(entries())) == (0, 3)


def test_a_function_that_reads_more_of_pythons_state_keeps_its_program(replays):
    weight = torch.randn(3)
    for settings in {"w": weight}, {"names": ["a", "b"], "sizes": [[1], [2]], "w": weight}:
        program = applying(lambda x, settings=settings: x * [*settings.values()][-1])
        assert_same(run(program)[0], run(program, lambda function: function)[0])
    assert len(replays) == 1


@pytest.mark.engine_only
def test_a_cached_check_names_the_present_line():
    for file, line in ("first.py", 3), ("second.py", 8):
        model = nn.Module()
        model.forward = lookup_at(file, line)
        with pytest.raises(tremula.Error, match=f"{file}:{line + 1}"):
            poptorch.inferenceModel(model)(torch.ones(4), torch.tensor([1, 7]))
    assert len(entries(".plan")) == 1


def applying(function):
    return lambda wrap: map(wrap(lambda x: function(x)), torch.rand(4, 3) + 2)


def test_a_decomposition_of_the_users_is_always_followed(monkeypatch):
    from tremula.torch.capture.ops.decompositions import find_decomposition

    program = applying(torch.special.airy_ai)
    run(program)
    for gain in 2, 3:
        op = torch.ops.aten.special_airy_ai.default
        monkeypatch.setitem(decomposition_table, op, lambda x, gain=gain: x * gain)
        find_decomposition.cache_clear()
        assert_same(run(program)[0][-1], run(applying(lambda x, gain=gain: x * gain))[0][-1])
    find_decomposition.cache_clear()


def test_a_custom_operator_is_lowered_in_each_run(replays):
    @torch.library.custom_op("cache_test::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    scaled.register_fake(torch.empty_like)
    program = applying(torch.ops.cache_test.scaled)
    assert_same_run(run(program), run(program))
    assert (len(replays), entries(".tape")) == (2, set())


def test_damaged_and_foreign_entries_are_misses(folder):
    run(applying(torch.cos))
    foreign = {file.suffix: file.read_bytes() for file in folder.glob("llvmcache-*")}
    for file in folder.iterdir():
        file.unlink()
    wanted = run(program := applying(torch.sin))
    whole = {file: file.read_bytes() for file in folder.glob("llvmcache-*")}
    for damage in (
        lambda _, data: b"",
        lambda _, data: data[: len(data) // 2],
        lambda _, data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda file, _: foreign[file.suffix],
    ):
        for file, data in whole.items():
            file.write_bytes(damage(file, data))
        assert_same_run(run(program), wanted)
        assert {file: file.read_bytes() for file in whole} == whole


def test_a_folder_that_cannot_be_made_or_is_turned_off_costs_only_the_cache(folder, monkeypatch):
    folder.write_text("a file is in the way")
    first = run(applying(torch.sin))
    folder.unlink()
    monkeypatch.setenv("TREMULA_NO_CACHE", "1")
    assert_same_run(run(applying(torch.sin)), first)
    assert not folder.exists()


def test_writing_an_entry_takes_over_no_signal():
    script = (
        "import os, signal, tremula._engine as engine\n"
        "engine.CacheEntry('tape', b'key').store([b'contents'])\n"
        "os.kill(os.getpid(), signal.SIGUSR1)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGUSR1
    assert len(entries()) == 1


def test_the_cache_stays_below_its_limit(folder):
    folder.mkdir()
    (folder / "llvmcache.timestamp").touch()  # as if it had just been pruned
    with open(old := folder / "llvmcache-old.plan", "wb") as file:
        file.truncate(1 << 30)
    os.utime(old, (old.stat().st_atime - 60,) * 2)
    tremula._engine.CacheEntry("tape", b"key").store([bytes(33 << 20)])
    assert [Path(name).suffix for name, _ in entries()] == [".tape"]


@pytest.mark.engine_only
def test_a_loaded_export_is_cached(tmp_path):
    x = batch()[0]
    tremula.export(network(), path := tmp_path / "model", x)
    results = []
    for _ in range(2):
        before, loaded = entries(), tremula.load(path)
        results.append((loaded(x), entries() - before))
    (cold, written), (warm, rewritten) = results
    assert_same(frozen(warm), frozen(cold), tolerance=0)
    assert written
    assert not rewritten


@pytest.mark.parametrize("seed", range(100, 103))
def test_the_fuzzers_from_a_warm_cache(seed):
    from_a_warm_cache(check_sequence, seed)
    from_a_warm_cache(executor_sequences.check_sequence, seed)
    assert not from_a_warm_cache(check_seed, seed).aspect
