"""A column: the rows of one field, wherever and however they are stored."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from ..errors import DataError
from ..rows.dtypes import RowType
from ..rows.ranges import Picked, range_of, run_edges, storage_order
from ..runtime.buffers import Allocate
from ..runtime.meter import BYTES_READ, READ, count, stage
from ..storage.files import WatchedFile

_OBJECT_OVERHEAD_BYTES = 112
_ROWS_SAMPLED_FOR_SIZE = 16
_ROWS_SAMPLED_FOR_IDENTITY = 4


class Column(ABC):
    """Stateless and thread-safe, so that any number of loaders can share one.

    ``edges`` cut the rows into segments. Within segment ``s``, each *band* of ``heights[s]`` rows
    shares its chunks: reading one row of a band costs about as much as reading all of it.
    """

    costly = False  # whether rows, once read, are worth keeping in memory
    scratch_bytes = 0  # what one thread needs beside its output while it reads

    def __init__(self, label: str, row_type: RowType, length: int) -> None:
        self.label = label
        self.row_type = row_type
        self.length = length
        self.edges = np.array([0, length])
        self.heights = np.ones(1, np.int64)

    @abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Write distinct, ascending ``rows`` to ``out``, decoding each chunk once."""

    @abstractmethod
    def described(self) -> list[str]:
        """How it is stored and read, and why, for ``explain()``."""

    def stored_at(self, row: int) -> str:
        """See Reader."""
        return ""

    def in_place(self, rows: np.ndarray) -> Picked | None:
        """Any rows without reading them, where the column is addressable as an array."""
        return None

    def files(self, rows: np.ndarray | None = None) -> Iterable[WatchedFile]:
        """The files that these rows, or all rows, depend on."""
        return ()

    def check_files(self, rows: np.ndarray) -> None:
        for file in self.files(rows):
            file.check(self.label)

    def read_checked(self, rows: np.ndarray, out: np.ndarray) -> None:
        """``read``, then a check of the files: h5py reads zeros from one that shrank meanwhile."""
        try:
            with stage(READ):
                self.read(rows, out)
        finally:
            self.check_files(rows)
        count(BYTES_READ, estimated_bytes(out) * self._rows_decoded_for(rows) // max(1, len(rows)))

    def _rows_decoded_for(self, rows: np.ndarray) -> int:
        if not self.banded or not len(rows):
            return len(rows)
        starts = band_starts(self.edges, self.heights, rows)
        starts = starts[run_edges(starts)[:-1]]
        segments = range_of(self.edges, starts)
        return int(np.minimum(self.heights[segments], self.edges[segments + 1] - starts).sum())

    def pick(self, rows: np.ndarray, allocate: Allocate) -> Picked:
        if (found := self.in_place(rows)) is not None:
            count(BYTES_READ, picked_bytes(found))
            return found
        distinct, restore = storage_order(rows)
        out = allocate((len(distinct), *self.row_type.shape), self.row_type.dtype)
        self.read_checked(distinct, out)
        return Picked(out, restore)

    @property
    def banded(self) -> bool:
        return bool((self.heights > 1).any())

    @cached_property
    def row_bytes(self) -> int:
        """The memory that a decoded row takes; for objects, judged from evenly spaced rows."""
        dtype, shape, _ = self.row_type
        fixed = math.prod(shape) * dtype.itemsize
        if not dtype.hasobject or not self.length:
            return fixed
        sizes = list(map(object_bytes, self._evenly_spaced(_ROWS_SAMPLED_FOR_SIZE)))
        return fixed + sum(sizes) // max(len(sizes), 1)

    def identity(self) -> Iterator[bytes]:
        """See Reader. Few rows, since each may cost a band of chunks."""
        for row in self._evenly_spaced(_ROWS_SAMPLED_FOR_IDENTITY):
            yield from value_bytes(row)

    def _evenly_spaced(self, most: int) -> Iterator[np.ndarray]:
        for row in np.unique(np.linspace(0, self.length - 1, min(most, self.length), dtype=int)):
            try:
                self.check_files(row[None])
                yield self.pick(row[None], np.empty).gather()
            except DataError:
                continue  # reported with the batch that holds the row


def band_starts(edges: np.ndarray, heights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The first row of the band that each row lies in."""
    segment = range_of(edges, rows) if len(heights) > 1 else 0
    return np.asarray(rows - (rows - edges[segment]) % heights[segment])


def object_bytes(values: np.ndarray) -> int:
    if values.dtype.names:
        return sum(object_bytes(values[name]) for name in values.dtype.names)
    if not values.dtype.hasobject:
        return 0
    sizes = (v.nbytes if isinstance(v, np.ndarray) else len(v or "") for v in values.flat)
    return sum(sizes) + values.size * _OBJECT_OVERHEAD_BYTES


def estimated_bytes(values: np.ndarray) -> int:
    return picked_bytes(Picked(values))


def picked_bytes(picked: Picked) -> int:
    """Objects are judged from evenly spaced rows."""
    size = picked.length * picked.row_bytes
    if not picked.base.dtype.hasobject or not size:
        return size
    spaced = slice(None, None, picked.length // _ROWS_SAMPLED_FOR_SIZE + 1)
    some = picked.base[spaced if picked.rows is None else picked.rows[spaced]]
    return size + object_bytes(some) * picked.length // len(some)


def value_bytes(values: np.ndarray) -> Iterator[bytes]:
    if values.dtype.names:
        for name in values.dtype.names:
            yield from value_bytes(values[name])
    elif values.dtype.hasobject:
        for value in values.flat:
            yield value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
    else:
        yield values.tobytes()
