"""Sums a recorded call up in its frozen outcome."""

import functools
import types
from typing import Any

from tremula.torch import private
from tremula.torch.compile.outcome import Change, NewTensor, Outcome, ReplacedGrad
from tremula.torch.compile.prediction import Effect, Prediction
from tremula.torch.compile.recording import Recording
from tremula.torch.effects.changes import Write, find_writes
from tremula.torch.effects.templates import MadeTensor, Templates
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.tape.entries import Owner
from tremula.torch.tape.regions import Regions


def _drop(*_: Any) -> None:
    """A report is made by its template."""


def sum_up(recording: Recording, result: Any) -> Outcome:
    """Raises Refusal, if a program could not repeat the call."""
    snapshot, recorder = recording.snapshot, recording.recorder
    recording.gradients.added_hooks = recording.tracker.added_hooks
    snapshot.watched.close()
    templates = Templates(recording.tracker, recording.buffers)
    writes = find_writes(snapshot, recording.buffers)
    made_result = templates.of(result)
    changes = [
        Change(x.place.put, x.node, templates.of(x.key), templates.of(x.value)) for x in writes
    ]
    prediction = _prediction(recording, result, writes, changes)
    edges = recording.stand_ins.edges
    changes += [Change(_drop, 0, templates.of(None), templates.of(x)) for x in edges.reports.steps]

    @functools.cache
    def regions() -> Regions:
        """The guard must be complete by then, since the inputs' places follow its nodes."""
        for held in snapshot.tensors if recorder.uses_offsets else ():
            snapshot.tensors.read_method(held, "storage_offset")
        recording.tracker.finish()
        owners = [Owner(held.node, held.view, held.is_input) for held in snapshot.tensors]
        inputs = (
            recorder.view_of(recording.numbers.as_tensor(x)) for x in recording.numbers.inputs
        )
        owners += [Owner(*pair) for pair in enumerate(inputs, len(snapshot.nodes.sources))]
        return Regions(owners, recording.buffers, is_sample=recorder.shapings is not None)

    new = [x.tensor for x in templates.tensors]
    trial = functools.partial(recording.watching, is_trial=True)
    backward = recording.gradients.backward_of(new, result, trial, regions)
    tensors, grads = (
        snapshot.tensors,
        {id(x.value) for x in writes if type(x.key) is str and x.key == "grad"},
    )
    outcome = Outcome(
        tape=regions().tape(recorder.entries),
        generators=tuple(recorder.generators.all),
        node_count=len(snapshot.nodes.sources),
        inputs=tuple(map(recording.numbers.as_tensor, recording.numbers.inputs)),
        tensors=tuple(_new_tensor(x, regions()) for x in templates.tensors),
        changes=tuple(changes),
        grads=tuple(k for k, x in enumerate(new) if id(x) in grads),
        replaced_grads=_replaced_grads(snapshot, writes, templates, regions()),
        modified=tuple(x.node for x in tensors if private.version(x.tensor) != x.version),
        result=made_result,
        backward=backward,
        leaves=tuple(x.node for x in tensors if tensors.follows_autograd and x.grad_fn is None),
        samplers=tuple(edges.samplers.nodes),
        prediction=prediction,
        shapings=tuple(recorder.shapings or ()),
    )
    templates.tensors.clear()  # a reference cycle would keep them and their graphs alive
    return outcome


def _new_tensor(made: MadeTensor, regions: Regions) -> NewTensor:
    tensor, has_history = made.tensor, made.tensor.grad_fn is not None
    view = regions.resolve(made.view)
    return NewTensor(view, made.uses, tensor.requires_grad, has_history, dict(vars(tensor)))


def _replaced_grads(
    snapshot: Snapshot, writes: list[Write], templates: Templates, regions: Regions
) -> tuple[ReplacedGrad, ...]:
    olds = {held.node: snapshot.tensors.get(held.grad) for held in snapshot.tensors}
    places = {id(x.tensor): k for k, x in enumerate(templates.tensors)}
    replaced = []
    for number, write in enumerate(writes):
        old, place = olds.get(write.node), places.get(id(write.value))
        if old and place is not None and write.key == "grad" and not old.requires_grad:
            replaced.append(ReplacedGrad(number, place, old.node, regions.resolve(old.view)))
    return tuple(replaced)


def _prediction(
    recording: Recording, result: Any, writes: list[Write], changes: list[Change]
) -> Prediction:
    snapshot, trace = recording.snapshot, recording.trace
    effects = []
    for write, change in zip(writes, changes):
        key = write.key
        is_known = type(key) in (str, int, type(None)) or snapshot.nodes.node_of(key) is not None
        effects.append(
            Effect(
                write.place, write.node, change.key if is_known else None, trace.token(write.value)
            )
        )
    holders = [x.node for x in snapshot.namespaces.values() if not x.is_global]
    holders += [x.node for x in snapshot.lists]
    holders += [x.node for x in snapshot.watched.watches.values()]
    holders += [x.node for x in snapshot.slots.values() if type(x.owner) is types.CellType]
    written = {write.node for write in writes}
    path = [x for x in recording.numbers.pinned if x.is_computed]
    return Prediction(
        calls=tuple(trace.calls),
        result=trace.token(result),
        effects=tuple(effects),
        holders=tuple(node for node in holders if node not in written),
        path=tuple((recording.formulas.slot_of(x), x.value) for x in path),
        formulas=recording.formulas.formulas,
    )
