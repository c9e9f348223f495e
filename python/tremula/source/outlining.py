"""Makes a function of a run of statements, and runs it for their frame."""

import ast
import copy
import enum
import sys
import types
from collections.abc import Callable
from typing import Any

from tremula.source import frames, unbound
from tremula.source.liveness import assigned_in, read_in
from tremula.source.statements import Body, Run
from tremula.source.syntax import codes_in, compiled, parsed_at, with_constants

RESULT = "_tremula_result"  # the local in which a frame finds what to return
Cells = Callable[[], Any]  # a function that closes over all of a frame's cells

_NAME = "_tremula_part"
_KEEP_FRAME, _IF_FINALIZED = b"tremula keeps the frame", b"tremula looks for a finalizer"
_HELPERS = {
    _KEEP_FRAME: frames.keep_frame,
    _IF_FINALIZED: frames.if_finalized,
    unbound.MEND: unbound.mend,
}


class Exit(enum.IntEnum):
    """How a run was left. They are negative, unlike a statement's number."""

    END = -1
    BREAK = -2
    CONTINUE = -3
    RETURN = -4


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


class _WithoutDeletions(ast.NodeTransformer):
    """A variable gets None instead, which its frame can be given."""

    def visit_Delete(self, node: ast.Delete) -> ast.stmt:
        names = [x.id for x in node.targets if isinstance(x, ast.Name)]
        return parsed_at(" = ".join([*names, "None"]), node)[0] if names else node


def _renamed(code: types.CodeType, old: str, new: str) -> types.CodeType:
    """A lambda's qualified name starts with that of its function. Before 3.11 it is a constant."""

    def change(x: Any) -> Any:
        if type(x) is types.CodeType:
            return _renamed(x, old, new)
        return new + x.removeprefix(old) if type(x) is str and x.startswith(old) else x

    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=change(code.co_qualname))
    return code.replace(co_consts=tuple(map(change, code.co_consts)))


class Outlined:
    """Its function has the name, the lines, the globals and the cells of the original."""

    def __init__(self, body: Body, run: Run) -> None:
        self._body, self._end = body, run[-1].end
        self.inputs, self._outputs = body.inputs_of(run), body.outputs_of(run)
        nodes = [_WithoutAnnotations().visit(copy.deepcopy(x.node)) for x in run]
        nodes = list(map(_WithoutDeletions().visit, nodes))
        self._assigned = assigned_in(nodes) & body.locals
        calls_super = any(getattr(x, "id", "") == "super" for n in nodes for x in ast.walk(n))
        self._first = body.code.co_varnames[: min(calls_super, body.code.co_argcount)]
        methods = (x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Attribute))
        self.appended = {getattr(x.value, "id", "") for x in methods if x.attr == "append"}
        self.code = self._compile(nodes)

    def _compile(self, nodes: list[ast.stmt]) -> types.CodeType:
        body, first, last = self._body, nodes[0], nodes[-1]
        assigned = assigned_in(nodes)
        # Undeclared, a cell is lost to a comprehension's variable of its name, from 3.12 on.
        lines = [f"nonlocal {name}" for name in sorted((assigned | read_in(*nodes)) & body.cells)]
        lines += [f"global {name}" for name in sorted(assigned - body.cells - body.locals)]
        lines += [f"{name}: object" for name in sorted(self._assigned)]
        lines += [f"if {x!r} in _tremula_inputs: {x} = _tremula_inputs[{x!r}]" for x in self.inputs]
        lines += ["_tremula_outputs = {}", f"try: pass\nfinally: {_KEEP_FRAME!r}()"]
        statements = parsed_at("\n".join(lines), first)
        own_cells = body.cells.difference(body.code.co_freevars)
        moved = unbound.with_own_errors(list(map(_Exits().visit, nodes)), own_cells)
        statements[-1].body = [*moved, _leaving(Exit.END, last)]
        # A variable that nothing reads later must still let go of its old value.
        unread = sorted(self._assigned.difference(self._outputs, self.inputs))
        values = {x: x for x in self._outputs} | {x: f"{_IF_FINALIZED!r}({x})" for x in unread}
        for name, value in values.items():
            text = f"try: _tremula_outputs[{name!r}] = {value}\nexcept NameError: pass"
            statements[-1].finalbody += parsed_at(text, first)  # a line that surely ran
        # The outer function provides the cells, and the class mangles private names as before.
        (outer,) = parsed_at(
            f"def outer({', '.join(sorted(body.cells))}):\n"
            f"  def {_NAME}(_tremula_self, /, **_tremula_inputs): pass",
            first,
        )
        outer.body[0].body = statements
        if body.syntax.class_name:
            (owner,) = parsed_at(f"class {body.syntax.class_name}: pass", first)
            owner.body = [outer]
        module = compiled(ast.Module([owner if body.syntax.class_name else outer], []), body.code)
        code = with_constants(next(x for x in codes_in(module) if x.co_name == _NAME), _HELPERS)
        name = ".".join(filter(None, [body.syntax.class_name, "outer.<locals>", _NAME]))
        code = _renamed(code, name, getattr(body.code, "co_qualname", body.code.co_name))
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
        first = [*frames.read_locals(frame, self._first).values()] if self._first else []
        return (function, first[0] if first else None), frames.read_locals(frame, self.inputs)

    def finish(self, frame: types.FrameType, result: tuple[int, Any, dict[str, Any]]) -> int:
        """Takes the function's result. Gives the next statement's number, or else an exit."""
        how, value, outputs = result
        if how == Exit.RETURN:
            outputs = {**outputs, RESULT: value}
        if own := frames.take_frame():  # there is none if a program has stood for the function
            outputs = self._assigned_by(own) | {
                name: x for name, x in outputs.items() if name in (RESULT, *self._outputs)
            }
        if outputs:
            frames.assign_locals(frame, outputs)
        return self._end if how == Exit.END else how

    def recover(self, frame: types.FrameType, error: BaseException) -> types.TracebackType | None:
        """Hands the frame what the function had assigned when it raised. Gives its traceback."""
        own, entry = frames.take_frame(), error.__traceback__
        if own and (values := self._assigned_by(own)):
            frames.assign_locals(frame, values)
        while entry and entry.tb_frame is not own:
            entry = entry.tb_next
        return entry

    def _assigned_by(self, own: types.FrameType) -> dict[str, Any]:
        return frames.read_locals(own, self._assigned) if own.f_code is self.code else {}
