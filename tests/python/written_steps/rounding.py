"""Runs PyTorch with other rounding errors, to tell an ill-conditioned script from a fault."""

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

NOISE = 2e-7  # of a tensor's largest element: two units of float32's last place


class OtherRounding(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.random = np.random.default_rng(seed)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if any(each.alias_info for each in operator._schema.returns):
            return result
        return pytree.tree_map_only(torch.Tensor, self.nudged, result)

    def nudged(self, tensor):
        if tensor.dtype != torch.float32:
            return tensor
        finite = tensor.nan_to_num(0, 0, 0)
        if not (finite.view(torch.int32) & 0xF).any():  # its last bits are zero, so it is exact
            return tensor
        noise = torch.tensor(self.random.uniform(-NOISE, NOISE, tensor.shape), dtype=tensor.dtype)
        return tensor + noise * finite.abs().max()
