"""Imports XLA's HLO into the engine's IR."""

# Each of these adds its lowerings to the importer's table.
from tremula.tensorflow.hlo import (  # noqa: F401
    contractions,
    control,
    indexing,
    markers,
    pointwise,
    random,
    reductions,
    shapes,
)
