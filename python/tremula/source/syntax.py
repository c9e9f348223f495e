"""Finds the syntax tree that some code was compiled from, and compiles others in its place."""

import __future__

import ast
import contextlib
import copy
import functools
import linecache
import re
import types
import warnings
from collections.abc import Iterator
from typing import Any

Definition = ast.FunctionDef | ast.Module

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_FUTURES = __future__.annotations.compiler_flag


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def with_constants(code: types.CodeType, objects: dict[bytes, Any]) -> types.CodeType:
    """With objects in place of the bytes that stood for them in its source."""
    constants = (objects.get(x, x) if type(x) is bytes else x for x in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def first_line(node: ast.stmt) -> int:
    return min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))


def has_line(node: ast.stmt, line: int) -> bool:
    return first_line(node) <= line <= (node.end_lineno or node.lineno)


@contextlib.contextmanager
def _without_warnings_of(file: str) -> Iterator[None]:
    """The compiler's, which the import has given. Only those have a file's name as their module.

    `catch_warnings` would silence all threads, and make Python forget which warnings it has shown.
    """
    filters: Any = warnings.filters
    entry = "ignore", None, Warning, re.compile(re.escape(file.removesuffix(".py"))), 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread may have reset them
            filters.remove(entry)


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    with _without_warnings_of("<source>"):
        return ast.parse(text, "<source>")


def compiled(module: ast.Module, like: types.CodeType) -> types.CodeType:
    with _without_warnings_of(like.co_filename):
        flags = like.co_flags & _FUTURES
        return compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)


def _meaning(code: Any) -> Any:
    if type(code) is not types.CodeType:
        return code if type(code) is frozenset else repr(code)  # since 1 == 1.0, and 0.0 == -0.0
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, names, list(code.co_lines()), list(map(_meaning, code.co_consts))


class Syntax:
    """Of one function, or of a module's top level."""

    def __init__(self, code: types.CodeType, path: list[Any], has_imports: bool) -> None:
        """`path` has the module, and each statement down to the definition."""
        self.code, self._path, self._has_imports = code, path, has_imports
        self.definition: Definition = path[-1]
        classes = [node.name for node in path if isinstance(node, ast.ClassDef)]
        self.class_name = classes[-1] if classes else None

    def compile(self, body: list[ast.stmt]) -> types.CodeType:
        """The same code with other statements, among the same scopes."""
        new: Any = copy.copy(self.definition)
        new.body = body
        for outer, inner in reversed(list(zip(self._path, self._path[1:]))):
            new = self._with_child(outer, inner, new)
        module, code = compiled(new, self.code), self.code
        key = code.co_name, code.co_firstlineno
        if isinstance(self.definition, ast.Module):
            return module
        found = (x for x in codes_in(module) if (x.co_name, x.co_firstlineno) == key)
        return next(found, module)  # Python drops a definition that it cannot reach

    def _with_child(self, outer: Any, old: Any, new: Any) -> Any:
        """A module's other statements are left out, but for imports, which change the bytecode."""
        outer = copy.copy(outer)
        for name, items in ast.iter_fields(outer):
            if isinstance(items, list) and any(x is old for x in items):
                kept = [x for x in items if x is old or self._matters(outer, x)]
                setattr(outer, name, [new if x is old else x for x in kept])
        return outer

    def _matters(self, scope: Any, sibling: Any) -> bool:
        is_local = any(isinstance(x, ast.FunctionDef) for x in self._path[:-1])
        if isinstance(scope, ast.Module):
            return self._has_imports and not isinstance(sibling, _DEFINITIONS)
        return is_local or not isinstance(scope, ast.ClassDef)


def _path_to(node: Any, code: types.CodeType) -> list[Any] | None:
    is_function = isinstance(node, ast.FunctionDef)
    if is_function and (node.name, first_line(node)) == (code.co_name, code.co_firstlineno):
        return [node]
    for child in ast.iter_child_nodes(node):
        is_near = isinstance(child, ast.stmt) and has_line(child, code.co_firstlineno)
        if (is_near or isinstance(child, ast.ExceptHandler)) and (path := _path_to(child, code)):
            return [node, *path]
    return None


def syntax_of(code: types.CodeType) -> Syntax | None:
    """None unless the source is at hand and compiles to this very code.

    It does not if the file has been edited, or if an import hook has rewritten it.
    """
    try:
        module = _parsed("".join(linecache.getlines(code.co_filename)))
        path = [module] if code.co_name == "<module>" else _path_to(module, code)
        if path is None:
            return None
        for has_imports in True, False:  # a notebook compiles each statement apart
            syntax = Syntax(code, path, has_imports)
            if _meaning(syntax.compile(syntax.definition.body)) == _meaning(code):
                return syntax
    except (SyntaxError, ValueError, RecursionError):
        pass
    return None


def parsed_at(text: str, place: ast.stmt) -> list[Any]:
    """Statements that seem to be on that one's first line. Only identifiers go into the text."""
    statements = ast.parse(text).body
    for node in (x for statement in statements for x in ast.walk(statement)):
        if isinstance(node, ast.stmt | ast.expr | ast.arg | ast.excepthandler):
            node.lineno = node.end_lineno = place.lineno
            node.col_offset = node.end_col_offset = place.col_offset
    return statements
