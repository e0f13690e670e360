"""Rows read chunk by chunk and decoded on the calling thread, outside h5py's lock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...errors import DataError
from ...kernels.gather import as_lines
from ...rows.ranges import runs_of
from .chunk_index import ChunkIndex
from .codecs import Decoder, Filter
from .dataset import DatasetInfo, Route, StoredRows, describe_rows
from .via_h5py import H5pyRows

_VALUES_WORTH_A_VIEW = 4096


class _ChunkRow(NamedTuple):
    """The wanted rows of one row of chunks: where they go, and where they are in each chunk."""

    number: int
    target: slice
    within: slice | np.ndarray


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
        self.rows_per_chunk, *self._tile_shape = info.rows_first(chunk_shape, 1)
        self.scratch_bytes = 2 * self._chunk_bytes
        self._fill_value: np.ndarray | None = None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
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
                raise DataError(
                    f"Cannot read {describe_rows(rows[chunk_row.target])} of {self.info.label}: "
                    f"the chunk at byte {addresses[chunk]:,} is damaged ({error}). Restore the "
                    "file from a good copy, or leave these rows out with a Subset."
                ) from error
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
            if [rows.stop - first, *(s.stop for s in crop)] != [
                self.rows_per_chunk,
                *self._tile_shape,
            ]:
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
