"""PyTorch's private names. Any release can change them, so other files get them here."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["NormBase", "decomposition_table", "fake_tensor", "pytree"]

OpOverload = torch._ops.OpOverload
FakeTensor = fake_tensor.FakeTensor
assert_async = torch._assert_async
safe_softmax = torch.ops.aten._safe_softmax
make_subclass = torch.Tensor._make_subclass
without_function_hooks = torch._C.DisableTorchFunction
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import Dynamo, which takes seconds


@contextlib.contextmanager
def concrete() -> Iterator[None]:
    """Steps outside a capture, to work on real tensors."""
    with _python_dispatch._disable_current_modes(), without_function_hooks():
        yield


# Operators.


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def without_checks_of_values_or_mkldnn() -> Iterator[None]:
    validated = torch.distributions.Distribution._validate_args
    used_mkldnn = torch._C._get_mkldnn_enabled()
    detect_causal = transformer._detect_is_causal_mask
    # That a mask is causal is only a hint; the mask is applied either way.
    transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    torch.distributions.Distribution.set_default_validate_args(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        transformer._detect_is_causal_mask = detect_causal
        torch._C._set_mkldnn_enabled(used_mkldnn)
        torch.distributions.Distribution.set_default_validate_args(validated)


# Tensors and modules.


def storage_id(tensor: torch.Tensor) -> int:
    """It may be used again once the storage is gone."""
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def registries(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers."""
    return module._parameters, module._buffers


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


MODULE_CALL = "_call_impl"  # the frame around each `forward`


# Autograd.


def with_autograd() -> contextlib.AbstractContextManager[None]:
    """It is off inside a dispatch mode."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()  # type: ignore[attr-defined]


def running_node() -> torch.autograd.graph.Node | None:
    return torch._C._current_autograd_node()


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Without this, schedulers warn that they came first."""
    vars(optimizer)["_opt_called"] = True
