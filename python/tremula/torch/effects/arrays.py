"""NumPy arrays that are data: those that are large or change, and only ever become tensors."""

import dis
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tremula._engine import Check
from tremula.torch import private
from tremula.torch.reads import disguises
from tremula.torch.reads.snapshot import Snapshot

_from_numpy = torch.from_numpy  # which a recording replaces
_METADATA = ("shape", "dtype", "ndim", "size")
_UNFORWARDED = {
    *("__new__", "__init__", "__init_subclass__", "__subclasshook__", "__class_getitem__"),
    *("__class__", "__getattribute__", "__array_finalize__", "__buffer__", "__release_buffer__"),
}


class _Array(NamedTuple):
    owner: "Arrays"
    node: int
    original: np.ndarray


_arrays: dict[int, _Array] = {}  # by the stand-in's id


def is_array(value: Any) -> bool:
    return type(value) is _STAND_IN


def can_be_tensor(array: np.ndarray) -> bool:
    """On the same memory."""
    flags, strides = array.flags, array.strides
    is_usable = flags.writeable and flags.aligned and min(strides, default=0) >= 0
    return is_usable and array.dtype.isnative and array.dtype.char in "?bBhilqefd"


def _form(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype


def exposed(value: Any) -> Any:
    """A real array, whose contents are now guarded."""
    if is_array(value):
        _arrays[id(value)].owner.expose(value)
    return value


def tensor_of(stand_in: Any) -> torch.Tensor:
    return _arrays[id(stand_in)].owner.tensor_of(stand_in)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(exposed(self), name)(*args, **kwargs)


def _is_subscripting(frame: types.FrameType) -> bool:
    *_, running = (x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti)
    return running.opname.endswith("_SUBSCR") or running.argrepr == "[]"  # as of Python 3.14


def _torch_function(function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
    return _with_exposed(function, args, kwargs or {})


def _attribute(self: Any, name: str) -> Any:
    # Without this hook PyTorch reads a subscript's items. Elsewhere it would take it for a tensor.
    if name == "__torch_function__" and _is_subscripting(sys._getframe(1)):
        return _torch_function
    found = getattr(_arrays[id(self)].original, name)
    return found if name in _METADATA else getattr(exposed(self), name)


def _with_exposed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    private.pytree.tree_map(exposed, (args, kwargs))
    return function(*args, **kwargs)


def _array_function(self: Any, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
    exposed(self)  # it may be in a container that the others are not looked for in
    return _with_exposed(function, args, kwargs)


_STAND_IN = disguises.opaque_type(
    {
        **{
            name: _forwarded(name)
            for name in dir(np.ndarray)
            if name.startswith("__")
            and name not in _UNFORWARDED
            and callable(getattr(np.ndarray, name))
        },
        "__hash__": None,
        "__getattr__": _attribute,
        "__len__": lambda self: len(_arrays[id(self)].original),
        "__array_ufunc__": lambda _, ufunc, method, *args, **kwargs: _with_exposed(
            getattr(ufunc, method), args, kwargs
        ),
        "__array_function__": _array_function,
    },
    property(lambda _: np.ndarray),
)


class Arrays:
    """Those of one recorded call. A stand-in is a view, since other threads may use the array."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.originals: dict[int, tuple[Any, np.ndarray]] = {}  # by id: the stand-in, and its array
        self._stand_ins: dict[int, Any] = {}  # by the array's id
        self._tensors: dict[int, torch.Tensor] = {}

    def known(self, array: np.ndarray) -> Any:
        return self._stand_ins.get(id(array))

    def stand_in(self, node: int, array: np.ndarray) -> Any:
        nodes, view = self._snapshot.nodes, array.view()
        nodes.is_first(node, array)
        nodes.name(node, view)
        nodes.expect(node, Check.Type, np.ndarray)
        nodes.expect(nodes.call(node, _form), Check.Equal, _form(array))
        self.originals[id(view)], self._stand_ins[id(array)] = (view, array), view
        self._snapshot.replace(array, view)
        _arrays[id(view)] = _Array(self, node, array)
        disguises.disguise(view, _STAND_IN)
        return view

    def tensor_of(self, stand_in: Any) -> torch.Tensor:
        if id(stand_in) not in self._tensors:
            _, node, array = _arrays[id(stand_in)]
            with private.unrecorded():
                tensor = self._tensors[id(stand_in)] = _from_numpy(array)
            with self._snapshot.noting():
                self._snapshot.reach(self._snapshot.nodes.call(node, _from_numpy), tensor)
        return self._tensors[id(stand_in)]

    def expose(self, stand_in: Any) -> None:
        _, node, array = _arrays.pop(id(stand_in))
        disguises.reveal(stand_in)
        with self._snapshot.noting():
            self._snapshot.read_array(node, array)

    def expose_all(self) -> None:
        for stand_in, _ in list(self.originals.values()):
            exposed(stand_in)

    def close(self) -> None:
        for stand_in, _ in self.originals.values():
            _arrays.pop(id(stand_in), None)
            disguises.reveal(stand_in)
