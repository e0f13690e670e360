"""Limits of containers and jobs, from folders that imitate Linux's."""

import os
from types import SimpleNamespace

import psutil
import pytest

from dali_adapt.runtime import cgroups, machine


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_SELF", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))

    def write(groups, mounts, files):
        lines = [f"1 1 0:1 {root} {tmp_path}/{at} rw shared:1 - {how}" for root, at, how in mounts]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return machine.usable_cores(), machine.container_memory(), machine.free_memory()

    return write


def test_the_tightest_of_nested_groups_binds(lay_out):
    files = {
        "c g/job/cpu.max": "250000 100000\n",
        "c g/job/memory.max": "9000\n",
        "c g/job/memory.stat": "anon 5000\nfile 3000\nshmem 1000\n",
        "c g/job/step/cpu.max": "max 100000\n",
        "c g/job/step/memory.max": "8000\n",
        "c g/job/step/memory.stat": "anon 100\nshmem 0\n",
        "c g/job/step/task/memory.max": "max\n",
        "c g/other/memory.max": "5\n",
    }
    mounts = [("/", r"c\040g", "cgroup2 none rw")]
    assert lay_out("0::/job/step/task\n", mounts, files) == (3, 8000, 3000)


@pytest.mark.parametrize(("root", "folder"), [("/", "pod/"), ("/pod", ""), ("/elsewhere", "")])
def test_version_1(lay_out, root, folder):
    files = {
        f"cpu/{folder}cpu.cfs_quota_us": "200000\n",
        f"cpu/{folder}cpu.cfs_period_us": "100000\n",
        f"mem/{folder}memory.limit_in_bytes": "9223372036854771712\n",
        f"mem/{folder}memory.stat": "hierarchical_memory_limit 7000\ntotal_rss 500\nshmem 9\n",
    }
    mounts = [(root, "cpu", "cgroup x rw,cpu,cpuacct"), (root, "mem", "cgroup x rw,memory")]
    groups = "5:cpuset:/\n4:cpu,cpuacct:/pod\n3:memory:/pod\n0::/\n"
    assert lay_out(groups, mounts, files) == (2, 7000, 6500)


def test_no_limits_and_no_groups(lay_out):
    files = {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
    assert lay_out("1:cpu:/", [("/", "cpu", "cgroup x rw,cpu")], files) == (64, None, 10**6)
    assert lay_out("nonsense", [], {}) == (64, None, 10**6)
