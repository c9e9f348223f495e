"""Numbers and arrays that Python computes for each micro-batch, and a program takes as inputs."""

import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from tremula.core.values import Value
from tremula.errors import user_line
from tremula.torch import private
from tremula.torch.capture.tracer import Tracer
from tremula.torch.effects import arithmetic
from tremula.torch.effects.formulas import Number, value_of
from tremula.torch.effects.numbers import Numbers, is_number, number_of, pinned
from tremula.torch.obstacles import Pause
from tremula.torch.private import pytree
from tremula.torch.tape.recorder import Recorder

Function = Callable[..., Any]

_FORM = "shape", "dtype", "ndim", "size", "itemsize"


class HostArray:
    """Stands in for an array that is drawn or changed. It is none, or C would read it unseen."""

    numbers: "HostNumbers"
    number: Number

    def __new__(cls, numbers: "HostNumbers", number: Number) -> "HostArray":
        array = super().__new__(cls)
        array.numbers, array.number = numbers, number
        return array

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self.number.value, name)
        if callable(member):
            return lambda *args, **kwargs: self.numbers.call(
                getattr(np.ndarray, name), (self, *args), kwargs
            )
        return member if name in _FORM else self.numbers.call(getattr, (self, name))

    def __len__(self) -> int:
        return len(self.number.value)

    def __iter__(self) -> Any:
        return (self.numbers.call(operator.getitem, (self, k)) for k in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.numbers.fixed(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.numbers.call(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Function, _: Any, args: Any, kwargs: Any) -> Any:
        return self.numbers.call(function, args, kwargs)


def _array_operator(name: str) -> Function:
    def method(self: HostArray, *others: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in others):
            return getattr(self.numbers.tensor_of(self), name)(*others)
        return self.numbers.call(getattr(np.ndarray, name), (self, *others))

    return method


def _pinning_operator(function: Function) -> Function:
    return lambda self, *others: function(self.numbers.fixed(self), *others)


_BINARY = (*arithmetic.ARITHMETIC, "matmul", "and", "or", "xor")
for _name in (
    *(prefix + name for name in _BINARY for prefix in ("", "r", "i")),
    *(*arithmetic.COMPARISONS, "neg", "pos", "abs", "invert", "getitem", "setitem", "contains"),
):
    setattr(HostArray, f"__{_name}__", _array_operator(f"__{_name}__"))
_function: Any
for _function in (bool, int, float, operator.index, repr, str, format):
    setattr(HostArray, f"__{_function.__name__}__", _pinning_operator(_function))


def is_array(value: Any) -> bool:
    return type(value) is HostArray


def is_stand_in(value: Any) -> bool:
    return is_number(value) or is_array(value)


def formula_of(stand_in: Any) -> Number:
    return stand_in.number if is_array(stand_in) else number_of(stand_in)


def _form(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype


def _calling(function: Function, args: Any, kwargs: Any) -> tuple[Function, list[Any]]:
    """A function of the arguments' leaves, and those."""
    leaves, spec = pytree.tree_flatten((tuple(args), kwargs))
    if not kwargs and len(leaves) == len(args) and all(map(operator.is_, leaves, args)):
        return function, leaves

    def call(*values: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(values, spec)
        return function(*args, **kwargs)

    return call, leaves


class HostNumbers(Numbers):
    """Those of one capture. None is computed from a tensor, so there is no recorder."""

    def __init__(self, tracer: Tracer, pause: Pause) -> None:
        super().__init__(cast(Recorder, None), pause)
        self._tracer = tracer
        self.calls: list[Number] = []  # in order, since draws and writes to arrays have effects
        self.lines: dict[Number, str] = {}  # where each was pinned
        self.inputs_by_number: dict[Number, tuple[Value, np.dtype]] = {}
        self.sees_backward = True
        self.call_numpy = self.call

    def pin(self, number: Number) -> None:
        self.lines.setdefault(number, user_line())
        super().pin(number)

    def fixed(self, value: Any) -> Any:
        """The real value, which later micro-batches must have too."""
        if not is_array(value):
            return pinned(value)
        self.pin(self._step(np.ndarray.tobytes, value.number))
        return value.number.value.copy()

    def apply(self, function: Function, *given: Any) -> Any:
        if any(is_array(x) or issubclass(type(x), np.ndarray | np.generic) for x in given):
            return self.call(function, given)
        return super().apply(function, *given)

    def call(self, function: Function, args: Any = (), kwargs: Any = None) -> Any:
        """Gives a stand-in for the result. Each micro-batch makes the call again."""
        with self._pause:
            function, leaves = _calling(function, args, kwargs or {})
            operands = [formula_of(x) if is_stand_in(x) else x for x in leaves]
            copies = tuple(x.copy() if type(x) is np.ndarray else x for x in operands)
            with private.concrete():
                value = function(*map(value_of, operands))
            if not self.is_recording_here():
                return value
            written = leaves[:1] if value is None else [x for x in leaves if x is value]
            if np.ndarray in map(type, written):
                for leaf in leaves:  # it has written to a real array, whose uses nothing shows
                    self.fixed(leaf)
                return value
            self.calls.append(number := Number(value, function, copies))
            return self._stand_in_of_any_type(number)

    def _step(self, function: Function, *operands: Any) -> Number:
        self.calls.append(Number(function(*map(value_of, operands)), function, operands))
        return self.calls[-1]

    def _stand_in_of_any_type(self, number: Number) -> Any:
        value, kind = number.value, type(number.value)
        if issubclass(kind, np.integer | np.floating) and kind is not np.float64:
            return self._stand_in_of_any_type(self._step(kind.item, number))
        if kind in (float, np.float64) or (kind is int and abs(value) < arithmetic.EXACT_INTEGERS):
            return self._stand_in(number)
        if kind is np.ndarray and value.dtype.kind in "biuf":
            self.pin(self._step(_form, number))
            return HostArray(self, number)
        if kind in (list, tuple):
            self.pin(self._step(len, number))
            parts = [self._step(operator.getitem, number, k) for k in range(len(value))]
            return kind(map(self._stand_in_of_any_type, parts))
        self.pin(self._step(np.ndarray.tolist, number) if kind is np.ndarray else number)
        return value

    def tensor_of(self, stand_in: Any) -> torch.Tensor:
        if not is_array(stand_in):
            return self.as_tensor(number_of(stand_in))
        with self._pause:
            if not self.is_recording_here() or not stand_in.size:
                return torch.from_numpy(stand_in.number.value.copy())
            return self.as_tensor(self._step(np.ndarray.copy, stand_in.number))

    def converted(self, number: Number, dtype: torch.dtype) -> torch.Tensor:
        return self.as_tensor(number).to(dtype, copy=True)

    def as_tensor(self, root: Number) -> torch.Tensor:
        """A new one each time, since one from a loop's body is of no use outside."""
        with self._pause:
            if root not in self.inputs_by_number:
                array = np.array([root.value], float if root.is_mixed else None)
                with private.concrete():
                    dtype = torch.from_numpy(array).dtype
                value = self._tracer.graph.input(dtype, array.shape)
                self.inputs_by_number[root] = value, array.dtype
            value, _ = self.inputs_by_number[root]
            return self._tracer.tensor_for(value.reshape(value.shape[1:]))
