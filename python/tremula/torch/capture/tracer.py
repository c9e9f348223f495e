"""Records each ATen call as IR, while PyTorch works out shapes on fake tensors."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tremula.core.values import Graph, Value
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture import ops
from tremula.torch.capture.aliasing import Storages
from tremula.torch.capture.fakes import Capture, require_dense
from tremula.torch.capture.geometry import only_aliases
from tremula.torch.capture.origins import Origins
from tremula.torch.capture.random_state import RandomState
from tremula.torch.capture.shapes import ShapeRules
from tremula.torch.fallback import tensors_in, warn_of_fallback, written_arguments
from tremula.torch.private import OpOverload, concrete, fake_tensor, pytree

aten = torch.ops.aten
# Forward-mode autograd finds shapes on the first. `with x.device:` in PopTorch names the second.
_PRETENDED_DEVICES = "meta", "ipu"
_SEQUENCES = list, tuple
_DEVICE_QUERY, _CPU = torch.ops.prim.device.default, torch.device("cpu")
_SHIFTS = {  # whose own shape rules do not broadcast
    aten.__lshift__.Tensor: aten.bitwise_left_shift.Tensor,
    aten.__rshift__.Tensor: aten.bitwise_right_shift.Tensor,
}


def _map_tensors(change: Callable[[torch.Tensor], Any], structure: Any) -> Any:
    """Quicker than pytree, for the shapes that ATen's arguments have."""
    if isinstance(structure, torch.Tensor):
        return change(structure)
    if isinstance(structure, _SEQUENCES):
        return [_map_tensors(change, item) for item in structure]
    if isinstance(structure, dict):
        return {key: _map_tensors(change, item) for key, item in structure.items()}
    return structure


def _has_complex(tensors: list[Any]) -> bool:
    return any(x is not None and x.is_complex() for x in tensors)


_is_composite = functools.cache(private.is_composite)


def _with_positive_dims(x: torch.Tensor, *rest: Any) -> list[Any]:
    """For a norm. Given a negative axis of length one, PyTorch 2.9's shape rule keeps it."""
    args = [x, *rest]
    if len(args) > 2 and args[2]:
        args[2] = [dim + x.dim() if -x.dim() <= dim < 0 else dim for dim in args[2]]
    return args


class Tracer(Capture, private.DispatchMode):
    def __init__(
        self,
        graph: Graph,
        origins: Origins,
        trap_floating_point: bool,
        storages: Storages | None = None,
    ) -> None:
        Capture.__init__(self, graph, origins, storages or Storages())
        private.DispatchMode.__init__(self)
        self._trap_floating_point = trap_floating_point
        self._shapes = ShapeRules(self.fake_mode)
        self.random_state: RandomState | None = None
        self.checks_preconditions = False
        self._depth = 0  # of the decompositions around the call that is being recorded

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is _DEVICE_QUERY:
            return _CPU
        if op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        if kwargs and getattr(kwargs.get("device"), "type", None) in _PRETENDED_DEVICES:
            kwargs = kwargs | {"device": _CPU}
        originals: dict[int, torch.Tensor] = {}

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            stand_in = self._fake(tensor)
            originals[id(stand_in)] = tensor
            return stand_in

        with private.without_function_hooks():
            result = self.dispatch(op, _map_tensors(fake, args), _map_tensors(fake, kwargs or {}))
        _map_tensors(lambda x: self._fakes.append(weakref.ref(x)), result)
        # An in-place operator gives back the very tensor that it got.
        return originals.get(id(result), result) if private.schema(op).is_mutable else result

    def dispatch(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Records a call whose tensors are all fake."""
        if op is aten.lift_fresh.default:
            return args[0]
        op = _SHIFTS.get(op, op)
        if op.overloadpacket in (aten.linalg_vector_norm, aten.norm):
            args = _with_positive_dims(*args)
        if _is_composite(op) and not ops.find_lowering(op):
            with self:
                return op.decompose(*args, **kwargs)
        if only_aliases(op) and not ops.find_lowering(op):
            return self._shapes.results(op, args, kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            data = _map_tensors(self.data_of, args)
            with concrete():
                return op(*data, **kwargs)
        if self._origin is not None:
            self._depth += 1
            try:
                return self._record(op, args, kwargs)
            finally:
                self._depth -= 1
        self.calls[op.overloadpacket.__name__] += 1
        self._origin = self.origins.current()
        self.graph.engine.set_origin(*self._origin)
        try:
            if self.random_state and torch.Tag.nondeterministic_seeded in op.tags:
                result = self._draw(self.random_state, op, args, kwargs)
            else:
                result = self._record(op, args, kwargs)
            if self.origins.is_pipeline and self.origins.in_forward and max(self.origins.stages):
                self.origins.check_flow(tensors_in((args, kwargs)), tensors_in(result))
            if self._trap_floating_point:
                ops.trap_floating_point(op, self._operands(args), self._operands(result))
            return result
        finally:
            self._origin = None

    def _draw(self, state: RandomState, op: OpOverload, args: Any, kwargs: Any) -> Any:
        state.ignores_a_generator |= kwargs.get("generator") not in (None, torch.default_generator)
        in_place = op.overloadpacket.__name__.endswith("_")
        needs_only_shape = in_place or op.overloadpacket.__name__.endswith("_like")
        operands = tensors_in((args[needs_only_shape:], kwargs))
        is_known = state.is_seeded and not self.graph.in_loop and "out" not in kwargs
        if not is_known or kwargs.get("generator") or not all(map(self.is_constant, operands)):
            with state.drawing():
                return self._record(op, args, kwargs)
        # After `manual_seed`, PyTorch's own numbers are constants.
        rest, kwargs = _map_tensors(self.data_of, (args[needs_only_shape:], kwargs))
        with concrete():
            like = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
                for x in args[:needs_only_shape]
            ]
            drawn = op(*like, *rest, **kwargs)
        if not in_place:
            return pytree.tree_map_only(torch.Tensor, self._fake, drawn)
        if drawn.numel():
            self._assign(args[0], self.value_of(drawn))
        return args[0]

    def _operands(self, structure: Any) -> list[Value]:
        return [self.storages.read(x) for x in tensors_in(structure) if x.numel()]

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten._unique.default:  # PyTorch 2.9 would take its shape from a run on zeros
            return self._with_dynamic_shape(op, args, kwargs)
        try:
            result = self._shapes.results(op, args, kwargs)
        except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
            return self._with_dynamic_shape(op, args, kwargs)
        except (fake_tensor.UnsupportedOperatorException, NotImplementedError):
            result = self._infer_by_running(op, args, kwargs)
        result = self._unaliased(op, args, result)
        _map_tensors(require_dense, result)
        outputs = [result] if isinstance(result, torch.Tensor) else pytree.tree_leaves(result)
        if result is None:
            outputs = written_arguments(op, args, kwargs)
        if self.checks_preconditions and self._depth == 0:
            self._check_precondition(op, args, kwargs, outputs)
        if outputs and all(isinstance(x, torch.Tensor) and x.numel() == 0 for x in outputs):
            return result
        values = self._lowered(op, args, kwargs, outputs)
        if values is None:
            values = self._decomposed(op, args, kwargs, outputs)
        if values is None:
            values = self._precomputed(op, args, kwargs)
        if values is None:
            self._fall_back(op, args, kwargs, result)
            return result
        for output, value in zip(outputs, values):
            if output is not None and output.numel():
                self._assign(output, value)
        return result

    def _unaliased(self, op: OpOverload, args: Any, result: Any) -> Any:
        """Gives new storage to the results of the few views that are lowered as copies."""
        if op.overloadpacket not in ops.COPYING_VIEWS:
            return result
        with self.fake_mode:
            return _map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype), result)

    def _assign(self, tensor: torch.Tensor, value: Value | None) -> None:
        self.storages.write(tensor, ops.fitted(self.graph, value, tensor))

    def _read(self, tensor: torch.Tensor) -> Value | None:
        return self.storages.read(tensor) if tensor.numel() else None

    def _check_precondition(
        self, op: OpOverload, args: Any, kwargs: Any, outputs: list[Any]
    ) -> None:
        precondition = ops.find_precondition(op)
        if precondition and not _has_complex([*tensors_in((args, kwargs)), *outputs]):
            call = ops.Call(self.graph, op, args, kwargs, outputs, self._assign)
            precondition(
                call, *_map_tensors(self._read, args), **_map_tensors(self._read, call.options)
            )

    def _lowered(self, op: OpOverload, args: Any, kwargs: Any, outputs: list[Any]) -> Any:
        lowering = ops.find_lowering(op)
        if lowering is None:
            return None
        call = ops.Call(self.graph, op, args, kwargs, outputs, self._assign)
        tensors: list[torch.Tensor] = []
        _map_tensors(tensors.append, (args, call.options))
        if not lowering.takes_complex and _has_complex(tensors + outputs):
            return None
        if not lowering.takes_empty and any(x.numel() == 0 for x in tensors):
            return None
        values = lowering.function(
            call, *_map_tensors(self._read, args), **_map_tensors(self._read, call.options)
        )
        if values is NotImplemented:
            return None
        return [values] if isinstance(values, Value) else values

    def _decomposed(
        self, op: OpOverload, args: Any, kwargs: Any, outputs: list[Any]
    ) -> list[Value | None] | None:
        result = NotImplemented
        is_complex = _has_complex([*tensors_in((args, kwargs)), *outputs])
        in_parts = ops.find_complex_form(op) if is_complex else None
        with self:
            if in_parts:
                result = in_parts(op, *args, **kwargs)
            if result is NotImplemented and (decomposition := ops.find_decomposition(op)):
                result = decomposition(*args, **kwargs)
        if result is NotImplemented:
            return None
        if result is None:  # it has done its writing itself
            return []
        parts = result if isinstance(result, list | tuple) else [result]
        for part, output in zip(parts, outputs):
            # A few of PyTorch's give something else for a result that only backward uses.
            if part is not None and output is not None and part.numel() > output.numel() > 0:
                return None
        return self._values(parts)

    def _values(self, parts: Any) -> list[Value | None]:
        return [self.value_of(x) if x is not None and x.numel() else None for x in parts]

    def _precomputed(self, op: OpOverload, args: Any, kwargs: Any) -> list[Value | None] | None:
        """An operator on constants or empty tensors runs now, and needs no fallback."""
        draws = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace not in ("aten", "prims") or private.schema(op).is_mutable or draws:
            return None
        if any(self.constant_of(x) is None for x in tensors_in((args, kwargs))):
            return None
        args, kwargs = _map_tensors(self.data_of, (args, kwargs))
        with concrete():
            result = op(*args, **kwargs)
        return self._values(result if isinstance(result, list | tuple) else [result])

    def _fall_back(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        warn_of_fallback(str(op), self._origin.line if self._origin else "", self.host_ops)
        leaves = [x if isinstance(x, torch.Tensor) else None for x in pytree.tree_leaves(result)]
        self.call_host(str(op), op, args, kwargs, leaves + written_arguments(op, args, kwargs))

    def _infer_by_running(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """For an operator with no shape rule: what it makes of zeros."""
        with concrete():
            zeros = _map_tensors(lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs))
            result = op(*zeros[0], **zeros[1])
            with self.fake_mode:
                return pytree.tree_map_only(
                    torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), result
                )

    def _with_dynamic_shape(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The result's shape depends on data, which is fine if that data is constant."""

        def constant(tensor: torch.Tensor) -> torch.Tensor:
            data = self.constant_of(tensor)
            if data is None:
                raise Error(
                    f"The shape of the result of {op} depends on the data, but a compiled program "
                    "has fixed shapes. Keep the shape and mask instead, with torch.where."
                )
            return data

        if op is aten.index.Tensor:
            positions: list[Any] = []
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                with concrete():
                    positions += constant(index).nonzero().t().clone() if is_mask else [index]
            return self._record(op, [args[0], _map_tensors(self._fake, positions)], {})
        data = _map_tensors(constant, (args, kwargs))
        with concrete():
            result = op(*data[0], **data[1])
        return pytree.tree_map_only(torch.Tensor, self._fake, result)
