"""A function's statements, numbered in order, in their blocks."""

import ast
import dataclasses
import functools
import types
from collections.abc import Iterator, Sequence

from tremula.source.liveness import Liveness, Names, assigned_in, bound_by, own_nodes
from tremula.source.syntax import Definition, Syntax, has_line, syntax_of

Run = Sequence["Statement"]  # neighbours in one block

# These built-ins use their caller's variables, unless they get so many arguments.
_SEE_LOCALS = {"locals": 1, "vars": 1, "dir": 1, "eval": 2, "exec": 2}
_GIVE_THE_FRAME = {"_getframe", "currentframe", "breakpoint", "set_trace"}
_EVALUATE_TEXT = {"eval", "evaluate", "query"}  # methods that look for its names in their caller
_STAY_IN_PLACE = (
    *(ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal),
    *(ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef),
)
BLOCKS = "body", "orelse"


@dataclasses.dataclass(eq=False)
class Statement:
    node: ast.stmt
    number: int
    blocks: dict[str, list["Statement"]] = dataclasses.field(default_factory=dict)  # by field
    end: int = 0  # the number that follows those inside it

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, ast.For | ast.While)

    def walk(self) -> Iterator["Statement"]:
        yield self
        for block in self.blocks.values():
            for statement in block:
                yield from statement.walk()

    def has_line(self, line: int) -> bool:
        return has_line(self.node, line)


def _unbinds(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)


def _has_bare_raise(node: ast.AST) -> bool:
    """Outside any handler. It adds no line to the traceback."""
    if isinstance(node, ast.Raise):
        return node.exc is None
    inner = (x for x in ast.iter_child_nodes(node) if isinstance(x, ast.stmt | ast.match_case))
    return any(map(_has_bare_raise, inner))


def _looks_at_its_frame(statement: ast.stmt, variables: Names) -> bool:
    """Then it would see that statements have moved to another, or miss a variable."""
    nodes = list(own_nodes(statement))
    arguments = {x.func: x.args for x in nodes if isinstance(x, ast.Call)}
    for node in nodes:
        match node, arguments.get(node, []):  # type: ignore[call-overload]
            case (ast.Name(name) | ast.Attribute(_, name), _) if name in _GIVE_THE_FRAME:
                return True
            case ast.Name(name), given if name not in variables:
                if sum(not isinstance(x, ast.Starred) for x in given) < _SEE_LOCALS.get(name, 0):
                    return True
            case ast.Attribute(_, name), [ast.Constant(str()) | ast.JoinedStr(), *_]:
                if name in _EVALUATE_TEXT:
                    return True
    return False


def _own_variables(definition: Definition) -> Names:
    """From 3.12 on, code also lists those of its comprehensions."""
    if isinstance(definition, ast.Module):
        return frozenset()
    nodes = (x for statement in definition.body for x in own_nodes(statement))
    shared = (name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names)
    parameters = {x.arg for x in ast.iter_child_nodes(definition.args) if isinstance(x, ast.arg)}
    return assigned_in(definition.body).union(parameters).difference(shared)


class Body:
    def __init__(self, syntax: Syntax) -> None:
        self.syntax, self.code = syntax, syntax.code
        self.is_module = isinstance(syntax.definition, ast.Module)
        self.count = 0
        nodes = syntax.definition.body
        self.prelude = nodes[: ast.get_docstring(syntax.definition, False) is not None]
        self.statements = self._numbered(nodes[len(self.prelude) :])
        own = _own_variables(syntax.definition)
        self.cells = own.intersection(self.code.co_cellvars).union(self.code.co_freevars)
        self.locals = own - self.cells

    def _numbered(self, nodes: Sequence[ast.stmt]) -> list[Statement]:
        statements = []
        for node in nodes:
            statements.append(statement := Statement(node, self.count))
            self.count += 1
            if isinstance(node, ast.If | ast.For | ast.While | ast.With | ast.Try):
                for name in BLOCKS:
                    if inner := getattr(node, name, None):
                        statement.blocks[name] = self._numbered(inner)
            statement.end = self.count
        return statements

    @functools.cached_property
    def _liveness(self) -> Liveness:
        return Liveness(self.syntax.definition.body)

    @functools.cached_property
    def assigned_in_loops(self) -> Names:
        every = (inner for statement in self.statements for inner in statement.walk())
        return assigned_in([x.node for x in every if x.is_loop])

    def runs_in(self, block: Run) -> Iterator[tuple[bool, Run]]:
        """Divides it, and tells of each piece whether it may move to a function of its own."""
        run: list[Statement] = []
        bound: Names = frozenset()
        for statement in block:
            if self.can_move(statement, bound):
                run.append(statement)
                bound |= bound_by(statement.node)
                continue
            if run:
                yield True, run
            yield False, [statement]
            run, bound = [], frozenset()
        if run:
            yield True, run

    def _releases(self, statement: Statement, bound: Names) -> Iterator[ast.AST]:
        """The targets of `del` that could be set to None instead, since nothing reads them later.

        The run must have `bound` them itself, or its frame would keep their values alive.
        """
        if isinstance(node := statement.node, ast.Delete):
            names = [x for x in node.targets if isinstance(x, ast.Name)]
            free = (bound & self.locals) - self._liveness.after(node)
            yield from names if len(free & {x.id for x in names}) == len(node.targets) else ()
        for block in statement.blocks.values():
            inner = bound
            for each in block:
                yield from self._releases(each, inner)
                inner |= bound_by(each.node)

    def can_move(self, statement: Statement, bound: Names = frozenset()) -> bool:
        """Whether it would mean the same in a function of its own, which has `bound` these."""
        nodes = list(own_nodes(statement.node))
        if any(isinstance(x, _STAY_IN_PLACE) for x in nodes):
            return False
        if (deleted := set(filter(_unbinds, nodes))) and deleted != {
            *self._releases(statement, bound)
        }:
            return False
        if _has_bare_raise(statement.node):
            return False
        caught = {x.name for x in nodes if isinstance(x, ast.ExceptHandler) and x.name}
        if self.is_module:
            return not (caught or _looks_at_its_frame(statement.node, frozenset()))
        return not (caught and caught & self._live_after([statement]))  # a handler unbinds its name

    def _live_after(self, run: Run) -> Names:
        last, jumping = run[-1].node, (x.node for x in run if _may_jump(x.node))
        return self._liveness.after(last).union(*map(self._liveness.after, jumping))

    def inputs_of(self, run: Run) -> list[str]:
        """The locals that it may read before it has assigned them."""
        return sorted(Liveness([x.node for x in run]).at_start & self.locals)

    def outputs_of(self, run: Run) -> list[str]:
        """The locals that it may assign, and that may be read later."""
        assigned = assigned_in([x.node for x in run]) & self.locals
        return sorted(assigned & self._live_after(run)) if assigned else []


def _may_jump(node: ast.stmt) -> bool:
    return any(isinstance(x, ast.Break | ast.Continue) for x in own_nodes(node))


def _is_for_another_compiler(definition: ast.FunctionDef) -> bool:
    """One that reads bytecode would not understand the sites."""
    names = (ast.unparse(getattr(x, "func", x)) for x in definition.decorator_list)
    return any(name.endswith("jit") for name in names)


def body_of(code: types.CodeType) -> Body | None:
    """None if its statements cannot be moved."""
    if (syntax := syntax_of(code)) is None:
        return None
    body, definition = Body(syntax), syntax.definition
    if isinstance(definition, ast.Module):
        return body
    variables = body.locals | body.cells
    if _is_for_another_compiler(definition):
        return None
    if any(_looks_at_its_frame(x, variables) for x in definition.body):
        return None
    if "super" in code.co_names and assigned_in(definition.body) & {*code.co_varnames[:1]}:
        return None
    private = "__", f"_{(syntax.class_name or '').lstrip('_')}__"
    is_mangled = any(x.startswith(private) and not x.endswith("__") for x in variables)
    return None if syntax.class_name and is_mangled else body
