"""Runs many random sequences of calls, through `tremula.compile` or through PopTorch executors."""

import argparse
import collections
import concurrent.futures
import functools
import gc
import logging
import math
import multiprocessing
import os
import sys
import tempfile
import traceback

import torch

import call_sequences
import executor_sequences
import size_sequences
from tremula.log import logger
from tremula.torch.compile.budget import Budget
from warm_cache import from_a_warm_cache
from written_steps import runner, shrinker


def compiled_function(sequences, seed):
    facts, calls = sequences.check_sequence(seed)
    return {"compiled calls": calls, "calls in PyTorch": facts.eager_calls}


def executors(seed):
    executor_sequences.check_sequence(seed)
    return {"equal": 1}


def written_step(seed, shrink, is_split=False):
    outcome = runner.check_seed(seed, is_split)
    if outcome.aspect:
        print(f"Seed {seed}: {shrinker.shrink(outcome) if shrink else outcome}", flush=True)
    return {
        "equal": not outcome.aspect,
        "compiled": outcome.is_compiled,
        "failed": bool(outcome.aspect),
        "written anew since rounding decided their results": outcome.ill_conditioned,
    }


def counts(check, seed):
    try:
        return check(seed)
    except Exception:
        print(f"Seed {seed}:", traceback.format_exc(limit=-3), flush=True)
        return {"failed": 1}


def start_worker(jobs, caches):
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=caches)
    logger.handlers = [logging.NullHandler()]
    Budget.START = math.inf  # a sequence is too short to earn its programs
    if jobs > 1:
        torch.set_num_threads(1)
    gc.freeze()  # or each full collection would visit all of PyTorch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["compile", "sizes", "executors", "steps", "parts"])
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="processes to share the seeds")
    parser.add_argument("--shrink", action="store_true", help="cut down each step that fails")
    parser.add_argument("--warm", action="store_true", help="run each again from the disk cache")
    args = parser.parse_args()
    steps = functools.partial(written_step, shrink=args.shrink)
    check = {
        "compile": functools.partial(compiled_function, call_sequences),
        "sizes": functools.partial(compiled_function, size_sequences),
        "executors": executors,
        "steps": steps,
        "parts": functools.partial(steps, is_split=True),
    }[args.kind]
    check = functools.partial(from_a_warm_cache, check) if args.warm else check
    seeds = range(args.first, args.first + args.count)
    totals = collections.Counter(failed=0)
    with (
        tempfile.TemporaryDirectory() as caches,
        concurrent.futures.ProcessPoolExecutor(
            args.jobs, multiprocessing.get_context("spawn"), start_worker, (args.jobs, caches)
        ) as pool,
    ):
        for each in pool.map(functools.partial(counts, check), seeds):
            totals.update(each)
    print(f"Of {args.count} seeds:", ", ".join(f"{n:d} {what}" for what, n in totals.items()))
    sys.exit(totals["failed"] > 0)


if __name__ == "__main__":
    main()
