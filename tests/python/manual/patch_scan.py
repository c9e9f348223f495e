"""Finds the lines of a source file that change another library, or the user's own objects.

It reads syntax alone, so it misses a plain assignment to an attribute of a function's argument,
unless the value is visibly a function.
"""

import ast
import re

# These calls change the process, or add to another library's registry.
CALLS = re.compile(
    r"""os\.(putenv|unsetenv|register_at_fork) | atexit\.register | signal\.(signal|set\w+)
    | (sys|threading)\.(set\w+|addaudithook) | .*monitoring\.(set|use)_\w+
    | gc\.(disable|freeze|set_\w+) | warnings\.(filterwarnings|simplefilter) | copyreg\.pickle
    | torch\.library\.\w+ | torch\.(_C\._set_|set_(?!grad_enabled|rng_state))\w+
    | .*\.(add_safe_globals|disable_v2_behavior|set_visible_devices|set_default_\w+)
    | (?!self\.|tremula\.).*\._?register_\w+""",
    re.VERBOSE,
)
# These take an owner, and then the name of the attribute that they change.
SETTERS = re.compile(r"(set|del)attr|type\.__(set|del)attr__|(mock\.)?patch\.object|_?replaced")
NATIVE_CALLS = re.compile(
    r"\b(sigaction|pthread_atfork|setenv|putenv|PyEval_Set\w+|Py\w+_AddWatcher)\("
)
MUTATORS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
# Import hooks get a library as an argument, under its usual name.
LIBRARIES = {"torch", "np", "tf", "keras", "lightning"}
# What these return from a foreign owner is foreign too.
LOOKUPS = {"getattr", "vars", "import_module", "getLogger"}


def is_own_attribute(node):
    return ast.unparse(node).partition(".")[0] == "self"


def string_in(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def name_in(node):
    return node.attr if isinstance(node, ast.Attribute) and node.attr != "__class__" else ""


class Scan:
    def __init__(self, source, own_packages):
        self.nodes = list(ast.walk(ast.parse(source)))
        self.functions = {node.name for node in self.nodes if isinstance(node, ast.FunctionDef)}
        self.foreign = set(LIBRARIES)
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                for alias in node.names:
                    path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    # A front end's `private` hands on its framework's names.
                    if path[0] not in own_packages or "private" in path:
                        self.foreign.add(alias.asname or alias.name.partition(".")[0])
        for target, value in self.assignments():
            if isinstance(target, ast.Name) and self.is_foreign(value):
                self.foreign.add(target.id)

    def assignments(self):
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                yield from ((target, node.value) for target in node.targets)
            elif isinstance(node, ast.AnnAssign):
                yield node.target, node.value

    def is_foreign(self, node):
        match node:
            case ast.Name(id=name):
                return name in self.foreign
            case ast.Attribute(attr="f_globals" | "f_builtins" | "__globals__"):
                return True
            case ast.Attribute(value=owner) | ast.Subscript(value=owner):
                return self.is_foreign(owner)
            case ast.Call(func=ast.Name(id=name), args=[owner, *_]) if name in LOOKUPS:
                return self.is_foreign(owner)
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in LOOKUPS:
                return self.is_foreign(owner)
        return False

    def is_function(self, node):
        match node:
            case ast.Name(id=name):
                return name in self.functions
            case ast.Call(func=ast.Name(id=name)):
                return name in ("property", "classmethod", "staticmethod")
        return isinstance(node, ast.Lambda)

    def patched_by(self, node):
        """The name that the node patches: empty if that is computed, and None if it is no patch."""
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del(), value=owner):
                if node.attr == "__class__" or self.is_foreign(owner):
                    return name_in(node)
            case ast.Subscript(ctx=ast.Store() | ast.Del(), value=owner) if self.is_foreign(owner):
                return string_in(node.slice) or name_in(owner)
            case ast.Call(func=call, args=[owner, name, *_]) if SETTERS.fullmatch(
                ast.unparse(call)
            ):
                return None if is_own_attribute(owner) else string_in(name)
            case ast.Call(func=call, args=[path, *_]) if ast.unparse(call) == "mock.patch":
                return string_in(path).rpartition(".")[2]
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in MUTATORS:
                if self.is_foreign(owner):
                    return (node.args and string_in(node.args[0])) or name_in(owner)
            case ast.Call(func=call) if CALLS.fullmatch(ast.unparse(call)):
                return name_in(call)
        return None

    def patches(self):
        for node in self.nodes:
            if (name := self.patched_by(node)) is not None:
                yield node.lineno, name
        # An object of unknown origin that is given a method is being patched.
        for target, value in self.assignments():
            is_attribute = isinstance(target, ast.Attribute) and not is_own_attribute(target)
            if is_attribute and self.is_function(value):
                yield target.lineno, target.attr


def patches_in(file, own_packages):
    """Pairs of a line's number and the name that it patches, which is empty if it is computed."""
    source = file.read_text()
    if file.suffix == ".py":
        return sorted(set(Scan(source, own_packages).patches()))
    lines = enumerate(source.splitlines(), 1)
    return [(number, name) for number, line in lines for name in NATIVE_CALLS.findall(line)]
