"""Options that take their replicas and processes from the job."""

import popdist
import poptorch


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        self.replicationFactor(popdist.getNumLocalReplicas())
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
