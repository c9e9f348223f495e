"""Decides which captures share padded programs.

Python may use a size in any way, so each set of sizes is captured. It shares a program only if its
graph is the very one that a template gives for those sizes.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tremula._engine as _engine
from poptorch._step.program import CompiledProgram
from poptorch._step.sizes.family import Family, Member
from poptorch._step.sizes.padding import Padding
from poptorch._step.variants import Variant
from tremula.core.sizes.fitting import Misfit
from tremula.core.sizes.instances import PaddedTemplate
from tremula.core.sizes.varying import first_difference
from tremula.inspection import VaryingSize, merged
from tremula.log import logger
from tremula.torch.state.export import MicroBatch

Compiler = Callable[[PaddedTemplate], CompiledProgram]

# A padded program takes as long to compile as an exact one, and longer to run. So a few sets of
# sizes, such as those of a full batch and of the last one, are best left as they are.
_FEWEST_SAMPLES = 4
_MOST_SAMPLES, _MOST_FAMILIES, _MOST_EXACT, _MOST_SHARED = 16, 16, 64, 1024
_FREE_FITS, _MISSES_FOR_A_FIT = 4, 8


class _Sample(NamedTuple):
    outline: Hashable
    shapes: tuple[tuple[int, ...], ...]  # of its inputs
    micro_batch: MicroBatch


def _outline(variant: Variant) -> Hashable:
    """All that a program takes from a capture, but for the nodes and the sizes."""
    graph, script = variant.micro_batch, variant.script
    return (
        tuple((x.dtype, len(x.shape)) for x in graph.program.inputs),
        tuple((x.name, x.role, x.type.dtype, *x.type.shape) for x in graph.program.variables),
        tuple(x is None for x in graph.constant_outputs),
        script and tuple(x.is_logged for x in script.kept),
        (*graph.written_inputs, *graph.written_variables),
        tuple(graph.trained),
        (*graph.anchored, *graph.watched),
        graph.stages,
        tuple(x.name for x in graph.host_ops),
    )


class Sharing:
    def __init__(self, forget: Callable[[Any], None]) -> None:
        """`forget` drops the captures of a signature."""
        self._forget = forget
        self.signatures: dict[Any, int] = {}  # of the members, each with its last use
        self._exact = collections.deque[Any](maxlen=_MOST_EXACT)  # signatures that do not share
        self._samples: list[_Sample] = []
        self._families = collections.deque[Family](maxlen=_MOST_FAMILIES)
        self._misses = self._fits = self._uses = 0

    def program_over(
        self, padded: CompiledProgram, signature: Any, variant: Variant, graph: PaddedTemplate
    ) -> CompiledProgram:
        """A member's, given the compilation of `graph`."""
        member = variant.member
        assert member
        self.signatures[signature] = self._uses = self._uses + 1
        program: CompiledProgram | None = member.program
        if not program or program.status is not padded.status:
            padding = Padding(member, graph, padded.settings.micro_batches)
            program = member.program = padded.shared_with(variant, padding)
        return program

    def program_for(
        self, signature: Any, variant: Variant, micro_batches: int, compile: Compiler
    ) -> CompiledProgram | None:
        """None if the capture is to get its own."""
        member = variant.member
        if not member and signature not in self._exact and (member := self._member_for(variant)):
            member.look_for_bounds(micro_batches)
        if member and (bounds := member.due_bounds):
            member.due_bounds = None
            _add_rung(member.family, bounds, compile)
        if not member or not (graph := member.rung()):
            if signature not in self._exact:
                self._exact.append(signature)
            return None
        padded = compile(graph)
        variant.join(member)
        if len(self.signatures) >= _MOST_SHARED and signature not in self.signatures:
            uses = dict(self.signatures)  # which other threads may write to
            oldest = min(uses, key=uses.__getitem__)
            del self.signatures[oldest]
            self._forget(oldest)
        return self.program_over(padded, signature, variant, graph)

    def leave(self, signature: Any) -> None:
        """If it shares a program, it is captured again, and then gets its own."""
        if self.signatures.pop(signature, None):
            self._exact.append(signature)
            self._forget(signature)

    def _member_for(self, variant: Variant) -> Member | None:
        outline, program = _outline(variant), variant.micro_batch.program
        for family in self._families:
            if family.outline == outline and (instance := family.template.instance(program)):
                return Member(family, instance)
        shapes = tuple(tuple(x.shape) for x in program.inputs)
        new_family = self._family_with(_Sample(outline, shapes, variant.micro_batch))
        if not new_family or not (instance := new_family.template.instance(program)):
            return None
        self._families.append(new_family)
        return Member(new_family, instance)

    def _family_with(self, new: _Sample) -> Family | None:
        others = [x for x in self._samples if (x.outline, x.shapes) != (new.outline, new.shapes)]
        self._samples = [*others[1 - _MOST_SAMPLES :], new]
        self._misses += 1
        samples = [x for x in self._samples if x.outline == new.outline]
        may_fit = self._fits < _FREE_FITS + self._misses // _MISSES_FOR_A_FIT
        if len(samples) < _FEWEST_SAMPLES or not may_fit:
            return None
        program = new.micro_batch.program
        alike = [x for x in samples if first_difference(program, x.micro_batch.program) is None]
        if len(alike) < _FEWEST_SAMPLES:
            return None
        self._fits += 1
        try:
            return Family(new.outline, [x.micro_batch for x in alike])
        except Misfit as error:
            logger.info("This size gets a program of its own. %s", error)
            # The smallest sizes are the likeliest to be special.
            smallest = min(alike, key=lambda x: sum(map(sum, x.shapes)))
            self._samples = [x for x in self._samples if x is not smallest]
            return None

    def varying_sizes(self, parameters: Sequence[str]) -> list[VaryingSize]:
        families = [x for x in list(self._families) if x.ladder.rungs]
        return merged(size for family in families for size in family.varying_sizes(parameters))


def _add_rung(family: Family, bounds: Sequence[int], compile: Compiler) -> None:
    """Bounds may pass a limit of the engine or of the memory that the sizes themselves keep."""
    if any(rung.bounds == bounds for rung in family.ladder.rungs):  # another member came first
        return
    try:
        graph = PaddedTemplate(family.template, bounds)
        compile(graph)
    except (Misfit, MemoryError, _engine.UserError, _engine.InternalError) as error:
        logger.info("No program can be padded to %s. %s", list(bounds), error)
        family.is_closed = True
    else:
        family.ladder.add(bounds, graph)
