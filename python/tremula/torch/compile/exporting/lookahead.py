"""Finds a branch on a counter, at which a later call of an export would stop.

What depends on no input and no random number is known in advance. So the few small operations that
lead to such a branch run ahead in PyTorch, on copies of the variables.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from tremula.torch import private
from tremula.torch.compile.autograd.rebuilt import Memory
from tremula.torch.compile.exporting.carried import Replacement
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import (
    Assumption,
    Buffer,
    Entry,
    Operation,
    Region,
    Tape,
    made_by,
    map_views,
    whole,
)

_MOST_CALLS, _MOST_OPERATIONS = 10_000, 50_000  # which take about a second
_MOST_BYTES = 4096  # of a tensor that runs ahead
_MOST_OF_A_LINE = 8  # an optimizer has the same branches for each of its parameters


class _Flow(NamedTuple):
    reads: set[Buffer]
    writes: set[Buffer]


def _flow_of(entry: Entry) -> _Flow:
    reads, writes = (
        {view.buffer for view in views if not view.is_empty}
        for views in (entry.operands, made_by(entry))
    )
    return _Flow(reads, writes)


def _reached(start: Iterable[Buffer], flows: Iterable[_Flow]) -> set[Buffer]:
    """Those that values flow to, in this call or in a later one."""
    readers = collections.defaultdict(list)
    for flow in flows:
        for buffer in flow.reads:
            readers[buffer].append(flow.writes)
    reached = set(start)
    pending = list(reached)
    while pending:
        for writes in readers[pending.pop()]:
            pending += writes - reached
            reached |= writes
    return reached


def _counting_part(
    tape: Tape, inputs: set[Buffer], replacements: list[Replacement]
) -> tuple[list[Entry], set[Buffer]]:
    """The branches on counters with the operations that lead to them, and all their buffers."""
    flows = list(map(_flow_of, tape.entries))
    unknown = set(inputs)
    for entry, flow in zip(tape.entries, flows):
        is_repeatable = isinstance(entry, Operation) and entry.generator is None
        unknown |= {x for x in flow.writes if not is_repeatable or x.nbytes > _MOST_BYTES}
    unknown |= {region.buffer for region in tape.regions if region.buffer.nbytes > _MOST_BYTES}
    flows += [_Flow({x.new.buffer}, {x.old.buffer}) for x in replacements]
    changing = _reached((x for flow in flows for x in flow.writes if x.is_old), flows)
    counters = changing - _reached(unknown, flows)

    by_line = collections.defaultdict(list)
    for entry in tape.entries:
        if isinstance(entry, Assumption) and entry.view.buffer in counters:
            by_line[entry.origin.line].append(entry)
    branches = {x for group in by_line.values() for x in group[:_MOST_OF_A_LINE]}
    backwards = (_Flow(flow.writes, flow.reads | flow.writes) for flow in flows)
    needed = _reached((x.view.buffer for x in branches), backwards)
    entries = [
        entry
        for entry, flow in zip(tape.entries, flows)
        if flow.writes & needed or (isinstance(entry, Assumption) and entry in branches)
    ]
    return entries, needed


def _first_failure(entries: Sequence[Entry], memory: Memory) -> Assumption | None:
    for entry in entries:
        if isinstance(entry, Assumption):
            if not torch.equal(memory.tensor(entry.view), entry.values.tensor()):
                return entry
        elif isinstance(entry, Operation):
            args, kwargs = map_views(memory.tensor, (entry.args, entry.kwargs))
            results = private.pytree.tree_leaves(entry.op(*args, **dict(kwargs)))
            for view, result in zip(entry.results, results):
                if view and view not in entry.written:
                    memory.tensor(view).copy_(result)
    return None


def refuse_branches_on_counters(
    tape: Tape,
    inputs: set[Buffer],
    replacements: list[Replacement],
    memory_of: Callable[[Region], torch.Tensor],
) -> None:
    """`memory_of` gives a variable's elements after the recorded call."""
    if not any(isinstance(entry, Assumption) for entry in tape.entries):
        return
    entries, needed = _counting_part(tape, inputs, replacements)
    if not entries:
        return
    regions = [region for region in tape.regions if region.buffer in needed]
    state = [(whole(x.buffer, x.dtype), memory_of(x).clone()) for x in regions]
    carried = [x for x in replacements if x.old.buffer in needed]
    for call in range(1, min(_MOST_CALLS, _MOST_OPERATIONS // len(entries)) + 1):
        memory, before = Memory(state), [x.clone() for _, x in state]
        if failed := _first_failure(entries, memory):
            cause = (
                "Python branches on a count that the function keeps, and would take another path "
                f"in call {call} of the export."
            )
            way_out = "Use torch.where, or export when the count is past that point."
            raise Refusal(Kind.DATA, cause, way_out, failed.origin.line)
        for old, value in [(x.old, memory.tensor(x.new).clone()) for x in carried]:
            memory.tensor(old).copy_(value)
        if all(torch.equal(old, new) for old, (_, new) in zip(before, state)):
            return
