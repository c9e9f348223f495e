"""Changes PyTorch's functions in a recorded call, where operators alone do not tell enough."""

import functools
import inspect
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tremula.torch import private
from tremula.torch.capture.ctc import ctc_loss
from tremula.torch.capture.foreach import one_by_one
from tremula.torch.capture.ops.composites import embedding_bag
from tremula.torch.capture.recurrent import RECURRENT_LAYERS
from tremula.torch.capture.segments import TORCH_SCATTER
from tremula.torch.effects.arrays import Array
from tremula.torch.effects.numbers import FACTORS, Numbers, is_number, plain, with_factor_applied
from tremula.torch.fallback import tensors_in
from tremula.torch.obstacles import Kind, Pause
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.recorder import Recorder

Tensor = torch.Tensor

_MOST_LISTED = 256  # each becomes a Number
_REPLACEMENTS: dict[Any, Any] = RECURRENT_LAYERS | {
    F.ctc_loss: ctc_loss,
    F.embedding_bag: functools.partial(embedding_bag, may_be_sparse=True),
}
_FROM_DATA = {
    torch.tensor: 0,
    torch.as_tensor: 0,
    torch.asarray: 0,
    torch.scalar_tensor: 0,
    Tensor.new_tensor: 1,
}
_CONVERSIONS = {
    Tensor.__float__,
    Tensor.__int__,
    Tensor.__index__,
    Tensor.__complex__,
    Tensor.__repr__,
    Tensor.__format__,
}
# Their C++ reads the integer tensors among these arguments straight from memory.
_READ_INTEGERS = {torch.tensor_split, Tensor.tensor_split, *private.PACKING, *RECURRENT_LAYERS}


def _is_replaceable() -> bool:
    """The replacements are autograd Functions, which all of these would treat in their own way."""
    return not (
        torch.is_autocast_enabled("cpu")
        or private.is_transformed()
        or private.saves_through_hooks()
    )


def _leaves(data: Any) -> list[Any]:
    return [x for item in data for x in _leaves(item)] if isinstance(data, list | tuple) else [data]


class Rewrites(TorchFunctionMode):
    def __init__(self, recorder: Recorder, numbers: Numbers, pause: Pause) -> None:
        super().__init__()
        self._recorder, self._numbers, self._pause = recorder, numbers, pause

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with self._pause:
            result = self._rewritten(function, args, kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result

    def _rewritten(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.item and is_plain(args[0]):
            return self._numbers.item(args[0])
        if function is Tensor.tolist:
            return self._listed(args[0])
        if isinstance(function, private.OPERATORS) and (name := private.opaque_operator(function)):
            if name in TORCH_SCATTER:
                return TORCH_SCATTER[name](*args, **kwargs)
            self._recorder.obstacles.add(
                Kind.OPERATOR, f"It calls {name}, whose C++ bypasses PyTorch's dispatcher."
            )
        factor = FACTORS.get(getattr(function, "__name__", "").strip("_"), "")
        if isinstance(kwargs.get(factor), Tensor) and len(args) > 1:  # C++ would read its value
            return with_factor_applied(function, args, kwargs, factor)
        if function in _CONVERSIONS:
            self._recorder.assume(args[0])
        elif function in _FROM_DATA and len(args) > _FROM_DATA[function]:
            return self._stacked(function, list(args), kwargs)
        elif function in (Tensor.__getitem__, Tensor.__setitem__):
            return self._indexed(function, *args)
        if function in _READ_INTEGERS:
            for tensor in tensors_in((args[1:], kwargs)):
                if not tensor.is_floating_point():
                    self._recorder.assume(tensor)
        if function in _REPLACEMENTS and _is_replaceable():
            return _REPLACEMENTS[function](*args, **kwargs)
        result = one_by_one(function, args, kwargs, self._call)
        # A tensor's subclass would come before the Number, and switch its hook off.
        if result is NotImplemented and any(map(is_number, (*args, *kwargs.values()))):
            return (
                self._numbers.call_torch(function, args, kwargs)
                if not inspect.isfunction(function)
                else result
            )
        return result

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(function, (), args, kwargs)

    def _indexed(self, function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        for listed in tensors_in([part for part in parts if isinstance(part, list | tuple)]):
            self._recorder.assume(listed)
        if not any(type(x) is Array for x in (*parts, *value)):
            return NotImplemented
        parts = tuple(x.tensor if type(x) is Array else x for x in parts)
        return function(tensor, parts, *(x.exposed() if type(x) is Array else x for x in value))

    def _listed(self, tensor: Tensor) -> Any:
        if tensor.numel() > _MOST_LISTED or not is_plain(tensor):
            self._recorder.assume(tensor)
            with private.unrecorded():
                return tensor.tolist()
        return [self._listed(x) for x in tensor] if tensor.dim() else self._numbers.item(tensor)

    def _stacked(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """`torch.tensor` of computed numbers."""
        place = _FROM_DATA[function]
        data, leaves = args[place], _leaves(args[place])
        if type(data) is Array and not kwargs.get("requires_grad"):
            dtype = kwargs.get("dtype") or (args[0] if place else data.tensor).dtype
            copies = function in (torch.tensor, Tensor.new_tensor) or bool(kwargs.get("copy"))
            return data.tensor.detach().to(kwargs.get("device") or "cpu", dtype, copy=copies)
        if isinstance(data, Tensor) or not any(
            is_number(x) or isinstance(x, Tensor) for x in leaves
        ):
            return NotImplemented
        args[place] = private.pytree.tree_map(plain, data)
        with private.unrecorded():
            like = function(*args, **kwargs)
        parts = [self._numbers.as_tensor(x) if is_number(x) else x for x in leaves]
        parts = [torch.as_tensor(x, dtype=like.dtype).detach().reshape(-1) for x in parts]
        return torch.cat(parts).view(like.shape).to(like.device).requires_grad_(like.requires_grad)
