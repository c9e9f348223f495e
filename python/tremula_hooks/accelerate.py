"""Lets Hugging Face's Accelerate and Trainer name Tremula as `torch.compile`'s back end."""

from types import ModuleType
from typing import Any


def extend(module: ModuleType) -> None:
    """It knows back ends from a closed list, which stays as it is for those who ask for another."""
    backends = getattr(module, "DynamoBackend", None)
    if backends is None:
        return
    ours: Any = str.__new__(backends, "TREMULA")
    ours._name_ = ours._value_ = "TREMULA"
    # Early releases of Python 3.11 copy and pickle a member by its name, which ours cannot be.
    ours.__reduce_ex__ = lambda _: (backends, ("TREMULA",))
    backends._missing_ = classmethod(lambda _, value: ours if value == "TREMULA" else None)
