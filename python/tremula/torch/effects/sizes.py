"""In a call that is recorded as a sample of varying sizes, each size that Python reads is data.

It is a number that the program computes, so arithmetic on it is followed, a comparison becomes an
assumption, and any other use pins it. Where it goes back into PyTorch it needs no pin, since the
operator's integers are fitted to formulas.
"""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, MethodWrapperType
from typing import Any

import torch
from torch.distributions import Distribution

from tremula.torch import private
from tremula.torch.effects.formulas import Number
from tremula.torch.effects.hidden_sizes import HIDDEN_SIZES
from tremula.torch.effects.numbers import Numbers, is_number, number_of, pinned, undisguised
from tremula.torch.obstacles import Pause
from tremula.torch.reads import disguises, trust
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.recorder import Recorder

Tensor = torch.Tensor
_SIZE = torch.Size

_GETTERS = Tensor.shape, Tensor.nbytes
_READS = {
    *(Tensor.size, Tensor.numel, Tensor.nelement, torch.numel, Tensor.__len__),
    *(Tensor.stride, Tensor.storage_offset),
}
# All their positional arguments are sizes, but for the latter's first.
_FACTORIES = {"zeros", "ones", "empty", "rand", "randn", "arange", "eye", "randperm"}
_RESIZING = {"new_zeros", "new_ones", "new_empty", "view", "reshape", "expand", "repeat", "narrow"}
_INTEGERS = torch.int32, torch.int64


def reads_sizes(function: Any) -> bool:
    if type(function) is MethodWrapperType:
        return any(function.__self__ is getter for getter in _GETTERS)
    return function in _READS


def length(value: Any, /) -> Any:
    """A shadow of `len`, which insists on a real int."""
    is_tensor = issubclass(type(value), Tensor) and type(value).__len__ is Tensor.__len__
    return Tensor.__len__(value) if is_tensor else len(value)


class _Shape(tuple[Any, ...]):
    """The disguise of a `torch.Size`, whose own methods would pin its stand-ins."""

    __slots__ = ()
    __class__ = property(lambda _: _SIZE)  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return _shape_of(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return _shape_of((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _shape_of((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, times: Any) -> Any:
        return _shape_of((*self,) * times)

    __rmul__ = __mul__

    def numel(self) -> Any:
        return math.prod(self)

    def __repr__(self) -> str:
        return repr(_SIZE(map(pinned, self)))

    def __reduce_ex__(self, _: Any) -> Any:
        return _SIZE, (tuple(map(pinned, self)),)


_Shape.__name__ = "Size"  # for Python's messages


class _Disguised(threading.local):
    shapes: list[torch.Size] | None = None  # while this thread records a sample


_disguised = _Disguised()


def _shape_of(items: Iterable[Any] = (), /) -> Any:
    if _disguised.shapes is None:
        return _SIZE(items)
    items = [x if is_number(x) and type(number_of(x).value) is int else pinned(x) for x in items]
    with undisguised(items):
        shape = _SIZE(items)
    _disguised.shapes.append(shape)  # even with no stand-in, since one may be added to it
    disguises.disguise(shape, _Shape)
    return shape


class _PosesAsSize(type):
    def __call__(cls, *args: Any) -> Any:
        return _shape_of(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _SIZE)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, _SIZE)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _SIZE

    def __hash__(cls) -> int:
        return hash(_SIZE)


_EXTENDED_SHAPE = getattr(Distribution, private.EXTENDED_SHAPE)


def _extended_shape(distribution: Distribution, sample_shape: Iterable[Any] = ()) -> Any:
    """Its default is a real `torch.Size`, whose `+` would pin the batch's shape."""
    return _EXTENDED_SHAPE(distribution, _shape_of(sample_shape))


class Sizes:
    def __init__(
        self, numbers: Numbers, tracker: Tracker, recorder: Recorder, pause: Pause
    ) -> None:
        self._numbers, self._recorder, self._pause = numbers, recorder, pause
        self._stated: set[Number] = set()  # those whose values the tape shows
        self._parsed: list[tuple[Number, str]] = []  # each with its function's name
        numbers.may_be_parsing = self._note_parsing
        tracker.frames.shadows.add_for_arithmetic(len, length)
        self._patches, self._shapes = tracker.patches, list[torch.Size]()
        self._is_open = False
        self._patches.replace(Distribution, private.EXTENDED_SHAPE, _extended_shape)
        self.open()

    def open(self) -> None:
        """It is opened again for a backward pass, which may find shapes that the call has kept."""
        _disguised.shapes, self._is_open = self._shapes, True
        self._patches.replace(torch, "Size", _PosesAsSize("Size", (), {}))
        for shape in self._shapes:
            disguises.disguise(shape, _Shape)

    def _note_parsing(self, number: Number, frame: FrameType) -> bool:
        """PyTorch tries `__index__` before a mode gets the call. If none does, it is pinned."""
        callee = self._numbers.callee_of(frame)
        owner, module = getattr(callee, "__self__", None), getattr(callee, "__module__", None)
        is_pytorchs = issubclass(type(owner), Tensor) or str(module).startswith("torch")
        if is_pytorchs:
            self._parsed.append((number, callee.__name__))
        return is_pytorchs

    def finish(self) -> None:
        """While operators are still recorded."""
        for number, _ in self._parsed:
            self._numbers.pin(number)

    def close(self) -> None:
        _disguised.shapes = None
        self._patches.replace(torch, "Size", _SIZE)
        for shape in self._shapes if self._is_open else ():
            disguises.reveal(shape)
        self._is_open = False

    def read(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a function that `reads_sizes`."""
        answer = function(*args[:1], *map(pinned, args[1:]), **kwargs)
        if isinstance(args[0], torch.nn.Parameter) or not self._numbers.is_recording_here():
            return _shape_of(answer) if type(answer) is _SIZE else answer
        if type(answer) is int:
            return self._stand_in(answer)
        items = tuple(map(self._stand_in, answer))
        return _shape_of(items) if type(answer) is _SIZE else items

    def _stand_in(self, size: int) -> Any:
        """An axis of none or one is so in all calls that its program serves."""
        if size < 2:
            return size
        stand_in = self._numbers.computed(torch.full((), size, device="cpu"), size)
        if is_number(stand_in):
            self._stated.add(number_of(stand_in))
        return stand_in

    def for_pytorch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments with real ints, but for those that may yet meet a tensor as scalars."""
        name = getattr(function, "__name__", "")
        if self._parsed:
            self._parsed = [pair for pair in self._parsed if pair[1] != name]
        is_python = type(function) is FunctionType
        if is_python and trust.has_users_code(function):
            return args, kwargs
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            return (args[0], self.as_ints(args[1]), *args[2:]), kwargs
        if name in HIDDEN_SIZES:
            self._state_hidden(HIDDEN_SIZES[name], *args, **kwargs)
        if name in _FACTORIES or name in _RESIZING:
            first = name in _RESIZING
            args = (*args[:first], *map(self._read_tensors, args[first:]))
        return self.passed(args, kwargs, keeps_scalars=not is_python)

    def _state_hidden(
        self, entry: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        with contextlib.suppress(TypeError, IndexError, ZeroDivisionError):  # PyTorch will say why
            for found in entry(self.read(Tensor.size, (input,), {}), *args, **kwargs):
                self.as_ints(found)

    def passed(
        self, args: Any, kwargs: dict[str, Any], keeps_scalars: bool = False
    ) -> tuple[Any, Any]:
        def given(value: Any) -> Any:
            return value if keeps_scalars and is_number(value) else self.as_ints(value)

        return tuple(map(given, args)), {name: given(x) for name, x in kwargs.items()}

    def _read_tensors(self, value: Any) -> Any:
        """Where PyTorch would take a size from a tensor, as in `zeros(index.max() + 1)`."""
        if type(value) in (tuple, list):
            return type(value)(map(self._read_tensors, value))
        is_size = type(value) is Tensor and value.dtype in _INTEGERS and not value.dim()
        return self._numbers.item(value) if is_size and is_plain(value) else value

    def as_ints(self, value: Any) -> Any:
        kind = disguises.real_type(value)
        if is_number(value):
            return self._as_int(value)
        if kind is slice:
            return slice(*self.as_ints(self._read_tensors((value.start, value.stop, value.step))))
        if kind not in (tuple, list, _SIZE):
            return value
        items = list(map(self.as_ints, value))
        return (
            value
            if all(map(operator.is_, items, value)) and type(value) is not _Shape
            else kind(items)
        )

    def _as_int(self, stand_in: Any) -> Any:
        number = number_of(stand_in)
        if type(number.value) is not int or not self._numbers.is_recording_here():
            return stand_in
        if not number.is_pinned and number not in self._stated:
            self._stated.add(number)
            self._numbers.settle_type(number)
            self._recorder.assume(self._numbers.as_tensor(number), is_size=True)
        return number.value
