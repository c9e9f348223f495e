"""Finds in the bytecode where the result of a frame's running instruction goes."""

import bisect
import sys
import types
from typing import NamedTuple

from tremula.torch.reads.bytecode import Instruction, instructions_of, stack_effect

CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
# These push values and pop none.
_LOADS = ("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_SMALL_INT")
_PASSIVE = (*_LOADS, "PUSH_NULL", "KW_NAMES", "PRECALL", "NOP")
# These replace their operands by one value.
_OPERATIONS = ("BINARY_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_", "COMPARE_", "CONTAINS_")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_SUBSCRIPT = 26  # NB_SUBSCR, as of Python 3.14


class Use(NamedTuple):
    place: int  # of the instruction that takes the value
    above: int  # the values that then lie above it on the stack


def running_place(frame: types.FrameType) -> int:
    instructions = instructions_of(frame.f_code)
    place = bisect.bisect_right(instructions, frame.f_lasti, key=lambda x: x.offset) - 1
    return place + (instructions[place].opname == "PRECALL")


def _effect(instruction: Instruction) -> int:
    if sys.version_info[:2] == (3, 11) and instruction.opname in ("PRECALL", "CALL"):
        return -instruction.arg - 1 if instruction.opname == "CALL" else 0  # `dis` splits that
    return stack_effect(instruction)


def use_of(code: types.CodeType, place: int) -> Use | None:
    """Of the value that the instruction leaves. None if jumps or stores come first."""
    above = 0
    for later, instruction in enumerate(instructions_of(code)[place + 1 :], place + 1):
        opname, effect = instruction.opname, _effect(instruction)
        if opname in CALLS or opname.startswith(_OPERATIONS):
            if above + effect <= 0:
                return Use(later, above)
        elif not opname.startswith(_PASSIVE) and not (opname in _ATTRIBUTES and above):
            return None if above else Use(later, 0)
        above += effect
    return None


def is_dropped(frame: types.FrameType) -> bool:
    """Whether the frame is making a call, and will throw its result away."""
    instructions, place = instructions_of(frame.f_code), running_place(frame)
    return instructions[place].opname in CALLS and instructions[place + 1].opname == "POP_TOP"


def is_subscripting(frame: types.FrameType) -> bool:
    instruction = instructions_of(frame.f_code)[running_place(frame)]
    return _is_subscript(instruction) or instruction.opname == "BINARY_SLICE"


def _is_subscript(instruction: Instruction) -> bool:
    is_operator = instruction.opname == "BINARY_OP" and instruction.arg == _SUBSCRIPT
    return is_operator or instruction.opname.endswith("_SUBSCR")


def is_only_a_key(frame: types.FrameType) -> bool:
    """Whether the result of its running call is looked up or stored under, and no more."""
    instructions, place = instructions_of(frame.f_code), running_place(frame)
    if instructions[place].opname not in CALLS or not (use := use_of(frame.f_code, place)):
        return False
    user = instructions[use.place]
    return use.above == 1 if user.opname == "CONTAINS_OP" else _is_subscript(user) and not use.above
