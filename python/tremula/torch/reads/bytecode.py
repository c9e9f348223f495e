"""What a function's bytecode does with names."""

import collections
import dis
import functools
import types
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: frozenset[str]  # any that it may read
    only_called: frozenset[str]  # globals. Python 3.10 does not tell
    appended: frozenset[str]  # as in `name.append(x)` or `name += [x]`
    read: frozenset[str]  # in any other way


def _is_append(instruction: dis.Instruction, following: list[dis.Instruction]) -> str | None:
    if instruction.opname in _LOADS and following[:1] and following[0].opname in _LOADS[2:]:
        return instruction.argval if following[0].argval in ("append", "extend") else None
    if instruction.argrepr == "+=" or instruction.opname == "INPLACE_ADD":
        store = next((x for x in following if x.opname not in ("SWAP", "ROT_TWO")), None)
        return (
            store.argval
            if store and store.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
            else None
        )
    return None


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    strings = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}  # for getattr
    loads = collections.Counter(x.argval for x in instructions if x.opname in _LOADS)
    appends = collections.Counter(
        _is_append(x, instructions[k + 1 : k + 3]) for k, x in enumerate(instructions)
    )
    global_loads = [x for x in instructions if x.opname == "LOAD_GLOBAL"]
    not_called = {x.argval for x in global_loads if "NULL" not in x.argrepr}
    return Names(
        globals=tuple(x.argval for x in instructions if x.opname.endswith("_GLOBAL")),
        imports=tuple(x.argval for x in instructions if x.opname == "IMPORT_NAME"),
        attributes=frozenset((*code.co_names, *strings)),
        only_called=frozenset(x.argval for x in global_loads) - not_called,
        appended=frozenset(name for name in appends if name),
        read=frozenset(name for name in loads if loads[name] > appends[name]) | strings,
    )
