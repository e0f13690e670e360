"""Readers that are made of other readers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...errors import DataError
from ...order.shuffle import Draw
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.ranges import Picked, concatenate, edges_of, range_of, runs_of
from ..column import Column
from .base import BlockHeights, ReadContext, Reader


class ReaderView(Reader):
    """A reader that leaves to another one whatever it does not override."""

    def __init__(self, inner: Reader, edges: np.ndarray | None = None) -> None:
        super().__init__(inner.fields, inner.edges if edges is None else edges, inner.types)
        self.inner = inner
        self.constant_slots = inner.constant_slots
        self.reads_ahead = inner.reads_ahead
        self.most_read_seconds = inner.most_read_seconds
        self.has_clips = inner.has_clips

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        return self.inner.fetch(self.inner_rows(rows), slots, context)

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        return self.inner.stored_rows(self.inner_rows(rows), slots, draw)

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        return self.inner.block_keys(self.inner_rows(rows), heights, least)

    @property
    def key_limit(self) -> int:
        return self.inner.key_limit

    def segment_edges(self) -> np.ndarray:
        return self.inner.segment_edges()

    def columns(self) -> list[Column]:
        return self.inner.columns()

    def over(self, replace: Callable[[Reader], Reader]) -> Reader:
        if not self.has_clips:
            return replace(self)
        other = copy.copy(self)
        other.types = [None] * len(self.fields)
        other.inner = self.inner.over(replace)
        return other

    def identity(self) -> Iterator[bytes]:
        return self.inner.identity()

    def is_current(self) -> bool:
        return self.inner.is_current()

    def label(self, slot: int) -> str:
        return self.inner.label(slot)

    def routes(self, slot: int) -> Iterator[tuple[str, Column | None]]:
        return self.inner.routes(slot)

    def stored_at(self, slot: int, row: int) -> str:
        if self.has_clips:
            return ""
        inner = int(self.inner_rows(np.array([row]))[0])
        return self.inner.stored_at(slot, inner) or f"row {inner} of the source" * (inner != row)

    def release(self) -> None:
        self.inner.release()


class JoinedReader(Reader):
    """The rows of several readers, one after another."""

    def __init__(self, parts: list[Reader]) -> None:
        self._parts = parts
        fields = parts[0].fields
        self._slots = [_matching_slots(fields, part.fields, n) for n, part in enumerate(parts)]
        super().__init__(fields, edges_of([part.length for part in parts]), [None] * len(fields))
        for slot in self.slots:
            known = {n: p.types[self._slots[n][slot]] for n, p in enumerate(parts) if p.length}
            self.types[slot] = self._common_type(slot, known)
        self.reads_ahead = all(part.reads_ahead for part in parts)
        limits = [part.most_read_seconds for part in parts if part.most_read_seconds]
        self.most_read_seconds = min(limits, default=None)
        self.has_clips = any(part.has_clips for part in parts)
        self.constant_slots = frozenset(
            slot
            for slot in self.slots
            if all(own[slot] in p.constant_slots for p, own in zip(parts, self._slots, strict=True))
        )

    def segment_edges(self) -> np.ndarray:
        return edges_of(np.concatenate([np.diff(part.segment_edges()) for part in self._parts]))

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        routes = list(self._route(rows)) or [(0, rows, rows)]
        found = {
            number: self._parts[number].fetch(own, [self._slots[number][s] for s in slots], context)
            for number, _, own in routes
        }
        if len(routes) == 1:
            return found[routes[0][0]]
        restore = np.empty(len(rows), np.int64)
        restore[np.concatenate([places for _, places, _ in routes])] = np.arange(len(rows))
        joined = []
        for place, slot in enumerate(slots):
            pieces = {number: picked[place] for number, picked in found.items()}
            self._common_type(slot, {n: RowType(p.dtype, p.row_shape) for n, p in pieces.items()})
            joined.append(Picked(concatenate(list(pieces.values()), context.allocate), restore))
        return joined

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for number, _, own in self._route(rows):
            own_slots = [self._slots[number][slot] for slot in slots]
            yield from self._parts[number].stored_rows(own, own_slots, draw)

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        keys = np.empty(len(rows), np.int64)
        offsets = edges_of([part.key_limit for part in self._parts])
        for number, places, own in self._route(rows):
            keys[places] = self._parts[number].block_keys(own, heights, least) + offsets[number]
        return keys

    @property
    def key_limit(self) -> int:
        return sum(part.key_limit for part in self._parts)

    def columns(self) -> list[Column]:
        return list(dict.fromkeys(column for part in self._parts for column in part.columns()))

    def over(self, replace: Callable[[Reader], Reader]) -> Reader:
        if not self.has_clips:
            return replace(self)
        other = copy.copy(self)
        other.types = [None] * len(self.fields)
        other._parts = [part.over(replace) for part in self._parts]
        return other

    def identity(self) -> Iterator[bytes]:
        for part in self._parts:
            yield from part.identity()

    def is_current(self) -> bool:
        return all(part.is_current() for part in self._parts)

    def routes(self, slot: int) -> Iterator[tuple[str, Column | None]]:
        for part, own in zip(self._parts, self._slots, strict=True):
            yield from part.routes(own[slot])

    def stored_at(self, slot: int, row: int) -> str:
        number, _, (own,) = next(self._route(np.array([row])))
        part, slot = self._parts[number], self._slots[number][slot]
        return part.stored_at(slot, int(own)) or f"row {own} of {part.label(slot)}"

    def release(self) -> None:
        for part in self._parts:
            part.release()

    def _route(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each part that holds some of the rows: their places, and their numbers within it."""
        owners = range_of(self.edges, rows)
        by_owner = np.argsort(owners, kind="stable")
        for start, stop in runs_of(owners[by_owner]):
            places = by_owner[start:stop]
            number = int(owners[places[0]])
            yield number, places, rows[places] - self.edges[number]

    def _common_type(self, slot: int, types: dict[int, RowType | None]) -> RowType | None:
        holders = {kind: number for number, kind in types.items() if kind is not None}
        if len(holders) > 1:
            described = " but ".join(
                f"{self._parts[number].label(self._slots[number][slot])} "
                f"in dataset {number} is {kind}"
                for kind, number in list(holders.items())[:2]
            )
            raise DataError(
                f"The parts of the ConcatDataset disagree: {described}. "
                "Join only data of one type and shape."
            )
        return next(iter(holders), None)


def _matching_slots(first: Fields, other: Fields, number: int) -> list[int]:
    if (other.form, len(other), set(other.keys)) != (first.form, len(first), set(first.keys)):
        raise ValueError(
            f"The parts of the ConcatDataset give batches of different forms: dataset 0 gives "
            f"{first!r} and dataset {number} gives {other!r}. Give them matching fields."
        )
    return [other.keys.index(key) for key in first.keys] or list(range(len(first)))
