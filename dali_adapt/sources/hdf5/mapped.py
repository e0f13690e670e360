"""Rows that lie in the file just as they will in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...rows.ranges import Picked, edges_of, range_of
from ...runtime.meter import READ, stage
from ...storage.readahead import Sweep, storage_is_cold
from .dataset import Description, StoredRows

_PAGE_BYTES = 4096
_TRANSPOSED_BAND_BYTES = 8 << 20


class MappedRows(StoredRows):
    """Runs of rows: the run that starts at row ``starts[r]`` lies at byte ``offsets[r]``.

    A contiguous dataset is one run, and an unfiltered chunk of whole rows is one too.
    """

    route = "mapped"
    why = "the rows lie in the file as they will in memory"

    def __init__(self, about: Description, starts: np.ndarray, offsets: np.ndarray) -> None:
        super().__init__(about)
        self._row_bytes = about.row_bytes
        self._sweep = Sweep()
        follows = np.diff(offsets) == np.diff(starts) * self._row_bytes
        begins_run = np.concatenate([[True], ~follows])
        self._starts, self._offsets = starts[begins_run], offsets[begins_run]

    @classmethod
    def join(cls, parts: Sequence[MappedRows], lengths: Sequence[int]) -> MappedRows:
        """The first ``lengths`` rows of datasets of one file and type, as if they were one."""
        edges = edges_of(lengths)
        starts, offsets = [], []
        for part, length, edge in zip(parts, lengths, edges, strict=False):
            used = part._starts < length
            starts.append(part._starts[used] + edge)
            offsets.append(part._offsets[used])
        first = parts[0].about
        shape = (int(edges[-1]), *first.row_shape)
        about = Description(first.file, first.name, first.dtype, shape, 0)
        return cls(about, np.concatenate(starts), np.concatenate(offsets))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.pick(rows).gather_into(out)

    def pick(self, rows: np.ndarray) -> Picked:
        about = self.about
        mapping = about.file.mapping(about.label)
        if len(rows) and storage_is_cold():
            addresses = np.sort(self._addresses(rows))
            with stage(READ), about.file.descriptor(about.label) as descriptor:
                self._sweep.will_need(descriptor, addresses, addresses + self._row_bytes)
        if len(self._starts) == 1:
            shape = (about.length, *about.row_shape)
            return Picked(np.ndarray(shape, about.dtype, mapping, self._offsets[0]), rows, True)
        # A view in which a row starts at every byte, so that one gather serves all runs.
        row = np.ndarray((1, *about.row_shape), about.dtype, mapping)
        shape = (len(mapping) - self._row_bytes + 1, *about.row_shape)
        anywhere = np.ndarray(shape, about.dtype, mapping, strides=(1, *row.strides[1:]))
        return Picked(anywhere, self._addresses(rows), True)

    def _addresses(self, rows: np.ndarray) -> np.ndarray:
        run = range_of(self._starts, rows)
        return np.asarray(self._offsets[run] + (rows - self._starts[run]) * self._row_bytes)


class TransposedRows(StoredRows):
    """A contiguous dataset whose sample axis is not its first: each row is spread all over it."""

    route = "mapped, transposed"
    why = "the sample axis is not the first, so each row is spread over the dataset"
    costly = True

    def __init__(self, about: Description, axis: int, offset: int) -> None:
        super().__init__(about)
        self._offset = offset
        self._pieces = math.prod(about.shape[:axis])
        self._piece = np.dtype((np.void, about.row_bytes // self._pieces))
        self._rows_at_once = max(1, _TRANSPOSED_BAND_BYTES // about.row_bytes)
        self.height = max(1, min(_PAGE_BYTES // self._piece.itemsize, self._rows_at_once))
        self.scratch_bytes = self._rows_at_once * about.row_bytes

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        about = self.about
        mapping = about.file.mapping(about.label)
        stored = np.ndarray((self._pieces, about.length), self._piece, mapping, self._offset)
        for start in range(0, len(rows), self._rows_at_once):
            taken = np.take(stored, rows[start : start + self._rows_at_once], axis=1)
            by_row = taken.view(about.dtype).reshape(*taken.shape, -1).swapaxes(0, 1)
            out[start : start + len(by_row)].reshape(by_row.shape)[...] = by_row
