"""Writes random functions of plain Python, and runs them with random runs outlined.

It needs only the standard library, so any Python can run it: `random_functions.py FIRST COUNT`.
"""

import contextlib
import random
import re
import sys
import tempfile
import traceback

from tremula.source import frames, sites
from tremula.source.outlining import Outlined

PRELUDE = """
import contextlib
log, part, g = [], 7, 1
def note(x):
    log.append(x)
    return x
def risky(x):
    if note(x) % 3 == 0:
        raise (KeyError, ValueError, StopIteration)[x // 3 % 3](x)
    return x
@contextlib.contextmanager
def manager(swallows):
    try:
        yield note(5)
    except LookupError:
        if not swallows:
            raise
    finally:
        note(6)
class Base:
    def base(self):
        return 4
"""
# Each defines `call`.
FORMS = [
    "def call(a, b, depth=0):\n    global g\n    <start>\n    <body>",
    "def make(n):\n    def call(a, b, depth=0):\n        nonlocal n\n        <start>\n"
    "        <body>\n    return call\ncall = make(2)",
    "class Task(Base):\n    __scale = 3\n    def run(self, a, b, depth=0):\n        <start>\n"
    "        <body>\ncall = Task().run",
]
STARTS = ["c = d = e = n = 1", "c = d = e = n = 2", "c = d = n = 0", "c = n = 3"]
VARIABLES = "abcdenabcd"
LEAVES = ["<v>", "<v>", "<v>", "0", "1", "2", "5", "g", "part"]
EXPRESSIONS = [
    "(<x> + <x>) % 11",
    "note(<x>)",
    "risky(<x>)",
    "(<x> if <x> % 2 else <x>)",
    "(<x> and <x>)",
    "(<v> := <x>)",
    "sum([c + <leaf> for c in range(2)])",
    "sum([<leaf> for d in range(2)])",
    "sum([part + 1 for part in range(2)])",
    "sum([(w := k + <leaf>) for k in range(2)]) + w",
    "sum([f() for f in [lambda: j for j in range(2)]])",
    "sum(<leaf> for _ in range(2))",
    "(lambda k=<x>: k + <leaf>)()",
    "len(str(sys.exc_info()[0]))",
    "<special>",
]
SIMPLE = [
    *["<v> = <x>", "note(<x>)"] * 4,
    "<v> += <x>",
    "g = <x>",
    "<v>, <v> = <x>, <x>",
    "<v>, *rest = [<x>] * (<x> % 3)",
    "t: int = <x>\nnote(t)",
    "assert <x> != 1",
    "if <x> == 2:\n    del <v>",
    "e = <x>\nnote(e)\ndel e",
    "b = <x>\nif <x> % 2:\n    del b\n    b = <x>",
    "if <x> == 1:\n    raise",
    "if <x> % 2:\n    return <x>",
    "if depth == 0:\n    note(len(list(iterate(call(<x>, 1, 1)))))",
    "def inner():\n    nonlocal a\n    a += 1\nnote(inner())",
    "<jump>",
    "<jump>",
    "<yield>",
]
COMPOUND = [
    "if <x> % 2:\n    <block>",
    "if <x> % 2:\n    <block>\nelse:\n    <block>",
    "for <v> in range(<x> % 4):\n    <loop>",
    "for _ in map(risky, (1, 2, <x>)):\n    <loop>\nelse:\n    <block>",
    "while len(log) % 5 and note(len(log) < 300):\n    <loop>\nelse:\n    <block>",
    "try:\n    <block>\nexcept LookupError:\n    <block>",
    "try:\n    <block>\nexcept Exception as error:\n    note(lines(error))\n    <block>",
    "try:\n    <block>\nexcept (KeyError, NameError) as e:\n    e = 1\nelse:\n    <block>",
    "try:\n    <block>\nexcept ValueError:\n    raise\nfinally:\n    <block>",
    "try:\n    <block>\nfinally:\n    <block>",
    "with manager(<x> % 2) as <v>:\n    <block>",
    "with contextlib.suppress(Exception):\n    <block>",
    "match [<x>, <x>]:\n    case [1, <v>]:\n        <block>\n    case [<v>, _] if <x>:\n"
    "        <block>",
]
if sys.version_info >= (3, 11):
    COMPOUND.append("try:\n    <v> = risky(<x>)\nexcept* KeyError:\n    <v> = <x>")


class Writer:
    def __init__(self, generator):
        self.random, self.form = generator, generator.choice(FORMS)
        self.yields = generator.random() < 0.3

    def fill(self, template, depth, in_loop):
        def expand(match):
            line = template[: match.start()].rpartition("\n")[2]
            indent = "\n" + " " * (len(line) - len(line.lstrip()))
            return self.expand(match[1], depth, in_loop).replace("\n", indent)

        return re.sub(r"<(\w+)>", expand, template)

    def expand(self, hole, depth, in_loop):
        choose = self.random.choice
        if hole in ("body", "block", "loop"):
            count = self.random.randint(*((3, 6) if hole == "body" else (1, 3)))
            kinds = [choose([SIMPLE, COMPOUND]) if depth < 3 else SIMPLE for _ in range(count)]
            in_loop = in_loop or hole == "loop"
            return "\n".join(self.fill(choose(kind), depth + 1, in_loop) for kind in kinds)
        methods = ["super().base()", "self.__scale", "len(__class__.__name__)"]
        templates = {
            "x": choose([LEAVES, LEAVES, EXPRESSIONS]),
            "leaf": LEAVES,
            "v": VARIABLES,
            "start": STARTS,
            "special": methods if "class" in self.form else ["3"],
            "jump": ["if <x> % 2:\n    break", "if <x> % 2:\n    continue"] * in_loop or ["pass"],
            "yield": ["<v> = yield <x>", "yield from range(<x> % 3)"] * self.yields or ["pass"],
        }
        return self.fill(choose(templates[hole]), depth, in_loop)

    def source(self):
        return PRELUDE + self.fill(self.form, 0, False) + "\n"


def lines(error):
    entries = [(x.name, x.lineno) for x in traceback.extract_tb(error.__traceback__)]
    return type(error).__name__, entries, error.__context__ is None


def iterate(result):
    """A generator is sent values, has an exception thrown into it, and is closed."""
    if not hasattr(result, "throw"):
        yield result
        return
    try:
        yield from (next(result), result.send(1), result.throw(KeyError()), result.send(2))
    except StopIteration as stop:
        yield stop.value
    finally:
        while result.gi_frame:
            with contextlib.suppress(RuntimeError):  # it has yielded again
                result.close()


def outcome(names, a, b):
    try:
        return list(iterate(names["call"](a, b)))
    except Exception as error:
        return lines(error)


def outcomes(code):
    exec(code, names := {"sys": sys, "lines": lines, "iterate": iterate})
    results = [outcome(names, a, b) for a in range(3) for b in (1, 2)]
    try:
        raise IndexError
    except IndexError:  # a bare `raise` finds it
        results.append(outcome(names, 1, 1))
    return results, names["log"], names["g"]


def with_all_sites(code):
    """Each function has sites, and they are all on."""
    new = code if code.co_name == "<module>" else sites.prepared(code) or code
    if found := sites.sites_of(new):
        found.on.update(range(found.body.count))
    return sites.with_inner_code(new, with_all_sites)


def run_from(body, number):
    """The longest that may start at that statement."""
    every = [x for statement in body.statements for x in statement.walk()]
    blocks = [body.statements, *(block for x in every for block in x.blocks.values())]
    block = next(block for block in blocks if every[number] in block)
    rest = block[block.index(every[number]) :]
    can_move, run = next(body.runs_in(rest))
    return run if can_move else []


class RandomRuns:
    """A handler of sites. Half of its runs hand back no more than a program would."""

    def __init__(self, generator, share=0.5, as_programs=0.5):
        self.random, self.share, self.as_programs = generator, share, as_programs
        self.outlined, self.taken = {}, 0

    def __call__(self, found, number, frame, cells):
        if self.random.random() > self.share:
            return 0
        if (found, number) not in self.outlined:
            run = run_from(found.body, number)
            length = self.random.randint(1, len(run)) if self.share < 1 and run else len(run)
            self.outlined[found, number] = run and Outlined(found.body, run[:length])
        if not (outlined := self.outlined[found, number]):
            return 0
        self.taken += 1
        (function, first), inputs = outlined.arguments(frame, cells)
        try:
            result = function(first, **inputs)
        except BaseException as error:
            sites.current.traceback = error, outlined.recover(frame, error)
            raise
        if self.random.random() < self.as_programs:
            frames.take_frame()
        return outlined.finish(frame, result)


@contextlib.contextmanager
def handling(handler):
    outer, sites.current.handler = sites.current.handler, handler
    try:
        yield handler
    finally:
        sites.current.handler = outer


def check_seed(seed):
    """Gives the number of runs that were taken."""
    generator = random.Random(seed)
    source = Writer(generator).source()
    with tempfile.NamedTemporaryFile("w", suffix=f"_{seed}.py") as file:
        print(source, file=file, flush=True)
        code = compile(source, file.name, "exec")
        wanted = outcomes(code)
        with handling(RandomRuns(generator)) as handler:
            got = outcomes(with_all_sites(code))
    assert got == wanted, f"Seed {seed}:\n{source}\n{got}\n{wanted}"
    return handler.taken


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(check_seed, range(first, first + count))), "runs were taken")
