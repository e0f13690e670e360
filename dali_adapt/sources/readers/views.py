"""Readers that are made of other readers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import DataError
from ...order.shuffle import EpochSeed
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.ranges import edges_of, range_of, run_edges
from ...rows.slab import Rows, concatenate
from ..column import Column
from .base import ChooseBlocks, ReadContext, Reader


class ReaderView(Reader):
    """The rows of its parts, one part after another. It forwards whatever is not overridden.

    With ``edges`` it has rows of its own, which ``inner_rows`` turns into those of the parts.
    """

    def __init__(self, parts: list[Reader], edges: np.ndarray | None = None) -> None:
        self.parts, first = parts, parts[0]
        self._part_edges = edges_of([part.length for part in parts])
        self._key_edges = edges_of([part.key_limit for part in parts])
        self._own = [_matching_fields(first.fields, part.fields, n) for n, part in enumerate(parts)]
        super().__init__(first.fields, self._part_edges if edges is None else edges, first.types)
        if len(parts) == 1:
            self.labels = first.labels
        for index in self.all_fields:
            owners = [(n, part, self._own[n][index]) for n, part in enumerate(parts)]
            if len(parts) > 1:
                known = {n: part.types[own] for n, part, own in owners if part.length}
                self.types[index] = self._common_type(index, known)
            if all(own in part.constant_fields for _, part, own in owners):
                self.constant_fields |= {index}
        self.key_limit = int(self._key_edges[-1])
        self.columns = list(dict.fromkeys(column for part in parts for column in part.columns))
        self.reads_ahead = all(part.reads_ahead for part in parts)
        self.has_clips = any(part.has_clips for part in parts)
        limits = [part.most_read_seconds for part in parts if part.most_read_seconds]
        self.most_read_seconds = min(limits, default=None)

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        routes = self._route(rows)
        found = {
            number: self.parts[number].fetch(own, [self._own[number][i] for i in wanted], context)
            for number, _, own in routes
        }
        if len(routes) == 1:
            return found[routes[0][0]]
        restore = np.empty(len(rows), np.int64)
        restore[np.concatenate([places for _, places, _ in routes])] = np.arange(len(rows))
        joined = []
        for place, index in enumerate(wanted):
            pieces = {number: fields[place] for number, fields in found.items()}
            self._common_type(index, {n: piece.row_type for n, piece in pieces.items()})
            joined.append(concatenate(list(pieces.values()), context.allocate).take(restore))
        return joined

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for number, _, own in self._route(rows):
            indices = [self._own[number][index] for index in wanted]
            yield from self.parts[number].stored_rows(own, indices, seed)

    def clip_columns(self, rows: np.ndarray, wanted: Sequence[int]) -> Iterator[Column]:
        """``columns_of`` for a view that has clips, which need not list their frames for it."""
        for number, _, own in self._route(rows):
            indices = [self._own[number][index] for index in wanted]
            yield from columns_of(self.parts[number], own, indices)

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        keys = np.empty(len(rows), np.int64)
        for number, places, own in self._route(rows):
            own_keys = self.parts[number].block_keys(own, choose, least)
            keys[places] = own_keys + self._key_edges[number]
        return keys

    def segment_edges(self) -> np.ndarray:
        return edges_of(np.concatenate([np.diff(part.segment_edges()) for part in self.parts]))

    def identity(self) -> Iterator[bytes]:
        for part in self.parts:
            yield from part.identity()

    def is_current(self) -> bool:
        return all(part.is_current() for part in self.parts)

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        for part, own in zip(self.parts, self._own, strict=True):
            yield from part.describe(own[index])

    def stored_at(self, index: int, row: int) -> str:
        ((number, _, (own,)),) = self._route(np.array([row]))
        part, index = self.parts[number], self._own[number][index]
        if len(self.parts) == 1 and (own == row or part.has_clips):
            return part.stored_at(index, int(own))
        whole = "the source" if len(self.parts) == 1 else part.labels[index]
        return part.stored_at(index, int(own)) or f"row {own} of {whole}"

    def release(self) -> None:
        for part in self.parts:
            part.release()

    def _route(self, rows: np.ndarray) -> list[tuple[int, Any, np.ndarray]]:
        """For each part that holds some of the rows: their places, and their numbers within it."""
        rows = self.inner_rows(rows)
        if len(self.parts) == 1 or not len(rows):
            return [(0, slice(None), rows)]
        places, own, numbers, edges = self._by_owner(rows)
        runs = zip(numbers, pairwise(edges), strict=True)
        return [(number, places[start:stop], own[start:stop]) for number, (start, stop) in runs]

    def _by_owner(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
        """The rows sorted by part: their places, their numbers there, the parts and their edges.

        An object for each of thousands of parts would keep the garbage collector busy.
        """
        owners = range_of(self._part_edges, rows)
        places = np.argsort(owners, kind="stable")
        owners = owners[places]
        edges = run_edges(owners)
        own = rows[places] - self._part_edges[owners]
        return places, own, owners[edges[:-1]].tolist(), edges.tolist()

    def _common_type(self, index: int, types: dict[int, RowType | None]) -> RowType | None:
        holders = {kind: number for number, kind in types.items() if kind is not None}
        if len(holders) > 1:
            described = " but ".join(
                f"{self.parts[number].labels[self._own[number][index]]} "
                f"in dataset {number} is {kind}"
                for kind, number in list(holders.items())[:2]
            )
            raise DataError(
                f"The parts of the ConcatDataset disagree: {described}. "
                "Join only data of one type and shape."
            )
        return next(iter(holders), None)


def columns_of(reader: Reader, rows: np.ndarray, wanted: Sequence[int]) -> Iterator[Column]:
    """The columns that these rows may read, some more than once. Orders depend on the sequence."""
    if isinstance(reader, ReaderView) and reader.has_clips:
        return reader.clip_columns(rows, wanted)
    return (column for column, at in reader.stored_rows(rows, wanted, None) if len(at))


def map_stored(reader: Reader, replace: Callable[[Reader], Reader]) -> Reader:
    """The reader with each part that has no clips replaced, for rows of unknown types."""
    if not (isinstance(reader, ReaderView) and reader.has_clips):
        return replace(reader)
    other = copy.copy(reader)
    other.types = [None] * len(reader.fields)
    other.parts = [map_stored(part, replace) for part in reader.parts]
    return other


def _matching_fields(first: Fields, other: Fields, number: int) -> list[int]:
    if (other.form, len(other), set(other.keys)) != (first.form, len(first), set(first.keys)):
        raise ValueError(
            f"The parts of the ConcatDataset give batches of different forms: dataset 0 gives "
            f"{first!r} and dataset {number} gives {other!r}. Give them matching fields."
        )
    return [other.keys.index(key) for key in first.keys] or list(range(len(first)))
