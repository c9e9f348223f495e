"""A function means the same with sites, and with any of its runs outlined."""

import contextlib
import random
import types
import warnings
import weakref

import pytest

from random_functions import RandomRuns, check_seed, handling, with_all_sites
from tremula.source.sites import prepared, sites_of


def split(function, *arguments, as_programs=0):
    """Calls it with its longest runs outlined."""
    code = with_all_sites(function.__code__)
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    with handling(RandomRuns(random.Random(0), 1, as_programs)) as handler:
        result = copy(*arguments)
    assert handler.taken
    return result


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_random_functions():
    assert sum(map(check_seed, range(60))) > 3000


class Thing:
    pass


class Finalized:
    def __del__(self):
        pass


def is_kept(make):
    owner = make()
    reference = weakref.ref(owner)
    import gc  # it ends the run

    return gc and reference() is not None


def test_a_variable_that_nothing_reads_keeps_its_object():
    assert split(is_kept, Thing)
    assert split(is_kept, Finalized, as_programs=1)


@pytest.mark.parametrize("as_programs", [0, 1])
def test_a_variable_lets_go_of_its_old_object(as_programs):
    def function():
        unread, read = Thing(), Thing()
        references = weakref.ref(unread), weakref.ref(read)
        import gc

        for _ in range(2):
            unread = read = gc
        import sys

        return [x() for x in references], read is not sys

    # The first run is a plain one, as it is before there is a program.
    code = with_all_sites(function.__code__)
    plain, later = RandomRuns(random.Random(0), 1, 0), RandomRuns(random.Random(0), 1, as_programs)
    with handling(lambda sites, number, *rest: (later if number else plain)(sites, number, *rest)):
        assert types.FunctionType(code, globals())() == ([None, None], True)
    assert later.taken


def test_a_lambda_keeps_its_name():
    def function():
        return (lambda: 0).__qualname__

    assert split(function).endswith("function.<locals>.<lambda>")


@pytest.mark.parametrize(
    ("decorator", "line", "has_sites"),
    [
        ("", "x.eval(); y = x.dir, x.locals, vars(x), eval('1', {})", True),
        ("", "dir = x; print(dir)", True),
        ("", "print(locals())", False),
        ("", "print(eval('x'))", False),
        ("", "y = vars", False),
        ("", "x.query('a > @x')", False),
        ("", "breakpoint()", False),
        ("", "sys._getframe()", False),
        ("", "x = x.other; super().f()", False),
        ("@torch.no_grad()", "x", True),
        ("@numba.njit(cache=True)", "x", False),
    ],
)
def test_which_functions_stay_whole(tmp_path, decorator, line, has_sites):
    (path := tmp_path / "module.py").write_text(f"{decorator}\ndef f(x):\n    {line}\n")
    constants = compile(path.read_text(), str(path), "exec").co_consts
    code = prepared(next(x for x in constants if type(x) is types.CodeType))
    assert bool(code and sites_of(code)) == has_sites


def described(error):
    return type(error), error.args, error.name


def reads_an_unbound_cell(way):
    if way == "never":
        captured = None
    inner = lambda: captured  # noqa: E731
    if way == "handler":
        try:
            return captured
        except UnboundLocalError as error:
            return described(error)
    if way == "with":
        with contextlib.suppress(UnboundLocalError):
            return captured
        return "suppressed"
    return inner() if way == "inner" else captured


@pytest.mark.parametrize("way", ["plain", "handler", "with", "inner"])
def test_an_unbound_captured_variable_raises_as_in_plain_python(way):
    def outcome(call, *arguments):
        try:
            return call(*arguments)
        except NameError as error:
            return described(error), error.__context__

    assert outcome(split, reads_an_unbound_cell, way) == outcome(reads_an_unbound_cell, way)


def test_a_run_deletes_only_a_variable_that_it_has_assigned():
    def function(given):
        references = [weakref.ref(given)]
        del given
        is_gone = references[0]() is None
        own = Thing()
        references.append(weakref.ref(own))
        del own
        return is_gone, references[1]() is None

    body = sites_of(prepared(function.__code__)).body
    runs = [(can_move, len(run)) for can_move, run in body.runs_in(body.statements)]
    assert runs == [(True, 1), (False, 1), (True, 5)]
    assert split(function, Thing())[1]


def test_preparing_code_neither_warns_nor_makes_a_warning_repeat(tmp_path):
    (path := tmp_path / "old.py").write_text(text := "def f(x):\n    return x is 1, '\\d'\n")
    with pytest.warns((SyntaxWarning, DeprecationWarning)):
        exec(compile(text, str(path), "exec"), names := {})
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("once", stacklevel=1)
            assert prepared(names["f"].__code__)
    assert [str(x.message) for x in shown] == ["once"]
