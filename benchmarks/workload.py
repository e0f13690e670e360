"""What the harness asks of a workload."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dali_adapt.runtime.machine import usable_cores

BACKENDS = ("auto", "torch", "dali")
_CORES = min(16, usable_cores())  # more workers than that take long to start
WORKER_COUNTS = (0, *sorted({max(2, _CORES // share) for share in (4, 2, 1)}))


class Contender(NamedTuple):
    """Variants share a ``name``, and the fastest of them stands for it."""

    name: str
    variant: str
    build: Callable[[str], Iterable[Any]]  # from a device to something that yields an epoch
    baseline: str = "Tuned"  # whose speed this one's is divided by
    target: float | None = None
    also_counts_as: str | None = None


def on_backends(
    build: Callable[..., Any], baseline: str = "Tuned", target: float | None = None
) -> list[Contender]:
    """``build`` takes the backend and then the device. No target binds DALI's CPU mode."""
    return [
        Contender(
            f"DaliLoader, {b}", "", partial(build, b), baseline, None if b == "dali" else target
        )
        for b in BACKENDS
    ]


class Workload(ABC):
    name: str
    step_seconds = 0.0  # how long the pretended training step takes
    cold = False
    whole_epochs = False  # for a contender that does an epoch's work at its start

    def make(self, folder: Path) -> None:  # noqa: B027
        """Write the data, unless it is there, and remember where."""

    @contextmanager
    def prepared(self, folder: Path) -> Iterator[None]:
        self.make(folder)
        yield

    @abstractmethod
    def contenders(self) -> list[Contender]: ...

    @abstractmethod
    def check(self, contender: Contender, batch: Any) -> None:
        """Raise unless the batch equals what an independent reader gives."""

    def drop_page_cache(self) -> None:
        raise NotImplementedError(f"{self.name} has no cold variant")


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:  # of its parent
        return False


def worker_options(workers: int) -> dict[str, Any]:
    return {"num_workers": workers, "persistent_workers": workers > 0}


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A name to write to, so that an interrupted run leaves no file that looks finished."""
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    yield partial
    partial.rename(path)
