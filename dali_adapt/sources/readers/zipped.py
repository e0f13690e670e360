"""Readers side by side, as in a StackDataset: a row has the fields of that row of each part."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations

import numpy as np

from ...errors import DataError, warn
from ...order.shuffle import EpochSeed
from ...rows.ranges import range_of
from ...rows.slab import Rows
from ..chunks import Chunking
from ..column import Column
from .base import ChooseBlocks, ReadContext, Reader
from .columns import ColumnReader
from .composite import CompositeReader
from .zipped_fields import ZippedFields


class ZippedReader(CompositeReader):
    """Its parts are of one length. ``keys`` are theirs in a batch that is a dict."""

    def __init__(self, parts: list[Reader], keys: Sequence[Hashable]) -> None:
        self.owners = [(n, index) for n, part in enumerate(parts) for index in part.all_fields]
        owned = [(parts[number], index) for number, index in self.owners]
        fields = ZippedFields.of([part.fields for part in parts], keys)
        edges = max((part.edges for part in parts), key=len)
        super().__init__(parts, fields, edges, [part.types[index] for part, index in owned])
        self.labels = [part.labels[index] for part, index in owned]
        for index, (part, own) in enumerate(owned):
            if own in part.constant_fields:
                self.constant_fields |= {index}
            if own in part.list_fields:
                self.list_fields |= {index}
        self.key_limit = max(part.key_limit for part in parts)
        held = [(column, part) for part in parts for column in part.columns]
        self._tallest_first = sorted(held, key=lambda pair: -pair[0].chunking.tallest)

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        found: dict[int, Rows] = {}
        for part, indices, own in self._shares(wanted):
            found.update(zip(indices, part.fetch(rows, own, context), strict=True))
        return [found[index] for index in wanted]

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for part, _, own in self._shares(wanted):
            yield from part.stored_rows(rows, own, seed)

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        """Those of the part with the tallest chunks that count, fitted to the other parts' where
        all number their stored rows alike."""
        counting = (part for column, part in self._tallest_first if choose([column], least))
        leader = next(counting, self.parts[0])
        if not isinstance(leader, ColumnReader):
            return leader.block_keys(rows, choose, least)
        others = [p for p in self.parts if isinstance(p, ColumnReader) and p is not leader]

        def choose_for_all(columns: Sequence[Column], least: int) -> Chunking | None:
            return choose([*columns, *(c for part in others for c in part.row_columns())], least)

        return leader.block_keys(rows, choose_for_all, least)

    def segment_edges(self) -> np.ndarray:
        return self._finest()[1]

    def segment_names(self) -> list[object]:
        return self._finest()[0].segment_names()

    def identity(self) -> Iterator[bytes]:
        yield b"side by side"
        yield from super().identity()

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        number, own = self.owners[index]
        return self.parts[number].describe(own)

    def stored_at(self, index: int, row: int) -> str:
        number, own = self.owners[index]
        return self.parts[number].stored_at(own, row)

    def _shares(self, wanted: Sequence[int]) -> Iterator[tuple[Reader, list[int], list[int]]]:
        """Each part that has some of these fields, with their indices here and there."""
        for number, part in enumerate(self.parts):
            if indices := [index for index in wanted if self.owners[index][0] == number]:
                yield part, indices, [self.owners[index][1] for index in indices]

    def _finest(self) -> tuple[Reader, np.ndarray]:
        """The part whose segments serve for all, since none reaches across another part's."""
        each = [(part, part.segment_edges()) for part in self.parts]
        finest, edges = max(each, key=lambda pair: (len(np.unique(pair[1])), len(pair[1])))
        for part, own in each:
            if len(strays := np.setdiff1d(own, edges)):
                around = int(range_of(edges, strays[0]))
                raise DataError(
                    f"The segments of the StackDataset's parts clash: one of {part.labels[0]} "
                    f"starts at row {strays[0]:,}, within segment {around} of {finest.labels[0]} "
                    f"(rows {edges[around]:,} to {edges[around + 1] - 1:,}). Rows are matched by "
                    "position, so check that both hold the same recordings in the same order. If "
                    "all rows are one series, pass across_segments=True to Clips."
                )
        return finest, edges


def zipped_in(reader: Reader) -> Iterator[ZippedReader]:
    if isinstance(reader, ZippedReader):
        yield reader
    for part in reader.parts if isinstance(reader, CompositeReader) else ():
        yield from zipped_in(part)


def warn_of_unequal_segments(reader: ZippedReader) -> None:
    """Files may be cut anywhere. But equally many that differ in length seldom belong together."""
    for one, other in combinations(reader.parts, 2):
        if len(one.edges) == len(other.edges) and (differs := one.edges != other.edges).any():
            number = int(differs.argmax()) - 1
            lengths = [int(np.diff(part.edges)[number]) for part in (one, other)]
            warn(
                f"Two parts of the StackDataset have {len(one.edges) - 1:,} segments each, but "
                f"segment {number} has {lengths[0]:,} rows in {one.labels[0]} and {lengths[1]:,} "
                f"in {other.labels[0]}. Rows are matched by position, so check that both are in "
                'the same order. If they are, call warnings.filterwarnings("ignore", "Two parts").'
            )
            return
