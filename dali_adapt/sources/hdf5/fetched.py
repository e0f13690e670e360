"""Rows of a remote file that lie in it as they will in memory, asked for by merged ranges."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from ...errors import DataError
from ...rows.dense import DenseRows
from ...rows.ranges import run_edges, storage_order
from ...runtime.meter import READ, timed
from ...storage.remote import RemoteFile
from .dataset import DatasetInfo
from .mapped import MappedRows, TransposedRows


class FetchedRows(MappedRows):
    path = "byte ranges"
    worth_caching = True

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        addresses, restore = storage_order(self.addresses(rows))
        if restore is None and out.flags.c_contiguous and out.dtype == self.info.dtype:
            _fetch(self.info, addresses, self.info.row_bytes, out)
        else:
            self.pick(rows).gather_into(out)

    def pick(self, rows: np.ndarray, dtype: np.dtype[Any] | None = None) -> DenseRows:
        info = self.info
        addresses, restore = storage_order(self.addresses(rows))
        stored = np.empty((len(addresses), *info.row_shape), info.dtype if dtype is None else dtype)
        with timed(READ):
            _fetch(info, addresses, info.row_bytes, stored)
        return DenseRows(stored, restore, True)


class FetchedTransposedRows(TransposedRows):
    path = "byte ranges, transposed"

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        info, size = self.info, self._piece.itemsize
        firsts = self._offset + np.arange(self._pieces)[:, None] * (info.length * size)
        # Each piece of a row has an address of eight bytes.
        at_once = max(1, self._rows_at_once * size // max(size, 8))
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once].astype(np.int64)
            taken = np.empty((self._pieces, len(some), size // info.dtype.itemsize), info.dtype)
            _fetch(info, (firsts + some * size).ravel(), size, taken)
            by_row = taken.swapaxes(0, 1)
            out[start : start + len(some)].reshape(by_row.shape)[...] = by_row


def require_local(info: DatasetInfo) -> None:
    """For a dataset whose bytes are in other files."""
    if info.file.remote:
        raise DataError(
            f"The {info.label} keeps its data in other files, as a virtual dataset or in external "
            "storage, and a remote file cannot lead to those. Name those files as path= if they "
            "are HDF5 files, or download all of them."
        )


def _fetch(info: DatasetInfo, addresses: np.ndarray, size: int, out: np.ndarray) -> None:
    """So many bytes from each of the ascending addresses."""
    edges = run_edges(addresses - np.arange(len(addresses)) * size)
    starts = addresses[edges[:-1]]
    remote, flat = cast(RemoteFile, info.file.remote), out.reshape(-1).view(np.uint8)
    remote.read_into(starts, starts + np.diff(edges) * size, flat, info.label)
