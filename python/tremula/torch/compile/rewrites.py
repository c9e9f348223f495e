"""Changes PyTorch's functions in a recorded call, where operators alone do not tell enough."""

import functools
import sys
from types import FunctionType, MethodWrapperType
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tremula.torch import private
from tremula.torch.capture.ctc import ctc_loss
from tremula.torch.capture.foreach import one_by_one
from tremula.torch.capture.recurrent import RECURRENT_LAYERS
from tremula.torch.capture.replacements import CHECKED, embedding_bag
from tremula.torch.capture.segments import TORCH_SCATTER
from tremula.torch.compile.modes import intended_call
from tremula.torch.compile.trace import Trace
from tremula.torch.effects import sizes
from tremula.torch.effects.arrays import becomes_tensor, exposed, tensor_of
from tremula.torch.effects.edges import Edges
from tremula.torch.effects.numbers import has_numbers, is_number, number_of, plain
from tremula.torch.effects.scalars import FACTORS, name_of, with_factor_applied
from tremula.torch.effects.stand_ins import StandIns
from tremula.torch.fallback import tensors_in
from tremula.torch.obstacles import Kind, Pause
from tremula.torch.reads import trust
from tremula.torch.reads.attributes import UNSEEN_USES, unseen_use
from tremula.torch.reads.watched import WatchedContainers
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.entries import Operation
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
_AT_THE_EDGES: dict[Any, Any] = {
    Tensor.numpy: Edges.array_of,
    Tensor.__format__: Edges.format_tensor,
    Tensor.__repr__: Edges.repr_tensor,
}
# Their C++ reads the integer tensors among these arguments straight from memory.
_READ_INTEGERS = {torch.tensor_split, Tensor.tensor_split, *private.PACKING, *RECURRENT_LAYERS}


def _is_special(function: Any) -> bool:
    """Whether `Rewrites` has a rule for it, even where it gets no keywords and no Number."""
    name = getattr(function, "__name__", "")
    own_rules = Tensor.item, Tensor.tolist, Tensor.__getitem__, Tensor.__setitem__
    tables = own_rules, _CONVERSIONS, _FROM_DATA, _READ_INTEGERS, CHECKED, _REPLACEMENTS
    return (
        any(function in table for table in tables)
        or name in UNSEEN_USES
        or "foreach" in name
        or isinstance(function, private.OPERATORS)
    )


def _is_size_read(function: Any) -> bool:
    """For a mode's handler. Tremula's own autograd Functions get real sizes."""
    if not sizes.reads_sizes(function):
        return False
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in private.DISPATCHING_MODULES:
        frame = frame.f_back
    is_own = trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.OWN
    return not is_own or frame.f_code is sizes.length.__code__


def _is_replaceable() -> bool:
    """The replacements are autograd Functions, which all of these would treat in their own way."""
    return not (
        torch.is_autocast_enabled("cpu")
        or private.is_transformed()
        or private.saves_through_hooks()
    )


def _needs_missing_formula(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    needs_gradient = any(x.requires_grad for x in tensors_in((args, kwargs)))
    return needs_gradient and torch.is_grad_enabled() and private.lacks_gradient_formula(operator)


def _leaves(data: Any) -> list[Any]:
    return [x for item in data for x in _leaves(item)] if isinstance(data, list | tuple) else [data]


def _with_plain_leaves(data: Any) -> Any:
    return list(map(_with_plain_leaves, data)) if isinstance(data, list | tuple) else plain(data)


class Rewrites(TorchFunctionMode):
    def __init__(
        self,
        recorder: Recorder,
        stand_ins: StandIns,
        watched: WatchedContainers,
        trace: Trace,
        pause: Pause,
    ) -> None:
        super().__init__()
        self._recorder, self._stand_ins, self._numbers = recorder, stand_ins, stand_ins.numbers
        self._watched, self._trace, self._pause = watched, trace, pause
        self._sizes = stand_ins.sizes
        self._are_special: dict[Any, bool] = {}  # by function

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_own_work = self._pause.depth
        with self._pause:  # at once, since the profile function would see each step
            function, kwargs = intended_call(function, args, kwargs)
            is_seen = not (self._recorder.obstacles.first or self._pause.is_aside)
            if is_seen and self._watched.watches:
                with self._recorder.noting():
                    self._watched.read_within((args, tuple(kwargs.values())))
            is_traced = is_seen and not is_own_work and self._trace.is_tracing()
            gives_sizes = self._sizes and is_seen and not is_own_work and _is_size_read(function)
        run = self._read_sizes if gives_sizes else self._run
        if is_traced:
            return self._trace.call(function, args, kwargs, run, self._pause)
        if gives_sizes:
            return run(function, args, kwargs)
        if is_seen and not (type(function) is MethodWrapperType and len(args) == 1):
            return self._run(function, args, kwargs)
        return function(*args, **kwargs)  # no rule concerns reading a property

    def _read_sizes(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._sizes
        with self._pause:
            return self._sizes.read(function, args, kwargs)

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        entries = self._recorder.entries
        with self._pause:
            if self._sizes and function not in _FROM_DATA:
                args, kwargs = self._sizes.for_pytorch(function, args, kwargs)
            result = self._rewritten(function, args, kwargs)
            count = len(entries)
        if result is not NotImplemented:
            return result
        try:
            result = function(*args, **kwargs)
        except Exception:
            if self._sizes:  # PyTorch checks some sizes and indices before any operator
                cause = "PyTorch raised an exception for some sizes, and the function went on."
                self._recorder.obstacles.add(Kind.ODD_DATA, cause, "Test for that case instead.")
            raise
        with self._pause:
            if len(entries) == count + 1 and type(function) is not FunctionType:
                self._refuse_unseen_filling(function)
        return result

    def _refuse_unseen_filling(self, function: Any) -> None:
        """A function that only makes an empty tensor has filled it past the dispatcher."""
        name, last = getattr(function, "__name__", ""), self._recorder.entries[-1]
        is_empty = isinstance(last, Operation) and last.name == "aten.empty.memory_format"
        if is_empty and "empty" not in name and name != "new":
            self._recorder.obstacles.add(
                Kind.OPERATOR, f"It calls {name}(), which no operator shows."
            )

    def _rewritten(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (is_special := self._are_special.get(function)) is None:
            is_special = self._are_special[function] = _is_special(function)
        if is_special or kwargs:
            return self._by_its_rules(function, args, kwargs)
        return self._with_numbers(function, args, kwargs)

    def _by_its_rules(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.item and is_plain(args[0]):
            return self._stand_ins.item(args[0])
        edges = self._stand_ins.edges
        follow = _AT_THE_EDGES.get(function)
        if follow and (result := follow(edges, *args, **kwargs)) is not NotImplemented:
            return result
        if (name := getattr(function, "__name__", "")) in UNSEEN_USES:
            self._recorder.obstacles.add(*unseen_use(name).obstacle)
        if function is Tensor.tolist:
            return self._listed(args[0])
        if isinstance(function, private.OPERATORS) and (
            name := private.opaque_operator(function) or ""
        ):
            if name in TORCH_SCATTER:
                return self._replaced(function, TORCH_SCATTER[name], args, kwargs)
            self._recorder.obstacles.add(
                Kind.OPERATOR, f"It calls {name}, whose C++ bypasses PyTorch's dispatcher."
            )
        if isinstance(function, private.OPERATORS) and _needs_missing_formula(
            function, args, kwargs
        ):
            cause = f"It needs the gradient of {function}, which has no formula."
            self._recorder.obstacles.add(
                Kind.AUTOGRAD, cause, "Use torch.library.register_autograd."
            )
            with private.without_dispatch_modes():
                return function(*args, **kwargs)
        factor = FACTORS.get(name_of(function), "")
        if isinstance(kwargs.get(factor), Tensor) and len(args) > 1:  # C++ would read its value
            result = with_factor_applied(function, args, kwargs, factor)
            if result is not NotImplemented:
                return result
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
        # These serve under autocast and saved-tensor hooks too, since they need no gradient.
        if function in CHECKED and not private.is_transformed():
            return self._replaced(function, CHECKED[function], args, kwargs)
        if function in _REPLACEMENTS and _is_replaceable():
            return self._replaced(function, _REPLACEMENTS[function], args, kwargs)
        result = one_by_one(function, args, kwargs, self._call)
        return self._with_numbers(function, args, kwargs) if result is NotImplemented else result

    def _with_numbers(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A tensor's subclass would come before the Number, and switch its hook off."""
        if has_numbers((*args, *kwargs.values())) and type(function) is not FunctionType:
            return self._stand_ins.call_torch(function, args, kwargs)
        return NotImplemented

    def _replaced(self, function: Any, replacement: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """If it raises, PyTorch's own function runs, so that the user gets its exception."""
        if self._sizes:
            args, kwargs = self._sizes.passed(args, kwargs)
        with self._recorder.obstacles.catching():
            return replacement(*args, **kwargs)
        with private.without_dispatch_modes():  # some skip their checks under one
            return function(*args, **kwargs)

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run(function, args, kwargs)

    def _indexed(self, function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        for listed in tensors_in([part for part in parts if isinstance(part, list | tuple)]):
            self._recorder.assume(listed)
        value = tuple(map(exposed, value))
        if not any(list(map(becomes_tensor, parts))):
            return NotImplemented
        parts = tuple(tensor_of(x) if becomes_tensor(x) else x for x in parts)
        return function(tensor, parts, *value)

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
        copies = function in (torch.tensor, Tensor.new_tensor) or bool(kwargs.get("copy"))
        if function is not torch.scalar_tensor and becomes_tensor(data, copies):
            dtype = kwargs.get("dtype") or (args[0] if place else tensor_of(data)).dtype
            made = tensor_of(data).detach().to(kwargs.get("device") or "cpu", dtype, copy=copies)
            return made.requires_grad_(bool(kwargs.get("requires_grad")))
        leaves = list(map(exposed, leaves))
        if isinstance(data, Tensor) or not any(
            is_number(x) or isinstance(x, Tensor) for x in leaves
        ):
            return NotImplemented
        if kwargs.get("dtype") is None:
            for number in map(number_of, filter(is_number, leaves)):
                self._numbers.settle_type(number)
        args[place] = _with_plain_leaves(data)
        with private.unrecorded():
            like = function(*args, **kwargs)
        parts = [self._numbers.as_tensor(number_of(x)) if is_number(x) else x for x in leaves]
        parts = [torch.as_tensor(x, dtype=like.dtype).detach().reshape(-1) for x in parts]
        return torch.cat(parts).view(like.shape).to(like.device).requires_grad_(like.requires_grad)
