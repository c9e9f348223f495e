"""What a recorded call's program is to give, and how the call's new tensors are made from that."""

import functools
from collections.abc import Sequence

import torch

from tremula.core.progress import CompileProgress
from tremula.torch.compile.autograd.graph import Stretch
from tremula.torch.compile.autograd.saving import Saving
from tremula.torch.compile.grad_reuse import reusable_grads
from tremula.torch.compile.outcome import Outcome
from tremula.torch.compile.outputs import Outputs
from tremula.torch.compile.spare_grads import LEAST_BYTES
from tremula.torch.tape import cache
from tremula.torch.tape.digest import Digest
from tremula.torch.tape.entries import Tape, View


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


class Forward:
    def __init__(self, outcome: Outcome) -> None:
        """Raises Refusal, if a result cannot be made."""
        self.outcome, self.digest = outcome, Digest(outcome.tape)
        self.reused = reusable_grads(outcome, self.digest.used_regions)
        self.outputs = Outputs(outcome.tape, range(outcome.node_count, outcome.first_output))
        self.joined = dict(outcome.backward.results) if outcome.backward else {}
        made_elsewhere = {x.tensor for x in self.reused} | self.joined.keys()
        self.makers = [
            (k, self.outputs.maker(x.view))
            for k, x in enumerate(outcome.tensors)
            if k not in made_elsewhere
        ]
        grads = {outcome.tensors[k].view.buffer for k in outcome.grads}
        self.large_grads = [  # their places among the outputs
            place
            for place, view in enumerate(self.outputs.views)
            if view.buffer in grads and view.buffer.nbytes >= LEAST_BYTES
        ]
        steps = outcome.backward.steps if outcome.backward else ()
        self.savings = [Saving(x, self.outputs) for x in steps if isinstance(x, Stretch)]

    @functools.cached_property
    def lowered(self) -> cache.Lowered:
        """Raises Refusal, if the tape cannot be compiled."""
        new = self.outcome.tensors
        overwrites = tuple((x.old_view, new[x.tensor].view) for x in self.reused)
        request = overwrites, tuple(self.outputs.views)
        return cache.lowered(self.digest, self.outcome.generators, _replay, request)
