"""Containers that are guarded only as far as they are used: large ones, and growing lists."""

import collections
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tremula._engine import Check, Load
from tremula.torch.reads import disguises
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.sources import Item

_DICTS = dict, collections.OrderedDict, collections.defaultdict
KINDS = (list, tuple, collections.deque, *_DICTS)
_LONG, _LARGE = 32, 1000  # items of its own, and with those of the containers in it
_APPENDS = "append", "extend", "__iadd__"
_UNHOOKED = {
    *("__new__", "__init_subclass__", "__subclasshook__", "__class_getitem__", "fromkeys"),
    *("__class__", "__getattribute__", "__setattr__", "__delattr__"),
}


def _all_items(container: Any) -> Iterator[Any]:
    for item in dict.values(container) if type(container) in _DICTS else container:
        yield item
        if type(item) in KINDS and item is not container:
            yield from _all_items(item)


def is_large(container: Any) -> bool:
    if len(container) < _LONG:
        return False
    return next(itertools.islice(_all_items(container), _LARGE, None), MISSING) is not MISSING


@dataclass(eq=False)
class Watch:
    node: int
    container: Any
    kind: Any
    length: int  # before the call
    on_use: Callable[["Watch", str, tuple[Any, ...]], None]
    appended: list[Any] = field(default_factory=list)
    read: set[Any] = field(default_factory=set)


_watches: dict[int, Watch] = {}


def _hook(kind: type, name: str) -> Callable[..., Any]:
    real = getattr(kind, name, lambda *_: NotImplemented)

    def method(container: Any, *args: Any, **kwargs: Any) -> Any:
        if name in _APPENDS[1:] and len(args) == 1:
            args = (list(args[0]),)  # the watch reads it too
        if watch := _watches.get(id(container)):
            watch.on_use(watch, name, args)
        return real(container, *args, **kwargs)

    return method


@functools.cache
def _watched_kind(kind: type) -> type:
    """As a subclass, it keeps C code working. Python's own then goes through its methods."""
    names = [name for name in dir(kind) if name not in _UNHOOKED and callable(getattr(kind, name))]
    members: dict[str, Any] = {name: _hook(kind, name) for name in (*names, "__radd__")}
    members |= {"__slots__": (), "__class__": property(lambda _: kind)}
    return type(kind.__name__, (kind,), members)


def _is_appended(watch: Watch, key: Any) -> bool:
    """Whether the call itself has put that item there."""
    return watch.kind is list and type(key) is int and -len(watch.appended) <= key < 0


class WatchedContainers:
    def __init__(
        self,
        nodes: GuardBuilder,
        noting: Callable[[], AbstractContextManager[None]],
        reach: Callable[[int, Any], Any],
        read_whole: Callable[[Watch], None],
        on_key: Callable[[Any], None],
    ) -> None:
        self._on_key = on_key
        self._nodes, self._noting, self._reach, self._read_whole = nodes, noting, reach, read_whole
        self._thread = threading.get_ident()
        self.watches: dict[int, Watch] = {}  # by the container's id, until it is read whole

    def add(self, node: int, container: Any) -> None:
        watch = Watch(node, container, type(container), len(container), self._on_use)
        self.watches[id(container)] = _watches[id(container)] = watch
        disguises.disguise(container, _watched_kind(watch.kind))

    def read_whole(self, container: Any) -> None:
        if id(container) in _watches and (watch := self.watches.pop(id(container), None)):
            self._release(watch)
            self._read_whole(watch)

    def read_all(self) -> None:
        while watch := next(
            (x for x in self.watches.values() if id(x.container) in _watches), None
        ):
            self.read_whole(watch.container)

    def read_within(self, structure: Any) -> None:
        """PyTorch's C++ reads the lists among its arguments past their methods."""
        self.read_whole(structure)
        if type(structure) in (list, tuple):
            for item in structure:
                self.read_within(item)

    def close(self) -> None:
        for watch in self.watches.values():
            self._release(watch)

    def _release(self, watch: Watch) -> None:
        _watches.pop(id(watch.container), None)
        disguises.reveal(watch.container)

    def _on_use(self, watch: Watch, name: str, args: tuple[Any, ...]) -> None:
        if threading.get_ident() != self._thread:
            return
        with self._noting():
            if name in _APPENDS and len(args) == 1:
                watch.appended += args if name == "append" else args[0]
            elif name == "__getitem__" and _is_appended(watch, *args):
                return
            elif watch.appended or not self._read_part(watch, name, args):
                self.read_whole(watch.container)

    def _read_part(self, watch: Watch, name: str, args: tuple[Any, ...]) -> bool:
        nodes = self._nodes
        key: Any = args[0] if args else None
        if name == "__len__":
            if name not in watch.read:
                nodes.expect(nodes.call(watch.node, len), Check.Equal, watch.length)
            watch.read.add(name)
            return True
        if disguises.real_type(key) not in (int, str):
            return False
        key = key if type(key) is str else operator.index(key)
        self._on_key(key)
        if watch.kind in _DICTS and name in ("__getitem__", "__contains__", "get"):
            value = dict.get(watch.container, key, MISSING)
            load, how = Load.Item, key
            if value is MISSING and name == "__getitem__":  # a defaultdict would grow
                return False
        elif name == "__getitem__" and type(key) is int and -watch.length <= key < watch.length:
            value = watch.kind.__getitem__(watch.container, key)
            load, how = Load.Call, operator.itemgetter(key)
        else:
            return False
        if (key,) not in watch.read:
            watch.read.add((key,))
            source = Item(nodes.sources[watch.node], key)
            self._reach(nodes.add(load, watch.node, how, source), value)
        return True
