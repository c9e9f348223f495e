"""PyTorch's private names. Any release can change them, so other files get them here."""

import collections
import contextlib
import ctypes
import functools
import itertools
import math
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._refs
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.optim import optimizer as optimizers
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

import tremula._engine as _engine
from tremula.core.backend import Tf32

__all__ = ["NormBase", "decomposition_table", "fake_tensor", "pytree"]

OpOverload = torch._ops.OpOverload
FakeTensor = fake_tensor.FakeTensor
assert_async = torch._assert_async
make_subclass = torch.Tensor._make_subclass
without_function_hooks = torch._C.DisableTorchFunction
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = _python_dispatch._disable_current_modes
has_subclass_hooks = torch._C._is_torch_function_enabled


class FakeTensorMode(fake_tensor.FakeTensorMode):
    # PyTorch would install a pretended GPU for good, after which autograd refuses forked children.
    avoid_device_init = False  # type: ignore[assignment]


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import Dynamo, which takes seconds


@contextlib.contextmanager
def concrete() -> Iterator[None]:
    """Steps outside a capture, to work on real tensors."""
    with _python_dispatch._disable_current_modes(), without_function_hooks():
        yield


@contextlib.contextmanager
def concrete_anywhere() -> Iterator[None]:
    """For a finaliser, which may even run inside a shape rule, where new tensors get no data."""
    with concrete(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(False)
        yield


def on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Overrules `torch.set_default_device`, at no cost where that is not in use."""
    is_set = torch._C._is_torch_function_mode_enabled()
    return torch.device("cpu") if is_set else contextlib.nullcontext()


class unrecorded:
    """As `concrete`, and quicker, where there are no fake tensors."""

    def __enter__(self) -> None:
        self._dispatch, self._functions = torch._C._DisableTorchDispatch(), without_function_hooks()
        self._dispatch.__enter__()
        self._functions.__enter__()

    def __exit__(self, *_: object) -> None:
        self._functions.__exit__(None, None, None)
        self._dispatch.__exit__(None, None, None)


def allows_bfloat16_products() -> bool:
    """As `torch.backends.mkldnn.matmul.fp32_precision` says, and quicker."""
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16"


def tf32() -> Tf32:
    """As `fp32_precision` of `torch.backends.cuda.matmul` and `cudnn.conv` says, and quicker."""
    precision = torch._C._get_fp32_precision_getter
    return Tf32(precision("cuda", "matmul") == "tf32", precision("cuda", "conv") == "tf32")


def ambient_settings() -> tuple[Any, ...]:
    """Those that change what a call does."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        allows_bfloat16_products(),
        torch.get_num_threads(),
    )


# Functions of PyTorch's C++ that need no guard: `ambient_settings` or `is_intercepted` covers what
# they read or write, or they ask about their arguments.
COVERED_SETTINGS = {
    *("is_grad_enabled", "_set_grad_enabled", "is_inference_mode_enabled", "get_default_dtype"),
    *("_set_default_dtype", "get_num_threads", "set_num_threads", "_get_tracing_state"),
    *("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"),
    *("clear_autocast_cache", "_is_tracing", "is_anomaly_enabled", "_log_api_usage_once"),
    *("_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"),
    *("_is_torch_function_mode_enabled", "_are_functorch_transforms_active"),
    *("get_single_level_autograd_function_allowed", "get_dynamic_layer_stack_depth"),
    *("set_eval_frame", "get_eval_frame_callback", "_get_sequence_nr", "set_materialize_grads"),
    *("_is_torch_function_enabled", "_get_privateuse1_backend_name"),
}
_OPERATOR_MODULES = {f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special", "sparse")}
MACHINE_QUERIES = torch.cuda.is_available, torch.cuda.device_count, torch.accelerator.is_available


def is_operator(function: Any) -> bool:
    """Of a function of PyTorch's C++. The others are its settings and its plumbing."""
    module = function.__module__
    return function.__self__ is None or module in _OPERATOR_MODULES or "._ops" in module


def getter_for(setter: str) -> Callable[[], Any] | None:
    setting = setter.lstrip("_").removeprefix("set_")
    names = (f"{start}{verb}_{setting}" for start in ("", "_") for verb in ("get", "is"))
    places = itertools.product(names, (torch._C, torch._C._functorch))
    return next((getattr(owner, name) for name, owner in places if hasattr(owner, name)), None)


def starts_dynamo(code: types.CodeType) -> bool:
    """The wrapper that `torch.compile` gives, and not the one that switches Dynamo off."""
    return code.co_filename.endswith("_dynamo/eval_frame.py") and "callback" in code.co_freevars


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def remove_function_mode(mode: Any) -> None:
    """From any place on the stack, if it is there."""
    others = [torch.overrides._pop_mode() for _ in function_modes()]
    for other in reversed(others):
        if other is not mode:
            torch.overrides._push_mode(other)


def innermost_dispatch_mode() -> Any:
    return _python_dispatch._get_current_dispatch_mode()


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_transformed() -> bool:
    """By `torch.func` or forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def saves_through_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_intercepted() -> bool:
    """Whether anything wants to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.is_anomaly_enabled()
        or is_transformed()
        or saves_through_hooks()
    )


def native_library() -> ctypes.CDLL:
    """Its symbols include those of the libraries that PyTorch links."""
    return ctypes.CDLL(torch._C.__file__)


def generator_id(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


# Operators.

OPERATORS = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
TORCH_OPERATORS = frozenset(dir(torch._C._VariableFunctions))  # the names in `torch` that are such
OPERATOR_NAMESPACE = torch._ops._OpNamespace
PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)
read_scalar = torch.ops.aten._local_scalar_dense.default


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_composite_in_eager(op: OpOverload) -> bool:
    """A few are composite only for PyTorch's own tracers, and round otherwise there."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return is_composite(op) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def opaque_operator(function: Any) -> str | None:
    """Its name, if it is an extension's operator with one C++ function for all devices.

    Such a function calls its kernel directly, where no dispatch mode sees it.
    """
    packet = getattr(function, "overloadpacket", function)
    name = getattr(packet, "_qualified_op_name", "aten::")
    if name.startswith(("aten::", "prim", "profiler::")) or packet.overloads() != ["default"]:
        return None
    kernels = torch._C._dispatch_dump(name).splitlines()
    composite = [line for line in kernels if line.startswith("CompositeImplicitAutograd")]
    is_python = any(".py:" in line or "/dev/null" in line for line in composite)
    return name.replace("::", ".") if composite and not is_python else None


def lacks_gradient_formula(function: Any) -> bool:
    """Of an extension's operator. Autograd then follows its Python, but not under a mode."""
    packet = getattr(function, "overloadpacket", function)
    name = getattr(packet, "_qualified_op_name", "aten::")
    if name.startswith(("aten::", "prim", "profiler::")) or packet.overloads() != ["default"]:
        return False
    keys = "Autograd", "AutogradCPU", "CompositeImplicitAutograd"
    return not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def restore_scheduler_base() -> None:
    """Libraries from before PyTorch 2 know a scheduler by this class, which is now a sibling."""
    vars(torch.optim.lr_scheduler)["_LRScheduler"] = torch.optim.lr_scheduler.LRScheduler


def restore_fx_imports() -> None:
    """PyTorch Geometric 2.4 reads these from a module that no longer imports them."""
    for name in ("Callable", "Dict", "List", "Optional", "Set", "Tuple", "Type", "Union"):
        vars(torch.fx._symbolic_trace).setdefault(name, getattr(typing, name))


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


# Dynamo's graphs.

HigherOrderOperator = torch._ops.HigherOrderOperator
set_grad_enabled = torch._C._set_grad_enabled
tensor_of_numbers = torch._refs.tensor  # Dynamo calls it for `torch.tensor`
# By their names in `math`.
SYMBOLIC_MATH = {
    name: getattr(torch, f"_sym_{name}") for name in dir(math) if hasattr(torch, f"_sym_{name}")
}


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Nor does it trace what that calls. Unlike `torch.compiler.disable`, this adds no frame."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def operator_name(node: torch.fx.Node) -> str:
    """Such as `aten::add`, or empty if it calls no operator."""
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "_qualified_op_name", "")


def is_transform(node: torch.fx.Node) -> bool:
    """Whether it is a part of one of `torch.func`'s transforms."""
    return "._functorch" in (getattr(node.target, "__module__", None) or "")


def is_buffer(node: torch.fx.Node) -> bool:
    """Dynamo names an input after the path that leads to it."""
    return "_buffers_" in node.name


def is_number_in_a_tensor(node: torch.fx.Node) -> bool:
    """Whether Dynamo makes this input for each call, out of a Python number."""
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def checkpoint_options(body: torch.fx.GraphModule) -> dict[str, Any]:
    """Those that Dynamo keeps on the subgraph, as they cannot be a node's arguments."""
    contexts = body.meta.get("_checkpoint_context_fn")
    return {"context_fn": contexts} if contexts else {}


# TorchScript.

SCRIPTED_TENSOR_DICTS = torch._C.ParameterDict, torch._C.BufferDict
has_kernel = torch._C._dispatch_has_kernel  # for a name such as `aten::add.Tensor`


def forget_optimized_graphs(function: Any) -> None:
    """Its next call runs the operators one by one."""
    function._debug_flush_compilation_cache()


# Tensors and modules.


# It may be used again once the storage is gone.
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


class StorageIds:
    """While this lives, no other storage gets an id that it has given. Their data may go."""

    _release = staticmethod(torch.UntypedStorage._free_weak_ref)

    def __init__(self) -> None:
        self._ids: list[int] = []

    def id_of(self, storage: torch.UntypedStorage) -> int:
        """As `storage_id` gives it."""
        key = typing.cast(int, storage._weak_ref())
        self._ids.append(key)
        return key

    def __del__(self) -> None:
        for key in self._ids:
            self._release(key)


def address(tensor: torch.Tensor) -> int:
    """For reading. `data_ptr()` would end copy-on-write."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return torch._C._data_address(tensor) + offset  # type: ignore[attr-defined]


is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """The clone goes at once, so no write ever copies. False if the memory is not PyTorch's own."""
    try:
        with concrete():
            torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def storage_uses(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]


def use_counts(tensors: list[torch.Tensor]) -> tuple[Iterator[int], Iterator[int]]:
    """Of each tensor and of its storage, in C++."""
    storages = map(torch._C._storage_address, tensors)  # type: ignore[attr-defined]
    return map(torch.Tensor._use_count, tensors), map(torch._C._storage_Use_Count, storages)  # type: ignore[attr-defined]


is_wrapped_by_func = torch._C._functorch.is_functorch_wrapped_tensor
increment_versions = torch._C._increment_version


def _describe(tensor: torch.Tensor) -> tuple[int, ...]:
    """As `TensorReader` lays it out: the address, the device, the type, and then each axis."""
    is_wrapped = is_wrapped_by_func(tensor) or is_batched_gradient(tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or is_wrapped:
        return (0,)
    axes = itertools.chain(*zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.is_cpu, id(tensor.dtype), *axes


# Older releases lack DLPack's quick way in.
tensor_reader = _engine.TensorReader(
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), _describe
)


DISPATCHING_MODULES = "torch.overrides", "torch._tensor"  # between a caller and a function mode
EXTENDED_SHAPE = "_extended_shape"  # of a distribution
is_known_zero = torch.Tensor._is_zerotensor  # it has no memory


def revived(reference: weakref.ref[torch.Tensor]) -> torch.Tensor | None:
    """The tensor may have been alive only in C++."""
    if (tensor := reference()) is not None:
        tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    """Whoever holds one now holds the other. `torch.utils.swap_tensors` refuses those in use."""
    torch._C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:  # an inference tensor has none
        return list(map(version, tensors))


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values, though it is not coalesced."""
    return tensor._indices(), tensor._values()


def sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """It shares their memory, and checks nothing."""
    return torch.ops.aten._sparse_coo_tensor_unsafe(indices, values, shape)


# The operators that only wrap or unwrap a sparse tensor's indices and values.
SPARSE_VIEWS = {
    *("_indices", "_values", "_nnz", "_coalesced_", "detach", "alias", "is_coalesced"),
    *("sparse_dim", "dense_dim", "_sparse_coo_tensor_with_dims_and_tensors"),
}


def registries(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. A scripted module's are no dicts, and have fewer methods."""
    return module._parameters, module._buffers


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def print_options() -> tuple[Any, ...]:
    """All that a tensor's text depends on."""
    return *vars(torch._tensor_str.PRINT_OPTS).values(), torch.get_default_dtype()


def compiled_call(module: Any) -> Any:
    """What `nn.Module.compile` would set."""
    return vars(module).get("_compiled_call_impl")


def set_compiled_call(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> None:
    vars(module)["_compiled_call_impl"] = wrap(module._call_impl)


DISTRIBUTED_MODULES = "torch.distributed", "torch._C._distributed"


def count_collectives() -> int:
    """In all groups. Back ends other than Gloo and those for GPUs keep no count."""
    count = 0
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


MODULE_CALL = "_call_impl"  # the frame around each `forward`


MODULE_REGISTRIES = "_parameters", "_buffers", "_modules"
GLOBAL_HOOKS = [
    hooks
    for module in (modules, optimizers)
    for name, hooks in vars(module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]
FUSES_UNSCALING = "_step_supports_amp_scaling"  # an optimizer's attribute


# Autograd.

TENSOR_SECRETS = "_version", "_cdata", "_typed_storage", "_use_count"
IS_VIEW, BASE = "_is_view", "_base"
GRAD_DTYPE = ("grad_dtype",) if hasattr(torch.Tensor, "grad_dtype") else ()
GRAD_NAMES = "grad", "_grad"
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
NODE_HOOK_METHODS = "register_hook", "register_prehook", "_register_hook_dict"


@contextlib.contextmanager
def around_backward(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each backward pass becomes `wrapper(run, roots, gradients, keeps_graph, ...)`."""
    run = torch.autograd._engine_run_backward
    run_backward_by(functools.partial(wrapper, run))
    try:
        yield
    finally:
        run_backward_by(run)


def run_backward_by(run: Callable[..., Any]) -> None:
    torch.autograd._engine_run_backward = run


def starts_backward(code: types.CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


def backward(root: torch.Tensor, gradient: torch.Tensor) -> None:
    """`root.backward(gradient)` would switch function modes off for what a checkpoint "
    "runs again."""
    torch.autograd._engine_run_backward(
        (root,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def failing_in_backward(tensor: torch.Tensor, message: str) -> torch.Tensor:
    return torch._C._functions.DelayedError(message, 1)(tensor)  # type: ignore[attr-defined]


def with_autograd() -> contextlib.AbstractContextManager[None]:
    """It is off inside a dispatch mode."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()  # type: ignore[attr-defined]


def running_node() -> torch.autograd.graph.Node | None:
    return torch._C._current_autograd_node()


PythonNode = torch.autograd.function.BackwardCFunction
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
is_whole_backward = torch.autograd._is_checkpoint_valid  # it was not told its `inputs`
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
SHOWS_UNPACK_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")  # older releases do not
negated_view = torch._neg_view
unsafe_view = torch.ops.aten._unsafe_view.default  # autograd takes its result for a copy


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def function_of(node: torch.autograd.graph.Node) -> Any:
    """The custom Function that made it."""
    return node._forward_cls  # type: ignore[attr-defined]


def gradient_forms(node: torch.autograd.graph.Node) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the type of each gradient that it takes."""
    return [(tuple(x.shape), x.dtype) for x in node._input_metadata]


def strided_geometry(node: Any) -> tuple[tuple[int, ...], tuple[int, ...], int] | None:
    """The shape, strides and offset of the view, if the node is that of `as_strided`."""
    if node.name() != "AsStridedBackward0":
        return None
    return node._saved_size, node._saved_stride, node._saved_storage_offset


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[Any]:
    """Its saved tensors, or the hooks that would unpack them. Raises as its backward pass would."""
    if isinstance(node, PythonNode):
        names = {"_raw_saved_tensors": "saved_tensors"}
    else:
        node = getattr(node, "_wrapped_node", node)  # a write to a view wraps the operator's node
        kind: type = type(node)
        names = {f"_raw{name}": name for name in _saved_names(kind)}
    found = []
    for raw_name, name in names.items():
        raw = pytree.tree_leaves(getattr(node, raw_name))
        hooks = [x.unpack_hook for x in raw if getattr(x, "unpack_hook", None)]
        found += hooks or pytree.tree_leaves(getattr(node, name))
    return [x for x in found if x is not None]


def hides_what_it_saves(node: torch.autograd.graph.Node) -> bool:
    """Such a node is an extension's, or stands for a write to a view. It can run only once."""
    return "CppNode" in node.name() or node.name().endswith("CopySlices")


def current_unpack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[1]


def will_run(node: torch.autograd.graph.Node) -> bool | None:
    """In the running backward pass. None for a leaf that `autograd.grad` wants, which is slow."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:
        return None


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """As `concrete`, and out of any `vmap` too, whose checks refuse random operators."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    vmap_mode = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type, attr-defined]
    without_vmap_mode = torch._C._ExcludeDispatchKeyGuard(vmap_mode)
    with concrete(), temporarily_clear_interpreter_stack(), without_vmap_mode:
        yield


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Without this, schedulers warn that they came first."""
    vars(optimizer)["_opt_called"] = True


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Its own, and those of all optimizers."""
    module: Any = sys.modules[torch.optim.Optimizer.__module__]
    own = (vars(optimizer).get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post"))
    shared = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
    return [hook for hooks in (*own, *shared) for hook in hooks.values()]


@contextlib.contextmanager
def innermost_step_hooks(
    optimizer: torch.optim.Optimizer, before: Callable[..., None], after: Callable[..., None]
) -> Iterator[None]:
    """These run between the other hooks and the step. They are not registered, since PyTorch lets
    only the last hook remove itself."""
    pre: Any = vars(optimizer).get("_optimizer_step_pre_hooks", collections.OrderedDict())
    post: Any = vars(optimizer).get("_optimizer_step_post_hooks", collections.OrderedDict())
    pre.values = lambda: [*type(pre).values(pre), before]
    post.values = lambda: [after, *type(post).values(post)]
    try:
        yield
    finally:
        vars(pre).pop("values", None)
        vars(post).pop("values", None)


def own_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its plain numbers and texts, without the marks that PyTorch leaves on it."""
    marks = "_opt_called", "_step_count", "_zero_grad_profile_name"
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float | str | None) and name not in marks
    }


def bare_copy(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A shallow one, without hooks or a scheduler's wrapper around `step`."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(twin)[name] = type(value)() if name.endswith("_hooks") else value
    return twin


@contextlib.contextmanager
def capturable_on_cpu(kind: type) -> Iterator[None]:
    """Lets one of PyTorch's optimizers take the form that it keeps for accelerators."""
    module: Any = sys.modules[kind.__module__]
    devices = module._get_capturable_supported_devices
    module._get_capturable_supported_devices = lambda **options: [*devices(**options), "cpu"]
    try:
        yield
    finally:
        module._get_capturable_supported_devices = devices


@contextlib.contextmanager
def branch_free(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Some branch on their state in Python, but for a form that they keep for accelerators."""
    kinds = [kind for kind in (torch.optim.RAdam, torch.optim.ASGD) if isinstance(optimizer, kind)]
    if not kinds:
        yield
        return
    for group in optimizer.param_groups:
        group["capturable"] = True
    with capturable_on_cpu(kinds[0]):
        yield
