"""The limits that Linux's control groups, of version 1 or 2, set on this process."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def core_limits() -> Iterator[int]:
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        with contextlib.suppress(ValueError):  # no such files, or the quota is "max"
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                yield -(-quota // period)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and how much of it is taken by what the kernel cannot drop."""
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        stat = {k: int(v) for k, v in zip(words[::2], words[1::2], strict=False) if v.isdecimal()}
        names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        used = sum(stat.get(name, 0) for name in names)
        for word in (*_words(group / "memory.max"), *_words(group / "memory.limit_in_bytes")):
            if word.isdecimal():
                yield int(word), used
        if "hierarchical_memory_limit" in stat:  # also of groups above what is mounted
            yield stat["hierarchical_memory_limit"], used


def _groups(controller: str) -> Iterator[Path]:
    """The folder of this process's group, and of each above it, whose limits bind it too."""
    own = {}
    for line in _text(_SELF / "cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_SELF / "mountinfo").splitlines():
        where, _, what = (part.split() for part in line.partition(" - "))
        if len(where) < 5 or not what or what[0] not in own:
            continue
        if what[0] == "cgroup2" or controller in what[-1].split(","):
            root, folder = map(_unescaped, where[3:5])
            group = own[what[0]]
            # A container may be told its group's name on the host, and have only that mounted.
            inside = group.is_relative_to(root) and ".." not in group.parts
            below = group.relative_to(root) if inside else PurePosixPath()
            yield from (Path(folder, level) for level in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
