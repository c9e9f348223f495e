"""Makes the trainer's counters and learning rates data, which the executor reads at each call."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from poptorch._step.context import changing_number

# By their paths from the trainer. A module's own counters read these.
_COUNTERS = (
    *("global_step", "current_epoch", "max_epochs", "max_steps"),
    *("num_training_batches", "is_last_batch", "state.stage"),
    *("fit_loop.batch_idx", "fit_loop.total_batch_idx"),
    *("fit_loop.epoch_loop.batch_idx", "fit_loop.epoch_loop.total_batch_idx"),
    "fit_loop.epoch_loop.global_step",
)


class _Asking(threading.local):
    """One counter is computed from another, which must then give its plain value."""

    is_active = False

    def counter(self, read: Callable[[Any], Any], owner: Any) -> Any:
        if self.is_active:
            return read(owner)
        self.is_active = True
        try:
            return changing_number(functools.partial(read, owner))
        finally:
            self.is_active = False


_asking = _Asking()


def _changing_attribute(kind: type, name: str) -> Any:
    member = getattr(kind, name, None)
    if not isinstance(member, property):
        member = property(lambda x: vars(x)[name], lambda x, new: vars(x).update({name: new}))
    assert member.fget
    getter = functools.partial(_asking.counter, member.fget)
    return mock.patch.object(kind, name, member.getter(getter))


def _rate_of_group(optimizer: Any, number: int) -> Any:
    return optimizer.param_groups[number]["lr"]  # loading a state replaces the groups


def _last_rate(scheduler: Any, number: int) -> Any:
    return scheduler.get_last_lr()[number]


def _changing_rates(trainer: Any, patches: contextlib.ExitStack) -> None:
    def replace(items: Any, key: Any, question: Callable[[], Any]) -> None:
        if type(items[key]) in (int, float):
            patches.callback(operator.setitem, items, key, items[key])
            items[key] = changing_number(question)

    for optimizer in trainer.optimizers:
        for number, group in enumerate(optimizer.param_groups):
            replace(group, "lr", functools.partial(_rate_of_group, optimizer, number))
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        rates = getattr(scheduler, "_last_lr", ())
        for number in range(len(rates)):
            replace(rates, number, functools.partial(_last_rate, scheduler, number))


@contextlib.contextmanager
def as_data(trainer: Any) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for path in _COUNTERS:
            *owners, name = path.split(".")
            kind = type(functools.reduce(getattr, owners, trainer))
            patches.enter_context(_changing_attribute(kind, name))
        _changing_rates(trainer, patches)
        yield
