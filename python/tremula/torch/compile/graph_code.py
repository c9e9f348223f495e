"""Makes an FX graph into a Python function whose lines are the user's."""

import ast
import re
import types
from collections.abc import Callable
from typing import Any

from torch import fx

from tremula.errors import library_folders
from tremula.torch import private


def as_function(module: fx.GraphModule, graph: fx.Graph) -> Callable[..., Any]:
    """Its `self` has only what the code reads, since a module would lead a guard to every node."""
    readers = [node for node in graph.nodes if node.op in ("get_attr", "call_module")]
    names = {str(node.target).partition(".")[0] for node in readers}
    attributes = types.SimpleNamespace(**{name: getattr(module, name) for name in names})

    code = graph.python_code(root_module="self")
    tree = ast.parse(code.src)
    file, lines = _users_lines(graph)
    if lines:
        _renumber(tree, lines)
    namespace = dict(code.globals)
    exec(compile(tree, file, "exec"), namespace)
    private.hide_from_dynamo(namespace["forward"])
    return types.MethodType(namespace["forward"], attributes)


def _users_lines(graph: fx.Graph) -> tuple[str, dict[str, int]]:
    """Code has one file, so this takes the user's outermost. The lines are by the nodes' names."""
    libraries = library_folders()
    users_file, lines = None, {}
    for node in graph.nodes:
        for file, line in re.findall(r'File "(.+)", line (\d+)', node.stack_trace or ""):
            if users_file is None and not file.startswith(libraries):
                users_file = file
            if file == users_file:
                lines[node.name] = int(line)
    return users_file or "<graph>", lines


def _renumber(tree: ast.Module, lines: dict[str, int]) -> None:
    """Warnings, tracebacks and profiles then point at the line that a node came from."""
    function = next(x for x in tree.body if isinstance(x, ast.FunctionDef))
    line = next(iter(lines.values()))
    _move(tree, line)
    for statement in function.body:
        match statement:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                line = lines.get(name, line)
        _move(statement, line)


def _move(tree: ast.AST, line: int) -> None:
    place = ast.Pass(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)  # no columns
    for part in ast.walk(tree):
        ast.copy_location(part, place)
