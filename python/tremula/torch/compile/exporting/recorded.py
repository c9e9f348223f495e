"""Records one call, and lowers it to a program with named inputs, outputs and variables."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import tremula._engine as _engine
from tremula.torch import private, structures
from tremula.torch.compile.exporting import lookahead
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.carried import CarriedState
from tremula.torch.compile.exporting.replay import CALLS, SEED, ExportReplay, writes_to_argument
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.dtypes import as_real
from tremula.torch.effects.arithmetic import DTYPES
from tremula.torch.effects.numbers import is_number, number_of
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.sources import Argument, Attribute, Source, Variable
from tremula.torch.state import call
from tremula.torch.tape.entries import Owner, Region, Tape
from tremula.torch.tape.regions import Regions

_FILL_IT = "Leave it out, or use inputs and sizes for which it has elements."


class EmptyResult(Refusal):
    """A program is made only from calls whose outputs have elements."""


def _dotted(source: Source) -> str:
    """Without what only Python's own objects need."""
    if isinstance(source, Argument):
        return f"arguments.{source.key}"
    if isinstance(source, Variable):
        return source.name
    name = source.name if isinstance(source, Attribute) else str(source.key)
    if name == "__self__" and isinstance(source.base, Variable):
        return ""
    if name in private.MODULE_REGISTRIES:
        return _dotted(source.base)
    return f"{_dotted(source.base)}.{name}".lstrip(".")


def _names(objects: list[Any], sources: list[Source], root: Any) -> list[str]:
    """For each node. A module's tensors are named as in its `state_dict`, and their optimizer's
    state after them, whichever way the call came to them."""
    known: dict[int, str] = {}
    for x, source in zip(objects, sources):
        if issubclass(type(x), torch.nn.Module):
            prefix = "" if x is root else _dotted(source)
            for name, tensor in (*x.named_parameters(prefix), *x.named_buffers(prefix)):
                known.setdefault(id(tensor), name)
    for x, source in zip(objects, sources):
        for weight, state in x.state.items() if issubclass(type(x), torch.optim.Optimizer) else ():
            for key, value in state.items() if id(weight) in known else ():
                if torch.is_tensor(value):
                    known.setdefault(id(value), f"{_dotted(source)}.{known[id(weight)]}.{key}")
    return [known.get(id(x)) or _dotted(source) for x, source in zip(objects, sources)]


def _memory_of(region: Region, tensors: dict[int, Any]) -> torch.Tensor:
    place, view, _ = region.owners[0]
    start = tensors[place].data_ptr() - view.start
    memory = (ctypes.c_byte * region.buffer.nbytes).from_address(start)
    return torch.frombuffer(memory, dtype=region.dtype)


def _is_result(x: Any) -> bool:
    is_constant = type(x) in DTYPES and (type(x) is not int or x.bit_length() < 64)
    return is_constant or is_number(x) or torch.is_tensor(x)


def results_in(result: Any) -> list[tuple[str, Any]]:
    """The tensors and numbers that become outputs, with their names."""
    leaves = structures.named_leaves(result, "", _is_result)
    return [(call.output_name(path), x) for path, x in leaves]


@contextlib.contextmanager
def outside_the_call() -> Iterator[None]:
    """For our own work, which the caller's modes must not change."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


@dataclass(frozen=True)
class LoweredCall:
    program: _engine.Program
    tape: Tape
    inputs: list[str]
    outputs: list[str]
    variables: dict[str, Region]
    objects: list[Any]  # of the guard's nodes, after the call
    tensors: dict[int, Any]  # the same, for the regions' owners

    def state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Copies of the variables, as they are now."""
        twin = torch.Generator().set_state(torch.default_generator.get_state())
        yield SEED, torch.empty((), dtype=torch.int64).random_(generator=twin)
        yield CALLS, torch.zeros((), dtype=torch.int64)
        for name, region in self.variables.items():
            if owner := region.whole_owner:
                tensor = as_real(self.tensors[owner.place].detach())
            else:
                tensor = _memory_of(region, self.tensors)
            yield name, tensor.clone(memory_format=torch.contiguous_format)


class RecordedCall:
    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, is_sample: bool = False
    ) -> None:
        self._function, self._inputs, self._is_sample = function, arguments.inputs, is_sample
        self._arguments = arguments.args, arguments.kwargs
        self._outputs: list[tuple[str, torch.Tensor]] = []
        self.recording = Recording(is_sample=is_sample)
        self.recording.numbers.computes_in_program = True
        self.recording.on_result = self._on_result
        self._carried = CarriedState(self.recording)

    def _on_result(self, result: Any) -> None:
        self._outputs = [(name, self._as_tensor(x)) for name, x in results_in(result)]
        if not self.recording.obstacles.first:
            self._carried.note_numbers()

    def _as_tensor(self, result: Any) -> torch.Tensor:
        if is_number(result):
            return self.recording.numbers.as_tensor(number_of(result))
        if type(result) in DTYPES:
            return torch.tensor(result, dtype=DTYPES[type(result)], device="cpu")
        return result

    def call(self) -> Any:
        (args, kwargs), check = self._arguments, functools.partial(sum_up, self.recording)
        result = self.recording.call(self._function, args, kwargs, check)
        if self.recording.obstacles.first:
            raise Refusal(*self.recording.obstacles.first)
        return result

    @outside_the_call()
    def lower(self) -> LoweredCall:
        """Raises Refusal, if a file could not repeat the call."""
        recording, objects = self.recording, self._carried.objects_afterwards(self._arguments)
        snapshot, view_of = recording.snapshot, recording.recorder.view_of
        tensors = {held.node: objects[held.node] for held in snapshot.tensors}
        owners = [Owner(held.node, held.view) for held in snapshot.tensors]
        for number in recording.numbers.sources:
            assert number.node is not None and number.tensor is not None
            tensors[number.node] = torch.tensor(objects[number.node], dtype=number.tensor.dtype)
            owners.append(Owner(number.node, view_of(number.tensor)))
        regions = Regions(owners, recording.buffers, self._is_sample)
        tape, resolve = regions.tape(recording.recorder.entries), regions.resolve
        names = _names(objects, snapshot.nodes.sources, self._function)
        names_by_place = dict(zip(tensors, call.distinct(names[place] for place in tensors)))
        inputs = [resolve(view_of(x)) for _, x in self._inputs]
        outputs = [resolve(view_of(x)) for _, x in self._outputs]
        for (name, _), view in zip(self._outputs, outputs):
            if view.is_empty:
                raise EmptyResult(Kind.TENSOR, f"Its result '{name}' is empty.", _FILL_IT, "")
        replaced = self._carried.replacements(objects, tape, regions, outputs)
        given = {view.buffer for view in inputs}
        if any(x.old.buffer in given for x in replaced):
            raise writes_to_argument()

        replay = ExportReplay(tape, inputs, names_by_place)
        replay.bind([*outputs, *(view for old, new, _ in replaced for view in (old, new))])
        replay.play(tape.entries)
        results = [replay.value_of(view) for view in outputs]
        for old, value in [(x.old, replay.value_of(x.new)) for x in replaced]:
            replay.define(old, value)
        replay.commit()
        for host in replay.host_functions:
            cause = f"{host.name} runs in PyTorch. Use it outside the function."
            raise Refusal(Kind.EFFECT, cause, "", getattr(host, "line", ""))
        memory_of = functools.partial(_memory_of, tensors=tensors)
        if not self._is_sample:
            lookahead.refuse_branches_on_counters(tape, given, replaced, memory_of)
        return LoweredCall(
            program=replay.finish(results),
            tape=tape,
            inputs=[name for name, _ in self._inputs],
            outputs=[name for name, _ in self._outputs],
            variables={replay.name_of(region): region for region in replay.variables},
            objects=objects,
            tensors=tensors,
        )
