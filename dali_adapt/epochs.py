"""Where a loader is: which epoch comes next, and how far the current one has got."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from .order import Draw, EpochOrder, Order
from .sharding import Deal, Share, leading, rank_edges


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    deals: tuple[Deal, ...] = ()  # none at the epoch's start
    finished: bool = False  # every batch has been delivered, but the loop may not know yet
    opening: int | None = None  # a checksum of a sampler's first indices


class Epoch(NamedTuple):
    """What one iterator is to deliver. Work done ahead serves only an equal one."""

    draw: Draw
    share: Share
    length: int  # of the dataset, where the loader orders it
    deals: tuple[Deal, ...]  # the last is the one under way

    @classmethod
    def at(cls, position: Position, seed: int, share: Share, length: int) -> Epoch:
        deals = position.deals
        if not deals or deals[-1].world_size != share.world_size:
            deals = (*deals, Deal(share.world_size, 0))
        return cls(Draw(seed, position.epoch), share, length, deals)

    def following(self) -> Epoch:
        return self.at(Position(self.draw.epoch + 1), self.draw.seed, self.share, self.length)

    def spans(self, batch_size: int, drop_last: bool) -> list[range]:
        """The positions that are left for this rank."""
        spans = self.share.spans(self.length, self.deals)
        count = sum(map(len, spans))
        return leading(spans, count - count % batch_size) if drop_last else spans

    def ordered(self, order: Order) -> EpochOrder:
        return EpochOrder(order, self.draw, rank_edges(self.length, self.deals[0].world_size))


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

    @property
    def is_peek(self) -> bool:
        return self.may_peek and self.steps <= 1 and not self.ended and self.total_steps != 1

    def position(self) -> Position:
        number = self.epoch.draw.epoch
        if self.ended:
            return Position(number + 1)
        *earlier, (world_size, before) = self.epoch.deals
        delivered = before + self.steps * self.rows_per_step
        deals = (*earlier, Deal(world_size, delivered)) if delivered else tuple(earlier)
        finished = self.total_steps is not None and self.steps >= self.total_steps
        return Position(number, deals, finished, self.opening if deals else None)


class Tracker:
    def __init__(self, position: Position | None = None) -> None:
        self._chosen = position or Position()  # holds until an iteration uses it up
        self._begun: Progress | None = None
        self.latest: Progress | None = None  # the one that has stepped last

    def coming(self) -> Position:
        """Where the next iteration starts."""
        position = self._unused()
        return Position(position.epoch + 1) if position.finished else position

    def begin(self, progress: Progress) -> None:
        self._chosen = self._unused()
        self._begun = self.latest = progress

    def set_epoch(self, epoch: int) -> None:
        """A restored position in that epoch is kept, even where nothing is left of it."""
        position = self._unused()
        same = position.epoch == epoch
        self._chosen = replace(position, finished=False) if same else Position(epoch)
        self._begun = self.latest = None

    def now(self) -> Position:
        """What a saved state says."""
        latest = self.latest
        if latest is None or (latest.is_peek and latest.dropped):
            return self._unused()
        return latest.position()

    def _unused(self) -> Position:
        if self._begun is None or self._begun.is_peek:
            return self._chosen
        return Position(self._begun.epoch.draw.epoch + 1)
