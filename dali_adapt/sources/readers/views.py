"""Readers whose rows are those of other readers, joined or numbered in another way."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import DataError
from ...order.shuffle import EpochSeed
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.ranges import edges_of, range_of, run_edges
from ...rows.slab import Rows, concatenate
from ...runtime.threads import Once
from ..column import Column
from .base import ChooseBlocks, ReadContext, Reader
from .composite import CompositeReader
from .joining import (
    as_type,
    common_number_type,
    holds_sequences,
    joined_type,
    number_type,
    sampled_number_types,
    with_numbers,
)

_FEW_PARTS = 16  # so few that reading a row of each costs next to nothing


class ReaderView(CompositeReader):
    """The rows of its parts, one part after another. It forwards whatever is not overridden.

    With ``edges`` it has rows of its own, which ``inner_rows`` turns into those of the parts.
    """

    def __init__(self, parts: list[Reader], edges: np.ndarray | None = None) -> None:
        first = parts[0]
        self._part_edges = edges_of([part.length for part in parts])
        self._key_edges = edges_of([part.key_limit for part in parts])
        self._own = [_matching_fields(first.fields, part.fields, n) for n, part in enumerate(parts)]
        edges = self._part_edges if edges is None else edges
        super().__init__(parts, first.fields, edges, first.types)
        if len(parts) == 1:
            self.labels = first.labels
        self.assembles = any(map(assembles, parts))
        self._number_types: dict[int, Once[set[np.dtype[Any]]]] = {}
        for index in self.all_fields:
            owners = [(n, part, self._own[n][index]) for n, part in enumerate(parts)]
            if is_list := all(own in part.list_fields for _, part, own in owners):
                self.list_fields |= {index}
            if len(parts) > 1:
                known = {n: part.types[own] for n, part, own in owners if part.length}
                self.types[index] = kind = self._common_type(index, known, is_list)
                if None in known.values() or (kind and kind.ragged):
                    fields = [(part, own) for _, part, own in owners]
                    self._number_types[index] = Once(partial(sampled_number_types, fields))
            if all(own in part.constant_fields for _, part, own in owners):
                self.constant_fields |= {index}
        self.key_limit = int(self._key_edges[-1])

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def index_in(self, number: int, index: int) -> int:
        """That of a field in one of the parts, whose dicts may each have their own order."""
        return self._own[number][index]

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        routes = self.route(rows)
        found = {
            number: self.parts[number].fetch(own, [self._own[number][i] for i in wanted], context)
            for number, _, own in routes
        }
        if len(routes) == 1 and not self._number_types:
            return found[routes[0][0]]
        restore = None
        if len(routes) > 1:
            restore = np.empty(len(rows), np.int64)
            restore[np.concatenate([places for _, places, _ in routes])] = np.arange(len(rows))
        joined = []
        for place, index in enumerate(wanted):
            pieces = self._alike(index, {n: fields[place] for n, fields in found.items()})
            joined.append(concatenate(pieces, context.allocate).take(restore))
        return joined

    def _alike(self, index: int, pieces: dict[int, Rows]) -> list[Rows]:
        """Each part's rows of a field, in one type, whichever parts the slab happens to touch."""
        if (sampled := self._number_types.get(index)) is None:
            return list(pieces.values())
        declared, kinds = self.types[index], {piece.row_type for piece in pieces.values()}
        if declared and declared.ragged:
            kinds.add(declared)
        are_uneven = len(kinds) > 1 or any(kind.ragged for kind in kinds)
        if all(map(holds_sequences, kinds)) and (are_uneven or len(self.parts) <= _FEW_PARTS):
            seen = (dtype for dtype in map(number_type, pieces.values()) if dtype is not None)
            if dtypes := sampled().union(seen):
                dtype, label = common_number_type(dtypes), self.labels[index]
                pieces = {n: with_numbers(piece, dtype, label) for n, piece in pieces.items()}
        types = {number: piece.row_type for number, piece in pieces.items()}
        kind = self._common_type(index, types, may_be_ragged=True)
        if kind and declared and declared.ragged:
            kind = joined_type({kind, declared}, False) or kind
        return [as_type(piece, kind or piece.row_type) for piece in pieces.values()]

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for number, _, own in self.route(rows):
            indices = [self._own[number][index] for index in wanted]
            yield from self.parts[number].stored_rows(own, indices, seed)

    def clip_columns(self, rows: np.ndarray, wanted: Sequence[int]) -> Iterator[Column]:
        """``columns_of`` for a view that has clips, which need not list their frames for it."""
        for number, _, own in self.route(rows):
            indices = [self._own[number][index] for index in wanted]
            yield from columns_of(self.parts[number], own, indices)

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        keys = np.empty(len(rows), np.int64)
        for number, places, own in self.route(rows):
            own_keys = self.parts[number].block_keys(own, choose, least)
            keys[places] = own_keys + self._key_edges[number]
        return keys

    def segment_edges(self) -> np.ndarray:
        return edges_of(np.concatenate([np.diff(part.segment_edges()) for part in self.parts]))

    def segment_names(self) -> list[Any]:
        names = [name for part in self.parts for name in part.segment_names()]
        return names if len(names) == len(self.segment_edges()) - 1 else super().segment_names()

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        for part, own in zip(self.parts, self._own, strict=True):
            yield from part.describe(own[index])

    def stored_at(self, index: int, row: int) -> str:
        ((number, _, (own,)),) = self.route(np.array([row]))
        part, index = self.parts[number], self._own[number][index]
        if len(self.parts) == 1 and (own == row or part.has_clips):
            return part.stored_at(index, int(own))
        whole = "the source" if len(self.parts) == 1 else part.labels[index]
        return part.stored_at(index, int(own)) or f"row {own} of {whole}"

    def route(self, rows: np.ndarray) -> list[tuple[int, Any, np.ndarray]]:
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

    def _common_type(
        self, index: int, types: Mapping[int, RowType | None], may_be_ragged: bool = False
    ) -> RowType | None:
        holders = {kind: number for number, kind in types.items() if kind is not None}
        if len(holders) > 1:
            if joined := joined_type(holders, may_be_ragged and not self.has_clips):
                return joined
            described = " but ".join(
                f"{self.parts[number].labels[self._own[number][index]]} "
                f"in dataset {number} is {kind}"
                for kind, number in list(holders.items())[:2]
            )
            raise DataError(
                f"The parts of the ConcatDataset disagree: {described}. "
                "Join only data of one type and shape. TableSource can convert with dtypes=."
            )
        return next(iter(holders), None)


class StoredParts(ReaderView):
    """The parts that samples are cut from. Their rows may differ in shape where samples do not."""

    def _common_type(
        self, index: int, types: Mapping[int, RowType | None], may_be_ragged: bool = False
    ) -> RowType | None:
        return super()._common_type(index, types, may_be_ragged=True)


def assembles(reader: Reader) -> bool:
    """Whether its samples are made on the host, since no table of row numbers gathers them."""
    return isinstance(reader, ReaderView) and reader.assembles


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
    other.types, other._number_types = [None] * len(reader.fields), {}
    other.parts = [map_stored(part, replace) for part in reader.parts]
    return other


def _matching_fields(first: Fields, other: Fields, number: int) -> list[int]:
    if (other.form, len(other), set(other.keys)) != (first.form, len(first), set(first.keys)):
        raise ValueError(
            f"The parts of the ConcatDataset give batches of different forms: dataset 0 gives "
            f"{first!r} and dataset {number} gives {other!r}. Give them matching fields."
        )
    return [other.keys.index(key) for key in first.keys] or list(range(len(first)))
