"""A store's own copy of a module's parameters and buffers."""

import itertools
import weakref
from collections.abc import Callable, Iterable

import torch

from tremula.core import locks
from tremula.core.store import Role, Store
from tremula.torch import private
from tremula.torch.dtypes import as_real
from tremula.torch.failures import explaining_failures
from tremula.torch.state.variables import Variables
from tremula.torch.state.watch import TensorWatch, Watches, reach

_CHEAP_BYTES = 1 << 20  # that a call may hash in all, just to warn of a write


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


def _has_memory(x: torch.Tensor) -> bool:
    is_dense = not torch.nn.parameter.is_lazy(x) and x.layout == torch.strided
    return is_dense and x.is_cpu and x.numel() > 0


def overlapping(tensors: dict[str, torch.Tensor]) -> list[tuple[str, str]]:
    """Pairs that lie in the same memory. Each such tensor is in at least one."""
    with private.without_function_hooks():
        starts = [(private.address(x), name) for name, x in tensors.items() if _has_memory(x)]
        pairs, end, longest = [], 0, ""
        for start, name in sorted(starts):
            pairs += [(longest, name)] * (start < end)
            end, longest = max((end, longest), (start + reach(tensors[name]), name))
    return pairs


_all_copies: weakref.WeakSet["ModuleCopy"] = weakref.WeakSet()


class ModuleCopy:
    """Stores that copy the same tensor are peers. What one of them trains reaches the others by way
    of the host."""

    def __init__(self, store: Store, fetch: Callable[[], object], trains: bool) -> None:
        """`fetch` brings the host up to date."""
        self._store, self._fetch, self._trains = store, fetch, trains
        self.tensors: dict[str, torch.Tensor] = {}
        self.written: set[str] = set()  # by some program
        self.follows_all = False  # each edit, also in inference
        self.copies: dict[str, int] = {}  # these are held so many times, on a new first axis
        self._names: dict[int, str] = {}
        self._watches: dict[str, TensorWatch] = {}  # from when host and store last agreed
        self._all_watches: Watches | None = None
        self._behind: set[str] = set()  # a peer has given the host newer values
        self._uses: list[int] = []  # of the storages, when `_aliased` was found
        self._aliased: list[str] = []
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
            self._all_watches = None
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
        self._names, self._watches, self._all_watches = {}, {}, None
        self._behind, self._uses, self._aliased = set(), [], []

    def _living_peers(self) -> list["ModuleCopy"]:
        return [peer for reference in self._peers if (peer := reference())]

    def _own_names(self, peer: "ModuleCopy", names: Iterable[str]) -> set[str]:
        ids = (id(peer.tensors.get(name)) for name in names)
        return {self._names[each] for each in ids if each in self._names}

    def fetch_from_peers(self) -> None:
        """It takes their locks, so the caller must not hold this store's."""
        for peer in self._living_peers():
            if peer._store.host_is_stale and self._own_names(peer, peer.written):
                peer._fetch()

    def catch_up(self) -> None:
        """Takes what peers have given the host."""
        if self._behind:
            self.upload(list(self._behind), for_peers=False)

    def _share(self, names: Iterable[str]) -> None:
        for peer in self._living_peers():
            peer._behind |= peer._own_names(self, names)

    def edited(self) -> list[str]:
        """Those that the host has written since the two last agreed. Use it with hooks off."""
        with locks.copying:
            self._all_watches = self._all_watches or Watches(self._watches.values())
            if not self._all_watches.any_changed():
                return []
            watches = (x for x in self._watches.items() if x[0] not in self._behind)
            return [name for name, watch in watches if watch.has_changed()]

    def overlook(self, names: Iterable[str]) -> None:
        """The host's present values count as no edit."""
        with locks.copying, private.concrete():
            for name in names:
                # An inference model keeps its own copy, so a write to that only earns a warning.
                is_followed = self._trains or name in self.written or self.follows_all
                tensor = self.tensors[name]
                is_cheap = reach(tensor) * len(self.tensors) <= _CHEAP_BYTES
                self._watches[name] = TensorWatch(tensor, is_followed or is_cheap)
            self._all_watches = None

    def aliased(self) -> list[str]:
        """Of those that programs write, the ones that can be read past any hook."""
        watches = {name: self._watches[name] for name in self.written if name in self._watches}
        uses = [*private.use_counts([watch.twin for watch in watches.values()])[1]]
        if uses != self._uses:
            with private.without_function_hooks():
                self._aliased = [name for name, watch in watches.items() if watch.is_aliased()]
            self._uses = uses
        return self._aliased

    def names_of(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        return [self._names[id(x)] for x in tensors if id(x) in self._names]

    def _read(self, name: str, variables: Variables) -> torch.Tensor:
        data = variables.read(variable_name(name))
        data = data[0] if name in self.copies else data
        return (
            torch.view_as_complex(data)
            if self.tensors[name].is_complex() and data.shape[-1:] == (2,)
            else data
        )

    def upload(self, names: Iterable[str] | None = None, for_peers: bool = True) -> None:
        """With `for_peers`, they take these values too, but for an inference model's own."""
        names = list(self.tensors if names is None else names)
        with self._store.lock, locks.copying, private.concrete(), explaining_failures():
            for name in names:
                data = as_real(self.tensors[name].detach().resolve_neg())
                if name in self.copies:
                    data = data.expand(self.copies[name], *data.shape)
                self._store.write(variable_name(name), data.contiguous(), Role.model)
                del data  # which would count as an alias
            self.overlook(names)
            self._behind.difference_update(names)
            if for_peers:
                self._share(names if self._trains else self.written.intersection(names))

    def download(self, keeps_edits: bool = True) -> None:
        """Into the module's own tensors. Of several copies, they get the first."""
        # A model that is being captured may use these weights.
        with self._store.lock, locks.copying, private.concrete():
            self.download_some(self.written.difference(self.edited() if keeps_edits else ()))
            self._store.host_is_stale = False

    def download_some(self, wanted: Iterable[str]) -> None:
        with self._store.lock, locks.copying, private.concrete():
            variables = Variables(self._store, Role.model)
            names = self.written.intersection(wanted) - self._behind
            for name in names:
                own, data = self.tensors[name].detach(), self._read(name, variables)
                if own.shape == data.shape:  # else it was given other data, which stays
                    _without_repeats(own, own).copy_(_without_repeats(data, own))
                del own  # which would count as an alias
            self.overlook(names)
            self._share(names)
