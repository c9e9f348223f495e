"""Training speed of two single-core processes, as a multiple of one's. Each has the same batch."""

import argparse
import os
import statistics
import subprocess
import sys
import time

from training import prepared
from workloads import WORKLOADS, Classifier

import popdist


def take_turns(name: str) -> None:
    """The first process trains alone while the second sleeps, then both train together."""
    process, workload = popdist.getInstanceIndex(), WORKLOADS[name]
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[process]])
    calls = [
        prepared(workload, Classifier(workload.network()), workload.batch(), alone)
        for alone in (True, False)
    ]
    ratios = []
    for _ in range(9):
        seconds = []
        for train in calls[process:]:
            train()
            start = time.perf_counter()
            for _ in range(5):
                train()
            seconds.append(time.perf_counter() - start)
        ratios.append(2 * seconds[0] / seconds[-1])
    if process == 0:
        print(f"{name}: two processes train {statistics.median(ratios):.2f} times as fast as one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=WORKLOADS, default="bert_mini")
    args = parser.parse_args()
    if popdist.isPopdistEnvSet():
        return take_turns(args.model)
    poprun = [sys.executable, "-m", "popdist.poprun", "--num-instances=2"]
    subprocess.run([*poprun, sys.executable, __file__, args.model], check=True)


if __name__ == "__main__":
    main()
