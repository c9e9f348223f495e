"""A store's own copy of a module's parameters and buffers."""

import itertools
import time
import weakref
from collections.abc import Callable, Container, Iterable

import torch

from tremula.core import locks
from tremula.core.store import Role, Store
from tremula.torch import private
from tremula.torch.dtypes import as_real
from tremula.torch.failures import explaining_failures
from tremula.torch.state.variables import Variables
from tremula.torch.state.watch import QuickWatch, TensorWatch, reach


def variable_name(tensor_name: str) -> str:
    """Exports hold these names."""
    return f"model/{tensor_name}"


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers; tied ones once. Their values may be stale."""
    with private.without_function_hooks():
        return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _without_repeats(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """One place along each axis on which `like` is expanded."""
    return x[tuple(slice(None if stride else 1) for stride in like.stride())]


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1).view(torch.uint8)


_all_copies: weakref.WeakSet["ModuleCopy"] = weakref.WeakSet()


class ModuleCopy:
    """Stores that copy the same tensor are peers. What one of them trains reaches the others by way
    of the host."""

    def __init__(self, store: Store, fetch: Callable[[], object] | None) -> None:
        """`fetch` is for a store that trains, and brings the host up to date."""
        self._store, self._fetch = store, fetch
        self.tensors: dict[str, torch.Tensor] = {}
        self.written: set[str] = set()  # by some program
        self.copies: dict[str, int] = {}  # these are held so many times, on a new first axis
        self._names: dict[int, str] = {}
        self._watches: dict[str, TensorWatch] = {}  # from when host and store last agreed
        self._quick_watch = QuickWatch()
        self._behind: set[str] = set()  # a peer has given the host newer values
        self._suspects: set[str] = set()  # they may have been written unseen
        self._peers: tuple[weakref.ref[ModuleCopy], ...] = ()

    def bind(self, module: torch.nn.Module) -> list[str]:
        """Takes the module's present tensors, and names those that are new."""
        with locks.copying, private.without_function_hooks():
            old = self.tensors
            self.tensors = {name: x for name, x in named_tensors(module).items() if x.numel()}
            self._names = {id(x): name for name, x in self.tensors.items()}
            self._watches = {
                n: w for n, w in self._watches.items() if self.tensors.get(n) is old[n]
            }
            self._quick_watch.watch(self.tensors.values())
            peers = [x for x in _all_copies if x is not self and x._names.keys() & self._names]
            self._peers = tuple(map(weakref.ref, peers))
            for peer in peers:
                peer._peers = tuple(map(weakref.ref, {*peer._living_peers(), self}))
            _all_copies.add(self)
            return [name for name, x in self.tensors.items() if old.get(name) is not x]

    def is_bound_to(self, module: torch.nn.Module) -> bool:
        present = named_tensors(module)
        return all(present.get(name) is tensor for name, tensor in self.tensors.items())

    def forget(self) -> None:
        """For a store that is cleared or dropped."""
        self.tensors, self.written, self.copies = {}, set(), {}
        self._quick_watch = QuickWatch()
        self._names, self._watches, self._behind, self._suspects = {}, {}, set(), set()

    def _living_peers(self) -> list["ModuleCopy"]:
        return [peer for reference in self._peers if (peer := reference())]

    def _own_names(self, peer: "ModuleCopy", names: Iterable[str]) -> set[str]:
        ids = (id(peer.tensors.get(name)) for name in names)
        return {self._names[each] for each in ids if each in self._names}

    def fetch_from_peers(self) -> None:
        """It takes their locks, so the caller must not hold this store's."""
        for peer in self._living_peers():
            if peer._fetch and peer._store.host_is_stale and self._own_names(peer, peer.written):
                peer._fetch()

    def catch_up(self) -> None:
        """Takes what peers have given the host."""
        if self._behind:
            self.upload(list(self._behind), for_peers=False)

    def _share(self, names: Iterable[str]) -> None:
        for peer in self._living_peers():
            peer._behind |= peer._own_names(self, names)

    def suspect(self, tensor: torch.Tensor) -> None:
        for each in (self, *self._living_peers()):
            if name := each._names.get(id(tensor)):
                each._suspects.add(name)

    def _changed(self, among: Container[str] | None) -> list[str]:
        changed = (name for name, watch in self._watches.items() if watch.has_changed())
        return [name for name in changed if among is None or name in among]

    def edited(self, among: Container[str] | None = None) -> list[str]:
        """Those that the host has written since this was last asked. Use it with hooks off."""
        if not self._changed(among) and not self._suspects:
            return []
        with self._store.lock, locks.copying, private.concrete():
            names = self._changed(among)
            suspects = {name for name in self._suspects if among is None or name in among}
            self._suspects -= suspects
            # Where the store has moved on, there is nothing to compare with.
            unknown = self.written if self._store.host_is_stale else set()
            doubts = {*names, *suspects - unknown} - self._behind
            self._watches |= {name: TensorWatch(self.tensors[name]) for name in names}
            variables = Variables(self._store, Role.model)
            return [n for n in sorted(doubts) if n in unknown or not self._agrees(n, variables)]

    def probably_edited(self) -> list[str]:
        """Like `edited`, but a write through `.data` or NumPy may be found some calls late."""
        if not self._quick_watch.is_worth_asking() and not self._suspects:
            return []
        start, names = time.monotonic(), self.edited()
        self._quick_watch.was_asked(start)
        return names

    def _read(self, name: str, variables: Variables) -> torch.Tensor:
        data = variables.read(variable_name(name))
        data = data[0] if name in self.copies else data
        return (
            torch.view_as_complex(data)
            if self.tensors[name].is_complex() and data.shape[-1:] == (2,)
            else data
        )

    def _agrees(self, name: str, variables: Variables) -> bool:
        held, own = self._read(name, variables), self.tensors[name].detach()
        if (held.shape, held.dtype, held.device) != (own.shape, own.dtype, own.device):
            return False
        return _bytes(held).equal(_bytes(own.resolve_neg().contiguous()))

    def upload(self, names: Iterable[str] | None = None, for_peers: bool = True) -> None:
        """With `for_peers`, they will take these values too, if this store trains."""
        names = list(self.tensors if names is None else names)
        with self._store.lock, locks.copying, private.concrete(), explaining_failures():
            for name in names:
                data = as_real(self.tensors[name].detach().resolve_neg())
                if name in self.copies:
                    data = data.expand(self.copies[name], *data.shape)
                self._store.write(variable_name(name), data.contiguous(), Role.model)
                self._watches[name] = TensorWatch(self.tensors[name])
            self._behind.difference_update(names)
            if for_peers and self._fetch:
                self._share(names)

    def download(self, but: Iterable[str] = ()) -> None:
        """Into the module's own tensors. Of several copies, they get the first."""
        # A model that is being captured may use these weights.
        with self._store.lock, locks.copying, private.concrete():
            variables = Variables(self._store, Role.model)
            names = self.written.difference(self._behind, but)
            for name in names:
                own, data = self.tensors[name].detach(), self._read(name, variables)
                if own.shape == data.shape:  # else it was given other data, which stays
                    _without_repeats(own, own).copy_(_without_repeats(data, own))
            self._watches |= {name: TensorWatch(self.tensors[name]) for name in names}
            self._store.host_is_stale = False
            self._share(names)

    def overlapping(self) -> tuple[str, str] | None:
        """Two tensors in the same memory, of which a program writes one."""
        with private.without_function_hooks():
            spans = sorted(
                (x.data_ptr(), x.data_ptr() + reach(x), name) for name, x in self.tensors.items()
            )
        for (_, end, first), (start, _, second) in itertools.pairwise(spans):
            if start < end and self.written & {first, second}:
                return first, second
        return None
