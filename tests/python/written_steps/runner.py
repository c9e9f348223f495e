"""Runs a script plain and compiled, and compares the two after each statement of its caller."""

import ast
import contextlib
import contextvars
import dataclasses
import functools
import io
import itertools
import random
import sys
import tempfile
import traceback
import types
import warnings

import numpy as np
import pytest
import torch

import tremula
from support import logged
from written_steps.rounding import OtherRounding
from written_steps.script import STEADY_CALLS, write_script
from written_steps.snapshots import SCRIPT, Floats, Snapshot, differs, first_difference
from written_steps.splitting import RandomSplitter


@dataclasses.dataclass
class Event:
    """What could be seen after one statement."""

    statement: ast.stmt
    error: Exception | None
    facts: dict


@dataclasses.dataclass
class Outcome:
    source: str
    is_split: bool
    is_compiled: bool
    aspect: str = ""  # of the first difference, if there is one
    difference: str = ""
    line: int = 0
    ill_conditioned: int = 0  # scripts of this seed that were passed over

    def __str__(self):
        return f"After line {self.line}, {self.difference}\n\n{self.source}\n"


class Compiler:
    """A `wrap` that notes whether a program ran any of the calls."""

    def __init__(self):
        self.is_compiled = False

    def __call__(self, function):
        compiled = tremula.compile(function)

        def step(*arguments):
            before = tremula.inspect(compiled).eager_calls
            result = compiled(*arguments)
            self.is_compiled |= tremula.inspect(compiled).eager_calls == before
            return result

        return step


@contextlib.contextmanager
def fresh_module(source):
    """An empty module with a file, as a user's has. The process's settings are restored after."""
    with (
        tempfile.NamedTemporaryFile("w", suffix=".py") as file,
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.simplefilter("ignore")
        print(source, file=file, flush=True)
        module = types.ModuleType(SCRIPT)
        module.__file__, module.patch = file.name, patch
        patch.setitem(sys.modules, SCRIPT, module)
        torch.default_generator.manual_seed(0), random.seed(0), np.random.seed(0)
        try:
            yield module
        finally:
            torch.set_default_dtype(torch.float32)
            if torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(False)


def run(source, wrap):
    """The events from the definition of `step` on. An error before that is raised."""
    events, context = [], contextvars.copy_context()
    with fresh_module(source) as module, contextlib.redirect_stdout(io.StringIO()) as printed:
        module.wrap, names = wrap, vars(module)
        if is_split := isinstance(wrap, RandomSplitter):
            wrap.drop_thresholds(module.patch)
        for statement in ast.parse(source).body:
            code, error = compile(ast.Module([statement], []), module.__file__, "exec"), None
            code = wrap.prepare(code) if is_split else code
            try:
                context.run(exec, code, names)
            except Exception as raised:
                if "step" not in names:
                    raise
                error = raised
            if "step" in names:
                hidden = "wrap", "step", "patch"
                shown = {k: v for k, v in names.items() if k[0] != "_" and k not in hidden}
                facts = {("the statement", "exception"): type(error).__name__}
                facts |= context.run(Snapshot, shown).facts
                facts["the output", "text"] = printed.getvalue()
                facts["the generator", "state"] = hash(torch.get_rng_state().numpy().tobytes())
                facts["NumPy's generator", "state"] = np.random.get_state()[2]
                facts["the thread", "grad mode"] = torch.is_grad_enabled()
                events.append(Event(statement, error, facts))
    return events


def run_plain(source):
    return run(source, lambda function: function)


def depends_on_rounding(source, plain, index, key):
    """Whether other rounding errors alone change that fact of that event."""
    for seed in range(3):
        with OtherRounding(seed):
            if differs(run_plain(source)[index].facts, plain[index].facts, key):
                return True
    return False


def have_overflowed(got, wanted):
    """The order of a sum decides between an infinity and a NaN."""
    if not (isinstance(got, Floats) and isinstance(wanted, Floats)):
        return False
    return len(wanted.values) > 1 and not np.isfinite(got.values + wanted.values).any()


def is_half_a_backward_pass(got, wanted, key):
    """Both raised, and PyTorch had accumulated some gradients by then, as docs/compile.md says."""
    have_raised = got.error is not None and type(got.error) is type(wanted.error)
    return have_raised and key[0].endswith(".grad") and "step(" not in ast.unparse(got.statement)


def describe(got, wanted, key):
    path, aspect = key
    text = f"the {aspect} of {path} is {got.facts.get(key, 'missing')}, "
    text += f"not {wanted.facts.get(key, 'missing')}."
    if error := got.error or wanted.error:
        text += "\n" + "".join(traceback.format_exception(error, limit=-3))
    return text


def compare(source, plain, is_split=False):
    """Gives None if the twins differ, but rounding can explain that."""
    compiler = RandomSplitter() if is_split else Compiler()
    with logged() as messages:
        events = run(source, compiler)
    outcome = functools.partial(Outcome, source, is_split, compiler.is_compiled)
    for index, (got, wanted) in enumerate(zip(events, plain, strict=True)):
        if key := first_difference(got.facts, wanted.facts):
            if is_half_a_backward_pass(got, wanted, key):
                break
            if have_overflowed(got.facts.get(key), wanted.facts.get(key)):
                return None
            if key[1] == "value" and depends_on_rounding(source, plain, index, key):
                return None
            return outcome(key[1], describe(got, wanted, key), got.statement.lineno)
    if bugs := [message for message in messages if "a bug in Tremula" in message]:
        return outcome("log", bugs[0], events[-1].statement.lineno)
    return outcome()


def check_seed(seed, is_split=False):
    """Writes another script if one mostly raises, or if its results depend on rounding."""
    ill_conditioned = 0
    for attempt in itertools.count():
        source = write_script(random.Random(f"{seed} {attempt}"), has_flows=is_split)
        plain = run_plain(source)
        if sum(event.error is not None for event in plain[: STEADY_CALLS + 1]) > 1:
            continue
        if outcome := compare(source, plain, is_split):
            return dataclasses.replace(outcome, ill_conditioned=ill_conditioned)
        ill_conditioned += 1
