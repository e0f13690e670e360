"""Following a user's sampler, and what frameworks find in its place when there is none."""

from __future__ import annotations

import contextlib
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DistributedSampler

from .epochs import Progress
from .errors import warn
from .order import SAMPLER
from .settings import Settings
from .sharding import process_group

_INDICES_IN_A_CHECKSUM = 16


def sampled_steps(settings: Settings, progress: Progress, opening: int | None) -> Iterator[Any]:
    """The indices of each step that is left for this rank. ``opening`` is from a saved state."""
    draw, share, _, deals = progress.epoch
    assert settings.user_sampler is not None
    with contextlib.ExitStack() as stack:
        if settings.shard:  # ranks must draw alike, and torch's samplers draw when they start
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(draw.key(SAMPLER))
        items = iter(settings.user_sampler)
        first = list(itertools.islice(items, settings.step_size))
    if settings.shard or not _differs_by_rank(settings):
        progress.opening = _checksum(first)
    if opening is not None and progress.opening not in (opening, None):
        warn(
            "The sampler does not start this epoch as it did when the state was saved, so the rest "
            "of the epoch may repeat or miss rows. Seed it from the epoch, with a set_epoch method."
        )
    items = itertools.chain(first, items)
    if share.world_size > 1:
        items = share.of_stream(items)
    items = itertools.islice(items, deals[-1].delivered, None)
    if settings.batch_size is None:
        yield from items
        return
    while batch := list(itertools.islice(items, settings.batch_size)):
        if len(batch) == settings.batch_size or not settings.drop_last:
            yield batch


def _differs_by_rank(settings: Settings) -> bool:
    return process_group()[1] > 1 or is_distributed(settings.user_sampler)


def is_distributed(sampler: Any) -> bool:
    return any(isinstance(one, DistributedSampler) for one in nested(sampler))


def nested(sampler: Any) -> list[Any]:
    """A sampler, and the one that it wraps."""
    return [sampler, getattr(sampler, "sampler", None)]


def _checksum(items: list[Any]) -> int | None:
    """None for keys that are not integers, and for a batch that can be iterated only once."""
    if items and isinstance(items[0], (list, tuple, range)):
        items = list(items[0])
    try:
        numbers = list(map(operator.index, items[:_INDICES_IN_A_CHECKSUM]))
    except TypeError:
        return None
    return zlib.crc32(repr(numbers).encode())


class _Loader(Protocol):
    def set_epoch(self, epoch: int) -> None: ...

    def _rows_per_epoch(self) -> int: ...

    def _coming_rows(self) -> Iterable[int]: ...


class OwnSampler:
    """This rank's part of the loader's own order. Frameworks call ``set_epoch`` here."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return self._loader._rows_per_epoch()

    def __iter__(self) -> Iterator[int]:
        """The rows of the coming epoch, which this does not use up."""
        return iter(self._loader._coming_rows())


@dataclass(frozen=True)
class BatchingFacts:
    """Not iterable, so that a framework which would rebuild a DataLoader from it fails aloud."""

    sampler: Any
    batch_size: int
    drop_last: bool
    count: Callable[[], int]

    def __len__(self) -> int:
        return self.count()
