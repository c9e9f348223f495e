"""Writes a captured micro-batch and its store to an archive, and reads them back."""

import io
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

import tremula._engine as _engine
from tremula.core.archive import Reader, Writer
from tremula.core.store import Role, Store
from tremula.errors import Error
from tremula.torch.capture import printing
from tremula.torch.dtypes import as_real
from tremula.torch.fallback import ExtensionCall, HostOp, TensorSpec
from tremula.torch.private import FakeTensor
from tremula.torch.state.call import write_tensors
from tremula.torch.state.encoding import decode, encode, placeholder
from tremula.torch.state.module_copy import variable_name
from tremula.torch.state.variables import Variables

PICKLE = "module.pickle"
# Roles are not stored, but each one's names start in their own way.
_ROLES = {
    "model": Role.model,
    "optimizer": Role.optimizer,
    "hyper": Role.setting,
    "random": Role.random,
}


def stored_role(name: str) -> Role:
    return _ROLES.get(name.partition("/")[0], Role.other)


@dataclass
class MicroBatch:
    """Its results: computed outputs, overwritten inputs, anchored tensors, then gradients."""

    program: _engine.Program
    arguments: tuple[Any, ...]  # of a call, with placeholders for tensors
    returned: Any  # what `forward` gave back
    constant_outputs: list[torch.Tensor | None]  # for each of its tensors; None if it is computed
    written_inputs: list[int]
    written_variables: list[str]
    trained: list[tuple[str, int]]  # a parameter's name and its variable
    anchored: list[str]
    watched: list[tuple[str, int]]  # anchors of variables after their update
    stages: int
    host_ops: list[HostOp]


def constant_name(output: int) -> str:
    return f"constant/{output}"


def _stored_tensors(
    variables: Variables, names: list[str], constants: list[torch.Tensor | None]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name in names:
        yield name, variables.read(name)
    for number, x in enumerate(constants):
        if x is not None:
            yield constant_name(number), as_real(x).clone(memory_format=torch.contiguous_format)


def _read_version_1(reader: Reader, entry: dict[str, Any]) -> torch.Tensor:
    dtype, data = getattr(torch, entry["dtype"]), bytearray(reader.read(entry["member"]))
    return (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    ).view(entry["shape"])


def _host_function(name: str) -> Any:
    if name == printing.NAME:
        return printing.print_now
    try:
        if name.count(".") == 1:
            return ExtensionCall(name)
        namespace, packet, overload = name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        raise Error(
            f"The export uses the operator {name}. Import the package that defines it first."
        ) from None


def write_program(
    writer: Writer,
    micro_batch: MicroBatch,
    store: Store,
    tensors: dict[str, torch.Tensor],
    extras: Any,
    with_random_state: bool,
) -> None:
    """`extras`, unless None, is pickled: the module of `tensors`, and what goes with it."""
    objects = []

    def number(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    arguments = encode(micro_batch.arguments, number)
    if objects and extras is None:
        raise Error(
            f"An argument is a {type(objects[0]).__name__}, which can only be saved along with the "
            "module. Use export_model=True, or pass tensors, tuples, lists and dicts."
        )
    variables = Variables(store)
    names = [n for n, v in variables.held.items() if with_random_state or v.role != Role.random]
    constants = micro_batch.constant_outputs
    members = write_tensors(writer, _stored_tensors(variables, names, constants))
    writer.add("graph.txt", micro_batch.program.text(with_folders=False).encode())
    description = {
        "arguments": arguments,
        "returned": encode(micro_batch.returned, number),
        "constant_outputs": [
            None if x is None else {"member": members[constant_name(k)], "complex": x.is_complex()}
            for k, x in enumerate(constants)
        ],
        "written_inputs": micro_batch.written_inputs,
        "written_variables": micro_batch.written_variables,
        "anchored": micro_batch.anchored,
        "watched": micro_batch.watched,
        "trained": micro_batch.trained,
        "stages": micro_batch.stages,
        "host_ops": [
            {
                "name": op.name,
                "callable": number(op.function) if op.is_users else None,
                "call": encode((op.args, op.kwargs, op.results), number),
                "line": os.path.basename(op.line),
            }
            for op in micro_batch.host_ops
        ],
        "variables": {name: {"member": members[name]} for name in names},
    }
    writer.add_json("program.json", description)
    if extras is not None:
        writer.add(PICKLE, _pickled((extras, objects), tensors))


def _pickled(contents: Any, tensors: dict[str, torch.Tensor]) -> bytes:
    """The module's tensors are in the archive already, so the pickle only names them."""
    names = {id(tensor): name for name, tensor in tensors.items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, FakeTensor):
                return "placeholder", tuple(value.shape), value.dtype
            if id(value) in names:
                is_parameter = isinstance(value, torch.nn.Parameter)
                return (
                    "variable",
                    names[id(value)],
                    value.dim(),
                    is_parameter,
                    value.requires_grad,
                    dict(vars(value)),
                )
            return None

    try:
        Pickler(file := io.BytesIO(), protocol=4).dump(contents)
    except MemoryError:
        raise
    except Exception as error:  # an object's own methods may raise anything
        raise Error(
            f"The model cannot be pickled: {error}. Define its classes and functions at the top "
            "level of a module, or use export_model=False and loadExecutable()."
        ) from error
    return file.getvalue()


class StoredProgram:
    def __init__(self, reader: Reader, unpickle: bool) -> None:
        self._reader, self._description = reader, reader.read_json("program.json")
        self._shards: dict[str, dict[str, torch.Tensor]] = {}
        pickled: Any = self._unpickle() if unpickle else (None, [])
        self.extras: Any = pickled[0]
        self._objects: list[Any] = pickled[1]

    def _tensor(self, name: str, entry: dict[str, Any]) -> torch.Tensor:
        if self._reader.version == 1:
            return _read_version_1(self._reader, entry)
        member = entry["member"]
        if member not in self._shards:
            self._shards[member] = safetensors.torch.load(self._reader.read(member))
        tensor = self._shards[member][name]
        return torch.view_as_complex(tensor) if entry.get("complex") else tensor

    def variables(self, *roles: Role) -> dict[str, torch.Tensor]:
        entries = self._description["variables"].items()
        return {
            name: self._tensor(name, entry) for name, entry in entries if stored_role(name) in roles
        }

    def _unpickle(self) -> Any:
        tensors: dict[str, torch.Tensor] = {}

        def variable(
            name: str, rank: int, is_parameter: bool, trains: bool, attributes: Any
        ) -> torch.Tensor:
            if name not in tensors:
                stored = variable_name(name)
                data = self._tensor(stored, self._description["variables"][stored])
                data = (data[0] if data.dim() > rank else data).clone()  # the first replica's
                tensors[name] = torch.nn.Parameter(data, trains) if is_parameter else data
                vars(tensors[name]).update(attributes)
            return tensors[name]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                makers: Any = {"placeholder": placeholder, "variable": variable}
                return makers[reference[0]](*reference[1:])

        try:
            return Unpickler(io.BytesIO(self._reader.read(PICKLE))).load()
        except (ImportError, AttributeError) as error:
            raise Error(
                f"The exported model needs its classes to be importable: {error}."
            ) from error

    def _object(self, number: int) -> Any:
        self._objects = self._objects or self._unpickle()[1]
        return self._objects[number]

    def arguments(self) -> tuple[Any, ...]:
        return decode(self._description["arguments"], self._object)

    def micro_batch(self) -> MicroBatch:
        stored, host_ops = self._description, []
        for op in stored["host_ops"]:
            function = (
                _host_function(op["name"])
                if op["callable"] is None
                else self._object(op["callable"])
            )
            args, kwargs, results = decode(op["call"], self._object, TensorSpec)
            host_ops.append(HostOp(op["name"], function, args, kwargs, results, op["line"]))
        return MicroBatch(
            program=_engine.Program.parse(self._reader.read("graph.txt").decode()),
            arguments=self.arguments(),
            returned=decode(stored["returned"], self._object),
            constant_outputs=[
                x and self._tensor(constant_name(k), x)
                for k, x in enumerate(stored["constant_outputs"])
            ],
            host_ops=host_ops,
            **{
                key: stored[key]
                for key in (
                    "written_inputs",
                    "written_variables",
                    "anchored",
                    "watched",
                    "trained",
                    "stages",
                )
            },
        )
