"""Makes a part of the module inside DistributedDataParallel, if its code is PyTorch's own."""

import inspect
from typing import Any

import torch

from tremula.source.sites import current
from tremula.torch import private
from tremula.torch.compile.blame import Blame
from tremula.torch.compile.function import IN_PYTORCH, CompiledFunction
from tremula.torch.obstacles import Obstacle
from tremula.torch.reads import trust


class ModulePart(CompiledFunction):
    """Like a site, it acts only while a splitter does."""

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = getattr(current.handler, "attempt_module", None)
        return run(self, args, kwargs) if run else IN_PYTORCH

    @property
    def compiled_calls(self) -> int:
        return self._compiled_calls

    def _refuse(
        self, obstacle: Obstacle | None, has_run: bool = False, blame: Blame | None = None
    ) -> None:
        """Nobody asked for this part. The user's own layers in it have theirs."""


def add_module(module: torch.nn.Module) -> None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    is_librarys = code and trust.of_code(code, {}) is trust.Trust.LIBRARY
    if is_librarys and private.compiled_call(module) is None:
        private.set_compiled_call(module, lambda call: ModulePart(call, strict=False))
