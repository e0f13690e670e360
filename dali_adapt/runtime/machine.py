"""What the machine, or the container, leaves this process. None of it may affect an order."""

from __future__ import annotations

import os
import sys

import psutil
import torch

from .cgroups import core_limits, memory_limits

if sys.platform != "win32":
    import resource


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *core_limits()])


def machine_memory() -> int:
    return int(psutil.virtual_memory().total)


def container_memory() -> int | None:
    """The tightest limit on this process's container or job, if there is any."""
    return min((limit for limit, _ in memory_limits()), default=None)


def free_memory() -> int:
    """Bytes that can be taken without swapping. The page cache counts as free."""
    left = (max(0, limit - used) for limit, used in memory_limits())
    return min([int(psutil.virtual_memory().available), *left])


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
