"""Rows read chunk by chunk and decoded on the calling thread, outside h5py's lock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...errors import DataError, StorageError
from ...kernels.boxes import Copies, box_slices, copy_boxes
from ...kernels.gather import as_lines
from ...kernels.library import compiled
from ...rows.ranges import run_edges, runs_of
from ..boxes import Boxes, strides_of
from .chunk_index import ChunkIndex
from .codecs import Decoder, Filter
from .dataset import DatasetInfo, Route, StoredRows, describe_rows
from .via_h5py import H5pyRows

_VALUES_WORTH_A_VIEW = 4096
_BYTES_OF_A_SMALL_CHUNK = 4096  # a smaller one takes no less time


class _ChunkRow(NamedTuple):
    """The wanted rows of one row of chunks: where they go, and where they are in each chunk."""

    number: int
    target: slice
    within: slice | np.ndarray


class _Touched(NamedTuple):
    """The chunks under some boxes, in the order of their addresses."""

    addresses: np.ndarray
    sizes: np.ndarray
    skipped_filters: np.ndarray
    corners: np.ndarray
    used: np.ndarray  # the shape of each one's part that lies within the dataset


class ChunkedRows(StoredRows):
    route = Route.DIRECT
    why = "its filters are known, so threads work outside h5py's lock"
    worth_caching = True

    def __init__(
        self,
        via_h5py: H5pyRows,
        chunk_shape: tuple[int, ...],
        index: ChunkIndex,
        filters: list[Filter],
    ) -> None:
        info: DatasetInfo = via_h5py.info
        super().__init__(info)
        self._via_h5py = via_h5py
        self._chunk_shape = chunk_shape
        self._index = index
        self._filtered = bool(filters)
        self._chunk_bytes = math.prod(chunk_shape) * info.dtype.itemsize
        self._decoder = Decoder(filters, self._chunk_bytes)
        self.chunk_shape: tuple[int, ...] = info.rows_first(chunk_shape, 1)
        self.rows_per_chunk, *self._tile_shape = self.chunk_shape
        self.scratch_bytes = 2 * self._chunk_bytes
        self._fill_value: np.ndarray | None = None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        left = self._read_compiled(rows, out)
        if left is None or left.all():
            self._read_by_chunk(rows, out)
        elif left.any():
            rest = np.empty_like(out, shape=(left.sum(), *out.shape[1:]))
            self._read_by_chunk(rows[left], rest)
            out[left] = rest

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        chunk, index = np.array(self.chunk_shape), self._index
        shape = np.array([self.info.length, *self.info.row_shape])
        pieces, places = boxes.split(chunk)
        numbers = np.ravel_multi_index(tuple(places.T), tuple(-(-shape // chunk)))
        order = np.lexsort([numbers, index.addresses.ravel()[numbers]])
        edges = run_edges(numbers[order])
        firsts = order[edges[:-1]]
        corners = places[firsts] * chunk
        tables = (index.addresses, index.sizes, index.skipped_filters)
        addresses, sizes, skipped = (t.ravel()[numbers[firsts]].astype(np.int64) for t in tables)
        touched = _Touched(addresses, sizes, skipped, corners, np.minimum(chunk, shape - corners))
        pieces = pieces.moved(-places * chunk).take(order)
        left = np.flatnonzero(self._copy_compiled(touched, pieces, edges, out))
        for number, values in self._decoded(touched, left):
            copy_boxes(values, *pieces.take(slice(edges[number], edges[number + 1])), out)

    def _copy_compiled(
        self, touched: _Touched, pieces: Boxes, edges: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        """Marks the chunks that it has left."""
        info, library, filters = self.info, compiled(), self._decoder.for_kernel
        addresses, sizes, skipped, _, used = touched
        if library is None or filters is None or not out.flags.c_contiguous:
            return np.ones(len(sizes), bool)
        ranges = addresses, addresses + sizes
        if (file := info.file.mapped_at(lambda: ranges, info.label)) is None:
            return np.ones(len(sizes), bool)
        if self._filtered:  # see _decode
            sizes = sizes * ((sizes != self._chunk_bytes) | (used == self.chunk_shape).all(axis=1))
        strides = info.rows_first(strides_of(self._chunk_shape, info.dtype.itemsize), 0)
        copies = Copies.of(pieces.starts @ strides, strides, pieces.sizes, pieces.targets, out)
        room, left = self._decoder.most_bytes, np.zeros(len(sizes), bool)
        library.run(
            "read_boxes",
            len(sizes) * max(self._chunk_bytes, _BYTES_OF_A_SMALL_CHUNK),
            *(file, len(file), np.stack([addresses, sizes, skipped, edges[1:]], axis=1)),
            *(len(sizes), self._chunk_bytes, filters, len(filters)),
            *(np.empty(3 * room if len(filters) else 0, np.uint8), room, left),
            *copies.arguments(out),
        )
        return left

    def _decoded(self, touched: _Touched, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each wanted chunk's number among the touched ones, and its values, rows first."""
        addresses, sizes, skipped, corners, used = touched
        written = wanted[sizes[wanted] > 0]
        starts, stops = addresses[written], addresses[written] + sizes[written]
        stored = self.info.file.bytes.read_ranges(starts, stops, self.info.label)
        for number in wanted.tolist():
            corner, shape = corners[number].tolist(), used[number].tolist()
            rows, *region = box_slices(corner, shape)
            chunk_row = _ChunkRow(rows.start // self.rows_per_chunk, rows, rows)
            if not sizes[number]:
                yield number, np.broadcast_to(self._fill(chunk_row, tuple(region)), shape)
                continue
            data, crop = next(stored), tuple(map(slice, shape[1:]))
            try:
                values = self._decode(data, int(skipped[number]), chunk_row, tuple(region), crop)
            except Exception as error:
                ends = np.unique([rows.start, rows.stop - 1])
                raise self._damaged(ends, addresses[number], error) from error
            yield number, values

    def _damaged(self, rows: np.ndarray, address: int, error: Exception) -> DataError:
        if isinstance(error, StorageError):  # on the way through h5py
            return StorageError(*error.args)
        return DataError(
            f"Cannot read {describe_rows(rows)} of {self.info.label}: the chunk at byte "
            f"{address:,} is damaged ({error}). Restore the file from a good copy, or leave these "
            "rows out with a Subset."
        )

    def may_need_h5py(self) -> bool:
        """For a chunk that was never written, or one at an edge that may be stored unfiltered."""
        sizes, grid = self._index.sizes, self._grid
        has_edges = self._filtered and bool((grid[:, 0] % grid[:, 1]).any())
        return not sizes.all() or (has_edges and bool((sizes == self._chunk_bytes).any()))

    def _read_compiled(self, rows: np.ndarray, out: np.ndarray) -> np.ndarray | None:
        """Marks the rows that it has left: those of chunks that are unusual, or damaged."""
        info, index, library, filters = self.info, self._index, compiled(), self._decoder.for_kernel
        if library is None or filters is None:
            return None
        if not (out.flags.c_contiguous and out.nbytes == len(rows) * info.row_bytes):
            return None
        if (file := info.file.mapped_at(lambda: self._ranges_of(rows), info.label)) is None:
            return None
        grid, room, left = self._grid, self._decoder.most_bytes, np.zeros(len(rows), bool)
        library.run(
            "read_chunks",
            len(rows) * max(self._chunk_bytes, _BYTES_OF_A_SMALL_CHUNK),
            *(file, len(file), index.addresses, index.sizes, index.skipped_filters),
            *(*index.sizes.shape, self.rows_per_chunk, self._chunk_bytes, filters, len(filters)),
            *(grid, np.empty((len(grid), 3), np.int64), len(grid), info.dtype.itemsize),
            *(np.empty(3 * room if len(filters) else 0, np.uint8), room),
            *(np.ascontiguousarray(rows, np.int64), len(rows), out, left),
        )
        return left

    def _ranges_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numbers = np.unique(rows // self.rows_per_chunk)
        starts = self._index.addresses[numbers].ravel()
        return starts, starts + self._index.sizes[numbers].ravel()

    @cached_property
    def _grid(self) -> np.ndarray:
        """For each axis, rows first: its size, a chunk's size, and the strides in a chunk and in
        the output. An axis that no chunk cuts is joined to the one before it."""
        info, item_bytes = self.info, self.info.dtype.itemsize
        in_chunk = info.rows_first(strides_of(self._chunk_shape, item_bytes), 0)
        in_output = strides_of((1, *info.row_shape), item_bytes)
        grid = [[info.length, self.rows_per_chunk, in_chunk[0], in_output[0]]]
        axes = zip(info.row_shape, self._tile_shape, in_chunk[1:], in_output[1:], strict=True)
        for size, step, *strides in axes:
            if len(grid) > 1 and size == step and grid[-1][2:] == [size * one for one in strides]:
                size, step = (size * outer for outer in grid.pop()[:2])
            grid.append([size, step, *strides])
        return np.array(
            grid if len(grid) > 1 else [*grid, [1, 1, item_bytes, item_bytes]], np.int64
        )

    def _read_by_chunk(self, rows: np.ndarray, out: np.ndarray) -> None:
        chunk_rows = list(self._chunk_rows(rows))
        tiles = self._tiles()
        numbers = [chunk_row.number for chunk_row in chunk_rows]
        addresses, sizes, skipped = (
            table[numbers].ravel()
            for table in (self._index.addresses, self._index.sizes, self._index.skipped_filters)
        )
        for chunk in np.flatnonzero(sizes == 0).tolist():
            chunk_row, (region, _) = chunk_rows[chunk // len(tiles)], tiles[chunk % len(tiles)]
            out[(chunk_row.target, *region)] = self._fill(chunk_row, region)
        written = np.flatnonzero(sizes)
        written = written[np.argsort(addresses[written])]
        starts, stops = addresses[written], addresses[written] + sizes[written]
        stored = self.info.file.bytes.read_ranges(starts, stops, self.info.label)
        for chunk, data in zip(written.tolist(), stored, strict=True):
            chunk_row, (region, crop) = chunk_rows[chunk // len(tiles)], tiles[chunk % len(tiles)]
            try:
                values = self._decode(data, int(skipped[chunk]), chunk_row, region, crop)
            except Exception as error:
                raise self._damaged(rows[chunk_row.target], addresses[chunk], error) from error
            _copy(values[(chunk_row.within, *crop)], out[(chunk_row.target, *region)])

    def _chunk_rows(self, rows: np.ndarray) -> Iterator[_ChunkRow]:
        numbers, within = np.divmod(rows, self.rows_per_chunk)
        for start, stop in runs_of(numbers):
            first, last = int(within[start]), int(within[stop - 1])
            whole_run = last - first == stop - start - 1
            wanted = slice(first, last + 1) if whole_run else within[start:stop]
            yield _ChunkRow(int(numbers[start]), slice(start, stop), wanted)

    def _tiles(self) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each chunk that a row lies in: its region of a row, and its part that is in use."""
        per_axis = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self.info.row_shape, self._tile_shape, strict=True)
        ]
        regions = itertools.product(*per_axis)
        return [(region, tuple(slice(0, s.stop - s.start) for s in region)) for region in regions]

    def _decode(
        self,
        data: memoryview,
        skipped: int,
        chunk_row: _ChunkRow,
        region: tuple[slice, ...],
        crop: tuple[slice, ...],
    ) -> np.ndarray:
        if self._filtered and len(data) == self._chunk_bytes:
            # A writer may store the chunks at the edges unfiltered, and no mask says that it did.
            first = chunk_row.number * self.rows_per_chunk
            rows = slice(first, min(first + self.rows_per_chunk, self.info.length))
            if (rows.stop - first, *(s.stop for s in crop)) != self.chunk_shape:
                return self._via_h5py.region(rows, region)
        chunk = np.frombuffer(self._decoder.decode(data, skipped), self.info.dtype)
        return self.info.by_row(chunk.reshape(self._chunk_shape))

    def _fill(self, chunk_row: _ChunkRow, region: tuple[slice, ...]) -> np.ndarray:
        """What a chunk that was never written holds. h5py knows: it is not always ``fillvalue``."""
        if self._fill_value is None:
            first = chunk_row.number * self.rows_per_chunk
            self._fill_value = self._via_h5py.element(first, [part.start for part in region])
        return self._fill_value


def _copy(tile: np.ndarray, target: np.ndarray) -> None:
    in_lines = tile.ndim > 1 and tile.strides[-1] == target.strides[-1] == tile.itemsize
    if in_lines and tile.dtype == target.dtype and tile.size >= _VALUES_WORTH_A_VIEW:
        tile, target = as_lines(tile), as_lines(target)
    target[...] = tile
