"""Rows read chunk by chunk and decoded on the calling thread, outside h5py's lock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...errors import DataError
from ...rows.ranges import as_lines, runs_of
from ...runtime.meter import READ, reassign
from ...storage.readahead import merged, storage_is_cold, will_need
from .chunk_index import ChunkIndex, read_at
from .codecs import Decoder, Filter
from .dataset import Description, StoredRows, describe_rows
from .via_h5py import LibraryRows

_READ_BYTES = 512 << 10
_VALUES_WORTH_A_VIEW = 4096


class _Band(NamedTuple):
    """The wanted rows of one band: where they go, and where they are in each of its chunks."""

    number: int
    target: slice
    within: slice | np.ndarray


class ChunkedRows(StoredRows):
    route = "chunks, decoded directly"
    why = "its filters are known, so threads work outside h5py's lock"
    costly = True

    def __init__(
        self,
        library: LibraryRows,
        chunk_shape: tuple[int, ...],
        index: ChunkIndex,
        filters: list[Filter],
    ) -> None:
        about: Description = library.about
        super().__init__(about)
        self._library = library
        self._chunk_shape = chunk_shape
        self._index = index
        self._filtered = bool(filters)
        self._chunk_bytes = math.prod(chunk_shape) * about.dtype.itemsize
        self._decoder = Decoder(filters, self._chunk_bytes)
        self.height, *self._tile_shape = about.rows_first(chunk_shape, 1)
        self.scratch_bytes = 2 * self._chunk_bytes
        self._fill_value: np.ndarray | None = None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        bands = list(self._bands(rows))
        tiles = self._tiles()
        numbers = [band.number for band in bands]
        addresses, sizes, skipped = (
            table[numbers].ravel()
            for table in (self._index.addresses, self._index.sizes, self._index.skipped_filters)
        )
        for chunk in np.flatnonzero(sizes == 0).tolist():
            band, (region, _) = bands[chunk // len(tiles)], tiles[chunk % len(tiles)]
            out[(band.target, *region)] = self._fill(band, region)
        for chunk, data in self._stored_chunks(addresses, sizes):
            band, (region, crop) = bands[chunk // len(tiles)], tiles[chunk % len(tiles)]
            try:
                values = self._decode(data, int(skipped[chunk]), band, region, crop)
            except Exception as error:
                raise DataError(
                    f"Cannot read {describe_rows(rows[band.target])} of {self.about.label}: the "
                    f"chunk at byte {addresses[chunk]:,} is damaged ({error}). Restore the file "
                    "from a good copy, or leave these rows out with a Subset."
                ) from error
            _copy(values[(band.within, *crop)], out[(band.target, *region)])

    def _bands(self, rows: np.ndarray) -> Iterator[_Band]:
        numbers, within = np.divmod(rows, self.height)
        for start, stop in runs_of(numbers):
            first, last = int(within[start]), int(within[stop - 1])
            whole_run = last - first == stop - start - 1
            wanted = slice(first, last + 1) if whole_run else within[start:stop]
            yield _Band(int(numbers[start]), slice(start, stop), wanted)

    def _tiles(self) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each chunk of a band: its region of a row, and the part of it that is in use."""
        per_axis = [
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self.about.row_shape, self._tile_shape, strict=True)
        ]
        regions = itertools.product(*per_axis)
        return [(region, tuple(slice(0, s.stop - s.start) for s in region)) for region in regions]

    def _stored_chunks(
        self, addresses: np.ndarray, sizes: np.ndarray
    ) -> Iterator[tuple[int, memoryview]]:
        """The written chunks in file order, neighbours sharing one read."""
        written = np.flatnonzero(sizes)
        if len(written) == 0:
            return
        chunks = written[np.argsort(addresses[written])]
        starts, stops = addresses[chunks], addresses[chunks] + sizes[chunks]
        extents = list(zip(chunks.tolist(), starts.tolist(), stops.tolist(), strict=True))
        with self.about.file.descriptor(self.about.label) as descriptor:
            if storage_is_cold():
                will_need(descriptor, starts, stops)
            for first, last in merged(starts, stops, _READ_BYTES):
                base = extents[first][1]
                asked = perf_counter()
                data = memoryview(read_at(descriptor, base, extents[last][2] - base))
                reassign(READ, perf_counter() - asked)
                for chunk, start, stop in extents[first : last + 1]:
                    yield chunk, data[start - base : stop - base]

    def _decode(
        self,
        data: memoryview,
        skipped: int,
        band: _Band,
        region: tuple[slice, ...],
        crop: tuple[slice, ...],
    ) -> np.ndarray:
        if self._filtered and len(data) == self._chunk_bytes:
            # A writer may store the chunks at the edges unfiltered, and no mask says that it did.
            first = band.number * self.height
            rows = slice(first, min(first + self.height, self.about.length))
            if [rows.stop - first, *(s.stop for s in crop)] != [self.height, *self._tile_shape]:
                return self._library.region(rows, region)
        chunk = np.frombuffer(self._decoder.decode(data, skipped), self.about.dtype)
        return self.about.by_row(chunk.reshape(self._chunk_shape))

    def _fill(self, band: _Band, region: tuple[slice, ...]) -> np.ndarray:
        """What a chunk that was never written holds. h5py knows: it is not always ``fillvalue``."""
        if self._fill_value is None:
            first = band.number * self.height
            self._fill_value = self._library.element(first, [part.start for part in region])
        return self._fill_value


def _copy(tile: np.ndarray, target: np.ndarray) -> None:
    in_lines = tile.ndim > 1 and tile.strides[-1] == target.strides[-1] == tile.itemsize
    if in_lines and tile.dtype == target.dtype and tile.size >= _VALUES_WORTH_A_VIEW:
        tile, target = as_lines(tile), as_lines(target)
    target[...] = tile
