"""How many threads this process can keep busy."""

import os
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Return the cores that the process may run on, or fewer if its container has a quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    try:
        quota_us, period_us = map(int, _QUOTA.read_text().split())
    except (OSError, ValueError):  # without a quota, the file is absent or says "max"
        return cores
    return min(cores, -(-quota_us // period_us))
