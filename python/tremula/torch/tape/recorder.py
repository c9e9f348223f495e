"""Runs each ATen call on its real tensors, and notes it on a tape."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.capture import control
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.fallback import written_arguments
from tremula.torch.obstacles import Kind, Obstacles, OwnWork, Pause, Refusal
from tremula.torch.private import OpOverload
from tremula.torch.tape import lazy_flags
from tremula.torch.tape.buffers import Buffers, is_plain
from tremula.torch.tape.entries import (
    Assumption,
    Buffer,
    Constant,
    Entry,
    Finite,
    GeneratorArgument,
    Operation,
    Scan,
    View,
    views_in,
)
from tremula.torch.tape.generators import Generators
from tremula.torch.tape.sparse import SparseRows, is_sparse_rows

aten = torch.ops.aten

_MOST_ASSUMED_ELEMENTS = 4096
# Their results say nothing of any value.
_METADATA = (
    *("is_same_size", "_has_same_storage_numel", "_has_compatible_shallow_copy_type"),
    *("_fused_sdp_choice", "is_pinned"),
)
_PLAIN_ARGUMENTS = (
    *(type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    return private.is_composite(op)


def _written(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """BatchNorm's schema does not admit that it updates its statistics."""
    updates = op is aten.native_batch_norm.default and args[5]
    statistics = [x for x in args[3:5] if x is not None] if updates else []
    return written_arguments(op, args, kwargs) + statistics


class Recorder(private.DispatchMode):
    supports_higher_order_operators = True  # only so that it can refuse them

    def __init__(
        self, buffers: Buffers, obstacles: Obstacles, pause: Pause, layers: dict[int, str]
    ) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.generators = Generators(self.entries, obstacles)
        self.uses_offsets = False  # of tensors that are older than the call, in their storages
        self.obstacles, self._pause = obstacles, pause
        self._buffers, self.view_of = buffers, buffers.view_of
        self._origins = Origins(layers, lambda: (0, 0))
        self._uncounted = itertools.count(-2, -1)
        self._sparse = SparseRows(self._write_count)
        self._protected: set[Buffer] | None = None
        self.fixed_origin: Origin | None = None  # for a trial, which runs outside autograd's engine
        self.around: Callable[..., Any] | None = None  # gets `dispatch`, and then its arguments

    def _write_count(self, tensor: torch.Tensor) -> int:
        """Once the recording has stopped, writes go uncounted, so no two answers are equal."""
        with private.unrecorded():
            if self.obstacles.first or not is_plain(tensor):
                return next(self._uncounted)
            return self._buffers.writes[self.view_of(tensor).buffer]

    def _as_data(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.view_of(argument)
        if isinstance(argument, list | tuple):
            return tuple([self._as_data(item) for item in argument])
        if isinstance(argument, torch.Generator):
            return GeneratorArgument(self.generators.before_draw(argument))
        if not isinstance(argument, _PLAIN_ARGUMENTS):
            raise Refusal(Kind.OPERATOR, f"It gives an operator a {type(argument).__name__}.")
        return argument

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether it has met the tensor's memory."""
        return tensor in self._buffers

    def _origin(self) -> Origin:
        if self.fixed_origin:
            return self.fixed_origin
        self._origins.in_forward = private.running_node() is None
        return self._origins.current()

    @property
    def pause(self) -> Pause:
        return self._pause

    def noting(self) -> OwnWork:
        return OwnWork(self.obstacles, self._pause)

    def assume(self, tensor: torch.Tensor) -> None:
        """That its values are the same in later calls."""
        with self.noting():
            if tensor.is_floating_point() or tensor.numel() > _MOST_ASSUMED_ELEMENTS:
                raise Refusal(
                    Kind.DATA,
                    "Python uses a computed number for more than arithmetic or comparisons.",
                    "Return the number, and use it outside the function.",
                )
            view = self.view_of(tensor)
            if not view.is_empty:
                self.entries.append(Assumption(view, Constant.of(tensor), self._origin()))

    def assume_finite(self, scalars: Sequence[torch.Tensor]) -> None:
        with self.noting():
            if not torch.stack([x.double() for x in scalars]).isfinite().all():
                cause = "Python computes with a number that is not finite."
                raise Refusal(Kind.ODD_DATA, cause, "Compute with the tensor instead.", "")
            self.entries.append(Finite(tuple(map(self.view_of, scalars)), self._origin()))

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._pause.is_aside:
            return op(*args, **kwargs or {})
        if self.around and not self.obstacles.first:
            with self._pause:
                return self.around(self._dispatch, op, args, kwargs or {})
        return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, OpOverload):
            with self._pause:
                self.obstacles.add(Kind.OPERATOR, f"It uses the higher-order operator {op}.")
            return op(*args, **kwargs)
        if self._protected is not None:
            self._refuse_lasting_effects(op, args, kwargs)
        with self._pause:
            name = op.overloadpacket.__name__
            if op.namespace in ("profiler", "prim") or name in private.SPARSE_VIEWS:
                return op(*args, **kwargs)
            if any(map(is_sparse_rows, args)):
                with self, private.without_function_hooks():
                    if (result := self._sparse.run(op, args, kwargs)) is not NotImplemented:
                        return result
            if self.obstacles.first:
                return op(*args, **kwargs)
            if lazy_flags.are_involved(op, args):
                with private.without_function_hooks():
                    return lazy_flags.run(op, args, kwargs, self)
            if _is_composite(op):  # only under inference_mode
                with self:
                    return op.decompose(*args, **kwargs)
            with private.without_function_hooks():
                return self._run(op, args, kwargs)

    def _run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            with self.noting():
                if args[0] not in self._buffers:
                    self._buffers.add_constant(args[0])
            return args[0]
        if op in (aten.equal.default, aten.allclose.default):
            if op is aten.equal.default and args[0].shape != args[1].shape:
                return False
            with self:
                compare = torch.eq if op is aten.equal.default else torch.isclose
                return bool(compare(*args, **kwargs).all())
        if op is private.read_scalar:
            self.assume(args[0])
            return op(*args)
        operands, generator = None, None
        with self.obstacles.catching():
            operands = self._as_data((args, list(kwargs.items()), _written(op, args, kwargs)))
            if torch.Tag.nondeterministic_seeded in op.tags:
                given = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))
                generator = self.generators.before_draw(next(given, torch.default_generator))
        try:
            result = op(*args, **kwargs)
        except Exception:
            # If the function handles this, the rest of the call is not what other data would do.
            cause = f"{op} raised an exception, and the function went on."
            self.obstacles.add(Kind.ODD_DATA, cause, "Test for that case with tensors instead.")
            raise
        if operands is not None:
            with self.obstacles.catching():
                self._note(op, operands, generator, result)
        return result

    def _note(self, op: OpOverload, operands: Any, generator: int | None, result: Any) -> None:
        args, kwargs, written = operands
        name, views = op.overloadpacket.__name__, views_in((args, kwargs))
        if "c10d" in op.namespace:
            way_out = 'With DistributedDataParallel, use torch.compile(model, backend="tremula").'
            raise Refusal(Kind.EFFECT, "It talks to other processes.", way_out)
        if name in _METADATA or name.startswith("sym_"):
            return
        leaves = [result] if type(result) is torch.Tensor else private.pytree.tree_leaves(result)
        if not all(x is None or isinstance(x, torch.Tensor) for x in leaves):
            raise Refusal(Kind.DATA, f"{op} gives Python a value that depends on the data.")
        results = tuple([None if x is None else self.view_of(x, is_new=True) for x in leaves])
        if name.startswith(("as_strided", "set_")) and views[0].buffer.is_old:
            self.uses_offsets = True
        if any(view.buffer.is_borrowed for view in written):
            cause = "It writes to a NumPy array's memory."
            raise Refusal(Kind.EFFECT, cause, "Keep that data in a tensor.")
        self._buffers.writes.update(view.buffer for view in written)
        old = {view.buffer for view in views}
        is_view = bool(results) and all(x is not None and x.buffer in old for x in results)
        if torch.Tag.inplace_view in op.tags or name == "set_" or (is_view and not written):
            return
        if generator is not None and not self.generators.has_drawn(generator):
            generator = None
        dtype = torch.get_default_dtype()
        self.entries.append(
            Operation(str(op), args, kwargs, results, written, dtype, generator, self._origin())
        )
        if generator is not None:
            self.generators.after_draw(generator)

    def scan(
        self, body: control.Body, carries: control.Tensors, rows: control.Tensors, reverse: bool
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Runs all iterations unseen, and then notes the first once more."""
        with self._pause, private.unrecorded():
            last, stacks = control.plain_scan(body, carries, rows, reverse)
            last = [x.clone(memory_format=torch.contiguous_format) for x in last]
            given = [*carries, *(x[-1 if reverse else 0] for x in rows)]
            own = [x.clone(memory_format=torch.contiguous_format) for x in given]
        with self.noting():
            inputs, body_inputs = self._as_data([*carries, *rows]), self._new_views(own)
        if self.obstacles.first:
            return last, stacks
        outer, self.entries = self.entries, []
        try:
            new, yielded = body(own[: len(carries)], own[len(carries) :])
        finally:
            iteration, self.entries = tuple(self.entries), outer
        with self.noting():
            scan = Scan(
                inputs=inputs,
                carries=len(carries),
                reverse=reverse,
                body_inputs=body_inputs,
                body=iteration,
                body_results=self._as_data([*new, *yielded]),
                results=self._new_views(last + stacks),
                origin=self._origin(),
            )
            outer.append(scan)
        return last, stacks

    def _new_views(self, tensors: list[torch.Tensor]) -> tuple[View, ...]:
        return tuple(self.view_of(x, is_new=True) for x in tensors)

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[Entry]]:
        """Entries of its own, for work that the call did not ask for. It must leave no trace."""
        self._protected = self._buffers.all()
        outer, self.entries = self.entries, []
        try:
            yield self.entries
        finally:
            self.entries, self._protected = outer, None

    def _refuse_lasting_effects(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        with self._pause, private.without_function_hooks():
            written = [self.view_of(x).buffer for x in _written(op, args, kwargs)]
        is_old = any(x in (self._protected or ()) or x.is_old for x in written)
        draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if is_old or draws:
            raise Refusal(
                Kind.AUTOGRAD,
                "Its result's backward pass draws random numbers or changes state.",
                "Call backward() inside the function.",
            )
