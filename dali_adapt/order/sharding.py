"""Which part of an epoch a rank takes. Ranks agree by arithmetic, and never talk to each other."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..runtime.machine import process_group

Item = TypeVar("Item")
ShardArgument = bool | tuple[int, int] | None

REMAINDERS = ("pad", "drop", "keep")


class ShardProgress(NamedTuple):
    """What was left of an epoch was split over so many ranks, and each delivered so much of it."""

    world_size: int
    delivered: int


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1
    remainder: str = "pad"

    def count(self, total: int) -> int:
        """How many of ``total`` items this rank takes."""
        each, extra = divmod(total, self.world_size)
        takes_one_more = {"pad": extra > 0, "drop": False, "keep": self.rank < extra}
        return each + takes_one_more[self.remainder]

    def spans(self, length: int, splits: Sequence[ShardProgress]) -> list[range]:
        """The positions that this rank has yet to deliver. The last split is the one under way."""
        if self.world_size == len(splits) == 1:  # short epochs would feel the rest
            return list(filter(None, [range(splits[0].delivered, length)]))
        left = _Positions([range(length)])
        for split in splits[:-1]:
            runs = itertools.pairwise(rank_edges(left.count, split.world_size).tolist())
            left = _Positions([s for a, b in runs for s in left.between(a + split.delivered, b)])
        edges = rank_edges(left.count, self.world_size)
        start, stop = edges[self.rank : self.rank + 2].tolist()
        count = self.count(left.count)
        own = left.between(start, min(stop, start + count))
        if stop - start < count:  # a longer run's last, which no earlier step has delivered
            end = int(edges[self.rank % (left.count % self.world_size) + 1])
            own += left.between(end - 1, end)
        return _Positions(own).between(splits[-1].delivered, count)

    def of_stream(self, items: Iterable[Item]) -> Iterator[Item]:
        """This rank's items of a sampler, whose length need not be known: each one in turn."""
        items = iter(items)
        turn = list(itertools.islice(items, self.world_size))
        while len(turn) == self.world_size:
            yield turn[self.rank]
            turn = list(itertools.islice(items, self.world_size))
        if self.count(len(turn)):
            yield turn[self.rank % len(turn)]


def rank_edges(count: int, world_size: int) -> np.ndarray:
    """Each rank takes one run. The lower ranks take the longer ones."""
    each, extra = divmod(count, world_size)
    ranks = np.arange(world_size + 1)
    return np.asarray(ranks * each + np.minimum(ranks, extra))


def first_positions(spans: list[range], count: int) -> list[range]:
    return _Positions(spans).between(0, count)


class _Positions:
    """Ranges laid end to end."""

    def __init__(self, spans: list[range]) -> None:
        self._spans = spans
        self._starts = list(itertools.accumulate(map(len, spans), initial=0))
        self.count = self._starts[-1]

    def between(self, start: int, stop: int) -> list[range]:
        first = bisect.bisect_right(self._starts, start) - 1
        last = min(bisect.bisect_left(self._starts, stop), len(self._spans))
        cut = (
            self._spans[n][max(0, start - self._starts[n]) : stop - self._starts[n]]
            for n in range(first, last)
        )
        return list(filter(None, cut))


def current_shard(shard: ShardArgument, remainder: str) -> Shard:
    if not shard:
        return Shard()
    return Shard(*(process_group() if shard is True else shard), remainder)
