"""What a Trainer's callbacks ask of the compiled step."""

import warnings
from typing import Any

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")


def accumulation_schedule(trainer: Any) -> Any:
    """The GradientAccumulationScheduler, if there is one."""
    return next((c for c in trainer.callbacks if hasattr(c, "get_accumulate_grad_batches")), None)


def warn_of_gradient_hooks(trainer: Any, is_overridden: Any) -> None:
    hooks = [(c, hook) for c in trainer.callbacks for hook in _GRADIENT_HOOKS]
    own = *_GRADIENT_HOOKS, "backward", "configure_gradient_clipping"
    for owner, hook in hooks + [(trainer.lightning_module, hook) for hook in own]:
        if is_overridden(hook, owner):
            warnings.warn(
                f"On IPUs gradients stay inside the compiled step, so "
                f"{type(owner).__name__}.{hook} cannot see or change them. To clip them, "
                f"use Trainer(gradient_clip_val=...).",
                stacklevel=1,
            )
