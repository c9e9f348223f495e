"""Puts a site before each statement of some code, where a run that starts there may take over.

The statements stay where they are, in their own frame, and a site that is off costs two tests.
"""

import ast
import copy
import dis
import functools
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from tremula.source import frames
from tremula.source.liveness import assigned_in
from tremula.source.outlining import RESULT, Cells, Exit
from tremula.source.statements import Body, Run, body_of
from tremula.source.syntax import parsed_at, with_constants

_NEXT = "_tremula_next"  # the number of the first statement that no run has stood for
_SITES, _SWITCHES = b"tremula's sites", b"tremula's switches"  # they stand for constants

# Gets the sites, a statement's number, the frame and its cells. Gives what `Outlined.finish` does.
Handler = Callable[["Sites", int, types.FrameType, Cells], int]


class _Current(threading.local):
    handler: Handler | None = None
    traceback: tuple[BaseException, types.TracebackType] | None = None  # to put in place of its own


current = _Current()
# A loader's worker lives for one epoch, which would not pay for its programs.
os.register_at_fork(after_in_child=lambda: setattr(current, "handler", None))


class _Switches(set[int]):
    """The numbers of the sites that are on.

    Dynamo copies a constant set by iterating over it, so it finds them all off and traces the
    plain statements. It could not read a constant of any other class of ours.
    """

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __iter__(self) -> Iterator[int]:
        return iter(())


class Sites:
    """A constant of the prepared code."""

    take_values = staticmethod(frames.take_values)

    def __init__(self, body: Body | None) -> None:
        self.body, self.on = body, _Switches()
        self.fallback: Handler | None = None  # for a thread that has no handler

    def enter(self, number: int, cells: Cells) -> int:
        handler = current.handler or self.fallback
        return handler(self, number, sys._getframe(1), cells) if handler else 0

    def mend_traceback(self) -> None:
        """The run's frame takes the place of its caller's, and of Tremula's between them."""
        mended, current.traceback = current.traceback, None
        if mended and mended[0] is sys.exc_info()[1]:
            frames.replace_traceback(*mended)

    def __reduce__(self) -> Any:
        """cloudpickle copies a function with its code."""
        return Sites, (None,)


def sites_of(code: types.CodeType) -> Sites | None:
    return next((x for x in code.co_consts if type(x) is Sites), None)


class _Preparer:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._cells = f"lambda: [{', '.join(sorted(body.cells))}]"

    def block(self, statements: Run, is_in_loop: bool) -> list[ast.stmt]:
        has_sites = is_in_loop or not self._body.is_module
        nodes = parsed_at(f"{_NEXT} = 0", statements[0].node) if has_sites else []
        for place, statement in enumerate(statements):
            node = copy.copy(statement.node)
            for name, inner in statement.blocks.items():
                repeats = statement.is_loop and name == "body"
                setattr(node, name, self.block(inner, is_in_loop or repeats))
            nodes += (
                self._after_its_site(node, statements[place:], is_in_loop) if has_sites else [node]
            )
        return nodes

    def _after_its_site(self, node: ast.stmt, rest: Run, is_in_loop: bool) -> list[ast.stmt]:
        """`rest` is the longest run that may start there."""
        number = rest[0].number
        lines = [
            f"if {_NEXT} <= {number} and {number} in {_SWITCHES!r}:",
            f"  try: {_NEXT} = {_SITES!r}.enter({number}, {self._cells})",
            f"  except: {_SITES!r}.mend_traceback(); raise",
        ]
        if frames.SITES_ASSIGN and not self._body.is_module:
            names = [RESULT, *sorted(assigned_in([x.node for x in rest]) & self._body.locals)]
            lines += ["  finally:", f"    _tremula_values = {_SITES!r}.take_values()"]
            lines += [
                f"    if {x!r} in _tremula_values: {x} = _tremula_values.pop({x!r})" for x in names
            ]
        if is_in_loop:
            lines.append(f"  if {_NEXT} == {Exit.BREAK.value}: {_NEXT} = 0; break")
            lines.append(f"  if {_NEXT} == {Exit.CONTINUE.value}: {_NEXT} = 0; continue")
        if not self._body.is_module:
            lines.append(f"  if {_NEXT} == {Exit.RETURN.value}: return {RESULT}")
        site, guard = parsed_at("\n".join([*lines, f"if {_NEXT} <= {number}: pass"]), node)
        guard.body = [node]
        return [site, guard]


@functools.lru_cache(maxsize=4096)
def _prepared(code: types.CodeType, _: str) -> types.CodeType | None:
    if (body := body_of(code)) is None or not body.statements:
        return None
    nodes = _Preparer(body).block(body.statements, False)
    if not body.is_module:
        nodes[:0] = parsed_at(f"{RESULT} = None", body.statements[0].node)
    try:
        new = body.syntax.compile([*body.prelude, *nodes])
    except SyntaxError:  # its blocks are nested as deeply as Python allows
        return None
    sites = Sites(body)
    new = with_constants(new, {_SITES: sites, _SWITCHES: sites.on})
    return new if new.co_freevars == code.co_freevars else None


def with_inner_code(
    code: types.CodeType, change: Callable[[types.CodeType], types.CodeType]
) -> types.CodeType:
    """With that of the functions that it defines changed. It is the same object if none is."""
    constants = tuple(change(x) if type(x) is types.CodeType else x for x in code.co_consts)
    is_same = all(map(operator.is_, constants, code.co_consts))
    return code if is_same else code.replace(co_consts=constants)


def _original(code: types.CodeType) -> types.CodeType:
    sites = sites_of(code)
    return sites.body.code if sites and sites.body else with_inner_code(code, _original)


def prepared(code: types.CodeType) -> types.CodeType | None:
    """The same code with sites, or None if it can have none. Inner functions keep theirs."""
    if sites_of(code):
        return code
    new = _prepared(_original(code), code.co_filename)  # equality leaves out the file
    inner = {_original(x): x for x in code.co_consts if type(x) is types.CodeType}
    return new and with_inner_code(new, lambda x: inner.get(x, x))


def may_hold_training_loop(code: types.CodeType) -> bool:
    """A quick guess, from its bytecode."""
    if "backward" not in code.co_names and "step" not in code.co_names:
        return False
    jumps = (x for x in dis.get_instructions(code) if x.opcode in dis.hasjrel + dis.hasjabs)
    return any(x.argval < x.offset for x in jumps)


def with_loops_prepared(code: types.CodeType) -> types.CodeType:
    """For a module's code, since a function that is running can get no sites."""
    new = prepared(code) if may_hold_training_loop(code) else None
    return with_inner_code(new or code, with_loops_prepared)
