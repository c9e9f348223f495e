"""Makes a function of a run of statements, and runs it for their frame."""

import ast
import copy
import ctypes
import enum
import sys
import types
from collections.abc import Callable
from typing import Any

from tremula.source.liveness import assigned_in
from tremula.source.statements import Body, Run
from tremula.source.syntax import codes_in, compiled

RESULT = "_tremula_result"  # the local in which a frame finds what to return
Cells = Callable[[], Any]  # a function that closes over all of a frame's cells


class Exit(enum.IntEnum):
    """How a run was left. They are negative, unlike a statement's number."""

    END = -1
    BREAK = -2
    CONTINUE = -3
    RETURN = -4


def parsed_at(text: str, place: ast.stmt) -> list[Any]:
    """Statements that seem to be on that one's first line. Only identifiers go into the text."""
    statements = ast.parse(text).body
    for node in (x for statement in statements for x in ast.walk(statement)):
        if isinstance(node, ast.stmt | ast.expr | ast.arg | ast.excepthandler):
            node.lineno = node.end_lineno = place.lineno
            node.col_offset = node.end_col_offset = place.col_offset
    return statements


def _leaving(how: Exit, place: ast.stmt, value: ast.expr | None = None) -> ast.stmt:
    (statement,) = parsed_at(f"return {how.value}, None, _tremula_outputs", place)
    statement.value.elts[1] = value or statement.value.elts[1]
    return statement


class _Exits(ast.NodeTransformer):
    """Turns each jump out of the run into a return."""

    def __init__(self) -> None:
        self._loops = 0

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return _leaving(Exit.RETURN, node, node.value)

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return node if self._loops else _leaving(Exit.BREAK, node)

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return node if self._loops else _leaving(Exit.CONTINUE, node)

    def visit_For(self, node: ast.For | ast.While) -> ast.stmt:
        self._loops += 1
        node.body = list(map(self.visit, node.body))
        self._loops -= 1
        node.orelse = list(map(self.visit, node.orelse))
        return node

    visit_While = visit_For  # type: ignore[assignment]


class _WithoutAnnotations(ast.NodeTransformer):
    """Python allows none on a name that is declared global or nonlocal."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        node.simple = 0
        return node


def _assign_locals(frame: types.FrameType, values: dict[str, Any]) -> None:
    view = frame.f_locals
    view.update(values)
    if sys.version_info < (3, 13):  # then it is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        view.clear()


class Outlined:
    """Its function has the name, the lines, the globals and the cells of the original."""

    def __init__(self, body: Body, run: Run) -> None:
        self._body, self._end = body, run[-1].end
        self.inputs, self._outputs = body.inputs_of(run), body.outputs_of(run)
        nodes = [_WithoutAnnotations().visit(copy.deepcopy(x.node)) for x in run]
        self._calls_super = any(getattr(x, "id", "") == "super" for n in nodes for x in ast.walk(n))
        methods = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Attribute))
        self.appended = {getattr(x.value, "id", "") for x in methods if x.attr == "append"}
        self.code = self._compile(nodes)

    def _compile(self, nodes: list[ast.stmt]) -> types.CodeType:
        body, first, last = self._body, nodes[0], nodes[-1]
        assigned = assigned_in(nodes)
        lines = [f"nonlocal {name}" for name in sorted(assigned & body.cells)]
        lines += [f"global {name}" for name in sorted(assigned - body.cells - body.locals)]
        lines += [f"{name}: object" for name in sorted(assigned & body.locals)]
        lines += [f"if {x!r} in _tremula_inputs: {x} = _tremula_inputs[{x!r}]" for x in self.inputs]
        lines += ["_tremula_outputs = {}", "try: pass\nfinally: pass"]
        statements = parsed_at("\n".join(lines), first)
        statements[-1].body = [*map(_Exits().visit, nodes), _leaving(Exit.END, last)]
        for name in self._outputs:
            text = f"try: _tremula_outputs[{name!r}] = {name}\nexcept NameError: pass"
            statements[-1].finalbody += parsed_at(text, last)
        # The outer function provides the cells, and the class mangles private names as before.
        (outer,) = parsed_at(
            f"def outer({', '.join(sorted(body.cells))}):\n"
            "  def part(_tremula_self, /, **_tremula_inputs): pass",
            first,
        )
        outer.body[0].body = statements
        if body.syntax.class_name:
            (owner,) = parsed_at(f"class {body.syntax.class_name}: pass", first)
            owner.body = [outer]
        module = compiled(ast.Module([owner if body.syntax.class_name else outer], []), body.code)
        code = next(x for x in codes_in(module) if x.co_name == "part")
        return code.replace(co_name=body.code.co_name)

    def arguments(self, frame: types.FrameType, cells: Cells) -> tuple[tuple[Any, Any], Any]:
        """The function and its first argument, and then its keywords."""
        closure = None
        if self.code.co_freevars:
            by_name = dict(zip(cells.__code__.co_freevars, cells.__closure__ or ()))
            closure = tuple([by_name[name] for name in self.code.co_freevars])
        function = types.FunctionType(self.code, frame.f_globals, closure=closure)
        if self._body.is_module:
            return (function, None), {}
        variables = frame.f_locals
        inputs = {name: variables[name] for name in self.inputs if name in variables}
        first = variables.get(self._body.code.co_varnames[0]) if self._calls_super else None
        if sys.version_info < (3, 13):  # or the copy would keep the values alive
            variables.clear()
        return (function, first), inputs

    def finish(self, frame: types.FrameType, result: tuple[int, Any, dict[str, Any]]) -> int:
        """Takes the function's result. Gives the next statement's number, or else an exit."""
        how, value, outputs = result
        if how == Exit.RETURN:
            outputs = {**outputs, RESULT: value}
        if outputs:
            _assign_locals(frame, outputs)
        return self._end if how == Exit.END else how

    def recover(self, frame: types.FrameType, error: BaseException) -> types.TracebackType | None:
        """Hands the frame what the function had assigned when it raised. Gives its traceback."""
        entry = error.__traceback__
        while entry and entry.tb_frame.f_code is not self.code:
            entry = entry.tb_next
        if entry and not self._body.is_module:
            values = entry.tb_frame.f_locals.items()
            _assign_locals(frame, {k: x for k, x in values if k in self._body.locals})
        return entry
