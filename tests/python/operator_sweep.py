"""Runs PyTorch's operator database through Tremula, values and gradients against eager.

As a program, it sweeps all operators and rewrites docs/operators.md.
"""

import argparse
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import poptorch
import tremula
from operator_report import regression, write_report
from support import Function

OPERATORS = {op.full_name: op for op in op_db}
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-7, torch.float16: 1e-2, torch.bfloat16: 6e-2}
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}

FREE_TO_BREAK_TIES = {"mode", "topk", "kthvalue", "msort"}

# What Tremula's refusals say, and the exclusion that each stands for.
REFUSALS = {
    "has fixed shapes": "The result's shape depends on the data",
    "no values yet": "A tensor's value is needed in Python",
    "A sparse tensor": "Sparse tensors",
    "uint64": "The result is uint64",
}


@dataclass
class Outcome:
    name: str
    checked: int = 0
    fallbacks: set = field(default_factory=set)
    exclusions: set = field(default_factory=set)
    refusals: set = field(default_factory=set)
    faults: list = field(default_factory=list)


class NoticesRandomness(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def is_input(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.numel() > 0 and not leaf.is_complex()


def as_function(op, sample):
    """A function of the sample's tensors, which gives the results and then the gradients."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*inputs):
        given = iter(inputs)
        now = [next(given).clone() if is_input(x) else x for x in leaves]
        sources = [
            x.requires_grad_() for x, old in zip(now, leaves) if is_input(old) and old.requires_grad
        ]
        first, args, kwargs = pytree.tree_unflatten(now, structure)
        with torch.enable_grad():
            result = op(first, *args, **kwargs)
            results = [
                x
                for x in pytree.tree_leaves(sample.output_process_fn_grad(result))
                if getattr(x, "requires_grad", False)
            ]
            seeds = [
                (torch.arange(x.numel()) % 5 * 0.25 + 0.5).view(x.shape).to(x.dtype)
                for x in results
            ]
            gradients = (
                torch.autograd.grad(results, sources, seeds, allow_unused=True)
                if results and sources
                else ()
            )
        return pytree.tree_map_only(
            torch.Tensor, torch.detach, [*pytree.tree_leaves(result), *gradients]
        )

    return function, [x.detach().contiguous() for x in leaves if is_input(x)]


def agrees(got, wanted, tolerance):
    if got.is_complex():
        got, wanted = got.cdouble(), wanted.cdouble()
        return agrees(got.real, wanted.real, tolerance) & agrees(got.imag, wanted.imag, tolerance)
    if not got.is_floating_point():
        return got == wanted
    got, wanted = got.double(), wanted.to(got.dtype).double()
    scale = wanted.nan_to_num(0, 0, 0).abs().median().item() if wanted.numel() else 0
    return torch.isclose(got, wanted, tolerance, tolerance * max(scale, 1), equal_nan=True)


def compare(got, wanted, precise, tolerance):
    """Each element must agree with eager in its own precision, or in double precision."""
    assert len(got) == len(wanted)
    for number, (x, y) in enumerate(zip(got, wanted)):
        if not isinstance(y, torch.Tensor):
            assert x == y, f"result {number} is {x}, not {y}"
            continue
        assert (x.shape, x.dtype) == (y.shape, y.dtype), (
            f"result {number} is {x.dtype}{x.shape}, not {y.dtype}{y.shape}"
        )
        if tolerance is not None:
            limit = max(tolerance, TOLERANCES.get(y.dtype.to_real(), 0))
            right = agrees(x, y, limit)
            if not right.all():
                right |= agrees(x, precise()[number], limit)
            assert right.all(), f"result {number} has {x[~right][:3]}, not {y[~right][:3]}"


def check_sample(op, sample, dtype, outcome):
    try:
        function, inputs = as_function(op, sample)
        with NoticesRandomness() as randomness:
            wanted = function(*inputs)
    except Exception:
        outcome.exclusions.add("Eager PyTorch cannot run it on dense copies on a CPU")
        return
    given = pytree.tree_leaves((sample.input, sample.args))
    if any(isinstance(x, torch.Tensor) and x.is_complex() for x in given):
        outcome.exclusions.add("It takes only complex tensors")
        return
    model = poptorch.inferenceModel(Function(function))
    try:
        got = model(*[x.clone() for x in inputs])
    except poptorch.Error as error:
        reasons = {reason for words, reason in REFUSALS.items() if words in str(error)}
        if not reasons:
            raise
        outcome.refusals |= reasons
        return

    def precise():
        try:
            return function(*[x.double() if x.is_floating_point() else x for x in inputs])
        except RuntimeError:
            return wanted

    if op.name in FREE_TO_BREAK_TIES and inputs and inputs[0].unique().numel() < inputs[0].numel():
        got, wanted = got[:1], wanted[:1]
    only_types = randomness.drew or op.name in UNINITIALISED
    compare(got, wanted, precise, None if only_types else TOLERANCES.get(dtype, 0))
    outcome.checked += 1
    outcome.fallbacks |= set(tremula.inspect(model).fallback_ops)


def check_operator(name, counts):
    """`counts` says how many samples to draw in each type that the operator takes."""
    op, outcome = OPERATORS[name], Outcome(name)
    poptorch.setLogLevel("ERR")
    for dtype, count in counts.items():
        if dtype not in op.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        differentiable = (
            op.supports_autograd
            and dtype.is_floating_point
            and dtype in op.supported_backward_dtypes("cpu")
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
            for number in random.Random(0).sample(range(len(samples)), min(count, len(samples))):
                try:
                    check_sample(op, samples[number], dtype, outcome)
                except Exception as error:
                    outcome.faults.append(
                        f"{name}, {dtype}, sample {number}: {type(error).__name__}: {error}"
                    )
    poptorch.setLogLevel("WARN")
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="sweep just these, and write no page")
    parser.add_argument(
        "--samples", type=int, default=24, help="in float32; a sixth in other types"
    )
    parser.add_argument(
        "--accept", action="store_true", help="rewrite the page despite regressions"
    )
    args = parser.parse_args()
    others = (torch.float16, torch.bfloat16, torch.int64, torch.bool)
    counts = {torch.float32: args.samples} | dict.fromkeys(others, args.samples // 6)
    names = args.names or list(OPERATORS)
    outcomes = []
    with ProcessPoolExecutor(
        mp_context=get_context("fork"), initializer=torch.set_num_threads, initargs=[1]
    ) as pool:
        for outcome in pool.map(check_operator, names, [counts] * len(names)):
            outcomes.append(outcome)
            for fault in outcome.faults:
                print(fault, flush=True)
    regressions = [text for text in map(regression, outcomes) if text]
    print(*regressions, sep="\n")
    if not args.names and (args.accept or not regressions):
        write_report(outcomes, counts)
    sys.exit(bool(regressions) or any(outcome.faults for outcome in outcomes))


if __name__ == "__main__":
    main()
