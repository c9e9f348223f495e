"""Runs each ATen call on its real tensors, and notes it on a tape."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tremula.torch import collectives, private
from tremula.torch.capture import control
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.obstacles import Kind, Obstacles, OwnWork, Pause, Refusal, obstacle_of
from tremula.torch.private import OpOverload
from tremula.torch.tape import lazy_flags
from tremula.torch.tape.buffers import PLAIN_ARGUMENTS, Buffers, is_plain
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
from tremula.torch.tape.operators import Traits, traits_of
from tremula.torch.tape.shape_rules import RULES, Shaping, shaping_of
from tremula.torch.tape.sparse import SparseRows, is_sparse_rows

aten = torch.ops.aten

_MOST_ASSUMED_ELEMENTS = 4096


def _are_views_of(results: tuple[View | None, ...], operands: list[View]) -> bool:
    buffers = [id(view.buffer) for view in operands]
    for view in results:
        if view is None or id(view.buffer) not in buffers:
            return False
    return bool(results)


class Recorder(private.DispatchMode):
    supports_higher_order_operators = True  # only so that it can refuse them

    def __init__(
        self, buffers: Buffers, obstacles: Obstacles, pause: Pause, layers: dict[int, str]
    ) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.shapings: list[Shaping] | None = None  # they are noted only in a sample of sizes
        self.generators = Generators(self.entries, obstacles)
        self.uses_offsets = False  # of tensors that are older than the call, in their storages
        self.obstacles, self._pause = obstacles, pause
        self._buffers, self.view_of = buffers, buffers.view_of
        self.known_view = buffers.known_view
        self._origins = Origins(layers, lambda: (0, 0))
        self._uncounted = itertools.count(-2, -1)
        self._sparse = SparseRows(self._write_count)
        self._protected: set[Buffer] | None = None
        self.fixed_origin: Origin | None = None  # for a trial, which runs outside autograd's engine
        self.around: Callable[..., Any] | None = None  # gets `dispatch`, and then its arguments
        self.on_operator: Callable[[], None] = lambda: None  # may raise Refusal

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
        if not isinstance(argument, PLAIN_ARGUMENTS):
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

    def assume(self, tensor: torch.Tensor, is_size: bool = False) -> None:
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
                self.entries.append(Assumption(view, Constant.of(tensor), self._origin(), is_size))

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
            traits = traits_of(op)
            if traits.is_collective:
                self.obstacles.keep(collectives.refusal().obstacle)
            if traits.is_ordinary and not self.obstacles.first:
                with private.without_function_hooks():
                    if operands := self._buffers.known_operands(args, kwargs):
                        return self._run_and_note(traits, args, kwargs, operands)
            if traits.is_unseen:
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
            if traits.is_composite:  # under inference_mode, and in a few gradients
                return self._decomposed(op, args, kwargs)
            with private.without_function_hooks():
                return self._run(op, args, kwargs)

    def _decomposed(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """If that raises, the operator itself runs, so that the user gets its exception."""
        with self.obstacles.catching(), self:
            return op.decompose(*args, **kwargs)
        return op(*args, **kwargs)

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
        operands = None
        with self.obstacles.catching():
            data = self._as_data((args, list(kwargs.items())))
            operands = *data, views_in(data)
        return self._run_and_note(traits_of(op), args, kwargs, operands)

    def _run_and_note(self, traits: Traits, args: Any, kwargs: Any, operands: Any) -> Any:
        """`operands` are the arguments and the keywords as data and their views, or else None."""
        generator = None
        if traits.may_draw and operands:
            with self.obstacles.catching():
                given = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))
                generator = self.generators.before_draw(next(given, torch.default_generator))
        exchanges = collectives.count() if traits.is_custom else 0
        try:
            result = traits.op(*args, **kwargs)
        except Exception:
            # If the function handles this, the rest of the call is not what other data would do.
            cause = f"{traits.name} raised an exception, and the function went on."
            self.obstacles.add(Kind.ODD_DATA, cause, "Test for that case with tensors instead.")
            raise
        try:
            if traits.is_custom and collectives.count() != exchanges:
                raise collectives.refusal(f"{traits.name} talks to other processes.")
            if operands:
                self._note(traits, operands, generator, result)
        except Exception as error:
            self.obstacles.keep(obstacle_of(error))
        return result

    def _results(self, traits: Traits, result: Any) -> tuple[View | None, ...]:
        if type(result) is torch.Tensor:
            return (self.view_of(result, True),)
        leaves = private.pytree.tree_leaves(result)
        if not all(x is None or isinstance(x, torch.Tensor) for x in leaves):
            raise Refusal(
                Kind.DATA, f"{traits.name} gives Python a value that depends on the data."
            )
        return tuple([None if x is None else self.view_of(x, is_new=True) for x in leaves])

    def _note(self, traits: Traits, operands: Any, generator: int | None, result: Any) -> None:
        self.on_operator()
        args, kwargs, views = operands
        self._buffers.operands.update(views)
        if traits.is_metadata:
            return
        results = self._results(traits, result)
        if self.shapings is not None and traits.name in RULES:
            self.shapings.append(shaping_of(traits.name, args, results, self._origin().line))
        if traits.uses_offsets and views[0].buffer.is_old:
            self.uses_offsets = True
        written = tuple(views_in(traits.written(args, kwargs))) if traits.may_write else ()
        for view in written:
            if view.buffer.is_borrowed:
                cause = "It writes to a NumPy array's memory."
                raise Refusal(Kind.EFFECT, cause, "Keep that data in a tensor.")
            self._buffers.writes[view.buffer] += 1
        if traits.only_changes_view or (not written and _are_views_of(results, views)):
            return
        if generator is not None and not self.generators.has_drawn(generator):
            generator = None
        dtype = torch.get_default_dtype()
        self.entries.append(
            Operation(traits.name, args, kwargs, results, written, dtype, generator, self._origin())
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
            traits = traits_of(op)
            if traits.is_collective:
                raise collectives.refusal("Its result's backward pass talks to other processes.")
            leaves = private.pytree.tree_leaves(traits.written(args, kwargs))
            written = [self.view_of(x).buffer for x in leaves if isinstance(x, torch.Tensor)]
        is_old = any(x in (self._protected or ()) or x.is_old for x in written)
        draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if is_old or draws:
            raise Refusal(
                Kind.AUTOGRAD,
                "Its result's backward pass draws random numbers or changes state.",
                "Call backward() inside the function.",
            )
