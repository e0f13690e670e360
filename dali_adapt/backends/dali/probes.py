"""What ``dali-adapt doctor`` asks of DALI itself."""

from __future__ import annotations

from typing import Any

from nvidia.dali import backend, fn


def missing_libraries() -> list[str]:
    """DALI's wheels bring neither of these, and load them when a GPU operator needs one."""
    versions = {"cuFFT": backend.GetCufftVersion(), "NPP": backend.GetNppVersion()}
    return [name for name, version in versions.items() if version == -1]


def add_a_random_fraction(node: Any) -> Any:
    """A graph for ``T.Dali``, with one draw for each sample."""
    return node + fn.random.uniform(range=(0.0, 1.0))
