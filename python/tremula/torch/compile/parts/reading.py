"""Finds the statement of a run that reads a source."""

import ast

from tremula.source.statements import Run
from tremula.torch.reads.sources import Argument, Attribute, Source, Variable, chain


def _names_of(source: Source | None) -> list[str]:
    """That a statement which reads it may have in it, the most telling first."""
    names = []
    for link in chain(source) if source else ():
        if isinstance(link, Attribute | Variable) and link.name != "self":
            names.append(link.name)
        elif isinstance(link, Argument) and link.key != "self":
            names.append(str(link.key))
    return names


def line_that_reads(run: Run, source: Source | None) -> int | None:
    for name in _names_of(source):
        for node in (x for statement in run for x in ast.walk(statement.node)):
            match node:
                case ast.Name(found, ast.Load()) | ast.Attribute(_, found, ast.Load()) if (
                    found == name
                ):
                    return node.lineno
    return None
