"""Stand-ins for NumPy's arrays and scalars. A use that is not followed exposes one."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

import tremula._engine as _engine
from tremula.torch.effects import numpy_rules
from tremula.torch.effects.arithmetic import ARITHMETIC, COMPARISONS
from tremula.torch.effects.numbers import call_with_pinned
from tremula.torch.effects.numpy_rules import Rule
from tremula.torch.effects.steps import Step, leaves_of
from tremula.torch.reads import disguises, flow

Function = Callable[..., Any]

_METADATA = ("shape", "dtype", "ndim", "size", "itemsize")
_UNFORWARDED = {
    *("__new__", "__init__", "__init_subclass__", "__subclasshook__", "__class_getitem__"),
    *("__class__", "__getattribute__", "__array_finalize__", "__buffer__", "__release_buffer__"),
}
_OF_SCALARS = ("bool", "hash", "round", "trunc", "reduce_ex")


class Owner(Protocol):
    def call(self, function: Function, rule: Rule | None, args: Any, kwargs: Any) -> Any: ...
    def convert(self, function: Function, x: Any, spec: Any, frame: types.FrameType) -> Any: ...
    def read_shape(self, operand: Step) -> None: ...
    def pin(self, step: Step) -> None: ...
    def tensor_of(self, step: Step) -> torch.Tensor: ...


@dataclass(slots=True)
class Array:
    owner: Owner
    step: Step
    stand_in: Any


_arrays: dict[int, Array] = {}  # by the stand-in's id


def new_stand_in(owner: Owner, step: Step) -> Array:
    """That of an array is a view, since other threads may use the array."""
    value = step.value
    stand_in: Any
    if type(value) is np.ndarray:
        stand_in, kind = value.view(), _ARRAY
    elif type(value) in (int, float):
        stand_in, kind = _engine.clone_number(value), _SCALAR
    else:
        stand_in, kind = _as_array(value)[()], _SCALAR
    array = _arrays[id(stand_in)] = Array(owner, step, stand_in)
    disguises.disguise(stand_in, kind)
    return array


def reveal(stand_in: Any) -> None:
    _arrays.pop(id(stand_in), None)
    disguises.reveal(stand_in)


def is_stand_in(value: Any) -> bool:
    return type(value) is _ARRAY or type(value) is _SCALAR


def is_scalar(value: Any) -> bool:
    return type(value) is _SCALAR


def step_of(stand_in: Any) -> Step:
    return _arrays[id(stand_in)].step


def can_be_tensor(array: np.ndarray) -> bool:
    """On the same memory."""
    flags, strides = array.flags, array.strides
    is_usable = flags.writeable and flags.aligned and min(strides, default=0) >= 0
    is_usable = is_usable and not any(stride % array.itemsize for stride in strides)
    return is_usable and array.dtype.isnative and array.dtype.char in "?bBhilqefd"


def exposed(value: Any) -> Any:
    """A real array or scalar, whose contents are now guarded."""
    if is_stand_in(value):
        array = _arrays[id(value)]
        reveal(value)
        array.owner.pin(array.step)
    return value


def becomes_tensor(value: Any, is_copied: bool = False) -> bool:
    """Whether it is a stand-in with a `tensor_of`. Any other is exposed."""
    if type(value) is _ARRAY:
        step = step_of(value)
        is_early = step.node is not None and can_be_tensor(step.value)
        if step.tensor is not None or (is_early and not (is_copied and step.is_steady)):
            return True
    exposed(value)
    return False


def tensor_of(stand_in: Any) -> torch.Tensor:
    array = _arrays[id(stand_in)]
    return array.owner.tensor_of(array.step)


def call_with_exposed(function: Function, args: Any, kwargs: Any) -> Any:
    for leaf in leaves_of((args, kwargs)):
        exposed(leaf)
    return call_with_pinned(function, args, kwargs)


def apply(function: Function, stand_in: Any) -> Any:
    """For `float`, `int` and the functions of `math`."""
    rule = Rule.OF_FIRST if function in (float, int) else Rule.EARLY
    return _follow(stand_in, function, rule, (stand_in,), {})


def _follow(self: Any, function: Function, rule: Rule | None, args: Any, kwargs: Any) -> Any:
    if not is_stand_in(self):  # it has been exposed since its method was looked up
        return function(*args, **kwargs)
    return _arrays[id(self)].owner.call(function, rule, args, kwargs)


def _forwarded(name: str) -> Function:
    return lambda self, *args, **kwargs: getattr(exposed(self), name)(*args, **kwargs)


def _operator(function: Function, reflected: bool = False) -> Function:
    def method(self: Any, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return _follow(self, function, Rule.ELEMENTWISE, operands, {})

    return method


def _conversion(function: Function) -> Function:
    def method(self: Any, *spec: str) -> Any:
        return _arrays[id(self)].owner.convert(function, self, spec, sys._getframe(1))

    return method


@functools.cache
def method_named(name: str) -> Function:
    def method(value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(value, name)(*args, **kwargs)

    method.__name__ = name
    return method


def _measured(self: Any) -> Any:
    array = _arrays[id(self)]
    array.owner.read_shape(array.step)
    return array.step.value


def _item(self: Any, index: Any) -> Any:
    if not flow.is_subscripting(sys._getframe(1)):  # C code takes it for a sequence
        return exposed(self)[index]
    return _follow(self, operator.getitem, Rule.OF_FIRST, (self, index), {})


def _torch_function(function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
    return call_with_exposed(function, args, kwargs or {})


def _attribute(self: Any, name: str) -> Any:
    # Without this hook PyTorch reads a subscript's items. Elsewhere it would take it for a tensor.
    if name == "__torch_function__" and flow.is_subscripting(sys._getframe(1)):
        return _torch_function
    found = getattr(step_of(self).value, name)
    if name in _METADATA:
        return getattr(_measured(self), name) if name in ("shape", "size") else found
    if name == "T":
        return _follow(self, method_named("transpose"), Rule.OF_FIRST, (self,), {})
    if rule := numpy_rules.METHODS.get(name):
        return lambda *args, **kwargs: _follow(
            self, method_named(name), rule, (self, *args), kwargs
        )
    return getattr(exposed(self), name)


def _array_function(self: Any, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not any(leaf is self for leaf in leaves_of((args, kwargs))):
        exposed(self)  # it lies in another kind of container
        return call_with_exposed(function, args, kwargs)
    return _follow(self, *numpy_rules.rule_of(function), args, kwargs)


def _array_ufunc(self: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return _array_function(self, getattr(ufunc, method), (), args, kwargs)


def _shared_members() -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name in (*ARITHMETIC, "matmul", "and", "or", "xor"):
        function = getattr(operator, f"__{name}__")
        members[f"__{name}__"] = _operator(function)
        members[f"__r{name}__"] = _operator(function, reflected=True)
    for name in (*COMPARISONS, "neg", "pos", "abs", "invert"):
        members[f"__{name}__"] = _operator(getattr(operator, name))
    return members | {
        **{f"__{function.__name__}__": _conversion(function) for function in (repr, str, format)},
        "__getattr__": _attribute,
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
    }


def _with_exposed(function: Function, reflected: bool = False) -> Function:
    return lambda *given: call_with_exposed(function, given[:: -1 if reflected else 1], {})


_as_array = np.array  # which a recording replaces
_REAL_CLASS = property(disguises.real_type)
_ARRAY = disguises.opaque_type(
    {
        **{
            name: _forwarded(name)
            for name in dir(np.ndarray)
            if name.startswith("__")
            and name not in _UNFORWARDED
            and callable(getattr(np.ndarray, name))
        },
        **_shared_members(),
        "__hash__": None,
        "__getitem__": _item,
        "__len__": lambda self: len(_measured(self)),
    },
    _REAL_CLASS,
)
_SCALAR = disguises.opaque_type(
    {
        **{f"__{name}__": _forwarded(f"__{name}__") for name in _OF_SCALARS},
        **{
            f"__{'r' * reflected}{function.__name__}__": _with_exposed(function, reflected)
            for function in (divmod, operator.lshift, operator.rshift)
            for reflected in (False, True)
        },
        **_shared_members(),
        "__float__": _conversion(float),
        "__int__": _conversion(int),
        "__index__": _with_exposed(operator.index),
        "__complex__": _with_exposed(complex),
        "__array__": lambda self, dtype=None, copy=None: _as_array(exposed(self), dtype),
        "__torch_function__": staticmethod(_torch_function),
    },
    _REAL_CLASS,
)
