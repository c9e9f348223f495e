"""Decides which runs of statements are parts, and cuts one apart where it met an obstacle."""

import ast
import gc
import itertools
import math
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tremula.source.sites import Sites, prepared, sites_of, with_inner_code
from tremula.source.statements import Run, Statement
from tremula.torch.compile.blame import Blame, Place
from tremula.torch.compile.parts.part import FEWEST_OPERATORS, Part
from tremula.torch.compile.parts.probe import Probe
from tremula.torch.compile.parts.reading import line_that_reads
from tremula.torch.obstacles import Kind, Obstacle
from tremula.torch.reads import trust
from tremula.torch.reads.guards import accept_equivalents

PATIENCE = 3  # a run's first calls often set things up, and many have no more
_plans = weakref.WeakSet["Plan"]()  # which share the sites of a function


def give_sites(codes: Iterable[types.CodeType]) -> dict[types.CodeType, Sites]:
    """Every function with one of these codes has sites from its next call on."""
    found, replacements = {}, {}
    for code in codes:
        is_users = code.co_name.isidentifier() and trust.of_code(code, {}) is trust.Trust.USER
        if is_users and (new := prepared(code)) and (sites := sites_of(new)):
            found[code] = sites
            if new is not code:
                replacements[code.co_filename, code.co_name, code.co_firstlineno] = code, new
    if replacements:
        _replace_everywhere(replacements)
    return found


def _replace_everywhere(replacements: dict[Any, tuple[types.CodeType, types.CodeType]]) -> None:
    """Also where code is a constant of an outer function's. Guards follow, or all would fail."""
    files = {file for file, _, _ in replacements}
    seen: list[types.CodeType] = []  # which keeps their ids taken
    by_id: dict[int, types.CodeType] = {}

    def replaced(code: types.CodeType) -> types.CodeType:
        if id(code) not in by_id:
            key = code.co_filename, code.co_name, code.co_firstlineno
            old, new = replacements.get(key, (None, code))
            seen.append(code)
            by_id[id(code)] = with_inner_code(new if old == code else code, replaced)
        return by_id[id(code)]

    for function in gc.get_objects():
        if type(function) is types.FunctionType and function.__code__.co_filename in files:
            function.__code__ = replaced(function.__code__)
    accept_equivalents(by_id)


def outermost_workers(probe: Probe) -> Iterable[Sites]:
    """Gives sites to the first function in each chain of calls that can have them."""
    firsts = (next((x for x in chain if _can_have_sites(x)), None) for chain in probe.calls())
    codes = dict.fromkeys(filter(None, firsts))
    return give_sites(x for x in codes if probe.operators_under(x) >= FEWEST_OPERATORS).values()


def _can_have_sites(code: types.CodeType) -> bool:
    return code.co_name.isidentifier() and prepared(code) is not None


def path_to(run: Run, line: int) -> list[Statement]:
    """The statements around a line, from the outermost."""
    for statement in run:
        if statement.has_line(line):
            inner = (path_to(block, line) for block in statement.blocks.values())
            return [statement, *next(filter(None, inner), ())]
    return []


class Plan:
    def __init__(self) -> None:
        self.parts: dict[tuple[Sites, int], Part] = {}  # by their first statements
        self._planned: set[Sites] = set()
        self._opened_loops: set[tuple[Sites, int]] = set()  # whose bodies have had their parts
        self.loops_left_to_callees: set[tuple[str, int]] = set()  # by their functions' first lines
        _plans.add(self)

    def _put(self, sites: Sites, run: Run, patience: float) -> Part:
        assert sites.body
        part = self.parts[sites, run[0].number] = Part(sites.body, run, patience)
        sites.on.add(run[0].number)
        return part

    def switch_off(self, sites: Sites, number: int) -> bool:
        """The site of a retired part, unless something else needs it."""
        parts = (plan.parts.get((sites, number)) for plan in list(_plans))
        counts_calls = number == 0 and sites.fallback is not None
        if counts_calls or any(x and not x.is_retired for x in parts):
            return False
        sites.on.discard(number)
        return True

    def parts_around(self, frame: types.FrameType | None) -> Iterator[Part]:
        """Those whose statements it and its callers are running in place."""
        while frame:
            if found := sites_of(frame.f_code):
                own = [part for (sites, _), part in self.parts.items() if sites is found]
                yield from (x for x in own if path_to(x.run, frame.f_lineno))
            frame = frame.f_back

    def add(self, sites: Sites, run: Run, patience: float = PATIENCE) -> list[Part]:
        """All of the run, but for the statements that must stay in their frame."""
        assert sites.body
        added = []
        for can_move, statements in sites.body.runs_in(run):
            if can_move:
                added.append(self._put(sites, statements, patience))
                continue
            for block in (x for statement in statements for x in statement.blocks.values()):
                added += self.add(sites, block, patience)
        return added

    def add_function(self, sites: Sites, patience: float = PATIENCE) -> list[Part]:
        """Unless it has parts already."""
        if sites in self._planned or sites.body is None:
            return []
        self._planned.add(sites)
        return self.add(sites, sites.body.statements, patience)

    def has_loop(self, sites: Sites, line: int) -> bool:
        return any(x.is_loop for x in path_to(sites.body.statements if sites.body else (), line))

    def add_training_loops(self, sites: Sites, patience: float = PATIENCE) -> list[Part]:
        """Those that call a `backward` or a `step`."""
        nodes = ast.walk(sites.body.syntax.definition) if sites.body else ()
        called = (x.func for x in nodes if isinstance(x, ast.Call))
        lines = [x.lineno for x in called if getattr(x, "attr", "") in ("backward", "step")]
        return [part for line in lines for part in self.add_loop(sites, line, patience)]

    def add_loop(self, sites: Sites, line: int, patience: float = PATIENCE) -> list[Part]:
        """The body of the innermost loop around a line, and what lies between the other loops."""
        assert sites.body
        loops = [x for x in path_to(sites.body.statements, line) if x.is_loop]
        if not loops or (sites, loops[-1].number) in self._opened_loops:
            return []
        self._planned.add(sites)
        self._opened_loops.add((sites, loops[-1].number))
        for key in [key for key in self.parts if key[0] is sites]:
            if self.parts[key].run[0].number <= loops[-1].number < self.parts[key].run[-1].end:
                del self.parts[key]
        self._add_between_loops(sites, sites.body.statements, loops[-1], patience)
        return self.add(sites, loops[-1].blocks["body"], patience)

    def _add_between_loops(
        self, sites: Sites, run: Run, skipped: Statement, patience: float
    ) -> None:
        def has_loop(statement: Statement) -> bool:
            return any(x.is_loop for x in statement.walk())

        for is_opened, group in itertools.groupby(run, has_loop):
            statements = list(group)
            if not is_opened and (sites, statements[0].number) not in self.parts:
                self.add(sites, statements, patience)
            for statement in statements if is_opened else ():
                for block in statement.blocks.values() if statement is not skipped else ():
                    self._add_between_loops(sites, block, skipped, patience)

    # Splitting.

    def split(self, sites: Sites, part: Part, obstacle: Obstacle, blame: Blame) -> Part | None:
        """Gives a part that never runs, in the place of the statement with the obstacle.

        None, if that is not known, so that its smaller parts have yet to find it.
        """
        del self.parts[sites, part.run[0].number]
        places = [x for x in blame.places if x.code.co_name.isidentifier() or x is blame.places[0]]
        if places and not path_to(part.run, places[0].line):
            places = []
        if len(places) <= 1 and (not places or places[0].line == places[0].code.co_firstlineno):
            line = line_that_reads(part.run, blame.source)  # a frame's names are read as it starts
            places = [Place(part.body.code, line)] if line else places
        if not places:
            self._split_blindly(sites, part, obstacle)
            return None
        working = [x for x in places[1:] if part.probe.operators_under(x.code) >= FEWEST_OPERATORS]
        given = give_sites(x.code for x in working)
        steps = [(sites, part.run, places[0].line)]
        for code, line in (x for x in working if x.code in given):
            inner = given[code]
            if inner.body and inner not in self._planned:
                self._planned.add(inner)
                if line == code.co_firstlineno:
                    line = line_that_reads(inner.body.statements, blame.source) or line
                steps.append((inner, inner.body.statements, line))
        return self._cut_all(steps, part.probe, at_a_loop=obstacle.kind is Kind.LENGTH)

    def _cut_all(
        self, steps: Sequence[tuple[Sites, Run, int]], probe: Probe, at_a_loop: bool
    ) -> Part | None:
        """With `at_a_loop` it stops at the first loop, whose body it leaves whole."""
        culprit, callees = None, []
        for depth, (sites, run, line) in enumerate(steps):
            path = path_to(run, line)
            loops = [k for k, x in enumerate(path) if x.is_loop and at_a_loop]
            path = path[: loops[0] + 1] if loops else path
            self._cut(sites, run, path)
            if path:
                culprit = self._put(sites, path[-1:], math.inf)
                callees += self._working_callees(sites, path[-1:], probe) * (not path[-1].blocks)
            if loops:
                self._planned.difference_update(x for x, _, _ in steps[depth + 1 :])
                break
        self._add_callees(callees)
        return culprit

    def _cut(self, sites: Sites, run: Run, path: Sequence[Statement]) -> None:
        """Makes parts of all in the run but the path's statements themselves."""
        place = run.index(path[0]) if path else len(run)
        self.add(sites, run[:place])
        self.add(sites, run[place + 1 :])
        self._opened_loops.update((sites, x.number) for x in path[:1] if x.is_loop)
        for block in path[0].blocks.values() if path else ():
            self._cut(sites, block, path[1:] if path[1:] and path[1] in block else ())

    def _working_callees(self, sites: Sites, run: Run, probe: Probe) -> list[types.CodeType]:
        assert sites.body
        callees = probe.callees_of(sites.body.code.co_filename, run)
        return [code for code, count in callees.items() if count >= FEWEST_OPERATORS]

    def _add_callees(self, codes: Sequence[types.CodeType]) -> None:
        for sites in give_sites(codes).values():
            self.add_function(sites)

    def _split_blindly(self, sites: Sites, part: Part, obstacle: Obstacle) -> None:
        """Sets the likeliest statements apart, or else halves the work, or else goes into it."""
        run, file = part.run, part.body.code.co_filename
        if len(run) == 1:
            self._cut(sites, run, run)
            if not run[0].blocks:
                self._add_callees(self._working_callees(sites, run, part.probe))
            return
        counts = [part.probe.operators_in(file, [x]) for x in run]
        for piece in _pieces(run, counts, obstacle):
            if piece[0].blocks and len(piece) == 1:
                self._cut(sites, piece, piece)
            else:
                self.add(sites, piece)


def _pieces(run: Run, counts: Sequence[int], obstacle: Obstacle) -> Iterator[Run]:
    """At least two."""
    branches = [k for k, x in enumerate(run) if isinstance(x.node, ast.If | ast.While)]
    working = [k for k, count in enumerate(counts) if count]
    if obstacle.kind is Kind.DATA and branches:
        edges = {edge for k in branches for edge in (k, k + 1)}
    elif working and working[-1] - working[0] + 1 < len(run):
        edges = {working[0], working[-1] + 1}
    else:
        sums = list(itertools.accumulate(counts))
        edges = {min(range(1, len(run)), key=lambda k: abs(2 * sums[k - 1] - sums[-1]))}
    for start, end in itertools.pairwise(sorted({0, len(run), *edges})):
        yield run[start:end]
