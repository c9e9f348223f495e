"""Times a whole run of any script, plain and under `tremula run --compile`, from an empty cache."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time


def timed_run(launcher: list[str], command: list[str]) -> tuple[float, str]:
    """Gives its seconds, imports and compiling included, and all that it printed."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        finished = subprocess.run(
            [sys.executable, *launcher, *command],
            env=os.environ | {"XDG_CACHE_HOME": cache},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if finished.returncode:
        sys.exit(finished.stdout)
    return time.perf_counter() - start, finished.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--lines", type=int, default=8, help="to show of each side's output")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    launchers = {"plain": [], "compiled": ["-m", "tremula", "run", "--compile"]}
    rounds = [[timed_run(x, args.command) for x in launchers.values()] for _ in range(args.rounds)]
    for name, (_, output) in zip(launchers, rounds[-1]):
        print(f"{name}:", *output.splitlines()[-args.lines :], sep="\n    ")
    plain, compiled = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds))
    print(f"{plain / compiled:.2f} times as fast: {compiled:.1f} s against {plain:.1f} s")


if __name__ == "__main__":
    main()
