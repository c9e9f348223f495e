"""One recorded call, compiled to stand for all that pass its guard."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tremula.core.function import Function
from tremula.torch import private
from tremula.torch.compile.autograd.backward import Backward, CompiledCall, Gradients
from tremula.torch.compile.grad_reuse import reusable_grads, unshare_grads
from tremula.torch.compile.outcome import Change, Outcome
from tremula.torch.compile.outputs import Outputs
from tremula.torch.compile.program import Launch, Program
from tremula.torch.tape.entries import Assumption
from tremula.torch.tape.replay import Replay

# What a call gives in place of a result, when it has done nothing.
OTHER_MEMORY, FAILED = object(), object()
_SPENT = (
    "Trying to backward through the graph a second time: the compiled function that returned this "
    "tensor has called backward() already."
)


class Variant:
    def __init__(self, function: Function[Program], outcome: Outcome) -> None:
        """Raises Refusal, if the tape cannot be compiled."""
        tape, new = outcome.tape, outcome.tensors
        self._function, self._result = function, outcome.result
        self._inputs, self._modified = outcome.inputs, outcome.modified
        replay = Replay(tape, outcome.generators)
        replay.bind()
        replay.play(tape.entries)
        written = replay.commit()
        self._written = [place for region in written for place, _, _ in region.owners]

        reused = reusable_grads(outcome, replay)
        for grad in reused:
            written.add(region := tape.region_of(grad.old_view))
            replay.overwrite(region, new[grad.tensor].view)
        self._reused = [(outcome.changes[x.change].node, x.old_node) for x in reused]
        needless_changes, needless_tensors = {x.change for x in reused}, {x.tensor for x in reused}
        self._changes = [x for k, x in enumerate(outcome.changes) if k not in needless_changes]

        outputs = Outputs(tape, outcome.first_output)
        self._makers = [
            None if k in needless_tensors else outputs.maker(x.view) for k, x in enumerate(new)
        ]
        self._attributes = [(k, x.attributes) for k, x in enumerate(new) if x.attributes]
        self._differentiable = outcome.backward.differentiable if outcome.backward else []
        self.in_result = outcome.backward.in_result if outcome.backward else []
        self._leaves = [
            k for k, x in enumerate(new) if x.requires_grad and k not in self._differentiable
        ]
        self._spent = [k for k in self._leaves if new[k].has_history]
        self._backward = outcome.backward and Backward(
            function, outcome.backward, outcome.first_output
        )
        if self._backward:
            self._backward.prepare()
            self._saved = [place for place, _, _ in self._backward.owners]
            self._saved += [outputs.add(view)[0] for view in self._backward.saved]

        ir = replay.finish([replay.in_memory_order(view) for view in outputs.views])
        self._launch = Launch(
            function, replay, written, [], outputs.views, ir, outcome.first_output
        )
        self.generators = list(replay.generators)
        self.assumptions = [x.origin.line for x in tape.entries if isinstance(x, Assumption)]
        self.has_python_effects = bool(self._changes)

    @property
    def programs(self) -> list[Program]:
        return [self._launch.program, *(self._backward.programs if self._backward else ())]

    def __call__(self, objects: list[Any], in_pytorch: Callable[..., Gradients]) -> Any:
        """`objects` are the guard's. `in_pytorch` serves a backward pass that a program cannot."""
        if self._reused:
            unshare_grads(objects, self._reused)
        objects += self._inputs
        states = [(x, x.get_state()) for x in self.generators]
        launcher = self._launch.launcher
        runs, changes = launcher.finished_runs, iter(self._changes)
        try:
            try:
                if not self._launch(objects):
                    return OTHER_MEMORY
            except Exception:  # a check or a fallback has failed, before anything was written
                for generator, state in states:
                    generator.set_state(state)
                return FAILED
            return self._finish(objects, states, in_pytorch, changes)
        except KeyboardInterrupt:
            if launcher.finished_runs > runs:  # Python's objects must hold the whole step too
                self._finish(objects, states, in_pytorch, changes)
            raise

    def _finish(
        self,
        objects: list[Any],
        states: Any,
        in_pytorch: Callable[..., Gradients],
        changes: Iterator[Change],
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
        for place, attributes in self._attributes:
            vars(tensors[place]).update(attributes)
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
