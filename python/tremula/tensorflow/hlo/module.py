"""An HLO module without its clutter: no tuples, calls, copies or dead code.

A nested computation uses the values of those around it directly, so a loop carries only what it
changes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tremula.tensorflow.private import hlo_pb2, xla_data_pb2

_FORWARDING = ("copy", "opt-barrier", "add-dependency")
_IDLE_IF_SAME_TYPE = ("reshape", "convert", "bitcast-convert", "slice")
_LITERAL_TYPES = {"PRED": "?", "F16": "f2", "BF16": tf.bfloat16.as_numpy_dtype, "F32": "f4"}
_LITERAL_TYPES |= {"F64": "f8"} | {
    f"{sign}{8 * size}": f"{code}{size}" for sign, code in ("Si", "Uu") for size in (1, 2, 4, 8)
}


@dataclass(eq=False, repr=False)
class Instruction:
    opcode: str
    proto: Any
    function: str  # the name of the computation that it came from
    element: str = ""  # XLA's name for the type
    shape: tuple[int, ...] = ()
    operands: list[Instruction] = field(default_factory=list)
    bodies: list[Computation] = field(default_factory=list)
    results: list[Instruction] = field(default_factory=list)  # in place of a type of its own

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(_LITERAL_TYPES[self.element])

    @property
    def is_supported_type(self) -> bool:
        return self.element in _LITERAL_TYPES

    @property
    def target(self) -> str:
        return str(self.proto.custom_call_target) if self.opcode == "custom-call" else ""

    @property
    def config(self) -> Any:
        return json.loads(self.proto.backend_config)

    @property
    def has_effect(self) -> bool:
        return self.proto.custom_call_has_side_effect or any(
            inner.has_effect for body in self.bodies for inner in body.instructions
        )

    def literal(self) -> np.ndarray:
        stored = getattr(self.proto.literal, f"{self.element.lower()}s")
        if isinstance(stored, bytes):
            flat = np.frombuffer(stored, self.numpy_dtype)
        else:
            flat = np.array(stored, self.numpy_dtype)
        order = list(reversed(self.proto.literal.shape.layout.minor_to_major))
        return flat.reshape([self.shape[a] for a in order]).transpose(np.argsort(order))

    def inputs(self) -> Iterator[Instruction]:
        """Its operands, and all that its bodies use."""
        yield from self.operands
        for body in self.bodies:
            yield from body.results
            for inner in body.instructions:
                yield from inner.inputs()


@dataclass(eq=False)
class Computation:
    parameters: list[Instruction]
    instructions: list[Instruction]
    results: list[Instruction]

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for body in instruction.bodies:
                yield from body.walk()


def _leaves(shape: Any) -> list[Any]:
    if shape.element_type != xla_data_pb2.TUPLE:
        return [shape]
    return [leaf for part in shape.tuple_shapes for leaf in _leaves(part)]


def _live(instructions: list[Instruction], results: list[Instruction]) -> list[Instruction]:
    needed, kept = set(results), []
    for instruction in reversed(instructions):
        if instruction in needed or instruction.has_effect or needed & set(instruction.results):
            needed.update(instruction.inputs())
            kept.append(instruction)
    return kept[::-1]


class _Reader:
    """A value of any shape is the flat list of its arrays."""

    def __init__(self, module: Any) -> None:
        self._protos = {computation.id: computation for computation in module.computations}
        self._unchanged: dict[int, list[bool]] = {}  # for each carry of a loop's body

    def fresh(self, number: int) -> Computation:
        proto = self._protos[number]
        arguments = [
            self._arrays("parameter", hlo_pb2.HloInstructionProto(), proto.name, shape)
            for shape in proto.program_shape.parameters
        ]
        return self._read(number, arguments, [x for leaves in arguments for x in leaves])

    def _read(
        self, number: int, arguments: list[list[Instruction]], parameters: list[Instruction]
    ) -> Computation:
        instructions: list[Instruction] = []
        results = self._inline(number, arguments, instructions)
        return Computation(parameters, _live(instructions, results), results)

    @staticmethod
    def _arrays(opcode: str, proto: Any, function: str, shape: Any) -> list[Instruction]:
        name = xla_data_pb2.PrimitiveType.Name
        return [
            Instruction(opcode, proto, function, name(leaf.element_type), tuple(leaf.dimensions))
            for leaf in _leaves(shape)
        ]

    def _inline(
        self, number: int, arguments: list[list[Instruction]], out: list[Instruction]
    ) -> list[Instruction]:
        computation = self._protos[number]
        protos = {proto.id: proto for proto in computation.instructions}
        values: dict[int, list[Instruction]] = {}
        for _, proto in sorted(protos.items()):  # as they were made, which effects rely on
            operands = [values[i] for i in proto.operand_ids]
            if proto.opcode == "parameter":
                value = arguments[proto.parameter_number]
            elif proto.opcode == "tuple":
                value = [x for operand in operands for x in operand]
            elif proto.opcode == "get-tuple-element":
                parts = protos[proto.operand_ids[0]].shape.tuple_shapes
                start = sum(len(_leaves(part)) for part in parts[: proto.tuple_index])
                value = operands[0][start : start + len(_leaves(proto.shape))]
            elif proto.opcode == "call":
                value = self._inline(proto.called_computation_ids[0], operands, out)
            elif proto.opcode in _FORWARDING:
                value = operands[0]
            else:
                value = self._add(proto, computation.name, operands, out)
            values[proto.id] = value
        return values[computation.root_id]

    def _add(
        self, proto: Any, function: str, operands: list[list[Instruction]], out: list[Instruction]
    ) -> list[Instruction]:
        flat = [x for operand in operands for x in operand]
        is_tuple = proto.shape.element_type == xla_data_pb2.TUPLE
        if (
            is_tuple
            or proto.custom_call_has_side_effect
            or proto.opcode in ("while", "conditional")
        ):
            made = Instruction(proto.opcode, proto, function)
            arrays = made.results = self._arrays("result", proto, function, proto.shape)
        else:
            arrays = [made] = self._arrays(proto.opcode, proto, function, proto.shape)
        if proto.opcode in _IDLE_IF_SAME_TYPE and (made.element, made.shape) == (
            flat[0].element,
            flat[0].shape,
        ):
            return flat
        out.append(made)
        if proto.opcode == "while":
            return self._fill_loop(made, flat)
        if proto.opcode == "conditional":
            return self._fill_conditional(made, operands)
        made.operands = flat
        made.bodies = [self.fresh(number) for number in proto.called_computation_ids]
        return arrays

    def _fill_loop(self, loop: Instruction, initial: list[Instruction]) -> list[Instruction]:
        body_number, condition_number = loop.proto.called_computation_ids
        if body_number not in self._unchanged:
            trial = self.fresh(body_number)
            self._unchanged[body_number] = [a is b for a, b in zip(trial.parameters, trial.results)]
        unchanged = self._unchanged[body_number]

        def changing(values: list[Instruction]) -> list[Instruction]:
            return [x for x, stays in zip(values, unchanged) if not stays]

        def or_initial(values: list[Instruction]) -> list[Instruction]:
            return [old if stays else x for x, old, stays in zip(values, initial, unchanged)]

        carries = or_initial(self._arrays("parameter", loop.proto, loop.function, loop.proto.shape))
        body = self._read(body_number, [carries], changing(carries))
        body.results = changing(body.results)
        loop.bodies = [body, self._read(condition_number, [carries], changing(carries))]
        given = or_initial(loop.results)
        loop.operands, loop.results = changing(initial), changing(loop.results)
        return given

    def _fill_conditional(
        self, conditional: Instruction, operands: list[list[Instruction]]
    ) -> list[Instruction]:
        conditional.operands = operands[0]
        branches = conditional.bodies = [
            self._read(number, [argument], [])
            for number, argument in zip(conditional.proto.called_computation_ids, operands[1:])
        ]
        given = [
            choices[0] if len(set(choices)) == 1 else result
            for result, *choices in zip(conditional.results, *(b.results for b in branches))
        ]
        differs = [a is b for a, b in zip(given, conditional.results)]
        holders: list[Instruction | Computation] = [conditional, *branches]
        for holder in holders:
            holder.results = [x for x, kept in zip(holder.results, differs) if kept]
        return given


def read_module(serialized: bytes) -> tuple[Computation, dict[int, int]]:
    """The entry computation, and the result that replaces each parameter that it writes."""
    module = hlo_pb2.HloModuleProto.FromString(serialized)
    written = {
        entry.parameter_number: next(iter(entry.output_shape_index), 0)
        for entry in module.input_output_alias.entries
    }
    return _Reader(module).fresh(module.entry_computation_id), written
