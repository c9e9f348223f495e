"""Notes a call's uses of PyTorch, and its values, in a form that compares with another's."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

import tremula._engine as _engine
from tremula.errors import is_users, line_of
from tremula.torch import private
from tremula.torch.effects import arrays
from tremula.torch.effects.formulas import Number
from tremula.torch.effects.numbers import is_number, number_of
from tremula.torch.effects.objects import is_container, parts_of
from tremula.torch.reads import disguises, kinds, trust
from tremula.torch.tape.buffers import is_plain

Tensor = torch.Tensor

_PYTORCH = torch.__path__[0] + os.sep
# A recording takes other ways through these, and they treat any number alike. It sees no log.
_UNTRACED = *(_PYTORCH + name + os.sep for name in ("optim", "amp")), logging.__file__
_READS = Tensor.item, Tensor.__float__, Tensor.__int__
_COMMON_VALUES = frozenset((int, float, bool, str, type(None), torch.dtype))


class Old(NamedTuple):
    """An object that is older than the call. The key is a node of the guard, or else an id."""

    key: int


class Made(NamedTuple):
    """A tensor, by its place among those that traced functions gave."""

    place: int


class Data(NamedTuple):
    slot: int  # among a prediction's formulas


class Group(NamedTuple):
    kind: type
    items: tuple[Any, ...]


class Form(NamedTuple):
    """Of a tensor. In a prediction, an extent is None where any will do."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    function: Any
    arguments: Any
    answer: Any  # the result's shapes and values, but not its tensors' contents
    line: str


ANY_TENSOR = Made(-1)


def _is_the_caller(frame: FrameType) -> bool:
    """An optimizer, or else the code that has called PyTorch."""
    file = frame.f_code.co_filename
    return file.startswith(_UNTRACED) or not file.startswith((_PYTORCH, trust.OWN_FOLDER))


class Trace:
    def __init__(
        self, key_of: Callable[[Any], int | None], slot_of: Callable[[Number], int] | None = None
    ) -> None:
        """`key_of` gives an old object's key. Only a recording has numbers for `slot_of`."""
        self._key_of, self._slot_of = key_of, slot_of
        self.calls: list[Call] = []
        self._made: dict[int, tuple[weakref.ref[Tensor], Made]] = {}
        self._count = self._depth = 0
        self._callers_frame = _engine.FrameSearch(_is_the_caller).find
        self._users_frame = _engine.FrameSearch(is_users).find

    def is_tracing(self) -> bool:
        """Whether the function that is being called is one to note."""
        if self._depth:
            return False
        caller = self._callers_frame()
        return caller is None or not caller.f_code.co_filename.startswith(_UNTRACED)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def call(
        self, function: Any, args: Any, kwargs: Any, run: Callable[..., Any], pause: Any
    ) -> Any:
        """Notes `run(function, args, kwargs)`, but nothing inside it."""
        with pause:
            arguments = self.token((args, tuple(kwargs.items())))
        self._depth += 1
        try:
            result = run(function, args, kwargs)
        finally:
            self._depth -= 1
        if function is Tensor.__repr__:  # a recording does not see the ones that `print` makes
            return result
        with pause, private.unrecorded():
            answer = result
            if function in _READS and is_plain(args[0]):  # a recording makes `item` of the others
                function, answer = Tensor.item, result if is_number(result) else args[0].item()
            if function is Tensor.__format__:  # its text may be data
                answer = None
            line = line_of(self._users_frame())
            self.calls.append(Call(function, arguments, self._answer(answer), line))
        return result

    def _answer(self, result: Any) -> Any:
        if issubclass(type(result), Tensor):
            self._made[id(result)] = weakref.ref(result), Made(self._count)
            self._count += 1
            return None if result.is_nested else Form(tuple(result.shape), result.dtype)
        if issubclass(type(result), (tuple, list)):
            return Group(tuple, tuple(map(self._answer, result)))
        is_opaque = is_container(result) and not (is_number(result) or arrays.is_stand_in(result))
        return type(result) if is_opaque else self.token(result)

    def token(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        if type(value) in _COMMON_VALUES:
            return Group(type(value), (value,))
        if type(value) is tuple:
            return Group(tuple, tuple([self.token(x, within) for x in value]))
        kind = disguises.real_type(value)
        if is_number(value):
            assert self._slot_of
            return Data(self._slot_of(number_of(value)))
        if arrays.is_scalar(value):  # a number that the plain call cannot be asked for
            assert self._slot_of
            return Data(self._slot_of(Number(None)))
        if issubclass(kind, Tensor):
            if (key := self._key_of(value)) is not None:
                return Old(key)
            reference, made = self._made.get(id(value), (None, ANY_TENSOR))
            return made if reference and reference() is value else ANY_TENSOR
        if issubclass(kind, np.ndarray):
            return np.ndarray
        if issubclass(kind, kinds.VALUES) and not issubclass(kind, tuple):  # a shape has stand-ins
            return Group(kind, (value,))
        if kind is slice:
            return Group(kind, tuple(map(self.token, (value.start, value.stop, value.step))))
        if issubclass(kind, tuple):
            return Group(kind, tuple([self.token(x, within) for x in value]))
        if not is_container(value) or id(value) in within:
            return callable if callable(value) else kind  # a recording wraps some functions
        if (key := self._key_of(value)) is not None:
            return Old(key)
        parts = [(key, held) for _, key, held in parts_of(value)]
        return Group(kind, tuple([self.token(x, (*within, id(value))) for x in parts]))
