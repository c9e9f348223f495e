"""`tremula.export`: records one call, and writes it as a program that owns its state."""

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tremula.core import archive, locks
from tremula.core.store import Role
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch import private, structures
from tremula.torch.compile.function import CompiledFunction
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.dtypes import as_real
from tremula.torch.effects.numbers import is_number, number_of
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.frames import can_see_frames
from tremula.torch.reads.sources import Argument, Attribute, Source, Variable
from tremula.torch.state import call
from tremula.torch.tape.entries import Mark, Operation, Owner, Region, Rewind, Tape, View
from tremula.torch.tape.regions import Regions
from tremula.torch.tape.replay import Replay

_SEED, _CALLS = "random/seed", "random/calls"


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
                raise Refusal(
                    Kind.EFFECT, "It writes to an argument. Return the new value instead.", "", ""
                )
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


def _named_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    plain = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
    except (ValueError, TypeError):  # it has no signature, or the call will say what is wrong
        given = {"args": args, **kwargs}
    return [leaf for name, x in given.items() for leaf in structures.named_leaves(x, name)]


def _is_result(x: Any) -> bool:
    return is_number(x) or torch.is_tensor(x)


class _Exporter:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._function = function
        copies: dict[int, torch.Tensor] = {}

        def own_copy(x: torch.Tensor) -> torch.Tensor:
            """So that no input overlaps anything, as none will later."""
            if isinstance(x, torch.nn.Parameter) or not x.numel():
                return x
            copy = x.detach().clone(memory_format=torch.contiguous_format)
            return copies.setdefault(id(copy), copy.requires_grad_(x.requires_grad))

        self._arguments = private.pytree.tree_map_only(torch.Tensor, own_copy, (args, kwargs))
        named = _named_arguments(function, *self._arguments)
        self._inputs = [(name, x) for name, x in named if id(x) in copies]
        self._outputs: list[tuple[str, torch.Tensor]] = []
        self._recording = Recording()
        self._recording.numbers.computes_in_program = True
        self._recording.on_result = self._note_outputs

    def _note_outputs(self, result: Any) -> None:
        for path, x in structures.named_leaves(result, "", _is_result):
            tensor = self._recording.numbers.as_tensor(number_of(x)) if is_number(x) else x
            self._outputs.append((call.output_name(path), tensor))

    def call(self) -> Any:
        (args, kwargs), check = self._arguments, functools.partial(sum_up, self._recording)
        result = self._recording.call(self._function, args, kwargs, check)
        if self._recording.obstacles.first:
            raise Refusal(*self._recording.obstacles.first)
        return result

    def _objects_afterwards(self) -> list[Any]:
        """The next call must find Python's state as this one did."""
        nodes = self._recording.snapshot.nodes
        objects = nodes.guard.match(self._arguments)
        changed = [nodes.guard.failed_source] if objects is None else []
        for number in self._recording.numbers.sources if objects else ():
            assert objects and number.node is not None
            changed += [nodes.sources[number.node]] if objects[number.node] != number.value else []
        if changed or objects is None:
            raise Refusal(
                Kind.EFFECT,
                f"It changes {changed[0]} in Python, which a file cannot. If only the "
                "first call does that, export again. Else keep it in a tensor.",
                "",
                "",
            )
        return objects

    def write(self, path: Path) -> None:
        recording, objects = self._recording, self._objects_afterwards()
        snapshot, view_of = recording.snapshot, recording.recorder.view_of
        tensors = {held.node: objects[held.node] for held in snapshot.tensors}
        owners = [Owner(held.node, held.view) for held in snapshot.tensors]
        for number in recording.numbers.sources:
            assert number.node is not None and number.tensor is not None
            tensors[number.node] = number.tensor
            owners.append(Owner(number.node, view_of(number.tensor)))
        regions = Regions(owners, recording.buffers)
        tape, resolve = regions.tape(recording.recorder.entries), regions.resolve
        names = _names(objects, snapshot.nodes.sources, self._function)
        names_by_place = dict(zip(tensors, call.distinct(names[place] for place in tensors)))
        replay = _ExportReplay(tape, [resolve(view_of(x)) for _, x in self._inputs], names_by_place)

        # A tensor that Python has put in another's place becomes a write to that one.
        used = {v.buffer for e in tape.entries for v in e.operands if v.buffer.is_old}
        replaced = [
            (
                resolve(held.view),
                resolve(view_of(objects[held.node])),
                snapshot.nodes.sources[held.node],
            )
            for held in snapshot.tensors
            if objects[held.node] is not snapshot.tensors.original(held.tensor)
            and not held.view.is_empty
            and (resolve(held.view).buffer in used or not names[held.node].endswith(".grad"))
        ]
        outputs = [resolve(view_of(x)) for _, x in self._outputs]
        replay.bind([*outputs, *(view for old, new, _ in replaced for view in (old, new))])
        replay.play(tape.entries)
        results = [replay.value_of(view) for view in outputs]
        for (old, _, name), value in [(x, replay.value_of(x[1])) for x in replaced]:
            if len(tape.region_of(old).owners) > 1 or not old.is_dense:
                raise Refusal(
                    Kind.EFFECT, f"It replaces {name}, which is a view.", "Make that a copy.", ""
                )
            replay.define(old, value)
        replay.commit()
        for host in replay.host_functions:
            cause = f"{host.name} runs in PyTorch. Use it outside the function."
            raise Refusal(Kind.EFFECT, cause, "", getattr(host, "line", ""))
        program = replay.finish(results)
        with archive.writing(path) as writer:
            inputs, output_names = ([name for name, _ in x] for x in (self._inputs, self._outputs))
            call.write_call(writer, program, inputs, output_names)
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
    exporter = _Exporter(function, args, kwargs)
    try:
        with locks.compiling:
            result = exporter.call()
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                exporter.write(path)
    except Refusal as refusal:
        raise Error(
            f"The call has run, but cannot be exported. {refusal.message}", refusal.location or None
        ) from None
    return result
