"""A private class of PopTorch that libraries import wherever an IPU is available."""

import torch

from poptorch._arguments import BoundForward


class ArgsParser:
    """Libraries derive from it to describe a call. Executors read `forward`'s signature instead."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._varnames = BoundForward(model, None).names
