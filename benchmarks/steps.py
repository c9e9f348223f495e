"""Races `tremula.compile` against eager PyTorch, `torch.compile` and JAX, on whole steps."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from jax_steps import LOSSES, in_jax
from step_workloads import STEPS
from timing import Call, seconds_per_call

import tremula


def warmed_up(name: str, wrap: Callable[[Any], Any], fused: bool) -> Call:
    torch.manual_seed(0)
    function, batch, _ = STEPS[name](fused)
    call = functools.partial(wrap(function), *batch)
    for _ in range(4):
        call()
    return call


def race(name: str, with_inductor: bool) -> None:
    calls = {"eager": warmed_up(name, lambda step: step, fused=True)}
    if with_inductor:
        try:
            calls["torch.compile"] = warmed_up(name, torch.compile, fused=True)
        except RuntimeError as error:
            print(f"{name}: torch.compile fails: {str(error).splitlines()[0]}")
    if name in LOSSES:
        calls["JAX"] = in_jax(name, STEPS[name](False))
    calls["Tremula"] = warmed_up(name, tremula.compile(strict=True), fused=False)
    seconds = seconds_per_call(calls)
    ours = seconds.pop("Tremula")
    ratios = ", ".join(f"{theirs / ours:.2f} times {who}" for who, theirs in seconds.items())
    print(f"{name}: {ours * 1e3:.3f} ms a step, {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(STEPS)}")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    for name in args.names or STEPS:
        race(name, not args.no_compile)


if __name__ == "__main__":
    main()
