"""Where a loader is: which epoch comes next, and how far the current one has got."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..pickles import plain
from .sharding import Shard, ShardProgress, first_positions
from .shuffle import EpochOrder, EpochSeed, Order

_EVERYTHING = 2**52


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    splits: tuple[ShardProgress, ...] = ()  # none at the epoch's start
    finished: bool = False  # every batch has been delivered, but the loop may not know yet
    opening: int | None = None  # a checksum of a sampler's first indices

    @classmethod
    def restored(cls, saved: tuple[Any, ...]) -> Position:
        epoch, splits, finished, opening = saved
        return cls(epoch, _splits(splits), finished, opening)


class Epoch(NamedTuple):
    """What one iterator is to deliver. Work done ahead serves only an equal one."""

    seed: EpochSeed
    shard: Shard
    length: int  # of the dataset, where the loader orders it
    splits: tuple[ShardProgress, ...]  # the last is the one under way

    @classmethod
    def at(cls, position: Position, seed: int, shard: Shard, length: int) -> Epoch:
        splits = position.splits
        if not splits or splits[-1].world_size != shard.world_size:
            splits = (*splits, ShardProgress(shard.world_size, 0))
        return cls(EpochSeed(seed, position.epoch), shard, length, splits)

    @property
    def is_whole(self) -> bool:
        """Whether one rank is to deliver all of it."""
        return self.splits == ((1, 0),)

    def following(self) -> Epoch:
        return self.at(
            Position(self.seed.epoch + 1), self.seed.loader_seed, self.shard, self.length
        )

    def spans(self, batch_size: int, drop_last: bool) -> list[range]:
        """The positions that are left for this rank."""
        spans = self.shard.spans(self.length, self.splits)
        count = sum(map(len, spans))
        return first_positions(spans, count - count % batch_size) if drop_last else spans

    def ordered(self, order: Order) -> EpochOrder:
        return EpochOrder(order, self.seed, self.splits[0].world_size)


@dataclass
class Progress:
    """One iterator's. It counts steps, not rows, and so is the same on every rank."""

    epoch: Epoch
    rows_per_step: int
    total_steps: int | None  # of the rank that has most; None where a sampler has no length
    may_peek: bool
    steps: int = 0
    ended: bool = False
    dropped: bool = False
    opening: int | None = None
    earlier: Progress | None = None  # whose position holds if this one is a peek
    held: int = 0  # batches that the caller takes ahead of its loop
    own: Any = None  # the pass over a sampler or stream, for its own state
    # For each short step of gathered batches, counted from 1: all ranks' rows, without repeats.
    real_rows: dict[int, int] = field(default_factory=dict)

    @property
    def is_peek(self) -> bool:
        return self.may_peek and self.steps <= 1 and not self.ended

    @property
    def is_under_way(self) -> bool:
        return not (self.is_peek or self.dropped or self.ended or self.steps == self.total_steps)

    @property
    def steps_done(self) -> int:
        return self.steps if self.ended else max(0, self.steps - self.held)

    def was_a_peek_at(self, epoch: Epoch) -> bool:
        return self.is_peek and self.steps > 0 and self.epoch == epoch

    def position(self) -> Position:
        number = self.epoch.seed.epoch
        if self.ended:
            return Position(number + 1)
        *earlier, (world_size, before) = self.epoch.splits
        delivered = before + self.steps_done * self.rows_per_step
        splits = (*earlier, ShardProgress(world_size, delivered)) if delivered else tuple(earlier)
        finished = self.total_steps is not None and self.steps_done >= self.total_steps
        return Position(number, splits, finished, self.opening if splits else None)

    def saved(self) -> tuple[Any, ...]:
        counts = self.rows_per_step, self.total_steps, self.may_peek, self.steps
        flags = self.ended, self.dropped, self.opening
        return plain(self.epoch), *counts, *flags, self.earlier and self.earlier.saved()

    @classmethod
    def restored(cls, saved: tuple[Any, ...]) -> Progress:
        (seed, shard, length, splits), *counts, earlier = saved
        epoch = Epoch(EpochSeed(*seed), Shard(*shard), length, _splits(splits))
        return replace(cls(epoch, *counts), earlier=earlier and cls.restored(earlier))


class Tracker:
    def __init__(self, position: Position | None = None) -> None:
        self._unused = position or Position()  # until an iteration turns out to be no peek
        self._undecided: list[Progress] = []
        self.latest: Progress | None = None  # the one that has stepped last

    def saved(self) -> Any:
        undecided = [progress.saved() for progress in self._undecided]
        return plain(self._unused), undecided, self.latest and self.latest.saved()

    @classmethod
    def restored(cls, saved: tuple[Any, ...]) -> Tracker:
        unused, undecided, latest = saved
        tracker = cls(Position.restored(unused))
        tracker._undecided = list(map(Progress.restored, undecided))
        tracker.latest = latest and Progress.restored(latest)
        return tracker

    def coming(self) -> Position:
        """Where the next iteration starts."""
        position = self._settled()
        return Position(position.epoch + 1) if position.finished else position

    def begin(self, progress: Progress) -> None:
        self._settled()
        self._undecided.append(progress)
        progress.earlier = earlier = self.described()
        if earlier is not None and not earlier.is_peek:
            earlier.earlier = None
        self.latest = progress

    def set_epoch(self, epoch: int) -> None:
        """A restored position in that epoch is kept, even where nothing is left of it."""
        position = self._settled()
        if position.epoch != epoch:
            position = Position(epoch)
        elif position.finished:  # on any number of ranks, and whatever was dropped
            *earlier, last = position.splits or (ShardProgress(1, 0),)
            splits = (*earlier, last._replace(delivered=_EVERYTHING))
            position = replace(position, splits=splits, finished=False)
        self._unused, self._undecided, self.latest = position, [], None

    def now(self) -> Position:
        """What a saved state says."""
        described = self.described()
        return self._settled() if described is None else described.position()

    def described(self) -> Progress | None:
        """The iterator that a saved state tells of."""
        one = self.latest
        while one and one.is_peek and (one.dropped or (one.earlier and one.earlier.is_under_way)):
            one = one.earlier
        return one

    def _settled(self) -> Position:
        for progress in self._undecided:
            if not progress.is_peek and progress.epoch.seed.epoch >= self._unused.epoch:
                self._unused = Position(progress.epoch.seed.epoch + 1)
        self._undecided = [one for one in self._undecided if one.is_peek and not one.dropped]
        return self._unused


def _splits(saved: Iterable[tuple[int, int]]) -> tuple[ShardProgress, ...]:
    return tuple(map(ShardProgress._make, saved))
