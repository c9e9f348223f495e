"""One sentence on what to change first."""

from tremula.profiles import RECEIVE, SEND, Peak
from tremula.report.measurements import Measurements

# Below this share of the time, a cause is not worth a change.
_NOTABLE = 0.15
# Python's part of a call and its loader's are tens of microseconds or more.
_SHORT_CALL = 1e-3


def advice(run: Measurements, peak: Peak) -> str:
    call, gap = run.seconds_per_call, run.seconds_between_calls
    if not run.kernels:
        return "The program computes nothing, so there is nothing to change."
    if gap > call:
        return (
            f"The model waits {gap / (gap + call):.0%} of the time for its next call: load data "
            "with more workers or DataLoaderMode.Async, and move other work out of the loop."
        )
    on_host = run.shares(lambda kernel: kernel.name if kernel.in_python else "")
    slowest = next((share for share in on_host if share.name), None)
    if slowest and slowest.seconds > _NOTABLE * run.seconds:
        start = f"{slowest.seconds / run.seconds:.0%} of the time goes to"
        if line := dict(run.facts.fallbacks).get(slowest.name):
            return (
                f"{start} {slowest.name}, which runs in PyTorch: write {line} with other operators."
            )
        if slowest.name in (SEND, RECEIVE):
            return f"{start} the other processes: accumulate more gradients for each update."
        return f"{start} {slowest.name}, which runs in Python: take it out of the model."
    if call < _SHORT_CALL:
        return (
            f"A call lasts only {call * 1e6:.0f} microseconds, so its overhead counts: raise "
            f"deviceIterations from {run.facts.iterations}."
        )
    stages = run.shares(lambda kernel: str(kernel.stage))
    if run.facts.exact_stages and stages[0].seconds > (1 + 2 * _NOTABLE) * stages[-1].seconds:
        return (
            f"Stage {stages[0].name} works {stages[0].seconds / stages[-1].seconds:.1f} times as "
            f"long as stage {stages[-1].name}, which waits: move layers out of the first, or unset "
            "TREMULA_PLACEMENT."
        )
    layer = run.shares(lambda kernel: kernel.layer or kernel.line or "the update")[0]
    used = (
        sum(kernel.flops for kernel in run.kernels.values()) / run.seconds / peak.flops_per_second
    )
    largest = f"{layer.name}, the largest part at {layer.seconds / run.seconds:.0%} of the time"
    if used > 0.5:
        return (
            f"The cores already compute at {used:.0%} of their peak: only more cores or a smaller "
            f"model will help, starting with {largest}."
        )
    return (
        f"The cores compute at {used:.0%} of their peak, and otherwise move data: try a larger "
        f"batch for each update, then look at {largest}."
    )
