"""Keeps the error for an unbound variable that an inner function captures.

A function raises UnboundLocalError for a cell of its own. A run only borrows that cell, and for
such a one Python raises NameError.
"""

import ast
import dis
import sys
import types
from collections.abc import Callable

import tremula._engine as _engine
from tremula.source.liveness import Names, own_nodes, read_in
from tremula.source.syntax import parsed_at

MEND = b"tremula mends a NameError"  # it stands for the function


def _unbound() -> None:
    variable  # type: ignore[used-before-def, has-type]  # noqa: B018, F821
    variable = None  # noqa: F841


def _raise_unbound(name: str) -> Callable[[], None]:
    return types.FunctionType(_unbound.__code__.replace(co_varnames=(name,)), {})


def mend(own_cells: tuple[str, ...]) -> None:
    """Changes the NameError that is being handled in place, so it keeps its place in any chain."""
    error = sys.exc_info()[1]
    if type(error) is not NameError or not (entry := error.__traceback__) or entry.tb_next:
        return
    instructions = dis.get_instructions(entry.tb_frame.f_code)
    failed = next((x for x in instructions if x.offset == entry.tb_lasti), None)
    if failed and failed.opname == "LOAD_DEREF" and failed.argval in own_cells:
        try:
            _raise_unbound(failed.argval)()
        except UnboundLocalError as plain:
            error.args, error.name = plain.args, plain.name
        _engine.set_type(error, UnboundLocalError)  # both are static, and have one layout


def with_own_errors(statements: list[ast.stmt], own_cells: Names) -> list[ast.stmt]:
    """The error is mended before a handler, a `with` or the caller can see it."""

    def mending(block: list[ast.stmt]) -> list[ast.stmt]:
        if not (names := tuple(sorted(read_in(*block) & own_cells))):
            return block
        text = f"try: pass\nexcept NameError: {MEND!r}({names}); raise"
        (wrapper,) = parsed_at(text, block[0])
        wrapper.body = block
        return [wrapper]

    for node in [x for statement in statements for x in own_nodes(statement)]:
        if isinstance(node, ast.With) or hasattr(node, "handlers"):
            node.body = mending(node.body)  # type: ignore[attr-defined]
    return mending(statements)
