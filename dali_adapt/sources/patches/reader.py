"""The reader of Patches."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import DataError, StorageError
from ...order.shuffle import EpochSeed
from ...rows.dense import DenseRows
from ...rows.dtypes import OBJECT, RowType
from ...rows.ragged import RaggedRows
from ...rows.ranges import edges_of
from ...rows.slab import Rows
from ...runtime.allowance import reserve
from ..boxes import Boxes
from ..chunks import Chunking
from ..column import Column, value_bytes
from ..readers.base import ChooseBlocks, ReadContext, Reader
from ..readers.views import ReaderView
from ..readers.zipped import ZippedReader
from .cutters import ColumnCutter, Cutter, RowCutter, StoredRows
from .grid import Grid, Size
from .shapes import chosen_cutters, row_shapes

_PATCHES_SAMPLED_FOR_IDENTITY = 4
_FEWEST_ROWS_MIXED = 64  # where the patches of a row stay together


class PatchReader(ReaderView):
    def __init__(
        self,
        inner: Reader,
        size: Size,
        fields: Sequence[int] | None,
        step: tuple[int, ...],
        per_row: int | None,
    ) -> None:
        self._inner, self._size, self._step = inner, size, step
        self._cutters = chosen_cutters(inner, size, fields)
        edges, extents, shapes = row_shapes(inner, self._cutters, size)
        self.grid = Grid(edges, extents, size, step, per_row)
        super().__init__([inner], self.grid.first_samples(inner.edges))
        self.key_limit = max(self.length, inner.key_limit * self.grid.most_in_a_row)
        self.has_clips = self.assembles = True
        self.constant_fields -= set(self._cutters)
        self.list_fields -= set(self._cutters)
        self._tiles = [tiles for cutter in self._cutters.values() for tiles in cutter.tiles()]
        self.columns += dict.fromkeys(tiles.column for tiles in self._tiles)
        self._dtypes = {index: cutter.dtype for index, cutter in self._cutters.items()}
        # For each field: the shapes that its boxes have, and which of them each run of rows has.
        self._box_shapes: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for index, table in shapes.items():
            last = table[:, -len(size) :]
            last[...] = np.where([n is None for n in size], last, [n or 0 for n in size])
            distinct, owners = np.unique(table, axis=0, return_inverse=True)
            self._box_shapes[index] = distinct, owners.ravel()
            self.types[index] = RowType(self._dtypes[index], tuple(distinct[0].tolist()))
            if len(distinct) > 1:
                self.types[index] = RowType(OBJECT, (), ragged=True)

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.grid.rows_of(rows)

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        whole = [index for index in wanted if index not in self._cutters]
        places = self._places(rows, context.seed)
        read = self.parts[0].fetch(places[:, 0].copy(), whole, context) if whole else ()
        found = dict(zip(whole, read, strict=True))
        for index in wanted:
            if index in self._cutters:
                found[index] = self._cut(index, rows, places, context)
        return [found[index] for index in wanted]

    def _cut(
        self, index: int, samples: np.ndarray, places: np.ndarray, context: ReadContext
    ) -> Rows:
        cutter, dtype = self._cutters[index], self._dtypes[index]
        if self.parts[0] is not self._inner:  # a cache has taken its place
            cutter = RowCutter(self.parts[0], index, dtype)
        distinct, owners = self._box_shapes[index]
        if len(distinct) == 1:
            out = context.allocate((len(samples), *distinct[0].tolist()), dtype)
            if out.size:
                cutter.cut(_boxes(places, distinct[0]), out, context)
            return DenseRows(out)
        shapes = distinct[owners[self.grid.runs_of(samples)]]
        total = int(shapes.prod(axis=1).sum())
        reserve(total * dtype.itemsize)
        values, starts, filled = np.empty(total, dtype), np.zeros_like(samples), 0
        for alike, shape in self._by_shape(index, samples):
            edges = filled + edges_of(np.full(len(alike), shape.prod()))
            out = values[filled : edges[-1]].reshape(len(alike), *shape)
            if out.size:
                cutter.cut(_boxes(places[alike], shape), out, context)
            starts[alike], filled = edges[:-1], edges[-1]
        return RaggedRows(values, starts, shapes)

    def _places(self, samples: np.ndarray, seed: EpochSeed) -> np.ndarray:
        """A line of the row and the corner for each."""
        return np.column_stack([self.grid.rows_of(samples), self.grid.corners(samples, seed)])

    def _by_shape(self, index: int, samples: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        distinct, owners = self._box_shapes[index]
        own = owners[self.grid.runs_of(samples)]
        return ((np.flatnonzero(own == one), distinct[one]) for one in np.unique(own))

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> StoredRows:
        if not len(rows):
            return
        distinct = np.unique(self.grid.rows_of(rows))
        if whole := [index for index in wanted if index not in self._cutters]:
            yield from self.parts[0].stored_rows(distinct, whole, seed)
        for index in (index for index in wanted if index in self._cutters):
            if seed is None:
                yield from self._cutters[index].stored_in(distinct)
                continue
            for alike, shape in self._by_shape(index, rows):
                if shape.all():
                    boxes = _boxes(self._places(rows[alike], seed), shape)
                    yield from self._cutters[index].stored_under(boxes, seed)

    def clip_columns(self, rows: np.ndarray, wanted: Sequence[int]) -> Iterator[Column]:
        return (column for column, at in self.stored_rows(rows, wanted, None) if len(at))

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        """Patches stay together if their corners lie in one chunk, or else in one block of rows."""
        grid, each = self.grid, self.grid.most_in_a_row
        kept = [tiles for tiles in self._tiles if choose([tiles.column], 1)]
        tiled = {tiles.column.whole for tiles in kept}

        def choose_rows(columns: Sequence[Column], least: int) -> Chunking | None:
            if not (own := [column.chunking for column in columns if column in tiled]):
                return choose(columns, least)
            edges, heights = max(own, key=lambda chunking: chunking.tallest)
            return Chunking(edges, heights * -(-least // heights))

        keys = self.parts[0].block_keys(grid.rows_of(rows), choose_rows, max(1, least // each))
        keys = keys.astype(np.int64) * each
        if not kept:
            return keys
        column, chunk = max(kept, key=lambda tiles: tiles.column.row_bytes)
        if grid.per_row is None:
            chunk = (*[1] * len(self._size), *chunk)[-len(self._size) :]
            return np.asarray(keys + grid.first_in_chunk(rows, np.array(chunk)))
        # Where a box lies changes with the epoch, so only its row is known.
        enough = _FEWEST_ROWS_MIXED * column.most_in_a_row
        fitting = choose([column], enough)
        is_most_of_a_row = 2 * column.fewest_in_a_box >= column.most_in_a_row
        return keys if is_most_of_a_row or (fitting and fitting.tallest >= enough) else rows

    def segment_edges(self) -> np.ndarray:
        return self.grid.first_samples(self.parts[0].segment_edges())

    def identity(self) -> Iterator[bytes]:
        """A few patches stand for the rows that they are cut from, which may be very large."""
        yield repr((self._size, list(self._cutters), self._step, self.grid.per_row)).encode()
        cut = {column for cutter in self._cutters.values() for column in _cut_columns(cutter)}
        yield from _without(self._inner, cut).identity()
        count = min(self.length, _PATCHES_SAMPLED_FOR_IDENTITY)
        for sample in np.linspace(0, self.length - 1, count, dtype=np.int64):
            try:
                patches = self.read(sample[None], list(self._cutters))
            except StorageError:
                raise
            except DataError:
                continue  # reported with the batch that holds it
            for patch in patches:
                yield from value_bytes(patch.gather())

    def describe(self, index: int) -> Iterator[tuple[str, Column | None]]:
        if (cutter := self._cutters.get(index)) is None:
            yield from super().describe(index)
            return
        cut = _cut_columns(cutter)
        for route, column in super().describe(index):
            if column in cut:
                yield f"{route}; only what lies under a box is read", None
            else:
                yield route, column
        for tiles, _ in cutter.tiles():
            yield from ((route, tiles) for route in tiles.described())
        if any(isinstance(leaf, RowCutter) for leaf in cutter.leaves()):
            yield "boxes are cut from whole rows, since no part of a row can be read alone", None

    def stored_at(self, index: int, row: int) -> str:
        own = int(self.grid.rows_of(np.array(row)))
        return f"a patch of {self.parts[0].stored_at(index, own) or f'row {own} of the source'}"


def _boxes(places: np.ndarray, shape: np.ndarray) -> Boxes:
    corners = np.zeros((len(places), len(shape)), np.int64)
    corners[:, 1 - places.shape[1] :] = places[:, 1:]
    return Boxes.stacked(places[:, 0], corners, shape.tolist())


def _cut_columns(cutter: Cutter) -> set[Column]:
    """Those of which only what lies under a box is read."""
    return {leaf.column for leaf in cutter.leaves() if isinstance(leaf, ColumnCutter)}


def _without(reader: Reader, columns: set[Column]) -> Reader:
    other = copy.copy(reader)
    other.columns = [column for column in reader.columns if column not in columns]
    if isinstance(other, (ReaderView, ZippedReader)):
        other.parts = [_without(part, columns) for part in other.parts]
    return other
