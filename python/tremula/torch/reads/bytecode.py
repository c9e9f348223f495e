"""What a function's bytecode does with names."""

import dis
import functools
import sys
import types
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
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
    appended: frozenset[str]  # as in `name.append(x)` or `name += [x]`
    defines_classes: bool


def _appended(instruction: dis.Instruction, following: list[dis.Instruction]) -> str | None:
    if instruction.opname in _LOADS and following[:1] and following[0].opname in _LOADS[2:]:
        return instruction.argval if following[0].argval in ("append", "extend") else None
    if instruction.argrepr == "+=" or instruction.opname == "INPLACE_ADD":
        store = next((x for x in following if x.opname not in ("SWAP", "ROT_TWO")), None)
        if store and store.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            return store.argval
    return None


def _is_called(instructions: list[dis.Instruction], place: int) -> bool:
    if sys.version_info >= (3, 11):
        return "NULL" in instructions[place].argrepr
    above = 0  # values on the stack, above the one that was loaded
    for instruction in instructions[place + 1 :]:
        above += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if above <= 0:
            return above == 0 and instruction.opname.startswith("CALL_FUNCTION")
    return False


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    strings = frozenset(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
    uses = [(k, x.argval) for k, x in enumerate(instructions) if x.opname in _GLOBALS]
    not_called = {name for k, name in uses if not _is_called(instructions, k)}
    appends = (_appended(x, instructions[k + 1 : k + 3]) for k, x in enumerate(instructions))
    return Names(
        globals=tuple(dict.fromkeys(name for _, name in uses)),
        imports=tuple(
            "." * instructions[k - 2].argval + x.argval
            for k, x in enumerate(instructions)
            if x.opname == "IMPORT_NAME"
        ),
        attributes=frozenset(code.co_names) | strings,
        strings=strings,
        computes_names=not _COMPUTED_NAMES.isdisjoint(code.co_names),
        only_called=frozenset(name for _, name in uses) - not_called,
        appended=frozenset(filter(None, appends)),
        defines_classes=any(x.opname == "LOAD_BUILD_CLASS" for x in instructions),
    )
