"""A function's statements, numbered in order, in their blocks."""

import ast
import dataclasses
import functools
import types
from collections.abc import Iterator, Sequence

from tremula.source.liveness import Liveness, Names, assigned_in, own_nodes
from tremula.source.syntax import Syntax, has_line, syntax_of

Run = Sequence["Statement"]  # neighbours in one block

# They would see that statements have moved to another frame.
_LOOKS_AT_ITS_FRAME = {"locals", "vars", "eval", "exec", "dir", "_getframe", "currentframe"}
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


class Body:
    def __init__(self, syntax: Syntax) -> None:
        self.syntax, self.code = syntax, syntax.code
        self.is_module = isinstance(syntax.definition, ast.Module)
        self.count = 0
        nodes = syntax.definition.body
        self.prelude = nodes[: ast.get_docstring(syntax.definition, False) is not None]
        self.statements = self._numbered(nodes[len(self.prelude) :])
        self.cells = frozenset(self.code.co_cellvars + self.code.co_freevars)
        self.locals = frozenset(self.code.co_varnames) - self.cells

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

    def can_move(self, statement: Statement) -> bool:
        """Whether it would mean the same in a function of its own."""
        nodes = list(own_nodes(statement.node))
        if any(isinstance(x, _STAY_IN_PLACE) or _unbinds(x) for x in nodes):
            return False
        names = {
            getattr(x, "id", None) or getattr(x, "attr", None) for x in ast.walk(statement.node)
        }
        caught = {x.name for x in nodes if isinstance(x, ast.ExceptHandler) and x.name}
        unbinds_a_live_name = caught and (self.is_module or caught & self._live_after([statement]))
        return not (names & _LOOKS_AT_ITS_FRAME or unbinds_a_live_name)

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


def body_of(code: types.CodeType) -> Body | None:
    """None if its statements cannot be moved."""
    is_module = code.co_name == "<module>"
    if not is_module and _LOOKS_AT_ITS_FRAME.intersection(code.co_names):
        return None
    if (syntax := syntax_of(code)) is None:
        return None
    mangled = f"_{(syntax.class_name or '').lstrip('_')}__"
    variables = code.co_varnames + code.co_cellvars + code.co_freevars
    if syntax.class_name and any(name.startswith(mangled) for name in variables):
        return None
    return Body(syntax)
