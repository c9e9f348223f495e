"""Times whole runs, with imports and compiling, from an empty cache, against plain Python's.

Each program in `programs` runs with its library's one line, and under `tremula run --compile`.
A script of your own runs in the second way.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

FOLDER = Path(__file__).parent / "programs"
PROGRAMS = {path.stem: path for path in sorted(FOLDER.glob("*.py")) if path.stem != "harness"}
LAUNCHER = ["-m", "tremula", "run", "--compile"]
MOST_DRIFT = 0.5  # of the weights from eager's, as a share of their move. Rounding errors grow


def timed_run(command: list[str]) -> tuple[float, str]:
    """Gives its seconds, and all that it printed."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        finished = subprocess.run(
            [sys.executable, *command],
            env=os.environ | {"XDG_CACHE_HOME": cache},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if finished.returncode:
        sys.exit(finished.stdout)
    return time.perf_counter() - start, finished.stdout


def median_seconds(commands: dict[str, list[str]], rounds: int, lines: int) -> dict[str, float]:
    """The commands take turns, so that a change in the machine's speed reaches them all."""
    runs = [{way: timed_run(x) for way, x in commands.items()} for _ in range(rounds)]
    for way, (_, output) in runs[-1].items() if lines else ():
        print(f"{way}:", *output.splitlines()[-lines:], sep="\n    ")
    return {way: statistics.median(run[way][0] for run in runs) for way in commands}


def time_script(command: list[str], rounds: int, lines: int) -> None:
    commands = {"plain": command, "compiled": [*LAUNCHER, *command]}
    plain, compiled = median_seconds(commands, rounds, lines).values()
    print(f"{plain / compiled:.2f} times as fast: {compiled:.1f} s against {plain:.1f} s")


def time_program(name: str, rounds: int, lines: int) -> tuple[float, list[float], float]:
    """Gives eager's seconds, each way's speed as a multiple of eager's, and the larger drift."""
    path = str(PROGRAMS[name])
    ways = {"eager": [path], "one line": [path, "--recipe"], "no edit": [*LAUNCHER, path]}
    with tempfile.TemporaryDirectory() as folder:
        commands = {way: [*x, "--result", f"{folder}/{way}"] for way, x in ways.items()}
        eager, *others = median_seconds(commands, rounds, lines).values()
        wanted, *moves = (torch.load(f"{folder}/{way}") for way in ways)
    drift = torch.stack([(x - wanted).norm() for x in moves]).max() / wanted.norm()
    return eager, [eager / seconds for seconds in others], drift.item()


def time_programs(names: list[str], rounds: int, lines: int) -> None:
    print("| Program | Eager | One line | No edit | Drift |\n|---|---|---|---|---|", flush=True)
    rows, strays = [], []
    for name in names:
        eager, speeds, drift = time_program(name, rounds, lines)
        rows.append(speeds)
        cells = f"`{name}`", f"{eager:.1f} s", *(f"{x:.2f}" for x in speeds), f"{drift:.0e}"
        print("|", " | ".join(cells), "|", flush=True)
        if not drift <= MOST_DRIFT:
            strays.append(name)
    means = (f"{statistics.geometric_mean(speeds):.2f}" for speeds in zip(*rows))
    print("| Geometric mean | |", " | ".join(means), "| |")
    if strays:
        sys.exit(f"The weights did not follow eager's in {', '.join(strays)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--lines", type=int, help="to show of each run's output")
    parser.add_argument("--only", action="append", choices=PROGRAMS, help="one of the programs")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its arguments")
    args = parser.parse_args()
    if args.command:
        time_script(args.command, args.rounds, 8 if args.lines is None else args.lines)
    else:
        time_programs(args.only or list(PROGRAMS), args.rounds, args.lines or 0)


if __name__ == "__main__":
    main()
