"""What Tremula finds on this machine."""

import platform

import tremula._engine as _engine


def describe_machine() -> dict[str, str]:
    vectors, threads, l1_bytes, l2_bytes = _engine.target()
    return {
        "CPU": _engine.cpu_model().strip() or platform.machine(),
        "Vector unit": vectors,
        "Dot instruction": _engine.dot_instruction() or "none",
        "Threads": str(threads),
        "CPU caches": f"{l1_bytes >> 10} KiB L1, {l2_bytes >> 10} KiB L2",
    }
