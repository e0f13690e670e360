"""Following a user's sampler."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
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
from ..runtime.datasets_private import is_split_by_node
from ..runtime.generators import seeded_globally
from ..runtime.machine import process_group
from .own_state import (
    OTHER_ORDER,
    SamplerPass,
    frozen_state,
    has_own_state,
    once_through,
    restore_if_changed,
    size_of,
)
from .own_values import thawed
from .position import Position, Progress
from .sharding import Shard
from .shuffle import SAMPLER

_INDICES_IN_A_CHECKSUM = 16
_ITEMS_DRAWN_AT_ONCE = 4096
_OF_INTEGERS = (
    *(SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler),
    *(DistributedSampler, range),
)


class SamplerDriver:
    """A loader's dealings with its user's sampler, or with an IterableDataset in its place."""

    def __init__(
        self,
        sampler: Any,
        batch_size: int | None,
        drop_last: bool,
        sharded: bool,
        gives_batches: bool,
        stream: Any,
    ) -> None:
        self._gives_batches = gives_batches
        self._sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last
        self._sharded = sharded
        self._listeners = [*nested(sampler), stream]
        self._stateful = next(filter(has_own_state, nested(sampler)), None)
        self._last: Progress | None = None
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

    def saved(self, last: Progress | None, is_within: bool) -> dict[str, Any] | None:
        """The sampler's own state, if it has one."""
        if self._stateful is None or (state := frozen_state(self._stateful)) is None:
            return None
        own = {"state": thawed(state), "was_spent": last is None or last.own.is_spent}
        return {**own, "pass": last.own.saved()} if last and is_within else own

    def load(self, own: Mapping[str, Any]) -> None:
        if self._stateful is not None:
            restore_if_changed(self._stateful, own["state"])

    def steps(
        self, progress: Progress, position: Position, own: Mapping[str, Any] | None, verify: bool
    ) -> Iterator[Any]:
        """The indices of each step that is left for this rank. ``own`` has just been loaded."""
        start, opening, last = self._items, position.opening, self._last
        if self._stateful is not None:
            progress.own = one = SamplerPass(self._stateful, start, size_of(self._sampler))
            self._last, start = progress, one.items
            if own is not None and position.splits and "pass" in own:
                start, opening = partial(one.items_again, own["pass"], verify), None
            elif own is not None:
                start = partial(one.items_after_loading, own["was_spent"])
            elif last and last.was_a_peek_at(progress.epoch) and last.own.is_as_it_was_left():
                start = partial(one.items_again, last.own.saved(), True)
        return self._steps(progress, start, opening)

    def _steps(
        self, progress: Progress, start: Callable[[], Iterator[Any]], opening: int | None
    ) -> Iterator[Any]:
        _, shard, _, splits = progress.epoch
        items = self._drawn_alike(progress, start) if self._sharded else start()
        first = list(itertools.islice(items, self._batch_size or 1))
        if self._sharded or self.ranks(shard) == 1:
            progress.opening = _checksum(first)
        if opening is not None and progress.opening not in (opening, None):
            warn(OTHER_ORDER)
        items = itertools.chain(first, items)
        if shard.step:
            items = self._gathered(items, progress)
        elif shard.world_size > 1:
            items = shard.of_stream(items)
        items = itertools.islice(items, splits[-1].delivered, None)
        if self._batch_size is None:
            yield from items
            return
        while batch := list(itertools.islice(items, self._batch_size)):
            if len(batch) == self._batch_size or not self._drop_last:
                yield batch

    def _gathered(self, items: Iterator[Any], progress: Progress) -> Iterator[Any]:
        _, shard, _, splits = progress.epoch
        size = getattr(self._sampler, "batch_size", None)
        steps = itertools.pairwise(itertools.chain(shard.whole_batches(items), [([], [])]))
        first = None
        for step, ((own, turn), (_, following)) in enumerate(
            steps, 1 - splits[-1].delivered // shard.step
        ):
            first = first or turn
            if not following and self._gives_batches:
                progress.real_rows[step] = sum(map(len, turn))
                own = _filled(turn, first, size, shard) or own
            elif not following:
                progress.real_rows[step] = len(turn) % (shard.step * shard.world_size)
            yield from own

    def _listener(self) -> Any:
        return next((one for one in self._listeners if hasattr(one, "set_epoch")), None)

    def _items(self) -> Iterator[Any]:
        items = once_through(self._sampler)
        if self._batch_size is not None:
            return items
        return (item.copy() if type(item) is list else item for item in items)  # it may be reused

    def _drawn_alike(self, progress: Progress, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """The same items on every rank, whatever their global generators say or who has peeked."""
        seed, generators = progress.epoch.seed, generators_of(self._sampler)
        if self.generator_states is None or self.generator_states[0] != seed.epoch:
            self.generator_states = seed.epoch, [one.get_state() for one in generators]
        for generator, state in zip(generators, self.generator_states[1], strict=False):
            generator.set_state(state)
        items = None
        for turn in itertools.count():
            drawn: list[Any] = []
            try:
                with seeded_globally(seed.key(SAMPLER, turn)):
                    items = items or start()
                    drawn.extend(itertools.islice(items, _ITEMS_DRAWN_AT_ONCE))
            except Exception:
                yield from drawn
                raise
            if progress.own is not None and progress.is_peek:
                progress.own.note_pause()
            yield from drawn
            if len(drawn) < _ITEMS_DRAWN_AT_ONCE:
                return


def _filled(turn: list[Any], first: list[Any], size: Any, shard: Shard) -> list[Any]:
    """This rank's batch of a batch sampler's last ones, where it has a size to fill them to."""
    if type(size) is not int or shard.world_size == 1 or max(map(len, turn)) > size:
        return []
    rows = itertools.chain(*turn, itertools.cycle(itertools.chain(*first)))
    return [list(itertools.islice(rows, shard.rank * size, (shard.rank + 1) * size))]


def generators_of(sampler: Any) -> list[torch.Generator]:
    found = (getattr(one, "generator", None) for one in nested(sampler))
    return [one for one in found if isinstance(one, torch.Generator)]


def is_distributed(sampler: Any) -> bool:
    return any(isinstance(one, DistributedSampler) for one in nested(sampler))


def splits_itself(sampler_or_stream: Any) -> bool:
    """Whether it says that it gives each rank a part, under one of the names in common use."""
    names = ("num_replicas", "world_size", "num_processes", "dp_size")
    counts = (getattr(one, name, None) for one in nested(sampler_or_stream) for name in names)
    says_so = any(type(count) is int and count > 1 for count in counts)
    return says_so or is_distributed(sampler_or_stream) or is_split_by_node(sampler_or_stream)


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
