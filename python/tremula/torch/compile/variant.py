"""One recorded call, compiled to stand for all that pass its guard."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.function import Function
from tremula.core.progress import CompileProgress
from tremula.torch import private
from tremula.torch.compile.autograd.graph import SPENT
from tremula.torch.compile.grad_reuse import reusable_grads, unshare_grads
from tremula.torch.compile.outcome import Change, Outcome
from tremula.torch.compile.outputs import Outputs
from tremula.torch.compile.program import Launch, Program, without_collections
from tremula.torch.obstacles import Obstacle
from tremula.torch.tape import cache
from tremula.torch.tape.digest import Digest
from tremula.torch.tape.entries import Tape, View

# What a call gives in place of a result, when it has done nothing.
OTHER_MEMORY, FAILED = object(), object()


def _replay(
    tape: Tape,
    generators: Sequence[torch.Generator],
    overwrites: Sequence[tuple[View, View]],
    outputs: Sequence[View],
) -> cache.Lowered:
    """Each of the `overwrites` is an old gradient, and the new one that takes its memory."""
    from tremula.torch.tape.replay import Replay  # a run from the cache does without it

    replay = Replay(tape, generators)
    replay.bind()
    with CompileProgress(show_bar=True) as progress:
        replay.play(tape.entries, progress)
    written = replay.commit()
    for old, new in overwrites:
        written.add(region := tape.region_of(old))
        replay.overwrite(region, new)
    ir = replay.finish([replay.in_memory_order(view) for view in outputs])
    return cache.Lowered(ir, replay.inputs, replay.variables, written, replay.host_functions)


class Variant:
    @without_collections()
    def __init__(self, function: Function[Program], outcome: Outcome) -> None:
        """Raises Refusal, if the tape cannot be compiled."""
        tape, new = outcome.tape, outcome.tensors
        self._function, self._result = function, outcome.result
        self._inputs, self._modified = outcome.inputs, outcome.modified
        digest = Digest(tape)
        reused = reusable_grads(outcome, digest.used_regions)
        self._reused = [(outcome.changes[x.change].node, x.old_node) for x in reused]
        needless_changes, needless_tensors = {x.change for x in reused}, {x.tensor for x in reused}
        self._changes = [x for k, x in enumerate(outcome.changes) if k not in needless_changes]

        outputs, graph = (
            Outputs(tape, range(outcome.node_count, outcome.first_output)),
            outcome.backward,
        )
        joined = dict(graph.results) if graph else {}
        self._tensor_count = len(new)
        self._makers = [
            (k, outputs.maker(x.view))
            for k, x in enumerate(new)
            if k not in needless_tensors and k not in joined
        ]
        self._attributes = [(k, x.attributes) for k, x in enumerate(new) if x.attributes]
        self._leaves = [k for k, x in enumerate(new) if x.requires_grad and k not in joined]
        failures = dict(graph.failures) if graph else {}
        self._failing = [(k, failures.get(k, SPENT)) for k in self._leaves if new[k].has_history]
        self._join = None
        if graph:
            from tremula.torch.compile.autograd.join import Join  # a whole step does without it

            self._join = Join(function, graph, outputs)

        overwrites = tuple((x.old_view, new[x.tensor].view) for x in reused)
        request = overwrites, tuple(outputs.views)
        lowered = cache.lowered(digest, outcome.generators, _replay, request)
        self._launch = Launch(function, lowered, [], outputs.views, outcome.first_output)
        drawn = {draw.generator for draw in digest.draws}
        self.generators = [x for k, x in enumerate(outcome.generators) if k in drawn]
        self.fallbacks = sum(each.is_fallback for each in lowered.host_functions)
        self.draws = len(digest.draws)

    @property
    def programs(self) -> list[Program]:
        return [self._launch.program, *(self._join.programs if self._join else ())]

    @property
    def obstacle(self) -> Obstacle | None:
        """Why later calls had better run in PyTorch, given the backward passes so far."""
        return self._join.obstacle if self._join else None

    def __call__(self, objects: list[Any], found: _engine.FoundTensors) -> Any:
        """Both are from the guard's match, which has just been made."""
        if self._reused:
            unshare_grads(objects, self._reused)
        objects += self._inputs
        states = [(x, x.get_state()) for x in self.generators] if self.generators else ()
        launcher = self._launch.launcher
        runs, changes = launcher.finished_runs, iter(self._changes)
        try:
            try:
                if not self._launch(objects, found):
                    return OTHER_MEMORY
            except Exception:  # a check or a fallback has failed, before anything was written
                for generator, state in states:
                    generator.set_state(state)
                return FAILED
            return self._finish(objects, changes)
        except KeyboardInterrupt:
            if launcher.finished_runs > runs:  # Python's objects must hold the whole step too
                self._finish(objects, changes)
            raise

    def _finish(self, objects: list[Any], changes: Iterator[Change]) -> Any:
        self._function.latest = self._launch.program
        if self._modified:
            private.increment_versions([objects[place] for place in self._modified])
        tensors: list[Any] = [None] * self._tensor_count
        for place, maker in self._makers:
            tensors[place] = maker(objects)
        for place in self._leaves:
            tensors[place].requires_grad_()
        if self._failing or self._join:
            with torch.enable_grad():
                for place, message in self._failing:
                    tensors[place] = private.failing_in_backward(tensors[place], message)
                if self._join:
                    self._join(objects, tensors)
        for place, attributes in self._attributes:
            vars(tensors[place]).update(attributes)
        made: dict[int, Any] = {}
        for make, node, key, value in changes:
            make(objects[node], key(objects, tensors, made), value(objects, tensors, made))
        return self._result(objects, tensors, made)
