"""Guards the attributes of classes.

No hook sees what is read from a class or through `super()`, so the names in the code must do.
"""

import abc
import gc
import types
from typing import Any

from tremula._engine import Check
from tremula.torch.reads import kinds, trust
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import Namespace
from tremula.torch.reads.libraries import Libraries
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Variable

_METHODS = types.FunctionType, staticmethod, classmethod, property
_NEVER_READ = {"__dict__", "__weakref__", "__annotations__", "__dataclass_fields__"}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Classes:
    def __init__(self, snapshot: Snapshot, libraries: Libraries) -> None:
        self._snapshot, self._libraries = snapshot, libraries
        self._before: dict[int, tuple[type, dict[str, Any]]] = {}  # by id, without any hooks
        self._members: dict[tuple[int, str], Any] = {}  # by the ids of those, and a name
        self._followed: dict[int, Namespace] = {}
        self.names: set[str] = set()  # in all the code that has run
        self._followed_names: set[str] = set()
        self._are_names_computed = False

    def __contains__(self, kind: type) -> bool:
        return id(kind) in self._before

    def own_member(self, kind: type, name: str) -> Any:
        known = self._before.get(id(kind))
        return (known[1] if known else vars(kind)).get(name, MISSING)

    def member(self, kind: type, name: str) -> Any:
        if (key := (id(kind), name)) in self._members:
            return self._members[key]
        members = (self.own_member(base, name) for base in kind.__mro__)
        member = next((member for member in members if member is not MISSING), MISSING)
        if kind in self:  # which keeps its id taken
            self._members[key] = member
        return member

    def followed(self) -> dict[type, Namespace]:
        return {self._before[key][0]: namespace for key, namespace in self._followed.items()}

    def add(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self and kinds.is_patchable(base):
                self._add(base)
        if type(kind) is not type:
            self.add(type(kind))

    def _add(self, kind: type) -> None:
        (items,) = gc.get_referents(vars(kind))
        snapshot, source = self._snapshot, Variable(kind.__name__)
        self._before[id(kind)] = kind, dict(items)
        if trust.is_library_class(kind):
            self._libraries.add_class(items, source)
            for name in [name for name, x in items.items() if trust.has_users_code(x)]:
                namespace = snapshot.globals(items, source)
                namespace.is_class = True
                snapshot.read(namespace, name)
            return
        namespace = self._followed[id(kind)] = snapshot.globals(items, source)
        namespace.is_class = True
        # Its size shows an attribute that is added later, and would hide an inherited one.
        snapshot.nodes.expect(snapshot.nodes.constant(items, source), Check.Size, None, len(items))
        self._guard_identity(kind, source)
        special = {name for name, x in items.items() if _is_special(name) and _is_method(x)}
        self._read_named(namespace, self._followed_names | special, self.names)
        if self._are_names_computed:
            self._read_all(namespace)

    def _guard_identity(self, kind: type, source: Variable) -> None:
        """What a class has outside its dict."""
        nodes = self._snapshot.nodes
        node = nodes.constant(kind, source)
        nodes.expect(nodes.attribute(node, "__mro__"), Check.Is, kind.__mro__)
        nodes.expect(nodes.attribute(node, "__name__"), Check.Equal, kind.__name__)
        if isinstance(kind, abc.ABCMeta):  # any class may be registered as its subclass
            self._libraries.add_getter(abc.get_cache_token)

    def read(self, kind: type, name: str) -> None:
        """What an instance inherits."""
        self.names.add(name)
        for base in kind.__mro__:
            if self.own_member(base, name) is not MISSING:
                if namespace := self._followed.get(id(base)):
                    self._snapshot.read(namespace, name)
                return

    def add_names(self, names: frozenset[str], is_followed: bool) -> None:
        """A library's code knows a user's class only by its methods."""
        new = names - self.names
        followed = names - self._followed_names if is_followed else frozenset()
        self.names |= new
        self._followed_names |= followed
        for namespace in list(self._followed.values()) if new or followed else ():
            self._read_named(namespace, followed, new)

    def read_method(self, code: types.CodeType) -> None:
        """One that C has called, so that no code spells its name."""
        for namespace in list(self._followed.values()):
            for name, value in namespace.before.items():
                functions = trust.functions_in(value) if _is_method(value) else ()
                if any(getattr(function, "__code__", None) is code for function in functions):
                    self._snapshot.read(namespace, name)

    def add_computed_names(self) -> None:
        if not self._are_names_computed:
            self._are_names_computed = True
            for namespace in list(self._followed.values()):
                self._read_all(namespace)

    def _read_named(self, namespace: Namespace, names: Any, of_methods: Any) -> None:
        members = namespace.before
        for name in sorted(
            ((members.keys() & names) | (members.keys() & of_methods)) - _NEVER_READ
        ):
            if name in names or _is_method(members[name]):
                self._snapshot.read(namespace, name)

    def _read_all(self, namespace: Namespace) -> None:
        """Methods are pinned, and read once they run."""
        for name, value in namespace.before.items():
            if _is_special(name):
                continue
            if not (callable(value) or _is_method(value)):
                self._snapshot.read(namespace, name)
            elif name not in namespace.read:
                source = Variable(f"{self._snapshot.nodes.sources[namespace.node]}.{name}")
                self._snapshot.nodes.pin(namespace.items, name, source)


def _is_method(value: Any) -> bool:
    return issubclass(type(value), _METHODS)
