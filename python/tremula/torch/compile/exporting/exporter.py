"""Records one call, and writes its program and its variables to a file."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tremula.core import archive, locks
from tremula.core.store import Role
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch import private, structures
from tremula.torch.compile.exporting import lookahead, optimizers
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.carried import CarriedState
from tremula.torch.compile.function import CompiledFunction
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.dtypes import as_real
from tremula.torch.effects.arithmetic import DTYPES
from tremula.torch.effects.numbers import is_number, number_of
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.frames import can_see_frames
from tremula.torch.reads.sources import Argument, Attribute, Source, Variable
from tremula.torch.state import call
from tremula.torch.tape.entries import Mark, Operation, Owner, Region, Rewind, Tape, View
from tremula.torch.tape.regions import Regions
from tremula.torch.tape.replay import Replay

_SEED, _CALLS = "random/seed", "random/calls"


def _writes_to_argument() -> Refusal:
    way_out = "Return the new value instead. If it is state, bind it with functools.partial."
    return Refusal(Kind.EFFECT, "It writes to an argument.", way_out, "")


def _from_memory_order(value: Value, view: View) -> Value:
    order = view.as_real.memory_order
    return value.permute([order.index(a) for a in range(len(order))])


class _ExportReplay(Replay):
    """Its variables are the store's, with their axes in the user's order. It draws from a seed."""

    def __init__(self, tape: Tape, inputs: list[View], names: dict[int, str]) -> None:
        super().__init__(tape)
        self._names = names  # by the owner's place
        self._inputs = {
            tape.region_of(x): self.graph.input(x.as_real.dtype, x.as_real.shape) for x in inputs
        }
        self._numbers: dict[Region, int] = {}
        self._draws: dict[int, int] = {}
        self._draws_at: dict[Mark, int] = {}
        calls = self.graph.declare(_CALLS, torch.int64, (), Role.random)
        seed = self.graph.declare(_SEED, torch.int64, (), Role.random)
        count = Value(self.graph, self.graph.engine.read(calls))
        self._key = Value(self.graph, self.graph.engine.read(seed)).derive_key(count)
        self.graph.engine.write(calls, (count + 1).node)

    def name_of(self, region: Region) -> str:
        owner = region.whole_owner
        return (
            self._names[owner.place] if owner else f"{self._names[region.owners[0].place]}/memory"
        )

    def source_of(self, region: Region, is_written: bool) -> Value:
        if region in self._inputs:
            if is_written:
                raise _writes_to_argument()
            return self._inputs[region]
        view = (owner := region.whole_owner) and owner.view.as_real
        shape = view.shape if view else region.shape
        self.variables.append(region)
        self._numbers[region] = self.graph.declare(self.name_of(region), region.dtype, shape)
        value = Value(self.graph, self.graph.engine.read(self._numbers[region]))
        return value.permute(view.memory_order) if view else value

    def _write(self, region: Region, value: Value) -> None:
        owner = region.whole_owner
        value = _from_memory_order(value, owner.view) if owner else value
        self.graph.engine.write(self._numbers[region], value.node)

    def _draw(self, entry: Operation) -> None:
        assert entry.generator is not None
        self._draws[entry.generator] = draws = self._draws.get(entry.generator, 0) + 1
        key = self._key
        for stream in list(self._draws).index(entry.generator), draws:
            key = key.derive_key(self.graph.full((), stream, torch.int64))
        self.graph.use_key(key)
        self._operate(entry)

    def _save_or_rewind(self, entry: Mark | Rewind) -> None:
        if isinstance(entry, Rewind):
            self._draws[entry.mark.generator] = self._draws_at[entry.mark]
        else:
            self._draws_at[entry] = self._draws.get(entry.generator, 0)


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


class _Exporter:
    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self._inputs = function, arguments.inputs
        self._arguments = arguments.args, arguments.kwargs
        self._outputs: list[tuple[str, torch.Tensor]] = []
        self._recording = Recording()
        self._recording.numbers.computes_in_program = True
        self._recording.on_result = self._on_result
        self._carried = CarriedState(self._recording)

    def _on_result(self, result: Any) -> None:
        for path, x in structures.named_leaves(result, "", _is_result):
            self._outputs.append((call.output_name(path), self._as_tensor(x)))
        if not self._recording.obstacles.first:
            self._carried.note_numbers()

    def _as_tensor(self, result: Any) -> torch.Tensor:
        if is_number(result):
            return self._recording.numbers.as_tensor(number_of(result))
        if type(result) in DTYPES:
            return torch.tensor(result, dtype=DTYPES[type(result)], device="cpu")
        return result

    def call(self) -> Any:
        (args, kwargs), check = self._arguments, functools.partial(sum_up, self._recording)
        result = self._recording.call(self._function, args, kwargs, check)
        if self._recording.obstacles.first:
            raise Refusal(*self._recording.obstacles.first)
        return result

    def write(self, path: Path) -> None:
        recording, objects = self._recording, self._carried.objects_afterwards(self._arguments)
        snapshot, view_of = recording.snapshot, recording.recorder.view_of
        tensors = {held.node: objects[held.node] for held in snapshot.tensors}
        owners = [Owner(held.node, held.view) for held in snapshot.tensors]
        for number in recording.numbers.sources:
            assert number.node is not None and number.tensor is not None
            tensors[number.node] = torch.tensor(objects[number.node], dtype=number.tensor.dtype)
            owners.append(Owner(number.node, view_of(number.tensor)))
        regions = Regions(owners, recording.buffers)
        tape, resolve = regions.tape(recording.recorder.entries), regions.resolve
        names = _names(objects, snapshot.nodes.sources, self._function)
        names_by_place = dict(zip(tensors, call.distinct(names[place] for place in tensors)))
        inputs = [resolve(view_of(x)) for _, x in self._inputs]
        outputs = [resolve(view_of(x)) for _, x in self._outputs]
        replaced = self._carried.replacements(objects, tape, regions, outputs)
        given = {view.buffer for view in inputs}
        if any(x.old.buffer in given for x in replaced):
            raise _writes_to_argument()

        replay = _ExportReplay(tape, inputs, names_by_place)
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
        lookahead.refuse_branches_on_counters(tape, given, replaced, memory_of)
        program = replay.finish(results)
        with archive.writing(path) as writer:
            input_names = [name for name, _ in self._inputs]
            call.write_call(writer, program, input_names, [name for name, _ in self._outputs])
            call.write_tensors(writer, _state(replay, tensors))


def _state(replay: _ExportReplay, tensors: dict[int, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    twin = torch.Generator().set_state(torch.default_generator.get_state())
    yield _SEED, torch.empty((), dtype=torch.int64).random_(generator=twin)
    yield _CALLS, torch.zeros((), dtype=torch.int64)
    for region in replay.variables:
        owner = region.whole_owner
        tensor = as_real(tensors[owner.place].detach()) if owner else _memory_of(region, tensors)
        yield replay.name_of(region), tensor.clone(memory_format=torch.contiguous_format)


def export(function: Any, path: Path, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(function, CompiledFunction):
        function = vars(function)["__wrapped__"]
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"tremula.export takes a function, a method or a module, not {function!r}.")
    if private.is_intercepted():
        raise Error("tremula.export cannot run under a mode or a transform of PyTorch's.")
    if not can_see_frames():
        raise Error("tremula.export cannot run at a debugger's prompt, or under this profiler.")
    arguments = Arguments(function, args, kwargs)
    exporter = _Exporter(function, arguments)
    try:
        with locks.compiling, optimizers.without_branches():
            result = exporter.call()
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                exporter.write(path)
    except Refusal as refusal:
        raise Error(
            f"The call has run, but cannot be exported. {refusal.message}", refusal.location or None
        ) from None
    finally:
        arguments.write_back()
    return result
