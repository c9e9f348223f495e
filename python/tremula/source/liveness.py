"""Which local variables a statement needs, and which are still needed after it."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

_NONE: Names = frozenset()
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, but not into the bodies of functions and classes."""
    yield node
    body = node.body if isinstance(node, _SCOPES) else []
    for child in ast.iter_child_nodes(node):
        if child not in (body if isinstance(body, list) else [body]):
            yield from own_nodes(child)


def _names(nodes: Iterable[ast.AST | None], context: type) -> Names:
    found = (x for node in nodes if node for x in ast.walk(node) if isinstance(x, ast.Name))
    return frozenset(x.id for x in found if isinstance(x.ctx, context))


def read_in(*nodes: ast.AST | None) -> Names:
    every = (x for node in nodes if node for x in ast.walk(node))
    updated = _names((x.target for x in every if isinstance(x, ast.AugAssign)), ast.Store)
    return _names(nodes, ast.Load) | _names(nodes, ast.Del) | updated


def assigned_in(statements: Sequence[ast.stmt]) -> Names:
    """All that they may bind or unbind in their own scope."""
    nodes = [x for statement in statements for x in own_nodes(statement)]
    targets = (x.target for x in nodes if isinstance(x, ast.comprehension))
    in_comprehensions = {x for target in targets for x in ast.walk(target)}
    names = set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) if node not in in_comprehensions:
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case _:  # a definition, a handler or a pattern
                bound = getattr(node, "name", None), getattr(node, "rest", None)
                names.update(x for x in bound if isinstance(x, str))
    return frozenset(names)


def _read_by(handler: ast.ExceptHandler) -> Names:
    return read_in(handler.type) | (read_in(*handler.body) - {handler.name})


def bound_by(statement: ast.stmt) -> Names:
    """The variables that it surely binds, if it is an assignment."""
    targets = statement.targets if isinstance(statement, ast.Assign) else ()
    return _NONE.union(*map(_targets, targets))


def _targets(node: ast.expr | None) -> Names:
    """The variables that assigning to it surely binds."""
    if isinstance(node, ast.Tuple | ast.List):
        return _NONE.union(*map(_targets, node.elts))
    return frozenset([node.id]) if isinstance(node, ast.Name) else _NONE


class _Jumps(NamedTuple):
    """What is live where each kind of jump lands."""

    breaking: Names = _NONE
    continuing: Names = _NONE
    raising: Names = _NONE


class Liveness:
    def __init__(self, statements: Sequence[ast.stmt]) -> None:
        self._after: dict[ast.stmt, Names] = {}
        self.at_start = self._block(statements, _NONE, _Jumps())

    def after(self, statement: ast.stmt) -> Names:
        """By whichever way it is left."""
        return self._after[statement]

    def _block(self, statements: Sequence[ast.stmt], live: Names, jumps: _Jumps) -> Names:
        for statement in reversed(statements):
            kinds = set(map(type, own_nodes(statement)))
            after = live | jumps.raising
            after |= jumps.breaking if ast.Break in kinds else _NONE
            after |= jumps.continuing if ast.Continue in kinds else _NONE
            self._after[statement] = after
            live = self._before(statement, live, jumps) | jumps.raising
        return live

    def _before(self, node: ast.stmt, live: Names, jumps: _Jumps) -> Names:
        match node:
            case ast.Assign():
                return live.difference(*map(_targets, node.targets)) | read_in(node)
            case ast.AnnAssign() if node.value:
                return (live - _targets(node.target)) | read_in(node)
            case ast.If():
                branches = (self._block(block, live, jumps) for block in (node.body, node.orelse))
                return read_in(node.test).union(*branches)
            case ast.For() | ast.While():
                return self._before_loop(node, live, jumps)
            case ast.With():  # it may swallow an exception
                inner = self._block(node.body, live, jumps._replace(raising=jumps.raising | live))
                return inner | read_in(*node.items)
            case ast.Try():
                handlers = map(_read_by, node.handlers)
                anywhere = self._after[node].union(read_in(*node.finalbody), *handlers)
                guarded = jumps._replace(raising=anywhere)
                return self._block(node.body, self._block(node.orelse, anywhere, guarded), guarded)
        return self._after[node] | read_in(node)

    def _before_loop(self, node: ast.For | ast.While, live: Names, jumps: _Jumps) -> Names:
        target, test = (node.target, None) if isinstance(node, ast.For) else (None, node.test)
        head = self._block(node.orelse, live, jumps) | read_in(target, test)
        for _ in range(2):  # the second pass knows what the next iteration needs
            body = self._block(node.body, head, _Jumps(live, head, jumps.raising))
            head |= body - _targets(target)
        return head | read_in(getattr(node, "iter", None))
