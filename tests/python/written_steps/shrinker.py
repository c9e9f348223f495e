"""Cuts a failing script down, for as long as its twins differ in the same aspect."""

import ast

from written_steps.runner import compare, run_plain


def lists_in(tree):
    """The lists of statements, and of the items of list displays."""
    for node in ast.walk(tree):
        if isinstance(node, ast.List):
            yield node.elts
        elif isinstance(getattr(node, "body", None), list):
            yield node.body


def try_script(source, is_split):
    """Its outcome, or None if the cut broke it."""
    try:
        plain = run_plain(source)
    except Exception:
        return None
    if any(isinstance(event.error, NameError) for event in plain):
        return None
    return compare(source, plain, is_split)


def shrink(outcome):
    tree, before = ast.parse(outcome.source), None
    tree.body = [statement for statement in tree.body if statement.lineno <= outcome.line]
    while outcome is not before:
        before = outcome
        for items in lists_in(tree):
            for index in reversed(range(len(items))):
                dropped = items.pop(index)
                smaller = try_script(ast.unparse(tree), outcome.is_split)
                if smaller and smaller.aspect == outcome.aspect:
                    outcome = smaller
                else:
                    items.insert(index, dropped)
    return outcome
