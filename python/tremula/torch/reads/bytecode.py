"""What a function's bytecode does with names."""

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
# The instructions whose argument is a place in `co_names`, with the number of flags below it.
_NAME_SHIFTS = {
    **dict.fromkeys((*_GLOBALS, "LOAD_METHOD", "STORE_ATTR", "IMPORT_NAME"), 0),
    "LOAD_GLOBAL": int(sys.version_info >= (3, 11)),
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
}
_CALLS = ("PRECALL", "CALL", "CALL_FUNCTION", "CALL_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_BRANCHES = ("JUMP", "POP_JUMP", "FOR_ITER", "RETURN", "RESUME")
_CACHE = dis.opmap.get("CACHE")
_ADD_IN_PLACE = 13  # NB_INPLACE_ADD, in Python's opcode.h
_COMPUTED_NAMES = {
    *(
        "getattr",
        "hasattr",
        "setattr",
        "delattr",
        "vars",
        "dir",
        "__dict__",
        "attrgetter",
        "methodcaller",
    ),
    *("getmembers", "getattr_static", "format", "format_map", "__getattribute__"),
}


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]  # a relative one starts with dots
    attributes: frozenset[str]  # any that it spells
    strings: frozenset[str]
    computes_names: bool
    only_called: frozenset[str]  # globals
    only_tested: frozenset[str]  # globals, as in `isinstance(x, name)`
    appended: frozenset[str]  # as in `name.append(x)` or `name += [x]`
    defines_classes: bool


class Instruction(NamedTuple):
    opname: str
    arg: int
    offset: int
    name: str = ""  # of the global, attribute, cell or module that it uses


@functools.lru_cache(maxsize=256)
def instructions_of(code: types.CodeType) -> list[Instruction]:
    """`dis.get_instructions` takes ten times as long, for what it adds."""
    cells = code.co_cellvars + code.co_freevars
    if sys.version_info >= (3, 11):
        cells = code.co_varnames + tuple(x for x in cells if x not in code.co_varnames)
    instructions, high, data = [], 0, code.co_code
    for offset, opcode, low in zip(itertools.count(0, 2), data[::2], data[1::2]):
        if opcode == _CACHE:
            continue
        opname, arg, high = dis.opname[opcode], high | low, 0
        if opname == "EXTENDED_ARG":
            high = arg << 8
        elif opname in _NAME_SHIFTS:
            instructions.append(
                Instruction(opname, arg, offset, code.co_names[arg >> _NAME_SHIFTS[opname]])
            )
        elif opname in ("LOAD_DEREF", "STORE_DEREF"):
            instructions.append(Instruction(opname, arg, offset, cells[arg]))
        else:
            instructions.append(Instruction(opname, arg, offset))
    return instructions


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def _appended(instructions: list[Instruction]) -> Iterator[str]:
    for place, (opname, arg, _, name) in enumerate(instructions):
        if name in ("append", "extend") and opname in _LOADS[2:]:
            if instructions[place - 1].opname in _LOADS:
                yield instructions[place - 1].name
        elif opname == "INPLACE_ADD" or (opname == "BINARY_OP" and arg == _ADD_IN_PLACE):
            following = instructions[place + 1 : place + 3]
            store = next((x for x in following if x.opname not in ("SWAP", "ROT_TWO")), None)
            if store and store.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                yield store.name


def stack_effect(instruction: Instruction) -> int:
    opcode = dis.opmap[instruction.opname]
    arg = instruction.arg if opcode >= dis.HAVE_ARGUMENT else None
    return dis.stack_effect(opcode, arg, jump=False)


def _is_called(instructions: list[Instruction], place: int) -> bool:
    if sys.version_info >= (3, 11):
        return instructions[place].opname == "LOAD_GLOBAL" and bool(instructions[place].arg & 1)
    above = 0  # values on the stack, above the one that was loaded
    for instruction in instructions[place + 1 :]:
        above += stack_effect(instruction)
        if above <= 0:
            return above == 0 and instruction.opname.startswith("CALL_FUNCTION")
    return False


def _call_after(instructions: list[Instruction], place: int) -> Instruction | None:
    """The call, if that is what comes next."""
    opname = (following := instructions[place + 1]).opname
    return following if opname in _CALLS else None


def _is_tested(instructions: list[Instruction], place: int) -> bool:
    """Whether the global is the last argument of `isinstance`, or lies in a tuple that is."""
    depth = 1  # of the stack, from the global up
    while instructions[place + 1].opname == "LOAD_GLOBAL":
        place, depth = place + 1, depth + 1
    if (grouping := instructions[place + 1]).opname == "BUILD_TUPLE" and grouping.arg >= depth:
        place, depth = place + 1, 1
    if depth > 1 or not (call := _call_after(instructions, place)) or call.arg != 2:
        return False
    values = 0  # that the instructions from `place` on have left on the stack
    while values < 2 and not instructions[place].opname.startswith(_BRANCHES):
        values, place = values + stack_effect(instructions[place]), place - 1
    function = instructions[place]
    return values == 2 and function.opname == "LOAD_GLOBAL" and function.name == "isinstance"


def constant_arguments(code: types.CodeType, function: str) -> list[Any]:
    """For each use of that name: the one constant that it is called with, or else None."""
    instructions, found = instructions_of(code), []
    for place in (k for k, x in enumerate(instructions) if x.name == function):
        opname, arg, *_ = instructions[place + 1]
        call = _call_after(instructions, place + 1) if opname in _CONSTANTS else None
        if call and call.arg == 1:
            found.append(arg if opname == "LOAD_SMALL_INT" else code.co_consts[arg])
        else:
            found.append(None)
    return found


def _imports(code: types.CodeType, instructions: list[Instruction]) -> Iterator[str]:
    for place, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            opname, arg, *_ = instructions[place - 2]
            level = arg if opname == "LOAD_SMALL_INT" else code.co_consts[arg]
            yield "." * level + instruction.name


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    instructions = instructions_of(code)
    strings = frozenset(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
    uses = [(k, x.name) for k, x in enumerate(instructions) if x.opname in _GLOBALS]
    not_called = {name for k, name in uses if not _is_called(instructions, k)}
    not_tested = {name for k, name in uses if not _is_tested(instructions, k)}
    return Names(
        globals=tuple(dict.fromkeys(name for _, name in uses)),
        imports=tuple(_imports(code, instructions)),
        attributes=frozenset(code.co_names) | strings,
        strings=strings,
        computes_names=not _COMPUTED_NAMES.isdisjoint(code.co_names),
        only_called=frozenset(name for _, name in uses) - not_called,
        only_tested=frozenset(name for _, name in uses) - not_tested,
        appended=frozenset(_appended(instructions)),
        defines_classes=dis.opmap["LOAD_BUILD_CLASS"] in code.co_code[::2],
    )
