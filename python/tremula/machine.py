"""What Tremula finds on this machine."""

import platform
import re
from pathlib import Path

import tremula._engine as _engine


def describe_machine() -> dict[str, str]:
    vectors, threads, l1_bytes, l2_bytes = _engine.target()
    # Arm's kernels give no name.
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "CPU": names[0] if names else platform.machine(),
        "Vector unit": vectors,
        "Dot instruction": _engine.dot_instruction() or "none",
        "Threads": str(threads),
        "CPU caches": f"{l1_bytes >> 10} KiB L1, {l2_bytes >> 10} KiB L2",
    }
