"""Runs an optimizer's own `step()` with its hooks, on gradients that a program has computed."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from poptorch import optim
from tremula.errors import Error, strict
from tremula.torch import private
from tremula.torch.dtypes import HALVES


def _is_stock(module: str) -> bool:
    return module.startswith(("torch.", "poptorch."))


def _first_foreign(step: Any) -> Any:
    """Looks through the wrappers of PyTorch and its schedulers. None if all is stock code."""
    while step and _is_stock(getattr(step, "__globals__", {}).get("__name__", "")):
        step = getattr(step, "__wrapped__", None)
    return step


def _has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    if getattr(optimizer.step, "__self__", optimizer) is not optimizer:
        return True
    if (step := _first_foreign(optimizer.step)) is None:
        return False
    kind = type(optimizer)
    if getattr(step, "__func__", step) is not _first_foreign(kind.step):
        return True  # the instance has its own
    # A class that is written from scratch has its `step` traced.
    bases = (base for base in kind.__mro__ if base is not torch.optim.Optimizer)
    return any("step" in vars(base) and _is_stock(base.__module__) for base in bases)


def is_needed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step runs any of the user's code."""
    has_hooks = any(hook is not optim._before_step for hook in private.step_hooks(optimizer))
    return (has_hooks or _has_own_step(optimizer)) and not strict()


def check(optimizer: torch.optim.Optimizer) -> None:
    name = type(optimizer).__name__
    if getattr(optimizer, "use_tf_variant", False):
        raise Error(
            f"{name} has step hooks or its own step(), so it steps in PyTorch, which lacks "
            "use_tf_variant. Leave that out, or do the hooks' work between calls."
        )
    try:
        if step := _first_foreign(type(optimizer).step):
            inspect.signature(step).bind(optimizer)
    except TypeError as error:
        raise Error(
            f"A training model calls {name}.step() without arguments ({error}), and has no "
            "closure to give it. Use another optimizer, or tremula.compile."
        ) from None


def _rounded_at_random(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    near = x.to(dtype)
    far = near.nextafter(torch.where(x > near, torch.inf, -torch.inf).to(dtype))
    chance = (x - near) / (far.float() - near)
    return torch.where(torch.rand_like(x) < chance, far, near)


class HostStep:
    """One update. Hooks see the weights and `.grad` in their own types, as in eager PyTorch. The
    step between them follows the device: its arithmetic is float32 for half types."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        gradients: dict[torch.Tensor, torch.Tensor | None],
        rounds_at_random: bool,
        publish: Callable[[], None],
    ) -> None:
        """`gradients` has all of the model's weights. `publish` gives them to the device."""
        self._optimizer, self._gradients = optimizer, gradients
        self._rounds_at_random, self._publish = rounds_at_random, publish
        self._narrow: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}  # data and .grad
        self._depth = 0  # PyTorch runs the hooks again for `super().step()`
        self._untracked = contextlib.ExitStack()

    def run(self) -> None:
        with (
            self._showing_gradients(),
            private.innermost_step_hooks(self._optimizer, self._before, self._after),
        ):
            try:
                self._optimizer.step()
            finally:
                self._untracked.close()
                self._round_back()
                self._publish()

    @contextlib.contextmanager
    def _showing_gradients(self) -> Iterator[None]:
        """They go afterwards, or a loop that also calls `step()` itself would apply them twice."""
        with private.without_subclass_hooks():
            earlier = {weight: weight.grad for weight in self._gradients}
            for weight, gradient in self._gradients.items():
                weight.grad = None if gradient is None else gradient.to(weight.dtype)
        try:
            yield
        finally:
            with private.without_subclass_hooks():
                for weight, gradient in earlier.items():
                    weight.grad = gradient

    def _before(self, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        if not _has_own_step(self._optimizer):
            # The weights are up to date, and tracking each use of them would double the time.
            self._untracked.enter_context(private.without_subclass_hooks())
        for group in self._optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight in self._gradients:
                    self._widen(weight, weight.grad)
                    self._dampen_first_step(weight, group)

    def _after(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._round_back()
            self._untracked.close()
            self._publish()  # a hook may run another executor of this module

    def _widen(self, weight: torch.Tensor, shown: torch.Tensor) -> None:
        if weight.dtype in HALVES:
            exact = self._gradients[weight]
            if exact is None or not exact.to(weight.dtype).equal(shown):
                exact = shown.float()
            self._narrow[weight] = weight.data, shown
            weight.grad = None
            weight.data = weight.data.float()
            weight.grad = exact
        state = self._optimizer.state.get(weight, {})
        for key, value in state.items():
            if torch.is_tensor(value) and value.dtype in HALVES:
                state[key] = value.to(weight.dtype)

    def _dampen_first_step(self, weight: torch.Tensor, group: dict[str, Any]) -> None:
        """The device's velocity starts at zero, and a hook must not change that."""
        is_dampened = group.get("momentum") and group.get("dampening")
        if is_dampened and isinstance(self._optimizer, torch.optim.SGD):
            state = self._optimizer.state[weight]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(weight.data)

    def _round_back(self) -> None:
        while self._narrow:
            weight, (data, shown) = self._narrow.popitem()
            wide = weight.data
            data.copy_(_rounded_at_random(wide, data.dtype) if self._rounds_at_random else wide)
            weight.grad = None
            weight.data = data
            weight.grad = shown
