"""The IR as StableHLO, run by XLA, against the interpreter."""

import functools
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tremula._engine as engine
from tremula.core import devices
from tremula.core.arrays import numpy_dtype
from tremula.core.values import Graph, apply
from tremula.xla.executable import XlaExecutable

ROOT = Path(__file__).parents[3]
DType = engine.DType


@pytest.fixture(autouse=True)
def _on_xla(monkeypatch):
    if devices.environment.device() != "cuda":
        monkeypatch.setenv("TREMULA_DEVICE", "xla-cpu")


def both(program, inputs):
    """The outputs and variables after two calls: XLA's, and the interpreter's."""
    reference, state = devices.engine_state(), devices.new_state({})
    interpreter = engine.Executable(
        program,
        reference,
        engine.KernelLibrary(),
        True,
        False,
        False,
        0,
        "",
        lambda *_: None,
    )
    outcomes = []
    for executable, kept in (
        (XlaExecutable(program, state, 1, False), state),
        (interpreter, reference),
    ):
        arrays = [np.empty(t.shape, numpy_dtype(t.dtype)) for t in program.outputs]
        for _ in range(2):
            executable.run(inputs, arrays, None)
        for variable in program.variables:
            arrays.append(np.empty(variable.type.shape, numpy_dtype(variable.type.dtype)))
            kept.read_into(variable.name, arrays[-1])
        outcomes.append(arrays)
    return zip(*outcomes)


@functools.cache
def random_programs():
    if not (ROOT / "build/engine_tests").exists():
        pytest.skip("the engine's tests are not built")
    command = ["--gtest_also_run_disabled_tests", "--gtest_filter=*PrintRandomPrograms"]
    printed = subprocess.check_output([ROOT / "build/engine_tests", *command], text=True)
    return re.findall("<program>(.*?)</program>", printed, re.DOTALL)


SLICES, PER_SLICE = 4, 25


@pytest.mark.parametrize("number", range(SLICES))
def test_random_programs(number):
    random = np.random.default_rng(number)
    for text in random_programs()[number * PER_SLICE :][:PER_SLICE]:
        program = engine.Program.parse(text)
        inputs = [random.integers(-3, 5, t.shape).astype("f") for t in program.inputs]
        for actual, expected in both(program, inputs):
            np.testing.assert_array_equal(actual, expected, text)


def test_those_programs_have_every_op():
    tables = "".join(file.read_text() for file in (ROOT / "src/ir").glob("ops_*.cpp"))
    ops = set(re.findall(r'OpDef\{Op::\w+, "(\w+)"', tables))
    used = set(
        re.findall(
            r"^\s*(?:%\w+ = )?(\w+)", "".join(random_programs()[: SLICES * PER_SLICE]), re.MULTILINE
        )
    )
    # The tests below and in test_devices.py have these; a step leaves no all_gather, and a repair
    # comes only from passes that do not run for XLA.
    assert ops - used <= {"elementwise", "iota", "check", "host_call", "all_gather", "repair"}
    assert len(ops) > 20


FLOATS = [0, -0.0, 0.3, -0.7, 1, -1, 2.5, -3.5, 17.25, 1e-6, 6e4, np.inf, -np.inf, np.nan]
WHOLES = [0, 1, -1, 2, -7, 5, 8, 31, 32, 64, 100, 127, -128]


def named(unary, binary):
    return [(name, 1) for name in unary.split()] + [(name, 2) for name in binary.split()]


FUNCTIONS = {
    "Any|Compare": named("copy neg abs", "add sub mul div rem max min eq ne lt le"),
    "Float": named(
        "floor ceil round trunc sqrt exp expm1 log log1p tanh erf sin cos tan asin acos atan sinh "
        "cosh asinh acosh atanh erfc lgamma",
        "pow atan2",
    ),
    "Integer": named("not", "and or xor shift_left shift_right"),
}


@pytest.mark.skipif(not (ROOT / "src").exists(), reason="it reads the engine's source")
def test_those_are_all_functions():
    table = (ROOT / "src/ir/functions.cpp").read_text()
    for signatures, listed in FUNCTIONS.items():
        found = re.findall(rf'FnDef\{{"(\w+)", (\d), (?:{signatures})', table)
        assert {(name, int(arity)) for name, arity in found} == set(listed)


@pytest.mark.parametrize("dtype", DType, ids=lambda dtype: dtype.name)
def test_every_function_and_conversion(dtype):
    is_float = "f" in dtype.name
    graph, numbers = Graph(), np.array(FLOATS if is_float else WHOLES)
    inputs = [x.ravel() for x in np.meshgrid(numbers, numbers)]
    a, b = (graph.input(DType.f64 if is_float else DType.i64, x.shape).to(dtype) for x in inputs)
    known = FUNCTIONS["Any|Compare"] + FUNCTIONS["Float" if is_float else "Integer"]
    if dtype == DType.bool:
        known = [(f, n) for f, n in known if not re.match("neg|abs|add|sub|mul|div|rem|shift", f)]
    results = {name: apply(name, *[a, b][:arity]) for name, arity in known}
    results |= {f"to {other.name}": a.to(other) for other in DType}
    results |= {"select": apply("select", a < b, a, b), "argsort": a.argsort(0)}
    results |= {r: a.reshape([len(numbers), -1]).reduce(r, [1]) for r in ("max", "min", "argmax")}
    bits = graph.full((), 0x0123456789ABCDEF, DType.i64).random_bits(a.shape)
    results["random"] = bits
    if dtype == DType.f32:
        scaled = a * (graph.arange(a.size, dtype) * 0.0137)
        results |= {half.name: scaled.rounded_by(bits, half) for half in (DType.f16, DType.bf16)}
        results["bitcast"] = bits.bitcast(dtype).bitcast(DType.i32)
    plain = [x.widened() for x in results.values()]
    program = graph.engine.finish([x.node for x in plain])
    for (name, value), (actual, expected) in zip(results.items(), both(program, inputs)):
        is_exact = name in ("f16", "bf16") or actual.dtype.kind != "f"
        tolerance = (
            0
            if is_exact
            else {"f16": 1e-3, "bf16": 8e-3, "f32": 1e-5, "f64": 1e-12}[value.dtype.name]
        )
        if is_exact:
            np.testing.assert_array_equal(actual, expected, name)
        else:
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("divisor", [3, 41, 47, 1000])
def test_a_whole_quotient_is_not_cut_to_the_one_below(divisor):
    graph, wholes = Graph(), np.arange(1, 5000)
    x, y = (graph.input(DType.f32, wholes.shape) for _ in range(2))
    results = (x / y).map("floor"), (x / divisor).map("trunc"), (x / y).to(DType.i32)
    inputs = [(wholes * divisor).astype("f"), np.full(wholes.shape, divisor, "f")]
    for actual, _ in both(graph.engine.finish([each.node for each in results]), inputs):
        np.testing.assert_array_equal(actual, wholes)


@pytest.mark.parametrize("dtype", [DType.f16, DType.f32, DType.f64], ids=lambda dtype: dtype.name)
def test_quotients_roots_and_remainders_are_rounded_as_ieee_says(dtype):
    """XLA would multiply by a constant's inverse, join two divisors, and invert a root."""
    graph, random = Graph(), np.random.default_rng(0)
    special = [x.ravel() for x in np.meshgrid([0, -0.0, 1, -3, np.inf, np.nan], [0, 7, np.inf])]
    wholes = np.arange(1, 1000)
    a = np.concatenate([special[0], wholes * 49, wholes**2 % 2048, random.uniform(1, 9, 999)])
    b = np.concatenate([special[1], np.full(999, 49), wholes, random.uniform(1, 9, 999)])
    a, b = inputs = [x.astype(numpy_dtype(dtype)) for x in (a, b)]
    x, y = (graph.input(dtype, a.shape) for _ in range(2))
    root = y.map("sqrt")
    results = x / y, x / 49, x / y / y, root, x / root, 1 / root, apply("rem", x, y), x / 49 < y
    with np.errstate(all="ignore"):
        root = np.sqrt(b)
        expected = a / b, a / 49, a / b / b, root, a / root, 1 / root, np.fmod(a, b), a / 49 < b
    outcomes = both(graph.engine.finish([each.node for each in results]), inputs)
    for (actual, _), wanted in zip(outcomes, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
