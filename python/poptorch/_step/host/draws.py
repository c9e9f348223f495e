"""Lets a capture see each draw from `random`, NumPy or a generator of the user's."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from poptorch._step.host import generators
from poptorch._step.host.numbers import HostNumbers
from tremula.torch import private
from tremula.torch.fallback import tensors_in
from tremula.torch.obstacles import Pause
from tremula.torch.reads.patches import Patches
from tremula.torch.reads.shadows import Shadows

_NO_DRAWS = {"getstate", "setstate", "get_state", "set_state", "spawn"}


def _shuffled(shuffle: Callable[[Any], None], items: list[Any]) -> list[Any]:
    shuffle(items := list(items))
    return items


class Draws:
    def __init__(self, numbers: HostNumbers, pause: Pause) -> None:
        self._numbers, self._pause = numbers, pause

    def following(self, name: str, method: Any) -> Any:
        if name in _NO_DRAWS or name.startswith("_") or not callable(method):
            return method

        def draw(*args: Any, **kwargs: Any) -> Any:
            if self._pause.depth or not self._numbers.is_recording_here():
                return method(*args, **kwargs)
            if name == "shuffle" and args and type(args[0]) is list:
                args[0][:] = self._numbers.call(_shuffled, (method, args[0]))
                return None
            return self._numbers.call(method, args, kwargs)

        return draw

    def follow_global_generators(self, patches: Patches, shadows: Shadows) -> None:
        for module in generators.GLOBAL:
            for name, member in list(vars(module).items()):
                if generators.is_generator(getattr(member, "__self__", None)):
                    patches.replace(module, name, draw := self.following(name, member))
                    shadows.add_for_users(member, draw)  # as after `from random import uniform`

    def stand_in(self, generator: random.Random | np.random.Generator) -> Any:
        members = {
            "__getattr__": lambda _, name: self.following(name, getattr(generator, name)),
            "__class__": property(lambda _: type(generator)),
        }
        return type(type(generator).__name__, (), members)()

    def from_pytorch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """With `generator=`. NotImplemented if the draw depends on a tensor's values."""
        name = function.__name__
        count = name.endswith("_") or name.endswith("_like")
        if tensors_in((args[count:], kwargs)):
            return NotImplemented
        forms = [(x.shape, x.stride(), x.dtype) for x in args[:count]]
        options: Any = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
        needs_gradient, dtypes = options.pop("requires_grad", False), list[torch.dtype]()

        def draw(*rest: Any, **options: Any) -> np.ndarray:
            with private.concrete():
                like = [torch.empty_strided(shape, strides, dtype=t) for shape, strides, t in forms]
                drawn = function(*like, *rest, **options)
                dtypes[:] = [drawn.dtype]
                return (drawn.float() if drawn.dtype == torch.bfloat16 else drawn).numpy()

        array = self._numbers.call(draw, args[count:], options)
        drawn = self._numbers.tensor_of(array).to(dtypes[0])
        return args[0].copy_(drawn) if name.endswith("_") else drawn.requires_grad_(needs_gradient)
