"""The captures of one signature, which differ in the way that Python goes through `forward`."""

import dataclasses
import functools
import hashlib

from poptorch._step.host.journal import Journal
from poptorch._step.host.script import Script, Step
from poptorch._step.sizes.family import Member
from tremula.core.values import Graph
from tremula.torch.state.export import MicroBatch

_MOST_VARIANTS = 64


class Variant:
    def __init__(self, micro_batch: MicroBatch, script: Script | None) -> None:
        self.micro_batch, self.script = micro_batch, script
        self.member: Member | None = None  # if it shares padded programs

    @functools.cached_property
    def digest(self) -> str:
        """Variants with the same one share a program, as if a branch only prints."""
        if self.script is None:
            return ""
        graph = self.micro_batch
        parts = (
            graph.program.text(),
            [x is None for x in graph.constant_outputs],
            graph.written_inputs,
            self.script.kept,
            [(op.name, op.args, op.kwargs) for op in graph.host_ops],
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def join(self, member: Member) -> None:
        """Its graph goes, since there may be very many members."""
        assert self.digest is not None  # which needs the graph
        self.member = member
        self.micro_batch = dataclasses.replace(self.micro_batch, program=Graph().engine.finish([]))


class Variants:
    def __init__(self, first: Variant) -> None:
        self._variants = [first]  # the latest first

    @property
    def latest(self) -> Variant:
        return self._variants[0]

    @property
    def obstacle(self) -> tuple[str, str | None]:
        """Why the latest did not serve, and where."""
        assert self.latest.script
        return self.latest.script.obstacle

    def add(self, variant: Variant) -> None:
        for other in self._variants:
            if other.member and other.digest == variant.digest:
                variant.join(other.member)
                break
        self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]

    def run(self, changes: Journal) -> tuple[Variant, Step] | None:
        """Does Python's share of the next micro-batch, if it goes the way of any of them."""
        for number, variant in enumerate(self._variants):
            assert variant.script
            if step := variant.script.run(changes):
                self._variants.insert(0, self._variants.pop(number))
                return variant, step
        return None
