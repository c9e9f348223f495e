"""Copies all that a script's names reach into a flat table, and compares two such tables."""

import collections
import contextvars
import enum
import functools
import math
import types
import typing

import numpy as np
import torch
from torch import nn

SCRIPT = "written_step"  # the name of the script's module
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE = 2e-4  # of a tensor's largest element, or of 1
CACHE = type(functools.cache(abs))
PLAIN = (type(None), bool, int, str, bytes, np.integer, np.bool_)


class Floats(typing.NamedTuple):
    values: list
    tolerance: float = TOLERANCE

    def __repr__(self):
        return repr(self.values)

    def is_close(self, other):
        scale = max([1, *(abs(x) for x in self.values if math.isfinite(abs(x)))])
        return len(self.values) == len(other.values) and all(
            a == b or abs(a - b) <= self.tolerance * scale or (a != a and b != b)
            for a, b in zip(self.values, other.values)
        )


def public(attributes):
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


def parts_of(value):
    """What an object holds, by name. Nothing, for those of libraries."""
    if isinstance(value, nn.Module):
        tensors = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
        return public(vars(value)) | dict([*tensors, *value.named_children()])
    if isinstance(value, torch.optim.Optimizer):
        groups = value.param_groups
        return {
            "state": [value.state.get(p) for group in groups for p in group["params"]],
            "rates": [group["lr"] for group in groups],
        }
    if isinstance(value, dict):
        if all(type(key) is str for key in value):
            return value
        # Keys may be addresses, which differ between the twins.
        is_address = any(type(key) is int and key > 2**32 for key in value)
        return dict(enumerate(value.values() if is_address else value.items()))
    if isinstance(value, list | tuple | collections.deque | collections.UserList):
        return dict(enumerate(value))
    if isinstance(value, np.ndarray):
        return dict(enumerate(value.tolist()))
    if isinstance(value, set):
        return dict(enumerate(sorted(value)))
    if isinstance(value, contextvars.ContextVar):
        return {"value": value.get()}
    if isinstance(value, CACHE):
        return {"size": value.cache_info().currsize}
    if isinstance(value, types.ModuleType):
        return public(vars(value))
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if getattr(value, "__module__", None) != SCRIPT or isinstance(value, enum.Enum):
        return {}
    parts = public(getattr(value, "__dict__", {}))
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return parts | {"closure": cells, "defaults": value.__defaults__}
    return parts | {name: getattr(value, name) for name in getattr(type(value), "__slots__", ())}


class Snapshot:
    """`facts` maps a path and an aspect to a plain value."""

    def __init__(self, names):
        self.facts, self.objects, self.storages = {}, {}, {}
        for name, value in names.items():
            self.add(name, value)

    def add(self, path, value):
        if isinstance(value, types.ModuleType) and value.__spec__:  # it was imported
            return
        self.facts[path, "type"] = type(value).__name__
        if isinstance(value, PLAIN):
            self.facts[path, "value"] = value
        elif isinstance(value, float | complex | np.floating):
            self.facts[path, "value"] = Floats([value])
        elif id(value) in self.objects:
            self.facts[path, "identity"] = self.objects[id(value)][0]
        else:
            if not isinstance(value, tuple):
                self.objects[id(value)] = path, value  # it stays alive, so its id is not reused
            if isinstance(value, torch.Tensor):
                self.add_tensor(path, value)
            else:
                for name, part in parts_of(value).items():
                    self.add(f"{path}.{name}", part)

    def add_tensor(self, path, tensor):
        self.facts[path, "form"] = tensor.dtype, tuple(tensor.shape)
        self.facts[path, "autograd"] = tensor.requires_grad, tensor.is_leaf
        try:
            values = tensor.detach().flatten().tolist()
            address = tensor.untyped_storage().data_ptr()
        except RuntimeError:  # the script kept a tensor from inside a transform or a batched pass
            return
        if tensor.is_floating_point():
            values = Floats(values, TOLERANCES.get(tensor.dtype, TOLERANCE))
        self.facts[path, "value"] = values
        self.facts[path, "memory"] = self.storages.setdefault(address, path)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self.add(f"{path}.grad", tensor.grad)


def differs(got, wanted, key):
    a, b = wanted.get(key, ...), got.get(key, ...)
    return a != b and not (isinstance(a, Floats) and isinstance(b, Floats) and a.is_close(b))


def first_difference(got, wanted):
    """The path and the aspect in which two tables of facts differ, or None."""
    if got == wanted:
        return None
    return next((key for key in wanted | got if differs(got, wanted, key)), None)
