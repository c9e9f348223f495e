"""Where an IPU differed from eager PyTorch and correct programs depend on that, so it stays."""

import enum


class Difference(enum.Enum):
    """What happens, and how to get eager's result. docs/compatibility.md has the same table."""

    OWN_WEIGHTS = (
        "An inference model keeps its own copy of the weights",
        "Call its `copyWeightsToDevice()` after a write",
    )
    SHARED_MODE = (
        "When a module is switched to another executor's mode, this executor keeps its own",
        "Call this executor's own `train()` or `eval()`",
    )
    LOSS = (
        "The loss is the last one that PyTorch's loss functions give, not what is made of it",
        "Wrap the result in `poptorch.identity_loss(result, 'none')`",
    )
    MOMENTS = (
        "A new optimizer given to `setOptimizer` takes over the moments, unless it has its own",
        "Call `destroy()`, and wrap the module again",
    )
    DAMPENING = ("SGD's `dampening` also shortens the first step", "Use `tremula.compile`")
    STATISTICS = (
        "An inference model does not update the running statistics of a layer in training mode",
        "Call `eval()` to use them, or `trainingModel` to update them",
    )
    COPIED_CONTAINERS = (
        "Lists and dicts among the arguments are copies, so `forward` cannot add to yours",
        "Return what you need",
    )
    SATURATION = (
        "float16 stops at ±65,504, and does not overflow",
        "Use bfloat16 or float32",
    )

    def warning(self, occasion: str) -> str:
        effect, way_out = self.value
        return f"{occasion} {effect}, as on an IPU. {way_out}.".replace("`", "").lstrip()
