"""Gives NumPy the names back that it has dropped since the IPU's programs were written."""

import ctypes
import gc
import math
import operator
import warnings
from typing import Any

# Each present name, and the old ones for it.
_RENAMED = {
    "all": "alltrue",
    "any": "sometrue",
    "asmatrix": "mat",
    "bool_": "bool8",
    "bytes_": "string_ bytes0",
    "clongdouble": "clongfloat longcomplex",
    "complex64": "singlecomplex",
    "complex128": "complex_ cfloat",
    "cumprod": "cumproduct",
    "exceptions.AxisError": "AxisError",
    "exceptions.ComplexWarning": "ComplexWarning",
    "exceptions.RankWarning": "RankWarning",
    "exceptions.VisibleDeprecationWarning": "VisibleDeprecationWarning",
    "float64": "float_",
    "inf": "Inf Infinity infty PINF",
    "intp": "int0",
    "longdouble": "longfloat",
    "nan": "NaN NAN",
    "prod": "product",
    "round": "round_",
    "sctypeDict": "typeDict",
    "str_": "unicode_ str0",
    "trapezoid": "trapz",
    "uintp": "uint0",
    "vstack": "row_stack",
}


def _lost_names(np: Any) -> dict[str, Any]:
    def asfarray(a: Any, dtype: Any = float) -> Any:
        return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)

    lost: dict[str, Any] = {x.__name__: x for x in (float, int, bool, object, complex, str)}
    lost |= {"NINF": -math.inf, "PZERO": 0.0, "NZERO": -0.0, "unicode": str}
    lost |= {"math": math, "warnings": warnings, "asfarray": asfarray}
    lost["asscalar"] = lambda a: a.item()
    lost["in1d"] = lambda *args, **kwargs: np.isin(*args, **kwargs).ravel()
    lost["msort"] = lambda a: np.sort(a, axis=0)
    for present, old in _RENAMED.items():
        lost |= {x: operator.attrgetter(present)(np) for x in old.split() if x not in vars(np)}
    return lost


def restore(np: Any) -> None:
    for name, value in _lost_names(np).items():
        vars(np).setdefault(name, value)
    # A built-in type takes no new attributes, but its dictionary does.
    methods = gc.get_referents(vars(np.ndarray))[0]
    methods.setdefault("tostring", np.ndarray.tobytes)
    methods["ptp"] = lambda a, *args, **kwargs: np.ptp(np.asarray(a), *args, **kwargs)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))
