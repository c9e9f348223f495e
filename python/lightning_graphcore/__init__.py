"""Lightning on virtual IPUs.

These classes serve both `lightning` and `pytorch_lightning`: the Trainer that gets one adds its own
package's base class to it.
"""

from lightning_graphcore.accelerator import IPUAccelerator
from lightning_graphcore.precision import IPUPrecision
from lightning_graphcore.strategy import IPUStrategy

__all__ = ["IPUAccelerator", "IPUPrecision", "IPUStrategy"]
