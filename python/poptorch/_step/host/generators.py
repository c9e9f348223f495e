"""The states of Python's, NumPy's and PyTorch's random generators, and of arrays."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from tremula.torch import private

GLOBAL = random, np.random
_KINDS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_TorchGenerator = torch.Generator


def is_generator(value: Any) -> bool:
    """Of its own. PyTorch's default one is followed by the engine."""
    is_seedable = issubclass(type(value), _KINDS) and type(value) is not random.SystemRandom
    return is_seedable and value is not torch.default_generator


def is_pytorchs(source: Any) -> bool:
    return type(source) is _TorchGenerator


def state_of(source: Any) -> Any:
    if type(source) is np.ndarray:
        return source.copy()
    if is_pytorchs(source):
        with private.concrete():
            return source.get_state().tolist()
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    return source.getstate() if hasattr(source, "getstate") else source.get_state(legacy=False)


def set_state(source: Any, state: Any) -> None:
    if type(source) is np.ndarray:
        source[...] = state
    elif is_pytorchs(source):
        with private.concrete():
            source.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    else:
        (source.setstate if hasattr(source, "setstate") else source.set_state)(state)


def are_equal(first: Any, second: Any) -> bool:
    """Of states, some of which hold arrays."""
    return pickle.dumps(first) == pickle.dumps(second)
