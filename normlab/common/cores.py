"""How many cores there are to share out."""

import os
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may use: a container's quota can be below what it sees."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(min(cores, int(quota) // int(period)), 1)
    except (OSError, ValueError):
        return cores


def requested_threads() -> int | None:
    """What OMP_NUM_THREADS asks for."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(text), 1) if text.isdecimal() else None
