"""The saved state of a loader. Every later version has to read what this one writes."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import DataError
from .position import Position
from .sharding import ShardProgress
from .shuffle import Order

VERSION = 1
_MOST_RANKS = 1 << 21  # of all resizes within an epoch together


class State(NamedTuple):
    seed: int
    position: Position
    rows: int | None  # None where the dataset has no length
    data: str  # a digest of what tells this data from other data
    order: str  # what the splits are positions in
    sampler_epoch: int | None  # the last that set_epoch passed on to a sampler
    own: dict[str, Any] | None = None  # a sampler's or a stream's own state, where it has one
    cycles: int = 0  # how many of the epochs Lightning has run within epochs of its own

    def as_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "seed": self.seed,
            "epoch": self.position.epoch,
            "deals": [list(split) for split in self.position.splits],
            "finished": self.position.finished,
            "rows": self.rows,
            "data": self.data,
            "order": self.order,
            "sampler_epoch": self.sampler_epoch,
            "sampler_opening": self.position.opening,
            **({"cycles": self.cycles} if self.cycles else {}),
            **({} if self.own is None else {"own": self.own}),
        }

    @classmethod
    def parse(cls, saved: Any) -> State:
        if not isinstance(saved, Mapping):
            raise TypeError(f"The state must be a dict from state_dict(), not {saved!r:.80}")
        if (version := _entry(saved, "version", int)) > VERSION:
            raise ValueError(
                f"The state has format version {version}, and this dali_adapt reads up to version "
                f"{VERSION}. Install a newer dali_adapt."
            )
        position = Position(
            _entry(saved, "epoch", int),
            tuple(map(_split, _entry(saved, "deals", list, tuple))),
            _entry(saved, "finished", bool),
            _entry(saved, "sampler_opening", int, type(None)),
        )
        if sum(split.world_size for split in position.splits) > _MOST_RANKS:
            raise _damaged("deals", f"for more than {_MOST_RANKS:,} ranks")
        return cls(
            _entry(saved, "seed", int),
            position,
            _entry(saved, "rows", int, type(None)),
            _entry(saved, "data", str),
            _entry(saved, "order", str),
            _entry(saved, "sampler_epoch", int, type(None)),
            _entry(saved, "own", dict) if "own" in saved else None,
            _entry(saved, "cycles", int) if "cycles" in saved else 0,
        )

    def require_data(self, rows: int | None, data: str) -> None:
        if (rows, data) == (self.rows, self.data):
            return
        difference = f"{self.rows} rows, and this has {rows}"
        if rows == self.rows:
            difference = "as many rows, but other values, keys, fields or Subset indices"
        raise DataError(
            f"The state was saved from other data, with {difference}. Use that data, or start "
            f"this data at the state's epoch with loader.set_epoch({self.position.epoch})."
        )

    def require_order(self, order: str) -> None:
        if order != self.order:
            raise ValueError(
                f"The state was saved within an epoch whose order was {self.order!r}, and this "
                f"loader's is {order!r}. Pass the shuffle, sampler, cache and memory_limit that "
                "were used then (with a sampler, also the batch size and the number of ranks), or "
                f"start the epoch again with loader.set_epoch({self.position.epoch})."
            )


def digest(pieces: Iterable[bytes | memoryview]) -> str:
    summed = hashlib.blake2b(digest_size=8)
    for piece in pieces:
        summed.update(len(piece).to_bytes(8, "little"))
        summed.update(piece)
    return summed.hexdigest()


def describe_order(order: Order) -> str:
    if not order.shuffle or order.blocks is None:
        return "shuffled" if order.shuffle else "in order"
    arrays = [array for array in (order.blocks.edges, order.blocks.members) if array is not None]
    layout = digest(array.astype("<i8").view("u1").data for array in arrays)
    return f"{len(order.blocks)} blocks ({layout}) in {order.window_count} windows"


def _entry(saved: Mapping[str, Any], name: str, *kinds: type) -> Any:
    value = saved.get(name, ...)
    most = math.inf if name.endswith("epoch") else 2**64  # any epoch has one after it
    if type(value) not in kinds or (type(value) is int and not 0 <= value < most):
        raise _damaged(name, "missing" if value is ... else f"{value!r:.80}")
    return value


def _split(saved: Any) -> ShardProgress:
    numbers = list(saved) if isinstance(saved, (list, tuple)) else []
    if list(map(type, numbers)) != [int, int] or not (
        0 < numbers[0] <= _MOST_RANKS and 0 <= numbers[1] < 2**62
    ):
        raise _damaged("deals", f"{saved!r:.80}")
    return ShardProgress(*numbers)


def _damaged(name: str, found: str) -> ValueError:
    return ValueError(
        f"This is not a state from DaliLoader.state_dict(), or it is damaged: {name!r} is {found}."
    )
