"""One recorded call, compiled to stand for all that pass its guard."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.function import Function
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.compile.autograd.backward import Backward, CompiledCall, Gradients
from tremula.torch.compile.program import Launch, Program
from tremula.torch.compile.recording import Outcome, Recording
from tremula.torch.effects.conditions import Conditions
from tremula.torch.failures import as_error
from tremula.torch.refusals import Refusal
from tremula.torch.tape.entries import Assumption, Buffer, View, assumes_random_values, whole
from tremula.torch.tape.regions import Owner, Region, Regions
from tremula.torch.tape.replay import FAILED_ASSUMPTION, Replay

# What a call gives in place of a result, when it has done nothing.
OTHER_MEMORY, OTHER_PATH, FAILED = object(), object(), object()
_SPENT = (
    "Trying to backward through the graph a second time: the compiled function that returned this "
    "tensor has called backward() already."
)


class IndexOutOfRange(Error, IndexError):
    """PyTorch raises an IndexError for some operators, and a RuntimeError for others."""


def _holders(grads: list[torch.Tensor]) -> list[tuple[int, ...]]:
    """How many hold each in Python, hold it in C++, and hold its storage."""
    return list(zip(map(sys.getrefcount, grads), *private.use_counts(grads)))


@functools.cache
def _holders_of_an_unshared_grad() -> tuple[int, ...]:
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    objects: list[Any] = [weight.grad]
    return _holders(list(objects))[0]


def _view_maker(view: View, place: int, offset: int) -> Callable[[list[Any]], torch.Tensor]:
    """`offset` counts from the start of the tensor at `place`."""
    shape, strides, dtype = view.shape, view.strides, view.dtype

    def make(objects: list[Any]) -> torch.Tensor:
        base = objects[place].detach()
        if base.dtype.itemsize != dtype.itemsize:  # one of them is complex
            start = (base.storage_offset() * base.dtype.itemsize) // dtype.itemsize + offset
            return torch.empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
        return base.as_strided(shape, strides, base.storage_offset() + offset).view(dtype).detach()

    return make


class Variant:
    def __init__(
        self, function: Function[Program], recording: Recording, conditions: Conditions
    ) -> None:
        """Raises Refusal, if the tape cannot be compiled."""
        outcome, snapshot, tape = recording.outcome, recording.snapshot, recording.recorder.tape
        assert outcome
        self._function, self._result, self._inputs = function, outcome.result, conditions.tensors
        count = len(snapshot.nodes.paths)
        owners = [Owner(held.node, held.view, held.is_input) for held in snapshot.tensors]
        owners += [
            Owner(p, recording.recorder.view_of(x)) for p, x in enumerate(self._inputs, count)
        ]
        self._first_output = count + len(self._inputs)
        regions = Regions(owners)
        replay = Replay(regions)
        replay.bind(tape, [])
        replay.play(tape)
        written = replay.commit()
        self._written = [place for region in written for place, _, _ in region.owners]
        reused = self._reuse_grads(recording, outcome, regions, replay)
        self._reused = [(owner, place) for owner, place, _ in reused.values()]
        self._modified = outcome.modified
        self._changes = [
            (change.make, change.node, key, value)
            for change, key, value in outcome.changes
            if id(change.value) not in reused
        ]
        self._outputs: dict[Buffer, tuple[int, View]] = {}
        new = outcome.templates.tensors
        self._makers = [
            None if id(x.tensor) in reused else self._maker(x.view, regions) for x in new
        ]
        self._differentiable, self.in_result = outcome.differentiable, outcome.in_result
        self._leaves = [
            k for k, x in enumerate(new) if x.tensor.requires_grad and k not in self._differentiable
        ]
        self._marks = [(k, dict(vars(x.tensor))) for k, x in enumerate(new) if vars(x.tensor)]
        self._spent = [k for k in self._leaves if new[k].tensor.grad_fn]
        self._backward = outcome.backward and Backward(
            function, outcome.backward, regions, self._first_output
        )
        if self._backward:
            self._backward.prepare()
            self._saved = [place for place, _, _ in self._backward.owners]
            self._saved += [self._output(view)[0] for view in self._backward.saved]
        outputs = [view for _, view in self._outputs.values()]
        ir = replay.finish([replay.in_memory_order(view) for view in outputs])
        written |= {region for _, _, region in reused.values()}
        self._launch = Launch(function, replay, written, [], outputs, ir, self._first_output)
        self.generators = list(replay.generators)
        self.assumptions = [entry.origin.line for entry in tape if isinstance(entry, Assumption)]
        self.branches_at_random = assumes_random_values(tape)
        self.has_python_effects = bool(self._changes)

    @property
    def programs(self) -> list[Program]:
        return [self._launch.program, *(self._backward.programs if self._backward else ())]

    def _reuse_grads(
        self, recording: Recording, outcome: Outcome, regions: Regions, replay: Replay
    ) -> dict[int, tuple[int, int, Region]]:
        """A new gradient goes where the one that it replaces was, which saves making a tensor.

        Gives the nodes of its owner and of the old one, and the region, by the new one's id.
        """
        new = outcome.templates.tensors
        sole = {
            id(x.tensor): x.view
            for x in new
            if x.uses == 1 and not x.tensor.requires_grad and not vars(x.tensor)
        }
        buffers = [x.view.buffer for x in new]
        olds = {
            held.node: recording.snapshot.tensors.get(held.grad)
            for held in recording.snapshot.tensors
        }
        used, reused = {*replay.inputs, *replay.variables}, {}
        for change, _, _ in outcome.changes:
            view, old = sole.get(id(change.value)), olds.get(change.node)
            if change.key != "grad" or not view or not old or view.is_empty or outcome.backward:
                continue
            region = regions.of(old.view)
            is_alike = (view.shape, view.strides, view.dtype) == (
                old.view.shape,
                old.view.strides,
                old.view.dtype,
            )
            is_own = view.buffer.address is None and buffers.count(view.buffer) == 1
            is_free = region not in used and len(region.owners) == 1 and not old.requires_grad
            if is_alike and view.is_dense and is_own and is_free:
                replay.overwrite(region, view)
                reused[id(change.value)] = change.node, old.node, region
        return reused

    def _output(self, view: View) -> tuple[int, View]:
        """The place and the form of the output that holds its buffer."""
        if view.buffer.is_borrowed:
            raise Refusal("It returns a tensor on NumPy's memory. Return a copy.", "")
        place = self._first_output + len(self._outputs)
        return self._outputs.setdefault(view.buffer, (place, whole(view.buffer, view.dtype)))

    def _maker(self, view: View, regions: Regions) -> Callable[[list[Any]], Any]:
        if view.is_empty:
            return lambda _: torch.empty(view.shape, dtype=view.dtype)
        if view.buffer.address is not None:
            place, base, _ = regions.of(view).owners[0]
            return _view_maker(view, place, (view.address - base.address) // view.dtype.itemsize)
        is_first = view.buffer not in self._outputs
        place, base = self._output(view)
        if is_first and view == base:
            return lambda objects: objects[place]
        return _view_maker(view, place, view.offset)

    def __call__(self, objects: list[Any], in_pytorch: Callable[..., Gradients]) -> Any:
        """`objects` are the guard's. `in_pytorch` serves a backward pass that a program cannot."""
        if self._reused:
            self._unshare_grads(objects)
        objects += self._inputs
        may_repeat = self.generators and (self.assumptions or self._backward)
        states = [(x, x.get_state()) for x in self.generators] if may_repeat else []
        launcher = self._launch.launcher
        runs, changes = launcher.finished_runs, iter(self._changes)
        try:
            if not self._launch(objects):
                return OTHER_MEMORY
            return self._finish(objects, states, in_pytorch, changes)
        except (_engine.UserError, Error) as error:
            if "out of range" in str(error):
                explained = as_error(error)
                raise IndexOutOfRange(explained.message, explained.location) from None
            for generator, state in states:
                generator.set_state(state)
            return OTHER_PATH if str(error).startswith(FAILED_ASSUMPTION) else FAILED
        except KeyboardInterrupt:
            if launcher.finished_runs > runs:  # Python's objects must hold the whole step too
                self._finish(objects, states, in_pytorch, changes)
            raise

    def _unshare_grads(self, objects: list[Any]) -> None:
        """A gradient that the user has kept must stay as it is."""
        holders, unshared = (
            _holders([objects[p] for _, p in self._reused]),
            _holders_of_an_unshared_grad(),
        )
        if holders.count(unshared) < len(holders):
            for (owner, place), count in zip(self._reused, holders):
                if count != unshared:
                    objects[owner].grad = objects[place] = objects[place].clone()

    def _finish(
        self,
        objects: list[Any],
        states: Any,
        in_pytorch: Callable[..., Gradients],
        changes: Iterator[Any],
    ) -> Any:
        self._function.latest = self._launch.program
        if self._modified:
            private.increment_versions([objects[place] for place in self._modified])
        tensors: list[Any] = [make and make(objects) for make in self._makers]
        if self._backward:
            self._join_to_autograd(objects, tensors, states, in_pytorch)
        for place in self._leaves:
            tensors[place].requires_grad_()
        for place in self._spent:
            tensors[place] = private.failing_in_backward(tensors[place], _SPENT)
        for place, marks in self._marks:
            vars(tensors[place]).update(marks)
        made: dict[int, Any] = {}
        for make, node, key, value in changes:
            make(objects[node], key(objects, tensors, made), value(objects, tensors, made))
        return self._result(objects, tensors, made)

    def _join_to_autograd(
        self,
        objects: list[Any],
        tensors: list[Any],
        states: Any,
        in_pytorch: Callable[..., Gradients],
    ) -> None:
        assert self._backward
        results = [tensors[place].detach() for place in self._differentiable]
        sources = [objects[place] for place in self._backward.sources]
        written = [objects[place] for place in self._written]
        again = functools.partial(
            in_pytorch, self, [x.detach() for x in results], sources, written, states
        )
        saved = [objects[place] for place in self._saved]
        with torch.enable_grad():
            joined = CompiledCall.apply(self._backward, results, saved, again, *sources)
        for place, tensor in zip(self._differentiable, joined):
            tensors[place] = tensor
