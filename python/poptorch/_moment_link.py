"""Makes `optimizer.state` show the device's moments, and the device follow what is done to it."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch

import tremula._engine as _engine
from poptorch import _optimizer_formats as formats
from poptorch import optim
from poptorch._step.moments import Moments
from poptorch._step.session import Session
from poptorch._step.settings import OptimizerSettings
from tremula.errors import located
from tremula.log import logger
from tremula.torch import private


class _WatchedState(collections.defaultdict[torch.Tensor, Any]):
    """Tells of each use before it happens."""

    before_use: Callable[[], Callable[[], None] | None] = staticmethod(lambda: None)

    def __reduce__(self) -> Any:
        return collections.defaultdict, (dict,), None, None, iter(self.items())


def _watched(name: str) -> Callable[..., Any]:
    def method(self: _WatchedState, *args: Any, **kwargs: Any) -> Any:
        if tell := self.before_use():
            tell()
        return getattr(collections.defaultdict, name)(self, *args, **kwargs)

    return method


for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__len__"),
    *("__repr__", "get", "items", "keys", "values", "pop", "clear", "update", "setdefault"),
):
    setattr(_WatchedState, _name, _watched(_name))


class MomentLink:
    """At any time either the device or the host has the newer moments, or they agree."""

    optimizer: torch.optim.Optimizer
    settings: OptimizerSettings

    def __init__(self, is_offline: bool) -> None:
        self.session: Session | None = None
        self.weights: dict[str, torch.Tensor] = {}  # as the optimizer knows them
        self._is_offline = is_offline
        self._state: _WatchedState | None = None
        self._fetched: Moments = {}  # also of weights that the optimizer does not hold
        self._device_is_newer = self._host_is_newer = self._device_is_blank = False

    def take(self, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer. Unless it brings moments, it gets the device's."""
        if self._state is not None:
            self._state.before_use = lambda: None
        self.optimizer = optimizer
        self._host_is_newer = bool(optimizer.state)
        self._device_is_newer = not self._host_is_newer
        self._watch()
        if isinstance(optimizer, optim.Optimizer):
            reference = weakref.WeakMethod(self._ipu_state)

            def fetch() -> Any:
                method = reference()
                return method() if method else None

            optimizer._fetch_device_state = fetch

    def _watch(self) -> None:
        self._state = self.optimizer.state = _WatchedState(dict, self.optimizer.state.items())
        self._state.before_use = weakref.WeakMethod(self.fetch)

    def notice_loading(self) -> bool:
        """`load_state_dict` replaces the state."""
        if self.optimizer.state is self._state:
            return False
        self._fetched, self._device_is_newer, self._host_is_newer = {}, False, True
        self._watch()
        return True

    def _held(self) -> dict[str, torch.Tensor]:
        held = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        return {name: weight for name, weight in self.weights.items() if id(weight) in held}

    def fetch(self) -> None:
        """From then on, the host may change them."""
        if not self.session or self._state is None:
            self._host_is_newer = True
            return
        with self.session.store.lock, private.concrete():
            if self._device_is_newer and self.optimizer.state is self._state:
                self._fetched = self.session.moments(self.settings.structure)
                states = formats.to_torch(self._fetched, self.settings)
                for name, weight in self._held().items():
                    if name in states:
                        dict.setdefault(self._state, weight, {}).update(states[name])
            self._device_is_newer, self._host_is_newer = False, True

    def _on_host(self) -> Moments:
        """Those of weights whose state is gone are zero."""
        held, state = self._held(), dict(self.optimizer.state.items())
        given = formats.from_torch({n: state.get(w, {}) for n, w in held.items()}, self.settings)
        moments = {name: own for name, own in self._fetched.items() if name in self.weights}
        for name, own in given.items():
            old = moments.pop(name, {})
            blank = {m: torch.zeros_like(x) for m, x in old.items() if m not in own}
            if not self.settings.traced and not self.settings.structure.counts_steps:
                blank |= {m: x for m, x in old.items() if m == "step"}
            moments[name] = own if self.settings.traced else blank | own
        return moments

    def rename(self, weights: dict[str, torch.Tensor]) -> None:
        """The device starts over, and moments follow their tensors."""
        names = {id(weight): name for name, weight in weights.items()}
        moved = ((names.get(id(self.weights.get(old))), own) for old, own in self._fetched.items())
        self._fetched = {name: own for name, own in moved if name}
        self.weights, self._device_is_blank = weights, True

    def device_has_changed(self) -> None:
        self._device_is_newer, self._host_is_newer, self._device_is_blank = True, False, False

    def host_has_changed(self) -> None:
        self._device_is_newer, self._host_is_newer = False, True

    def push(self) -> None:
        """After a program has been compiled. This may drop it."""
        optimizer, session = self.optimizer, self.session
        assert session
        if isinstance(optimizer, optim.Optimizer) and optimizer.ipu_state_is_dirty:
            optimizer.ipu_state_is_dirty = False
            if optimizer._device_state:
                self._push_ipu_state(session, optimizer._device_state)
            # Since it was loaded or handed back, `optimizer.state` may have been edited.
            state, loaded = (
                dict(dict.items(optimizer.state)),
                vars(optimizer).pop("_loaded_entries", ()),
            )
            is_edited = any(state.get(weight) is not entry for weight, entry in loaded)
            if optimizer._device_state is vars(optimizer).pop("_handed_back", False) or is_edited:
                self._fetched = session.moments(self.settings.structure)
                self._host_is_newer = True
        if self._host_is_newer:
            with private.concrete():
                self._push_torch_state(session)

    def _push_torch_state(self, session: Session) -> None:
        self._device_is_newer = False
        moments = self._on_host()
        lost = [
            n for n in session.optimizer_state.held() if n in self.weights and not moments.get(n)
        ]
        if lost and not self._device_is_blank:
            if self.settings.traced:  # whose first values only a compilation finds
                session.weights.download()
                self._device_is_blank = True
                return session.start_over()
            held = session.moments(self.settings.structure)
            moments |= {n: {m: torch.zeros_like(x) for m, x in held[n].items()} for n in lost}
        self._write(session, moments)

    def _push_ipu_state(self, session: Session, saved: dict[str, Any]) -> None:
        state, settings = saved["ipu_state"], saved["ipu_param"] or {}
        moments, self._device_is_newer = formats.from_ipu(state, self.settings), False
        # Those go by names, which pruning changes. PyTorch's go by the weights' positions.
        moments |= {name: own for name, own in self._on_host().items() if not moments.get(name)}
        held: Any = session.optimizer_state.held()
        given = formats.to_ipu(moments, self.settings)
        for key in formats.to_ipu(held, self.settings).keys() - given.keys():
            logger.warning(
                located(f"The optimizer's state has no '{key}', so the device keeps its own.")
            )
        self._write(session, moments)
        if session.settings.automatic_loss_scaling and "lossScaling_FLOAT" in settings:
            session.variables().write(_engine.LOSS_SCALE, settings["lossScaling_FLOAT"])

    def _write(self, session: Session, moments: Moments) -> None:
        session.optimizer_state.write(moments, self.settings.structure, self.weights)
        session.drop_programs_with_old_counters()
        self.device_has_changed()

    def _ipu_state(self) -> dict[str, Any] | None:
        session = self.session
        if session is None or self._is_offline:
            return None
        with session.store.lock, private.concrete():
            self.fetch()
            if self.optimizer.state is not self._state:
                self._fetched = {}
            moments = self._on_host()
            settings = {"lossScaling_FLOAT": session.variables().read(_engine.LOSS_SCALE)}
            for name, group in self.settings.structure.members:
                if "step" in moments.get(name, ()):
                    replicas = session.settings.weight_groups.get(name)
                    step = moments[name]["step"].repeat([max(replicas) + 1] if replicas else [])
                    moments[name] = moments[name] | {"step": step}
                    rate = torch.tensor(self.settings.values[group]["lr"], device="cpu")
                    settings[f"learningRate___specific___{name}"] = rate
            return {"ipu_state": formats.to_ipu(moments, self.settings), "ipu_param": settings}

    def hand_back(self) -> None:
        """The optimizer outlives the device."""
        self.fetch()
        if isinstance(self.optimizer, optim.Optimizer) and not self.optimizer.ipu_state_is_dirty:
            self.optimizer._device_state = self.optimizer._handed_back = self._ipu_state()
            self.optimizer.ipu_state_is_dirty = True
        self._device_is_blank = True
