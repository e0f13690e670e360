"""Following a user's sampler, and what frameworks find in its place when there is none."""

from __future__ import annotations

import contextlib
import itertools
import operator
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..engines.settings import Settings
from ..errors import warn
from .position import Progress
from .sharding import Share, process_group
from .shuffle import SAMPLER, Draw

_INDICES_IN_A_CHECKSUM = 16
_ITEMS_DRAWN_AT_ONCE = 4096
_OF_INTEGERS = (
    *(SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler),
    *(DistributedSampler, range),
)


class Following:
    """A loader's dealings with its user's sampler, or with an IterableDataset in its place."""

    def __init__(self, settings: Settings, stream: Any) -> None:
        self._settings = settings
        self._listeners = [*nested(settings.user_sampler), stream]
        self._told: int | None = None
        self._first_draws: tuple[int, list[torch.Tensor]] | None = None

    @property
    def epoch(self) -> int | None:
        """The sampler's own. Programs often set it without going through the loader."""
        known = getattr(self._listener(), "epoch", None)
        return known if type(known) is int and known >= 0 else self._told

    def tell(self, epoch: int) -> None:
        if (listener := self._listener()) is not None:
            listener.set_epoch(epoch)
            self._told = epoch

    def ranks(self, share: Share) -> int:
        """How many split the epoch, whether the loader or the sampler does it."""
        counts = (getattr(one, "num_replicas", None) for one in self._listeners)
        own = next((count for count in counts if type(count) is int), process_group()[1])
        return share.world_size if self._settings.shard else own

    def steps(self, progress: Progress, opening: int | None) -> Iterator[Any]:
        """The indices of each step that is left for this rank. ``opening`` is a saved state's."""
        settings, (draw, share, _, deals) = self._settings, progress.epoch
        items = self._drawn_alike(draw) if settings.shard else self._items()
        first = list(itertools.islice(items, settings.step_size))
        if settings.shard or self.ranks(share) == 1:
            progress.opening = _checksum(first)
        if opening is not None and progress.opening not in (opening, None):
            warn(
                "The sampler does not start this epoch as it did when the state was saved, so the "
                "rest of the epoch may repeat or miss rows. Seed it from the epoch, with a "
                "set_epoch method."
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

    def _listener(self) -> Any:
        return next((one for one in self._listeners if hasattr(one, "set_epoch")), None)

    def _items(self) -> Iterator[Any]:
        assert self._settings.user_sampler is not None
        items = iter(self._settings.user_sampler)
        if self._settings.batch_size is not None:
            return items
        return (item.copy() if type(item) is list else item for item in items)  # it may be reused

    def _drawn_alike(self, draw: Draw) -> Iterator[Any]:
        """The same items on every rank, whatever their global generators say or who has peeked."""
        found = (getattr(one, "generator", None) for one in self._listeners)
        generators = [one for one in found if isinstance(one, torch.Generator)]
        if self._first_draws is None or self._first_draws[0] != draw.epoch:
            self._first_draws = draw.epoch, [one.get_state() for one in generators]
        for generator, state in zip(generators, self._first_draws[1], strict=False):
            generator.set_state(state)
        items = None
        for turn in itertools.count():
            drawn: list[Any] = []
            try:
                with _seeded_globally(draw.key(SAMPLER, turn)):
                    items = items or self._items()
                    drawn.extend(itertools.islice(items, _ITEMS_DRAWN_AT_ONCE))
            except Exception:
                yield from drawn
                raise
            yield from drawn
            if len(drawn) < _ITEMS_DRAWN_AT_ONCE:
                return


@contextlib.contextmanager
def _seeded_globally(key: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key)
            random.seed(key)
            np.random.seed(key % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def is_distributed(sampler: Any) -> bool:
    return any(isinstance(one, DistributedSampler) for one in nested(sampler))


def nested(sampler: Any) -> list[Any]:
    """A sampler, and the one that it wraps."""
    return [sampler, getattr(sampler, "sampler", None)]


def gives_fixed_rows(sampler: Any, batches: bool) -> bool:
    """Whether it is known to give row numbers, and to take no notice of the loop."""
    if batches and type(sampler) is BatchSampler:
        return gives_fixed_rows(sampler.sampler, batches=False)
    if isinstance(sampler, (list, tuple, np.ndarray, torch.Tensor)):
        if batches:
            return all(gives_fixed_rows(batch, batches=False) for batch in sampler[:1])
        return all(np.ndim(row) == 0 and hasattr(row, "__index__") for row in sampler[:1])
    return not batches and type(sampler) in _OF_INTEGERS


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

    def _row_count(self) -> int: ...

    def _coming_rows(self) -> Iterable[int]: ...


class OwnSampler:
    """This rank's rows. Frameworks call ``set_epoch`` here."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return self._loader._row_count()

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
