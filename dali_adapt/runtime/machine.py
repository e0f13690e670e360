"""What the machine, or the container, leaves this process. None of it may affect an order."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores or 1
    return min(cores or 1, -(-quota // period))


def free_memory() -> int:
    """Bytes that can be taken without swapping. The page cache counts as free."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, limit - int(usage["anon"]) - int(usage["shmem"]))
    return free


def major_faults() -> int:
    """How often this process has had to wait for a mapped page."""
    return 0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_majflt
