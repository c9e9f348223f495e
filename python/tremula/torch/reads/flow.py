"""Finds in the bytecode where the result of a frame's running instruction goes."""

import bisect
import string
import sys
import types
from typing import Any, NamedTuple

from tremula.torch.reads.bytecode import Instruction, instructions_of, stack_effect

CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
# These push values and pop none.
_LOADS = ("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_SMALL_INT")
_PASSIVE = (*_LOADS, "PUSH_NULL", "KW_NAMES", "PRECALL", "NOP")
# These replace their operands by one value.
_OPERATIONS = ("BINARY_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_", "COMPARE_", "CONTAINS_")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONTAINERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_REMAINDER = 6  # NB_REMAINDER, in Python's opcode.h
_HAS_SPEC = 4  # FVS_HAVE_SPEC, in Python's ceval.h
_SUBSCRIPT = 26  # NB_SUBSCR, as of Python 3.14


class Use(NamedTuple):
    place: int  # of the instruction that takes the value
    above: int  # the values that then lie above it on the stack


class Way(NamedTuple):
    """That of a formatted value."""

    text: int  # the place of the instruction that makes the whole text
    call: int  # that gets it, as it is or in a container
    template: str | None  # if that is applied by `%`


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


def _lookup_of(code: types.CodeType, call: int, name: str) -> int | None:
    """The place at which the method of that name was loaded, if that is what is called."""
    instructions = instructions_of(code)
    arguments = instructions[call].arg + instructions[call].opname.endswith("_KW")
    for place in range(call) if instructions[call].opname in CALLS else ():
        if instructions[place].name == name and instructions[place].opname in _ATTRIBUTES:
            use = use_of(code, place)
            if use and use.place == call and use.above >= arguments:
                return place
    return None


def drops_result_of(frame: types.FrameType, method: str) -> bool:
    """Whether the frame is calling a method of that name, and will throw its result away."""
    if method not in frame.f_code.co_names:
        return False
    instructions, place = instructions_of(frame.f_code), running_place(frame)
    is_dropped = place + 1 < len(instructions) and instructions[place + 1].opname == "POP_TOP"
    return is_dropped and _lookup_of(frame.f_code, place, method) is not None


def has_returned(frame: types.FrameType) -> bool:
    """Of one that has ended. It may have raised instead."""
    return instructions_of(frame.f_code)[running_place(frame)].opname.startswith("RETURN_")


def _is_format_call(code: types.CodeType, place: int) -> bool:
    """Of a constant text, whose fields have constant formats."""
    instructions, lookup = instructions_of(code), _lookup_of(code, place, "format")
    if not lookup or instructions[lookup - 1].opname != "LOAD_CONST":
        return False
    template = code.co_consts[instructions[lookup - 1].arg]
    return type(template) is str and not any(
        "{" in (spec or "") for _, _, spec, _ in string.Formatter().parse(template)
    )


def _template_of(code: types.CodeType, place: int) -> str | None:
    """The constant text on the left, if the instruction is a `%`."""
    instructions = instructions_of(code)
    if instructions[place][:2] not in (("BINARY_MODULO", 0), ("BINARY_OP", _REMAINDER)):
        return None
    for earlier, (opname, arg, *_) in enumerate(instructions[:place]):
        is_text = opname == "LOAD_CONST" and type(code.co_consts[arg]) is str
        if is_text and use_of(code, earlier) == (place, 1):
            return code.co_consts[arg]
    return None


def way_of_text(frame: types.FrameType, conversion: Any) -> Way | None:
    """For a frame that has called `format`, `repr`, `str`, `float` or `int` to format a value."""
    code, place = frame.f_code, running_place(frame)
    instructions, template = instructions_of(code), _template_of(code, place)
    opname, arg, *_ = instructions[place]
    if opname.startswith("FORMAT_"):  # a format would be applied to the text of `repr` or `str`
        has_spec = opname == "FORMAT_WITH_SPEC" or (opname == "FORMAT_VALUE" and arg & _HAS_SPEC)
        is_verbatim = conversion is format or (conversion in (repr, str) and not has_spec)
    else:
        is_verbatim = _is_format_call(code, place) if conversion is format else bool(template)
    use = use_of(code, place) if is_verbatim else None
    while use and (opname := instructions[use.place].opname) in ("BUILD_STRING", *_CONTAINERS):
        place = use.place if opname == "BUILD_STRING" else place
        use = use_of(code, use.place)
    return Way(place, use.place, template) if use and opname in CALLS else None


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
