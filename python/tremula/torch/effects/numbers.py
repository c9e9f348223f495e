"""Python numbers that are data: what `.item()` gives, learning rates, and others that change.

In a recorded call each has a stand-in, whose arithmetic is followed here. A comparison, or any use
that cannot be followed, pins it: later calls must have the same value.
"""

import contextlib
import math
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

import tremula._engine as _engine
from tremula.torch import private
from tremula.torch.effects import arithmetic
from tremula.torch.effects.arithmetic import DTYPES, EXACT_INTEGERS, ON_TENSORS
from tremula.torch.effects.formulas import Number, in_order, value_of
from tremula.torch.obstacles import Kind, Pause
from tremula.torch.reads import disguises, trust
from tremula.torch.reads.frames import UNSEEN
from tremula.torch.tape.recorder import Recorder

Function = Callable[..., Any]

_TAKE_SIZES_ONE_BY_ONE = {
    *("zeros", "ones", "empty", "rand", "randn", "new", "new_zeros", "new_ones", "new_empty"),
    *("view", "reshape", "expand", "repeat", "tile", "broadcast_to", "sum_to_size", "resize_"),
    *("permute", "flip", "count_nonzero"),
}
_OVERFLOWS_FROM_INT64 = 2.0 ** (1024 - 63)  # as a factor
_as_array = np.array  # which a recording replaces
_numbers: dict[int, tuple["Numbers", Number]] = {}  # by the stand-in's id


def is_number(value: Any) -> bool:
    return type(value) is _STAND_IN


def has_numbers(values: Iterable[Any]) -> bool:
    return _STAND_IN in map(type, values)


def number_of(stand_in: Any) -> Number:
    return _numbers[id(stand_in)][1]


def plain(value: Any) -> Any:
    """Its value in this call, on which nothing may come to depend."""
    return number_of(value).value if is_number(value) else value


def pinned(value: Any) -> Any:
    if not is_number(value):
        return value
    owner, number = _numbers[id(value)]
    owner.pin(number)
    return number.value


@contextlib.contextmanager
def undisguised(values: Iterable[Any]) -> Iterator[None]:
    """For C code that keeps ints without reading them."""
    stand_ins = list(filter(is_number, values))
    for stand_in in stand_ins:
        _engine.set_type(stand_in, int)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            _engine.set_type(stand_in, _STAND_IN)


def apply(function: Function, *operands: Any) -> Any:
    for operand in operands:
        if is_number(operand):
            return _numbers[id(operand)][0].apply(function, *operands)
    return function(*operands)


def _operator(function: Function, reflected: bool = False) -> Function:
    def method(self: Any, *others: Any) -> Any:
        for other in others:
            if type(other) is not _STAND_IN and isinstance(other, torch.Tensor):
                return NotImplemented
            if type(other) is not _STAND_IN and disguises.is_disguised(other) and not reflected:
                return NotImplemented  # an array's stand-in follows both
        return apply(function, *((*others, self) if reflected else (self, *others)))

    return method


def _conversion(function: Function) -> Function:
    return lambda self, *spec: _numbers[id(self)][0].convert(function, self, spec, sys._getframe(1))


def _rounded(self: Any, digits: Any = None) -> Any:
    return apply(round, self) if digits is None else apply(arithmetic.round_to_digits, self, digits)


def _class_of(self: Any) -> type:
    owner, number = _numbers[id(self)]
    if number.is_mixed:
        asker = sys._getframe(1)
        if (
            trust.of_code(asker.f_code, asker.f_globals) is not trust.Trust.OWN
        ):  # ours seeks tensors
            owner.settle_type(number)
    return type(number.value)


def _attribute(self: Any, name: str) -> Any:
    if name == "__torch_function__":  # its hook has just declined
        raise AttributeError(name)
    getattr(number_of(self).value, name)  # a name that it lacks pins nothing
    if name == "item":
        return lambda: apply(float, self)
    return getattr(pinned(self), name)


def _reveal_leaf(leaf: Any) -> None:
    parts = (leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else (leaf,)
    for part in filter(is_number, parts):
        owner, number = _numbers[id(part)]
        owner.pin(number)
        owner.reveal(number)


def call_with_pinned(function: Function, args: Any, kwargs: Any) -> Any:
    private.pytree.tree_map(_reveal_leaf, (args, kwargs))
    return function(*args, **kwargs)


def _torch_function(_: type, function: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
    leaves = args if has_numbers(args) else private.pytree.tree_leaves((args, kwargs))
    first = next(filter(is_number, leaves), None)
    if first is None:  # it is in a slice, or has been pinned meanwhile
        return call_with_pinned(function, args, kwargs or {})
    return _numbers[id(first)][0].call_torch(function, args, kwargs or {})


class _TorchHook:
    """PyTorch takes whatever has the hook for a whole list of sizes, so `ones(n, 3)` would fail."""

    def __get__(self, stand_in: Any, kind: type) -> Any:
        if stand_in is not None and type(plain(stand_in)) is int:
            owner, number = _numbers[id(stand_in)]
            callee = owner.callee_of(sys._getframe(1))
            if callee is UNSEEN:  # it may be either kind of function, and all take a real int
                owner.pin(number)
                owner.reveal(number)
            if callee is UNSEEN or getattr(callee, "__name__", "") in _TAKE_SIZES_ONE_BY_ONE:
                raise AttributeError("__torch_function__")
        return types.MethodType(_torch_function, kind)


def _index(self: Any) -> int:
    owner, number = _numbers[id(self)]
    if not owner.may_be_parsing(number, sys._getframe(1)):
        owner.pin(number)
    return operator.index(number.value)


def _call_numpy(self: Any, function: Function, args: Any, kwargs: Any) -> Any:
    call = _numbers[id(self)][0].call_numpy if is_number(self) else call_with_pinned
    return call(function, args, kwargs)


def _members() -> dict[str, Any]:
    members: dict[str, Any] = {}
    function: Any
    for name in (*arithmetic.ARITHMETIC, "and", "or", "xor", "lshift", "rshift", "divmod"):
        function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
        members[f"__{name}__"] = _operator(function)
        members[f"__r{name}__"] = _operator(function, reflected=True)
    for name in (*arithmetic.COMPARISONS, "neg", "pos", "abs", "invert"):
        members[f"__{name}__"] = _operator(getattr(operator, name))
    for function in (float, int, repr, str, format):
        members[f"__{function.__name__}__"] = _conversion(function)
    return members | {
        "__pow__": lambda self, x, modulus=None: (
            _operator(operator.pow)(self, x) if modulus is None else pow(pinned(self), x, modulus)
        ),
        "__floor__": _operator(math.floor),
        "__ceil__": _operator(math.ceil),
        "__trunc__": _operator(int),
        "__round__": _rounded,
        "__hash__": lambda self: hash(pinned(self)),
        "__bool__": lambda self: bool(self != 0),
        "__getattr__": _attribute,
        "__reduce_ex__": lambda self, _: (type(value := pinned(self)), (value,)),
        "__copy__": lambda self: self,
        "__deepcopy__": lambda self, _: self,
        "__array__": lambda self, dtype=None, copy=None: _as_array(pinned(self), dtype),
        "__array_ufunc__": lambda self, ufunc, method, *args, **kwargs: _call_numpy(
            self, getattr(ufunc, method), args, kwargs
        ),
        "__array_function__": lambda self, function, _, *given: _call_numpy(self, function, *given),
        "__torch_function__": _TorchHook(),
        "__index__": _index,
    }


_STAND_IN = disguises.opaque_type(_members(), property(_class_of))
_MOST_TOSSES = 2  # each doubles the paths


class Numbers:
    """Those of one recorded call."""

    is_recording = False  # once it is released, when another thread may still be in a shadow

    def __init__(self, recorder: Recorder, pause: Pause) -> None:
        self._recorder, self._pause = recorder, pause
        self._thread = threading.get_ident()
        self.is_recording = True
        self.computes_in_program = False  # also what follows from Python's own numbers
        self.sees_backward = False  # whether the only backward pass is sure to be recorded too
        self.sources: list[Number] = []
        self.pinned: list[Number] = []
        self.inputs: list[Number] = []  # each one's tensor must be given its value
        self.derived: dict[Any, Number] = {}  # by function and operands
        self._disguised: list[Number] = []
        self._finite: list[torch.Tensor] = []
        self._tosses = 0  # the branches that draws have decided
        self._copies: dict[tuple[Number, torch.dtype], tuple[list[Any], torch.Tensor]] = {}
        # Calls one of PyTorch's functions, with a stand-in among the arguments.
        self.call_torch: Callable[[Any, Any, dict[str, Any]], Any] = call_with_pinned
        self.call_numpy: Callable[[Any, Any, dict[str, Any]], Any] = call_with_pinned
        self.convert: Function = lambda function, x, spec, _: function(pinned(x), *spec)
        self.may_disguise: Callable[[], bool] = lambda: True
        self.callee_of: Callable[[types.FrameType], Any] = lambda _: None  # as in `Frames`
        # Whether the frame's use of the number as an index may be PyTorch's test of its type.
        self.may_be_parsing: Callable[[Number, types.FrameType], bool] = lambda *_: False

    def is_recording_here(self) -> bool:
        """Other threads may meet a stand-in or a shadow too."""
        return self.is_recording and threading.get_ident() == self._thread

    def source(self, value: Any, node: int, is_optimizers: bool, is_drawn: bool = False) -> Any:
        self.sources.append(number := Number(value, node=node, is_drawn=is_drawn))
        if self.computes_in_program:
            number.tensor = self._input_for(number)
            number.is_computed, number.is_optimizers = True, is_optimizers
        return self._stand_in(number)

    def item(self, tensor: torch.Tensor, is_optimizers: bool = False) -> Any:
        """Stands in for `tensor.item()`."""
        with self._pause:
            with private.unrecorded():
                value = tensor.item()
            if type(value) not in (float, int) or not self.is_recording:
                return tensor.item()
            number = Number(value, is_computed=True, is_optimizers=is_optimizers)
            if tensor.requires_grad or tensor.dim() or private.is_transformed():
                tensor = tensor.detach().reshape(())
            number.tensor = tensor.to(DTYPES[type(value)], copy=True)
            return self._stand_in(number)

    def computed(self, tensor: torch.Tensor, value: int) -> Any:
        """Stands in for a scalar that nothing writes to."""
        return self._stand_in(Number(value, is_computed=True, tensor=tensor))

    def _stand_in(self, number: Number) -> Any:
        if not self.may_disguise():
            self.pin(number)
        if number.is_pinned or not self.is_recording:
            return number.value
        if number.stand_in is None:
            number.stand_in = _engine.clone_number(number.value)
            _numbers[id(number.stand_in)] = self, number
            self._disguised.append(number)
            disguises.disguise(number.stand_in, _STAND_IN)
        return number.stand_in

    def reveal(self, number: Number) -> None:
        """Pinning alone must not, since PyTorch may have seen the stand-in's hook already."""
        if number.stand_in is not None:
            disguises.reveal(number.stand_in)
            del _numbers[id(number.stand_in)]
            number.stand_in = None

    def with_stand_ins(self) -> list[Number]:
        return [number for number in self._disguised if number.stand_in is not None]

    def pin_all(self) -> None:
        """Those that the call may be at work with."""
        for number in list(self._disguised):
            if number.stand_in is not None and disguises.is_held(number, number.idle_references):
                self.pin(number)
                self.reveal(number)

    def close(self) -> None:
        """Every stand-in becomes the real number, wherever it has gone."""
        self.is_recording = False
        while self._disguised:
            self.reveal(self._disguised.pop())

    # Arithmetic.

    def apply(self, function: Function, *given: Any) -> Any:
        if not self.is_recording_here():
            return function(*map(plain, given))
        with self._pause:
            found = [number_of(x) if type(x) is _STAND_IN else x for x in given]
            if all(type(value_of(x)) in DTYPES for x in found):
                return self._apply_to_numbers(function, found)
        return function(*map(pinned, given))

    def _apply_to_numbers(self, function: Function, found: list[Any]) -> Any:
        operands = tuple([x.value if type(x) is Number and x.is_pinned else x for x in found])
        if Number not in map(type, operands):
            return function(*operands)
        number = self._derive(function, operands)
        if number is None:
            return function(*map(value_of, operands))
        if DTYPES[type(number.value)] is torch.bool:
            self._tosses += number.is_drawn and not number.is_pinned
            if self._tosses > _MOST_TOSSES:
                cause = (
                    "Its random numbers decide too many branches for each path to have a program."
                )
                self._recorder.obstacles.add(Kind.RANDOMNESS, cause, "Use torch.where.")
            self.pin(number)
        return self._stand_in(number)

    def _derive(self, function: Function, operands: tuple[Any, ...]) -> Number | None:
        """None if that cannot be followed. The operands are then pinned."""
        key = function, *[id(x) if type(x) is Number else repr(x) for x in operands]
        if key in self.derived:
            return self.derived[key]
        numbers = [x for x in operands if type(x) is Number]
        computed = [x for x in numbers if x.is_computed]
        try:
            value = function(*map(value_of, operands))
        except Exception as error:
            if computed:
                cause = f"Its arithmetic raised {type(error).__name__}, and the function went on."
                self._recorder.obstacles.add(Kind.ODD_DATA, cause, "Compute with tensors instead.")
            value = None
        is_huge = type(value) is int and abs(value) >= EXACT_INTEGERS
        has_form = function in ON_TENSORS or function is arithmetic.round_to_digits
        if type(value) not in DTYPES or is_huge or (computed and not has_form):
            for number in numbers:
                self.pin(number)
            return None
        number = self.derived[key] = Number(value, function, operands, is_computed=bool(computed))
        number.is_optimizers = bool(computed) and all(x.is_optimizers for x in computed)
        number.is_drawn = any(x.is_drawn for x in numbers)
        self._note_type(number)
        if computed and self.is_recording:
            self._check_later(number)
        return number

    def _require(self, comparison: Function, operand: Any, other: Any) -> None:
        """Pins the answer, whichever it is."""
        is_data = Number in (type(operand), type(other))
        if is_data and (answer := self._derive(comparison, (operand, other))) is not None:
            self.pin(answer)

    def _note_type(self, number: Number) -> None:
        function, operands = number.function, number.operands
        kinds = {None if type(x) is Number and x.is_mixed else type(value_of(x)) for x in operands}
        if function in (max, min) and len(kinds) + (None in kinds) > 1:
            number.is_mixed = kinds <= {None, int, float}
            if not number.is_mixed:
                self._settle_choice(number)
        elif None in kinds and function in arithmetic.KEEPING_TYPES:
            number.is_mixed = kinds <= {None, int, bool}
        elif None in kinds and function not in (*arithmetic.TO_INTEGERS, float, operator.truediv):
            is_real = function in ON_TENSORS and function is not operator.pow
            for operand in () if is_real or float in kinds else operands:
                self.settle_type(operand)
        if function is operator.pow and all(type(value_of(x)) in (int, bool) for x in operands):
            self._require(operator.lt, operands[1], 0)  # which gives a float

    def _settle_choice(self, number: Number) -> None:
        first, second = number.operands
        self._require(operator.gt if number.function is max else operator.lt, second, first)

    def settle_type(self, root: Any) -> None:
        """Later calls must have an int here too, or a float."""
        if type(root) is Number and self.is_recording_here():
            for number in in_order(root, lambda x: not x.is_mixed):
                number.is_mixed = False
                if number.function in (max, min):
                    self._settle_choice(number)

    def _check_later(self, number: Number) -> None:
        """Where Python would raise in a later call, the program must fail a check."""
        function, last = number.function, number.operands[-1]
        if number.is_optimizers:  # its steps count from one, so only a beta of one can do that
            base = number.operands[0]
            if function is operator.pow and type(base) is Number and not base.is_computed:
                self._require(operator.lt, base, 1)
        elif function in arithmetic.DIVISIONS and type(last) is Number:
            if last.is_computed:
                with self._pause:
                    self._finite.append(self.as_tensor(last).double().reciprocal())
            else:
                self._require(operator.eq, last, 0)
        elif function in arithmetic.PARTIAL:
            with self._pause:
                self._finite.append(self._computed(number, torch.float64))

    def finish(self) -> None:
        """While operators are still recorded."""
        if self._finite:
            self._recorder.assume_finite(self._finite)

    def pin(self, number: Number) -> None:
        if number.is_pinned or not self.is_recording_here():
            return
        self.settle_type(number)
        number.is_pinned = True
        self.pinned.append(number)
        if not number.is_computed:
            if number.is_drawn and DTYPES[type(number.value)] is not torch.bool:
                cause = "It needs a random number as a plain one, as an index or a size does."
                self._recorder.obstacles.add(Kind.RANDOMNESS, cause, "Make it a tensor first.")
            return
        is_setting = self.computes_in_program and isinstance(number.value, float)
        if not (is_setting and self._pin_sources(number)):
            self._recorder.assume(self.as_tensor(number))

    def _pin_sources(self, root: Number) -> bool:
        """A float that follows from Python's state alone is the same for as long as that is."""
        seen: dict[Number, None] = {}
        for number in in_order(root, seen.__contains__):
            seen[number] = None
        leaves = [x for x in seen if x.function is None]
        if any(x.node is None for x in leaves):
            return False
        for leaf in leaves:
            with self._pause:
                is_same = self.as_tensor(leaf) == leaf.value
            self._recorder.assume(is_same)
        return True

    # Their tensors.

    def as_tensor(self, root: Number) -> torch.Tensor:
        with self._pause:
            if root.tensor is None and not root.is_computed:
                root.tensor = self._input_for(root)
            for number in in_order(root, lambda x: x.tensor is not None or not x.is_computed):
                number.tensor = self._tensor_for(number)
        assert root.tensor is not None
        return root.tensor

    def converted(self, number: Number, dtype: torch.dtype) -> torch.Tensor:
        """A copy, since autograd may keep it and an input gets new values. Nothing may write to it.

        An optimizer uses the same numbers for each weight, so they are converted once.
        """
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled() or private.is_transformed():
            return self.as_tensor(number).to(dtype, copy=True)
        entries, copy = self._copies.get((number, dtype), (None, None))
        if copy is None or entries is not self._recorder.entries:  # a scan's body has its own
            copy = self.as_tensor(number).to(dtype, copy=True)
            self._copies[number, dtype] = self._recorder.entries, copy
        return copy

    def _input_for(self, number: Number) -> torch.Tensor:
        self.inputs.append(number)
        with private.unrecorded(), torch.inference_mode(False):
            return torch.tensor(number.value, dtype=_dtype_of(number))

    def _tensor_for(self, number: Number) -> torch.Tensor:
        dtype = _dtype_of(number)
        if number.function not in ON_TENSORS:
            for operand in number.operands:
                if type(operand) is Number:
                    self.pin(operand)
            return torch.tensor(number.value, dtype=dtype)
        if dtype is torch.int64 and number.function in arithmetic.GROWING:
            self._finite.append(self._computed(number, torch.float64) * _OVERFLOWS_FROM_INT64)
        dtypes = {dtype, *map(_dtype_of, number.operands)}
        exact = torch.float64 if torch.float64 in dtypes else torch.int64
        return self._computed(number, exact).to(dtype)

    def _computed(self, number: Number, dtype: torch.dtype) -> torch.Tensor:
        assert number.function

        def converted(operand: Any) -> Any:
            if type(operand) is Number:
                return self.as_tensor(operand).to(dtype)
            if number.function in (max, min) or type(operand) not in (int, float):
                return torch.full((), operand, dtype=dtype)
            return operand

        return ON_TENSORS[number.function](*map(converted, number.operands))


def _dtype_of(operand: Any) -> torch.dtype:
    if type(operand) is Number and operand.tensor is not None:
        return operand.tensor.dtype
    is_mixed = type(operand) is Number and operand.is_mixed
    return torch.float64 if is_mixed else DTYPES[type(value_of(operand))]
