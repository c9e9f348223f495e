"""What a recorded call changed in Python's objects, as changes that later calls can make."""

import collections
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tremula.torch.effects.formulas import are_same
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import disguises
from tremula.torch.reads.attributes import HOOKS
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import Namespace, slot_value
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Argument, Attribute, Source
from tremula.torch.reads.tensors import HeldTensor
from tremula.torch.tape.buffers import Buffers


class Place(NamedTuple):
    """A way to keep a value in an object, under a key."""

    put: Callable[[Any, Any, Any], None]
    get: Callable[[Any, Any], Any]


class Write(NamedTuple):
    place: Place
    node: int  # of the object
    key: Any
    value: Any


def _set_item(items: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(items, collections.OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(items, key, value)
    elif dict.__contains__(items, key):
        base.__delitem__(items, key)


def _set_elements(items: list[Any], _: Any, values: tuple[Any, ...]) -> None:
    list.__setitem__(items, slice(None), values)


def _last(items: Any, count: int) -> tuple[Any, ...]:
    return tuple(items[k] for k in range(-min(count, len(items)), 0))


ITEM = Place(_set_item, lambda items, key: dict.get(items, key, MISSING))
_SLOT = Place(object.__setattr__, slot_value)
_PROPERTY = Place(setattr, getattr)
_ELEMENTS = Place(_set_elements, lambda items, _: tuple(list.copy(items)))
_END = Place(lambda items, _, values: items.extend(values), _last)  # its key is their count


def _cannot(verb: str, source: Source) -> Refusal:
    return Refusal(Kind.EFFECT, f"It {verb} {source}.")


def _is_untouched(namespace: Namespace) -> bool:
    items, before = namespace.items, namespace.before
    return (
        not (namespace.stored or namespace.stand_ins)
        and dict.__len__(items) == len(before)
        and all(map(operator.is_, dict.keys(items), before))
        and all(map(operator.is_, dict.values(items), before.values()))
    )


def changed_keys(namespace: Namespace) -> list[Any]:
    if _is_untouched(namespace):
        return []
    now = dict(dict.items(namespace.items))
    keys = [*now, *(key for key in namespace.before if key not in now)]
    if namespace.is_global and not (namespace.is_whole or namespace.is_class):
        keys = [key for key in keys if key in namespace.read or key in namespace.stored]
    return [
        k for k in keys if k in namespace.stored or now.get(k, MISSING) is not namespace.given(k)
    ]


def _writes_to_dict(namespace: Namespace, source: Source) -> list[Write]:
    if _is_untouched(namespace):
        return []
    keys, items = changed_keys(namespace), namespace.items
    if namespace.is_class:  # Python keeps caches there, and the tracker its hooks
        keys = [key for key in keys if key not in ("__slotnames__", "__annotations__", *HOOKS)]
    for key in keys:
        is_seen = namespace.is_whole or key in namespace.read or key in namespace.stored
        if namespace.is_class or not is_seen:
            raise _cannot("changes", Attribute(source, key))
    kept = [key for key in namespace.before if dict.__contains__(items, key)]
    if namespace.is_whole and not all(map(operator.is_, kept, dict.keys(items))):
        raise _cannot("reorders", source)
    return [Write(ITEM, namespace.node, key, ITEM.get(items, key)) for key in keys]


def _writes_to_tensor(held: HeldTensor, buffers: Buffers, source: Source) -> list[Write]:
    tensor, writes = held.tensor, []
    if tensor.grad_fn is not held.grad_fn:
        cause = f"It writes to {source} in place, and autograd follows that."
        raise Refusal(Kind.AUTOGRAD, cause, "Write to a copy, or under torch.no_grad().")
    if (view := buffers.view_of(tensor)) is not held.view and view != held.view:
        writes.append(Write(_PROPERTY, held.node, "data", tensor.detach()))
    if tensor.requires_grad != held.requires_grad:
        writes.append(Write(_PROPERTY, held.node, "requires_grad", tensor.requires_grad))
    if held.grad is not MISSING and tensor.grad is not held.grad:
        writes.append(Write(_PROPERTY, held.node, "grad", tensor.grad))
    return writes


def _are_same(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_are_same, a, b))
    is_comparable = type(a) in (bytes, str, bool) and not disguises.is_disguised(b)
    return a is b or (is_comparable and are_same(a, b))


def note_growth(snapshot: Snapshot) -> list[Source]:
    """Of lists that were read whole. The next recording sees if they are only appended to."""
    sources = snapshot.nodes.sources
    grown = [sources[x.node] for x in snapshot.lists if list.__len__(x.items) > len(x.before)]
    queues = (x for x in snapshot.probes if type(x.value) is collections.deque)
    grown += [sources[x.node] for x in queues if not _are_same(x.question(x.value), x.answer)]
    snapshot.logs.update(source for source in grown if not isinstance(source, Argument))
    return grown


def find_writes(snapshot: Snapshot, buffers: Buffers) -> list[Write]:
    """Once the tracker has stopped."""
    sources, writes = snapshot.nodes.sources, []
    for node, value, question, answer in snapshot.probes:
        if not _are_same(question(value), answer):
            raise _cannot("changes", sources[node])
    for owner, before in snapshot.instances.values():
        now = slot_value(owner, "__dict__")
        is_same = _are_same((*before, *before.values()), (*now, *now.values()))
        if not is_same and id(now) not in snapshot.namespaces:
            raise _cannot("changes, past its class's hooks,", snapshot.nodes.source_of(owner))
    for namespace in snapshot.namespaces.values():
        writes += _writes_to_dict(namespace, sources[namespace.node])
    for slot in snapshot.slots.values():
        if (now := slot_value(slot.owner, slot.name)) is not slot.given:
            if now is MISSING or slot.is_fixed:
                raise _cannot("deletes or replaces", Attribute(sources[slot.node], slot.name))
            writes.append(Write(_SLOT, slot.node, slot.name, now))
    for items in snapshot.lists:
        now = list.copy(items.items)
        if len(now) != len(items.given) or any(map(operator.is_not, now, items.given)):
            writes.append(Write(_ELEMENTS, items.node, None, tuple(now)))
    for watch in snapshot.watched.watches.values():
        length = watch.length + len(watch.appended)
        if len(watch.container) != min(length, getattr(watch.container, "maxlen", None) or length):
            raise _cannot("changes, past its methods,", sources[watch.node])
        if appended := _last(watch.container, len(watch.appended)):
            writes.append(Write(_END, watch.node, len(appended), appended))
    for held in snapshot.tensors:
        writes += _writes_to_tensor(held, buffers, sources[held.node])
    return writes
