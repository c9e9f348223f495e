"""Lowerings of ATen operators to the IR. To add one, write a function under `@lowers` here."""

from tremula.torch.capture.ops import (  # noqa: F401 (importing a family registers it)
    activations,
    attention,
    composites,
    contractions,
    counting,
    creation,
    fourier,
    grid_sampling,
    indexing,
    linear_algebra,
    losses,
    masks,
    normalization,
    pointwise,
    pooling,
    random,
    reductions,
    resampling,
    shapes,
    special,
    triangular,
)
from tremula.torch.capture.ops.complex_numbers import find_complex_form
from tremula.torch.capture.ops.decompositions import find_decomposition
from tremula.torch.capture.ops.preconditions import find_precondition
from tremula.torch.capture.ops.registry import (
    Call,
    Lowering,
    find_lowering,
    find_recorded_lowering,
    fitted,
)
from tremula.torch.capture.ops.shapes import COPYING_VIEWS
from tremula.torch.capture.ops.traps import trap_floating_point

__all__ = [
    "COPYING_VIEWS",
    "Call",
    "Lowering",
    "find_complex_form",
    "find_decomposition",
    "find_lowering",
    "find_precondition",
    "find_recorded_lowering",
    "fitted",
    "trap_floating_point",
]
