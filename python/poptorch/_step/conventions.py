"""What IPU programs expect of PyTorch's functions, applied before they reach the dispatcher."""

from types import (
    BuiltinFunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from poptorch._differences import Difference
from poptorch._step import ipu_device
from poptorch._step.context import context
from poptorch._step.losses import LOSS_FUNCTIONS, LossMarkers
from poptorch._step.settings import RunSettings
from tremula.errors import Error, is_users_module, user_line
from tremula.torch import private
from tremula.torch.capture import extensions
from tremula.torch.capture.ctc import ctc_loss
from tremula.torch.capture.ops.composites import bincount
from tremula.torch.capture.recurrent import RECURRENT_LAYERS
from tremula.torch.capture.replacements import CHECKED, embedding_bag
from tremula.torch.capture.scalars import ComputedScalars
from tremula.torch.capture.sparse_constants import SparseConstants, is_sparse_constant
from tremula.torch.capture.tracer import Tracer
from tremula.torch.obstacles import Pause
from tremula.torch.private import concrete, pytree

# These cast their weights to the type of their first argument.
_LAYERS = {
    *(F.linear, F.bilinear, F.prelu, F.multi_head_attention_forward),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.layer_norm, F.group_norm, F.rms_norm),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
}
# As in arithmetic, operands of two types meet in the wider.
_PRODUCTS = {torch.einsum, torch.Tensor.__matmul__, torch.Tensor.__rmatmul__} | {
    getattr(owner, name)
    for name in ("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv")
    for owner in (torch, torch.Tensor)
}
# These also update running statistics, which must keep their own type and identity.
_NORMS_WITH_STATISTICS = {F.batch_norm, F.instance_norm}

# The argument, by position and name, that PyTorch wants as int64 and an IPU took as int32.
_INDEX_ARGUMENTS: dict[Any, tuple[int, str]] = {
    F.cross_entropy: (1, "target"),
    F.nll_loss: (1, "target"),
    F.multi_margin_loss: (1, "target"),
    F.one_hot: (0, "tensor"),
    torch.take: (1, "index"),
    torch.Tensor.take: (1, "index"),
    torch.take_along_dim: (1, "indices"),
} | {
    getattr(owner, name + suffix): (2, "index")
    for name in ("gather", "scatter", "scatter_add", "scatter_reduce", "index_fill", "index_copy")
    for owner in (torch, torch.Tensor)
    for suffix in ("", "_")
    if hasattr(owner, name + suffix)
}


def _histc(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Libraries pass integers on any device but the CPU."""
    if input.is_floating_point() or "out" in kwargs:
        return NotImplemented
    return torch.histc(input.double(), *args, **kwargs).to(input.dtype)


# Replaced above autograd, which then differentiates the replacement. It may return NotImplemented.
_REPLACEMENTS: dict[Any, Any] = RECURRENT_LAYERS | {
    F.ctc_loss: ctc_loss,
    F.embedding_bag: embedding_bag,
    torch.bincount: bincount,
    torch.Tensor.bincount: bincount,
    torch.histc: _histc,
    torch.Tensor.histc: _histc,
}

_RESTRIDING = {
    getattr(torch.Tensor, f"{name}_")
    for name in ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze")
}
_FROZEN_STATISTICS = Difference.STATISTICS.warning("This layer normalises by the batch.")
_WRITTEN_IN_C = BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
_READS_DATA = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}


def _runs_only_pytorch(function: Any, types: Any, kwargs: dict[str, Any]) -> bool:
    """Unlike `backward`, a custom operator, or a function that is given a callback."""
    is_functional = getattr(function, "__module__", None) == F.__name__
    return (
        (is_functional or isinstance(function, _WRITTEN_IN_C))
        and not any(is_users_module(kind.__module__) for kind in types)
        and not any(map(callable, kwargs.values()))
    )


def _cast_floats(structure: Any, dtype: torch.dtype) -> Any:
    def cast(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != dtype else x

    return pytree.tree_map_only(torch.Tensor, cast, structure)


def _promote_halves(structure: Any) -> Any:
    dtypes = {x.dtype for x in pytree.tree_leaves(structure) if isinstance(x, torch.Tensor)}
    is_single = torch.float32 in dtypes and torch.float64 not in dtypes
    return _cast_floats(structure, torch.float32) if is_single else structure


def _widen_index(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> None:
    holder: Any = args if position < len(args) else kwargs
    key = position if holder is args else name
    if (holder is args or name in kwargs) and getattr(holder[key], "dtype", None) == torch.int32:
        holder[key] = holder[key].long()


def _autocast(args: list[Any], rule: str) -> list[Any]:
    dtypes = {x.dtype for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)}
    if rule in ("promote", "demote") and not dtypes >= {torch.float16, torch.float32}:
        return args
    return _cast_floats(args, torch.float16 if rule in ("fp16", "demote") else torch.float32)


def _strided_group_norm(
    x: torch.Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> torch.Tensor:
    """Channel c is in group c % num_groups."""
    grouped = x.unflatten(1, (-1, num_groups)).transpose(1, 2)
    y = (
        F.group_norm(grouped.flatten(1, 2), num_groups, eps=eps)
        .view(grouped.shape)
        .transpose(1, 2)
        .flatten(1, 2)
    )
    shape = [-1, *[1] * (x.dim() - 2)]
    y = y if weight is None else y * weight.to(y.dtype).view(shape)
    return y if bias is None else y + bias.to(y.dtype).view(shape)


def _restride(function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Autograd would replay the views of a fake tensor on its new strides, so it becomes a view."""
    private.swap(x, getattr(x, function.__name__.removesuffix("_"))(*args, **kwargs))
    return x


class Conventions(TorchFunctionMode):
    def __init__(
        self,
        tracer: Tracer,
        module: torch.nn.Module,
        losses: LossMarkers,
        settings: RunSettings,
        pause: Pause,
    ) -> None:
        """`pause` stops the tracking of reads."""
        super().__init__()
        self._pause = pause
        self._tracer = tracer
        self._scalars = ComputedScalars(tracer, module)
        self._losses = losses
        self._settings = settings
        self.sparse = SparseConstants()
        self.warnings: list[tuple[str, str | None]] = []  # with their lines

    def _spare_statistics(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """PopART added their update to the graph along with the optimizer's."""
        holder: Any = args if len(args) > 1 else kwargs
        keys = (1, 2) if holder is args else ("running_mean", "running_var")
        updates = kwargs.get("training") or kwargs.get("use_input_stats")
        if updates and holder[keys[0]] is not None:
            for key in keys:
                holder[key] = holder[key].clone()
            self.warnings.append((_FROZEN_STATISTICS, user_line()))

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in _RESTRIDING and args[0].grad_fn and not private.is_transformed():
            return _restride(function, *args, **kwargs)
        replacement = _REPLACEMENTS.get(function) or extensions.replacement_for(function)
        if function in CHECKED and self._tracer.checks_preconditions:
            replacement = None if private.is_transformed() else CHECKED[function]
        result = replacement(*args, **kwargs) if replacement else NotImplemented
        return self._scalars.call(function, args, kwargs) if result is NotImplemented else result

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with self._pause:
            if (answer := ipu_device.answer(function)) is not None:
                return answer
            args, kwargs = list(args), dict(kwargs or {})
            if _runs_only_pytorch(function, types, kwargs):
                return self._apply(function, args, kwargs)
        return self._apply(function, args, kwargs)

    def _apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "device" in kwargs:
            kwargs["device"] = ipu_device.on_host(kwargs["device"])
        if function is torch.Tensor.to:
            args = list(map(ipu_device.on_host, args))
        if any(map(is_sparse_constant, args[:3])):
            return self.sparse.call(function, args, kwargs)
        if context.autocasting and (rule := self._settings.cast_rules.get(function)):
            args = (
                _autocast(args[:1], rule) + args[1:]
                if function in _NORMS_WITH_STATISTICS
                else _autocast(args, rule)
            )
        if function is F.group_norm and self._settings.strided_group_norm:
            return _strided_group_norm(*args, **kwargs)
        if function is torch.Tensor.ipu:  # type: ignore[attr-defined]
            return args[0]
        elif function in _READS_DATA:
            data = self._tracer.data_of(args[0])
            with concrete():
                return function(data, *args[1:], **kwargs)
        elif function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            if args[1] is args[0]:  # as in `layer.to(x.device)`
                return None
            raise Error("`forward` cannot assign to .data. Write in place instead, with .copy_().")
        elif (
            function in (torch.tensor_split, torch.Tensor.tensor_split)
            and args[1:2]
            and torch.is_tensor(args[1])
        ):
            places = self._tracer.data_of(args[1])
            with concrete():
                args[1] = places.tolist()
        elif function in _LAYERS and args:
            args, kwargs = _cast_floats((args, kwargs), args[0].dtype)
        elif function in _NORMS_WITH_STATISTICS:
            for name in ("weight", "bias"):
                kwargs[name] = _cast_floats(kwargs.get(name), args[0].dtype)
            if not self._settings.updates_statistics:
                self._spare_statistics(args, kwargs)
        elif function in _PRODUCTS:
            args = _promote_halves(args)
        elif function in (F.embedding, F.embedding_bag):
            kwargs["sparse"] = False  # the compiler finds the rows by itself
        elif function in _INDEX_ARGUMENTS:
            _widen_index(args, kwargs, *_INDEX_ARGUMENTS[function])
        if function not in LOSS_FUNCTIONS:
            return self._call(function, args, kwargs)
        return self._losses.mark(self._call(function, *_promote_halves((args, kwargs))))
