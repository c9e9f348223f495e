"""NumPy's functions and methods that change nothing, and which of them can follow a program.

A step after the program must not raise, nor have a shape that depends on the data.
"""

import enum
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np


class Rule(enum.Enum):
    ELEMENTWISE = enum.auto()  # each positional argument may come from the program
    OF_FIRST = enum.auto()  # only the first may
    EARLY = enum.auto()  # none may


_REDUCTIONS = "mean", "sum", "std", "var", "min", "max"
_SHARED = {
    **dict.fromkeys(("clip", "dot"), Rule.ELEMENTWISE),
    **dict.fromkeys(
        (
            *(*_REDUCTIONS, "prod", "argmax", "argmin", "argsort", "cumsum", "any", "all", "round"),
            *("reshape", "ravel", "squeeze", "transpose", "swapaxes", "copy"),
        ),
        Rule.OF_FIRST,
    ),
    **dict.fromkeys(("take", "repeat", "nonzero", "searchsorted"), Rule.EARLY),
}
METHODS = _SHARED | dict.fromkeys(("astype", "flatten", "item", "tolist"), Rule.OF_FIRST)
_CONVERSIONS = "array", "asarray", "ascontiguousarray"
_FUNCTIONS = {
    **_SHARED,
    **dict.fromkeys(
        (
            *(*_CONVERSIONS, "amin", "amax", "around", "sort", "expand_dims", "moveaxis"),
            *("stack", "concatenate", "hstack", "vstack", "zeros_like", "ones_like"),
        ),
        Rule.OF_FIRST,
    ),
    **dict.fromkeys(
        (
            *("where", "flatnonzero", "unique", "split", "tile", "flip", "roll", "pad", "einsum"),
            *("interp", "take_along_axis", "full_like", "linspace", "outer", "diff"),
        ),
        Rule.EARLY,
    ),
}
_RULES = {id(getattr(np, name)): rule for name, rule in _FUNCTIONS.items()}
_RULES[id(np.linalg.norm)] = Rule.EARLY
# NumPy asks no stand-in about these if it lies in a list, or about the conversions at all.
UNDISPATCHED = (*_CONVERSIONS, *_REDUCTIONS)
# They may give their very operand back. From any other function that means `out`.
MAY_RETURN_OPERAND = {*_CONVERSIONS, "astype", "squeeze", "round", "around"}
POWERS = operator.pow, np.power
# With Python's own numbers, these cannot raise. Nor can a division by a constant.
TOTAL = operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs


def rule_of(function: Callable[..., Any]) -> tuple[Callable[..., Any], Rule | None]:
    """Gives a ufunc in place of its `__call__`."""
    if type(function) is types.MethodWrapperType and type(function.__self__) is np.ufunc:
        function = function.__self__
    if type(function) is np.ufunc:
        is_numpys = vars(np).get(function.__name__) is function  # another may run Python
        return function, Rule.ELEMENTWISE if is_numpys else None
    return function, _RULES.get(id(function))


def is_lenient() -> bool:
    """Whether NumPy at most warns of overflows and the like."""
    return all(mode in ("ignore", "warn") for mode in np.geterr().values())
