"""Runs many random sequences of calls, through `tremula.compile` or through PopTorch executors."""

import argparse
import collections
import logging
import sys
import traceback

import call_sequences
import executor_sequences
from tremula.log import logger


def compiled_function(seed):
    facts, calls = call_sequences.check_sequence(seed)
    return {"compiled calls": calls, "calls in PyTorch": facts.eager_calls}


def executors(seed):
    return {"sequences that differ after a warning": executor_sequences.check_sequence(seed)}


def main():
    kinds = {"compile": compiled_function, "executors": executors}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    logger.handlers = [logging.NullHandler()]
    failures, totals = 0, collections.Counter()
    for seed in range(args.first, args.first + args.count):
        try:
            totals.update(kinds[args.kind](seed))
        except Exception:
            failures += 1
            print(f"Sequence {seed}:", traceback.format_exc(limit=-3), flush=True)
    print(f"{failures} of {args.count} sequences fail.")
    print(", ".join(f"{count:d} {what}" for what, count in totals.items()))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
