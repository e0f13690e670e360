"""A column: the rows of one field, wherever and however they are stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np

from ..errors import DataError, StorageError, describe_bytes
from ..kernels.boxes import copy_boxes
from ..rows.conversion import convert, delivered_type
from ..rows.dense import DenseRows, object_bytes
from ..rows.dtypes import RowType
from ..rows.ragged import RaggedRows
from ..rows.ranges import storage_order
from ..rows.slab import Rows, as_rows
from ..rows.sparse import SparseRows
from ..runtime.buffers import Allocate
from ..runtime.meter import BYTES_READ, READ, count, timed
from ..storage.base import Watched
from ..storage.pacing import LARGE_ROW_BYTES, any_remote
from .boxes import BoxAccess, Boxes
from .chunks import Chunking

MOST_ROW_BYTES = 16 << 30
ROWS_SAMPLED_FOR_SIZE = 16  # saved orders depend on it
_ROWS_SAMPLED_FOR_IDENTITY = 4


class Column(ABC):
    """Stateless and thread-safe, so that any number of loaders can share one."""

    worth_caching = False  # whether rows, once read, are worth keeping in memory
    takes_any_order = False  # whether ``read`` does as well with rows as they come, repeats too
    is_sparse = False  # whether ``read_checked`` gives SparseRows
    least_window_share = 0.0  # of its rows; random clips in a smaller window share too little
    scratch_bytes = 0  # what one thread needs beside its output while it reads
    is_read_on_demand = False  # whether a row is left unread until a sample needs it

    def __init__(self, label: str, row_type: RowType, length: int) -> None:
        self.label = label
        self.row_type = row_type
        self.length = length
        self.chunking = Chunking.even(length)

    @abstractmethod
    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Write distinct, ascending ``rows`` to ``out``, decoding each chunk once."""

    def read_ragged(self, rows: np.ndarray) -> RaggedRows:
        """Takes the place of ``read`` for variable-length rows, which have one type of number.

        A format that holds them end to end overrides it, and so makes no object for each.
        """
        self.read(rows, out := np.empty((len(rows), *self.row_type.shape), object))
        return RaggedRows.of(out)

    @abstractmethod
    def described(self) -> list[str]:
        """How it is stored and read, and why, for ``explain()``."""

    @property
    def is_read_in_blocks(self) -> bool:
        """Whether reading one sample brings others along, which had better be used soon."""
        is_fetched = self.is_remote and self.row_bytes < LARGE_ROW_BYTES
        return is_fetched or self.chunking.tallest > 1

    @property
    def chunks_in_words(self) -> str:
        return f"chunks of {self.chunking.tallest:,} rows"

    def warn_of_repeated_decoding(self, limit: int) -> None:  # noqa: B027
        """For a column that does not fit in ``limit``, under an order that has no blocks."""

    def box_access(self) -> BoxAccess | None:
        """Where a part of a row of numbers can be read without the rest."""
        return None

    def stored_at(self, row: int) -> str:
        """See Reader."""
        return ""

    def in_place(self, rows: np.ndarray) -> Rows | None:
        """Any rows without reading them, where the column is addressable as an array."""
        return None

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        """The files that these rows, or all rows, depend on."""
        return ()

    @cached_property
    def is_remote(self) -> bool:
        """Whether a read waits for requests, so that even plain rows are best read in blocks."""
        return any_remote(self.files())

    def check_files(self, rows: np.ndarray) -> None:
        for file in self.files(rows):
            file.check(self.label)

    def read_checked(self, rows: np.ndarray, allocate: Allocate) -> Rows:
        """Read, and then check the files: one that shrank meanwhile reads as zeros."""
        try:
            with timed(READ):
                read = self._read_rows(rows, allocate)
        finally:
            self.check_files(rows)
        size = read.entries.nbytes if isinstance(read, SparseRows) else read.nbytes
        count(BYTES_READ, size * self.chunking.rows_decoded_for(rows) // max(1, len(rows)))
        return read

    def _read_rows(self, rows: np.ndarray, allocate: Allocate) -> Rows:
        dtype, shape, ragged = self.row_type
        if ragged:
            return self.read_ragged(rows)
        self.read(rows, out := allocate((len(rows), *shape), dtype))
        return DenseRows(out)

    def pick(self, rows: np.ndarray, allocate: Allocate) -> Rows:
        """Any rows, in any order."""
        require_readable_rows(self.row_type.nbytes, self.label)
        if (found := self.in_place(rows)) is not None:
            count(BYTES_READ, found.nbytes)
            return found
        distinct, restore = (rows, None) if self.takes_any_order else storage_order(rows)
        return self.read_checked(distinct, allocate).take(restore)

    @cached_property
    def row_bytes(self) -> int:
        """What a decoded row counts for; objects and ragged rows by evenly spaced ones."""
        if not self.row_type.dtype.hasobject or not self.length:
            return self.row_type.nbytes
        sizes = list(map(object_bytes, self._sampled(ROWS_SAMPLED_FOR_SIZE)))
        return self.row_type.nbytes + sum(sizes) // max(len(sizes), 1)

    def identity(self) -> Iterator[bytes]:
        """See Reader. Few rows, since each may cost many chunks."""
        for row in self._sampled(_ROWS_SAMPLED_FOR_IDENTITY):
            yield from value_bytes(row)

    def _sampled(self, most: int) -> Iterator[np.ndarray]:
        for row in evenly_spaced(self.length, most):
            try:
                values = self.pick(row[None], np.empty).gather()
                self.check_files(row[None])
                yield values
            except StorageError:  # an order must not depend on which requests fail
                raise
            except DataError:
                continue  # reported with the batch that holds the row


class MemoryColumn(Column):
    """Rows in memory, or in a file that NumPy has mapped."""

    def __init__(self, stored: Any, label: str, file: Watched | None = None) -> None:
        """``stored`` is an array, or ragged rows."""
        self._rows = as_rows(stored, borrowed=True) if isinstance(stored, np.ndarray) else stored
        kind = self._rows.row_type
        delivered = kind._replace(dtype=delivered_type(kind.dtype, label))
        super().__init__(label, delivered, self._rows.length)
        self._is_delivered_as_stored = delivered == kind
        self._files = [file] if file else []
        self.array = stored

    def described(self) -> list[str]:
        return [f"gathered from {'a memory map' if self._files else 'memory'}"]

    def in_place(self, rows: np.ndarray) -> Rows | None:
        self.check_files(rows)  # beforehand too, since a mapping of the user's has no guard
        return self._rows.take(rows) if self._is_delivered_as_stored else None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.check_files(rows)
        convert(self._rows.take(rows).gather(), out, self.label, rows)

    def box_access(self) -> BoxAccess | None:
        if type(rows := self._rows) is not DenseRows or rows.indices is not None:
            return None
        if self.row_type.dtype.hasobject or not self._is_delivered_as_stored:
            return None
        return BoxAccess.of_one_run(rows.base.shape, self.row_type.dtype, self._read_boxes)

    def _read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        self.check_files(boxes.rows)
        copy_boxes(cast(DenseRows, self._rows).base, *boxes, out)

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        return self._files


def evenly_spaced(length: int, most: int) -> np.ndarray:
    """Distinct rows, from the first to the last."""
    return np.linspace(0, length - 1, min(most, length), dtype=int)


def require_readable_rows(row_bytes: int, label: str) -> None:
    if row_bytes > MOST_ROW_BYTES:
        raise DataError(
            f"One row of {label} holds {describe_bytes(row_bytes)}, and the limit is "
            f"{describe_bytes(MOST_ROW_BYTES)}. Check axis=, or read parts of it with Patches or "
            "region=."
        )


def value_bytes(values: np.ndarray) -> Iterator[bytes]:
    if values.dtype.names:
        for name in values.dtype.names:
            yield from value_bytes(values[name])
    elif values.dtype.hasobject:
        for value in values.flat:
            yield value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
    else:
        yield values.tobytes()
