"""What the machine, or the container, leaves this process. None of it may affect an order."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import psutil
import torch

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


def process_group() -> tuple[int, int]:
    """The rank and the world size. No group is one rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def ranks_on_this_machine(world_size: int) -> int:
    """As the launcher says. Without one, a rank for each GPU, or all of them here."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdecimal():
            return max(1, int(os.environ[name]))
    world_size = max(world_size, process_group()[1])
    return 1 if world_size == 1 else min(world_size, torch.cuda.device_count() or world_size)
