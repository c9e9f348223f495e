"""Internal tensors that a call returns beside its outputs, under PopART's names."""

import difflib
from collections.abc import Iterable

from tremula.errors import Error

GRADIENT, UPDATED, LOSS_SCALE = "Gradient___", "UpdatedVar___", "finalLossScale"


def tensor_names(state: Iterable[str], trained: Iterable[str]) -> list[str]:
    of_training = [prefix + name for name in trained for prefix in (GRADIENT, UPDATED)]
    return [*state, *of_training, *([LOSS_SCALE] if of_training else [])]


def resolve(name: str, known: list[str]) -> str:
    """Under tracing, names had "model." in front."""
    for spelling in (name, name.replace("model.", "", 1)):
        if spelling in known:
            return spelling
    nearest = "".join(f" Did you mean '{n}'?" for n in difflib.get_close_matches(name, known, 1))
    raise Error(f"There is no tensor '{name}' to anchor; getTensorNames() lists them.{nearest}")
