"""Decides which numbers and arrays are data, and lets `float`, `max` and `math` follow them."""

import functools
import hashlib
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula._engine import Check
from tremula.torch.effects import arithmetic, arrays, numbers, scalars
from tremula.torch.effects.edges import Edges
from tremula.torch.effects.numbers import Numbers
from tremula.torch.effects.pickles import follow_pickling
from tremula.torch.effects.sizes import Sizes
from tremula.torch.effects.steps import Step
from tremula.torch.obstacles import Pause
from tremula.torch.reads import kinds, trust
from tremula.torch.reads.shadows import Shadows, shadow_class
from tremula.torch.reads.sources import Attribute, Item, Source, chain
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.recorder import Recorder

_MOST_COMPARED_BYTES = 4096  # a larger array is guarded only if NumPy or Python reads it


class StandIns:
    def __init__(
        self,
        tracker: Tracker,
        recorder: Recorder,
        pause: Pause,
        varies: Callable[[Source, Any], bool],
        follows_sizes: bool = False,
    ) -> None:
        """`varies` says whether the number or array at a source has been seen to change."""
        self._tracker, self._pause, self._varies = tracker, pause, varies
        self.numbers = Numbers(recorder, pause)
        self.edges = Edges(tracker, recorder, self.numbers)
        self.numbers.may_disguise = lambda: not tracker.frames.is_in_opaque_code()
        self.numbers.call_torch, self.numbers.callee_of = self.call_torch, self._callee_of
        # The sources of their groups and state, and whether each optimizer is PyTorch's own.
        self._in_optimizers: dict[Source, bool] = {}
        tracker.snapshot.stand_in_for, tracker.on_opaque = self._stand_in_for, self._pin_all
        self._add_shadows()
        follow_pickling(tracker, self.numbers.is_recording_here)
        self.sizes = Sizes(self.numbers, tracker, recorder, pause) if follows_sizes else None

    def call_torch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """With a stand-in among the arguments. It is pinned, unless it is a tensor or a size."""
        result = scalars.with_tensors(self.numbers, function, args, kwargs)
        if result is not NotImplemented:
            return result
        if self.sizes:
            with self._pause:
                args, kwargs = self.sizes.passed(args, kwargs)
        return numbers.call_with_pinned(function, args, kwargs)

    def _callee_of(self, frame: types.FrameType) -> Any:
        return None if self._pause.depth else self._tracker.frames.callee_of(frame)

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Its numbers are data from the start."""
        source = self._tracker.snapshot.nodes.source_of(optimizer)
        for name in ("param_groups", "state"):
            self._in_optimizers[Attribute(source, name)] = trust.is_library_class(type(optimizer))

    def item(self, tensor: torch.Tensor) -> Any:
        snapshot, is_step = self._tracker.snapshot, False
        if held := snapshot.tensors.get(tensor):
            source = snapshot.nodes.sources[held.node]
            is_step = isinstance(source, Item) and source.key == "step"
            is_step = is_step and bool(self._optimizer_of(source))
        return self.numbers.item(tensor, is_optimizers=is_step)

    def finish(self) -> None:
        """While operators are still recorded."""
        if self.sizes:
            self.sizes.finish()
        self.numbers.finish()

    def close(self) -> None:
        if self.sizes:
            self.sizes.close()
        self.numbers.close()
        self.edges.close()

    def _pin_all(self) -> None:
        self.numbers.pin_all()
        self.edges.numpy.state.expose_all()

    def _optimizer_of(self, source: Source) -> bool | None:
        """None if it lies in no optimizer."""
        for link in chain(source):
            if type(link) is Attribute and link.name in ("param_groups", "state"):
                return self._in_optimizers.get(link)
        return None

    def _stand_in_for(self, node: int, value: Any) -> Any:
        kind, nodes = type(value), self._tracker.snapshot.nodes
        if not self.numbers.is_recording:
            return None
        if kind is np.ndarray:
            return self._for_array(node, value)
        if kind in (types.MethodType, types.BuiltinMethodType) and self.edges.is_on:
            return self.edges.samplers.stand_in_for(node, value)
        if kind is kinds.CACHED_FUNCTION:
            return self._for_cache(node, value)
        if kind not in (float, int, np.float64):
            return self._for_scalar(node, value) if kind in (np.float32, np.int64) else None
        if kind is int and abs(value) >= arithmetic.EXACT_INTEGERS:
            return None
        optimizer = self._optimizer_of(nodes.sources[node])
        if optimizer is None and not self._varies(nodes.sources[node], value):
            return None
        nodes.expect(node, Check.Type, kind)
        stand_in = self.numbers.source(value, node, is_optimizers=bool(optimizer))
        source = nodes.sources[node]
        if optimizer is not None and isinstance(source, Item) and numbers.is_number(stand_in):
            # No C code is given a whole group. A dict's entry is noted in its namespace too.
            numbers.number_of(stand_in).idle_references += 2 if type(source.key) is str else 1
        return stand_in

    def _for_cache(self, node: int, function: Any) -> Any:
        """It makes another key of a stand-in than of an int."""

        def with_real_numbers(*args: Any, **kwargs: Any) -> Any:
            return numbers.call_with_pinned(function, args, kwargs)

        self._tracker.snapshot.reach(node, function)
        for name in ("cache_info", "cache_clear"):
            setattr(with_real_numbers, name, getattr(function, name))
        return functools.update_wrapper(with_real_numbers, function)

    def _for_scalar(self, node: int, value: Any) -> Any:
        source, calls = self._tracker.snapshot.nodes.sources[node], self.edges.numpy
        is_data = calls.can_follow() and self._varies(source, value.item())
        return calls.state.add(calls, Step(value, node)) if is_data else None

    def _for_array(self, node: int, array: np.ndarray) -> Any:
        nodes, calls = self._tracker.snapshot.nodes, self.edges.numpy
        if nodes.node_of(array) is not None:
            nodes.is_first(node, array)
            return calls.state.known(array)
        if array.dtype.kind not in "biufc" or self._tracker.frames.is_in_opaque_code():
            return None
        is_steady = array.nbytes <= _MOST_COMPARED_BYTES and not self._varies(
            nodes.sources[node], hashlib.sha256(array.tobytes()).digest()
        )
        if is_steady and not self.edges.is_on:
            return None
        return calls.state.add_source(calls, Step(array, node, is_steady=is_steady))

    def _add_shadows(self) -> None:
        shadows = self._tracker.frames.shadows
        add_arithmetic_shadows(shadows, self._number_in)
        from_numpy = self._following_arrays(torch.from_numpy)
        shadows.add_for_arithmetic(torch.from_numpy, from_numpy)
        self._tracker.patches.replace(torch, "from_numpy", from_numpy)

    def _following_arrays(self, real: Callable[[Any], torch.Tensor]) -> Callable[..., Any]:
        def from_numpy(array: Any) -> torch.Tensor:
            if not arrays.becomes_tensor(array):
                return real(array)
            with self._pause:
                return arrays.tensor_of(array).detach()

        return from_numpy

    def _number_in(self, x: Any) -> Any:
        if type(x) in (torch.Tensor, torch.nn.Parameter) and self.numbers.is_recording_here():
            with self._pause:
                is_real_number = x.numel() == 1 and not x.is_complex()
            return x.item() if is_real_number else x
        return x


def add_arithmetic_shadows(shadows: Shadows, number_in: Callable[[Any], Any] = lambda x: x) -> None:
    """`number_in` may give a stand-in for an argument that is a tensor."""

    def following(function: Callable[..., Any]) -> Callable[..., Any]:
        def follow(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:
                return function(*args, **kwargs)
            if arrays.is_stand_in(args[0]):
                return arrays.apply(function, args[0])
            return numbers.apply(function, number_in(args[0]))

        return follow

    add = shadows.add_for_arithmetic
    functions = {name: following(getattr(math, name)) for name in arithmetic.MATH}
    for name, function in functions.items():
        add(getattr(math, name), function)
    module = types.ModuleType("math")
    vars(module).update(vars(math) | functions)
    add(math, module)
    for kind in (float, int):
        add(kind, shadow_class(kind, following(kind)))
    for extreme in (max, min):
        add(extreme, _following_extreme(extreme))


def _following_extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def follow(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
        are_numbers = all(type(numbers.plain(x)) in arithmetic.DTYPES for x in items)
        if kwargs or len(items) < 2 or not are_numbers:
            return function(*args, **kwargs)
        return functools.reduce(functools.partial(numbers.apply, function), items)

    return follow
