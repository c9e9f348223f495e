"""Options that take their replicas and processes from the job."""

from typing import Any, NoReturn

import popdist
import poptorch
from poptorch._option_groups import _DistributedOptions
from tremula.errors import Error


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Error(
        "popdist.poptorch.Options takes its replicas, IPUs and processes from the launcher. Change "
        "poprun's flags, or use poptorch.Options."
    )


class _FixedProcesses(_DistributedOptions):
    configureProcessId = setEnvVarNames = disable = _refuse


class Options(poptorch.Options):
    replicationFactor = useIpuId = _refuse

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        self.set(replication_factor=popdist.getNumLocalReplicas())
        self.Distributed.__class__ = _FixedProcesses
