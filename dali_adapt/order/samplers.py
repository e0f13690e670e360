"""Following a user's sampler."""

from __future__ import annotations

import contextlib
import itertools
import operator
import random
import zlib
from collections.abc import Iterator
from typing import Any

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

from ..errors import warn
from ..runtime.machine import process_group
from .position import Progress
from .sharding import Shard
from .shuffle import SAMPLER, EpochSeed

_INDICES_IN_A_CHECKSUM = 16
_ITEMS_DRAWN_AT_ONCE = 4096
_OF_INTEGERS = (
    *(SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler),
    *(DistributedSampler, range),
)


class SamplerDriver:
    """A loader's dealings with its user's sampler, or with an IterableDataset in its place."""

    def __init__(
        self, sampler: Any, batch_size: int | None, drop_last: bool, sharded: bool, stream: Any
    ) -> None:
        self._sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last
        self._sharded = sharded
        self._listeners = [*nested(sampler), stream]
        self.told: int | None = None  # the epoch that was last passed on
        self.generator_states: tuple[int, list[torch.Tensor]] | None = None  # at an epoch's start

    @property
    def epoch(self) -> int | None:
        """The sampler's own. Programs often set it without going through the loader."""
        known = getattr(self._listener(), "epoch", None)
        return known if type(known) is int and known >= 0 else self.told

    def tell(self, epoch: int) -> None:
        if (listener := self._listener()) is not None:
            listener.set_epoch(epoch)
            self.told = epoch

    def ranks(self, shard: Shard) -> int:
        """How many split the epoch, whether the loader or the sampler does it."""
        counts = (getattr(one, "num_replicas", None) for one in self._listeners)
        own = next((count for count in counts if type(count) is int), process_group()[1])
        return shard.world_size if self._sharded else own

    def steps(self, progress: Progress, opening: int | None) -> Iterator[Any]:
        """The indices of each step that is left for this rank. ``opening`` is a saved state's."""
        seed, shard, _, splits = progress.epoch
        items = self._drawn_alike(seed) if self._sharded else self._items()
        first = list(itertools.islice(items, self._batch_size or 1))
        if self._sharded or self.ranks(shard) == 1:
            progress.opening = _checksum(first)
        if opening is not None and progress.opening not in (opening, None):
            warn(
                "The sampler does not start this epoch as it did when the state was saved, so the "
                "rest of the epoch may repeat or miss rows. Seed it from the epoch, with a "
                "set_epoch method."
            )
        items = itertools.chain(first, items)
        if shard.world_size > 1:
            items = shard.of_stream(items)
        items = itertools.islice(items, splits[-1].delivered, None)
        if self._batch_size is None:
            yield from items
            return
        while batch := list(itertools.islice(items, self._batch_size)):
            if len(batch) == self._batch_size or not self._drop_last:
                yield batch

    def _listener(self) -> Any:
        return next((one for one in self._listeners if hasattr(one, "set_epoch")), None)

    def _items(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._sampler)
        if self._batch_size is not None:
            return items
        return (item.copy() if type(item) is list else item for item in items)  # it may be reused

    def _drawn_alike(self, seed: EpochSeed) -> Iterator[Any]:
        """The same items on every rank, whatever their global generators say or who has peeked."""
        found = (getattr(one, "generator", None) for one in self._listeners)
        generators = [one for one in found if isinstance(one, torch.Generator)]
        if self.generator_states is None or self.generator_states[0] != seed.epoch:
            self.generator_states = seed.epoch, [one.get_state() for one in generators]
        for generator, state in zip(generators, self.generator_states[1], strict=False):
            generator.set_state(state)
        items = None
        for turn in itertools.count():
            drawn: list[Any] = []
            try:
                with _seeded_globally(seed.key(SAMPLER, turn)):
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
