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
    # Where the ranks' batches are gathered, their size. Laid end to end, the batches of a step
    # then have all repeated rows last, which is where Accelerate cuts them off.
    step: int = 0

    def count(self, total: int) -> int:
        """How many of ``total`` items this rank takes."""
        each, extra = divmod(total, self.world_size)
        takes_one_more = {"pad": extra > 0, "drop": False, "keep": self.rank < extra}
        return each + takes_one_more[self.remainder]

    def spans(self, length: int, splits: Sequence[ShardProgress]) -> list[range]:
        """The positions that this rank has yet to deliver. The last split is the one under way."""
        if self.world_size == len(splits) == 1:  # short epochs would feel the rest
            return list(filter(None, [range(splits[0].delivered, length)]))
        left = _left(length, splits)
        edges = rank_edges(left.count, self.world_size)
        start, stop = edges[self.rank : self.rank + 2].tolist()
        count = self.count(left.count)
        if self.step and self.remainder == "pad" and left.count % self.world_size:
            return self._with_repeats_last(left, edges.tolist(), splits[-1].delivered)
        own = left.between(start, min(stop, start + count))
        if stop - start < count:  # a longer run's last, which no earlier step has delivered
            end = int(edges[self.rank % (left.count % self.world_size) + 1])
            own += left.between(end - 1, end)
        return _Positions(own).between(splits[-1].delivered, count)

    def rows_in_last_step(self, length: int, splits: Sequence[ShardProgress]) -> int:
        """Of all ranks together, without those that are repeated."""
        left = _left(length, splits).count
        left -= left % self.world_size if self.remainder == "drop" else 0
        return (left - self.world_size * splits[-1].delivered) % (self.step * self.world_size)

    def whole_batches(self, items: Iterable[Item]) -> Iterator[tuple[list[Item], list[Item]]]:
        """This rank's batch of each step, and all ranks' items. They take batches in turn."""
        items, size = iter(items), self.step * self.world_size
        first = turn = list(itertools.islice(items, size))
        while turn:
            if len(turn) < size and self.remainder == "drop":
                return
            filled = itertools.chain(turn, itertools.cycle(first if self.world_size > 1 else ()))
            start = self.rank * self.step
            yield list(itertools.islice(filled, start, start + self.step)), turn
            turn = list(itertools.islice(items, size))

    def of_stream(self, items: Iterable[Item]) -> Iterator[Item]:
        """This rank's items of a sampler, whose length need not be known: each one in turn."""
        items = iter(items)
        turn = list(itertools.islice(items, self.world_size))
        while len(turn) == self.world_size:
            yield turn[self.rank]
            turn = list(itertools.islice(items, self.world_size))
        if self.count(len(turn)):
            yield turn[self.rank % len(turn)]

    def _with_repeats_last(self, left: _Positions, edges: list[int], delivered: int) -> list[range]:
        """The rows of the last step are split anew, so that the last ranks have the repeats."""
        count, start = self.count(left.count), edges[self.rank]
        if delivered >= count:
            return []
        size = (count - delivered - 1) % self.step + 1
        runs = itertools.pairwise(edges)
        last = _Positions([span for a, b in runs for span in left.between(a + count - size, b)])
        own = last.between(self.rank * size, (self.rank + 1) * size)
        repeats = last.between(0, size - sum(map(len, own)))
        return left.between(start + delivered, start + count - size) + own + repeats


def _left(length: int, splits: Sequence[ShardProgress]) -> _Positions:
    """What the last split divides."""
    left = _Positions([range(length)])
    for split in splits[:-1]:
        runs = itertools.pairwise(rank_edges(left.count, split.world_size).tolist())
        left = _Positions([s for a, b in runs for s in left.between(a + split.delivered, b)])
    return left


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
