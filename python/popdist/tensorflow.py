"""Takes a TensorFlow configuration's replicas from the launcher."""

from typing import Any

import popdist
from tremula.errors import located


def set_ipu_config(config: Any, ipus_per_replica: int = 1, configure_device: bool = True) -> Any:
    if popdist.getNumInstances() > 1:
        raise NotImplementedError(
            located("TensorFlow runs in one process only. Give poprun --num-instances 1.")
        )
    if configure_device:
        config.auto_select_ipus = popdist.getNumLocalReplicas() * ipus_per_replica
    return config
