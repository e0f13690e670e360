"""Which part of an epoch a rank takes. Ranks agree by arithmetic, and never talk to each other."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ..errors import whole_number

Item = TypeVar("Item")
ShardArgument = bool | tuple[int, int] | None

REMAINDERS = ("pad", "drop", "keep")


class Deal(NamedTuple):
    """What was left of an epoch was split over so many ranks, and each delivered so much of it."""

    world_size: int
    delivered: int


class Share(NamedTuple):
    rank: int = 0
    world_size: int = 1
    remainder: str = "pad"

    def count(self, total: int) -> int:
        """How many of ``total`` items this rank takes."""
        each, extra = divmod(total, self.world_size)
        takes_one_more = {"pad": extra > 0, "drop": False, "keep": self.rank < extra}
        return each + takes_one_more[self.remainder]

    def spans(self, length: int, deals: Sequence[Deal]) -> list[range]:
        """The positions that this rank has yet to deliver. The last deal is the one under way."""
        if self.world_size == len(deals) == 1:  # short epochs would feel the rest
            return list(filter(None, [range(deals[0].delivered, length)]))
        left = _Positions([range(length)])
        for deal in deals[:-1]:
            runs = itertools.pairwise(rank_edges(left.count, deal.world_size).tolist())
            left = _Positions([s for a, b in runs for s in left.between(a + deal.delivered, b)])
        edges = rank_edges(left.count, self.world_size)
        start, stop = edges[self.rank : self.rank + 2].tolist()
        count = self.count(left.count)
        own = left.between(start, min(stop, start + count))
        if stop - start < count:  # a longer run's last, which no earlier step has delivered
            end = int(edges[self.rank % (left.count % self.world_size) + 1])
            own += left.between(end - 1, end)
        return _Positions(own).between(deals[-1].delivered, count)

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


def leading(spans: list[range], count: int) -> list[range]:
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


def checked_shard(shard: Any) -> ShardArgument:
    if shard is None or isinstance(shard, bool):
        return shard
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(f"shard must be True, False or (rank, world_size), not {shard!r}")
    rank = whole_number("The rank in shard", shard[0])
    world_size = whole_number("The world_size in shard", shard[1], least=1)
    if not 0 <= rank < world_size:
        raise ValueError(
            f"shard is (rank, world_size), and ranks count from 0 to {world_size - 1}: "
            f"rank {rank} is outside the world."
        )
    return rank, world_size


def current_share(shard: ShardArgument, remainder: str) -> Share:
    if not shard:
        return Share()
    return Share(*(process_group() if shard is True else shard), remainder)


def process_group() -> tuple[int, int]:
    """The rank and the world size. No group is one rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def ranks_problem(shard: ShardArgument, own_order: bool) -> str | None:
    """Why every rank is about to get all rows, if its user probably does not want that."""
    world_size = process_group()[1]
    if shard is None and own_order and world_size > 1:
        return (
            f"torch.distributed has {world_size} ranks, and each gets every row. Pass shard=True "
            "to split the epoch over them, or shard=False if that is what you want."
        )
    if shard is True and world_size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        return (
            "shard=True finds no process group, though WORLD_SIZE is set, so this rank gets every "
            "row. Start the group before iterating, or pass shard=(rank, world_size)."
        )
    return None


def ranks_on_this_machine(share: Share) -> int:
    """As the launcher says. Without one, a rank for each GPU, or all of them here."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdecimal():
            return max(1, int(os.environ[name]))
    world_size = max(share.world_size, process_group()[1])
    return 1 if world_size == 1 else min(world_size, torch.cuda.device_count() or world_size)
