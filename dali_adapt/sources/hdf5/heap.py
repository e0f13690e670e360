"""Variable-length text and rows, read from the file's global heap outside h5py's lock.

Such a dataset holds a reference for each value, and is stored like any dataset of numbers.
"""

from __future__ import annotations

import math
from functools import cached_property

import h5py
import numpy as np

from ...errors import DataError
from ...kernels.heap import REFERENCE, SMALLEST_COLLECTION_BYTES, locate_objects
from ...kernels.loops.codes import DONE
from ...kernels.runs import join_runs
from ...rows.dense import OBJECT_OVERHEAD_BYTES
from ...rows.dtypes import objects
from ...rows.ragged import RaggedRows
from ...runtime.allowance import allowance, reserve
from ...runtime.buffers import fresh_pages
from .dataset import Route, StoredRows
from .via_h5py import H5pyRows

_HEADER = np.dtype([("sign", "S4"), ("version", "<u4"), ("size", "<i8")])  # of a collection
_HEADER_BYTES = _HEADER.itemsize  # a value's is as long


def heap_item_type(dataset: h5py.Dataset) -> np.dtype[np.generic] | None:
    """Of the characters or numbers, where the heap holds them in a type of NumPy's."""
    stored = dataset.id.get_type()
    if dataset.file.id.get_create_plist().get_sizes() != (8, 8) or dataset.dtype != object:
        return None
    if stored.get_class() == h5py.h5t.STRING:
        return np.dtype(np.uint8) if stored.is_variable_str() else None
    if (
        stored.get_class() != h5py.h5t.VLEN
        or (element := h5py.check_vlen_dtype(dataset.dtype)) is None
    ):
        return None
    item = np.dtype(element)
    plain = item.kind in "iuf" and item.itemsize <= 8 and item.metadata is None
    return item if plain and stored.get_super() == h5py.h5t.py_create(item) else None


class HeapRows(StoredRows):
    """A damaged heap is refused, and not left to h5py, which may hang or crash on it."""

    route = Route.HEAP
    why = "its references and the heap are plain, so threads work outside h5py's lock"
    worth_caching = True

    def __init__(
        self, via_h5py: H5pyRows, references: StoredRows, item: np.dtype[np.generic], base: int
    ) -> None:
        """``base`` is the size of the user block, from whose end addresses count."""
        super().__init__(via_h5py.info)
        self._via_h5py, self._references, self._item, self._base = via_h5py, references, item, base
        self._is_text = h5py.check_string_dtype(self.info.dtype) is not None
        self.rows_per_chunk, self.scratch_bytes = via_h5py.rows_per_chunk, via_h5py.scratch_bytes
        self.takes_any_order = references.route is Route.MAPPED

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        values, lengths = self._joined(rows)
        if values is not None and not self._is_text:
            out[...] = RaggedRows.end_to_end(values, lengths[..., None]).gather()
        elif values is not None and len(texts := values.tobytes().split(b"\0")) == out.size + 1:
            out[...] = objects(texts[:-1]).reshape(out.shape)
        else:  # also for text with a zero in it, where h5py knows what becomes of that
            distinct, restore = np.unique(rows, return_inverse=True)
            with allowance(math.inf):  # it has been reserved
                self._via_h5py.read(distinct, read := np.empty_like(out[: len(distinct)]))
            out[...] = read[restore]

    def read_ragged(self, rows: np.ndarray) -> RaggedRows | None:
        """With no object for each row. None where the file cannot be mapped."""
        values, lengths = self._joined(rows)
        return None if values is None else RaggedRows.end_to_end(values, lengths[..., None])

    def _joined(self, rows: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The values end to end, each text with a zero after it, and the length of each."""
        info, item_bytes = self.info, self._item.itemsize
        references = np.empty((len(rows), *info.row_shape), REFERENCE)
        self._references.read(rows, references)
        lengths = references["length"].astype(np.int64)
        sizes = lengths.ravel() * item_bytes
        if (too_long := sizes > info.file.stamp.size).any():
            raise self._damaged(rows, int(too_long.argmax()))
        reserve(int(sizes.sum()) + self._is_text * OBJECT_OVERHEAD_BYTES * len(sizes))
        if (file := self._file_with(references["collection"].ravel(), sizes)) is None:
            return None, lengths
        heap, per_row, starts = file[self._base :], math.prod(info.row_shape), np.empty_like(sizes)
        slots = (rows.astype(np.int64)[:, None] * per_row + np.arange(per_row)).ravel()
        refused = locate_objects(heap, references, slots, item_bytes, self._known, starts)
        if refused != DONE:
            raise self._damaged(rows, refused)
        values = join_runs(heap, starts, sizes, gap=self._is_text).view(self._item)
        return values if self._item.isnative else values.astype(self._item.name), lengths

    def _file_with(self, collections: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
        """With whole collections, since only a walk from the start of one finds a value in it."""
        file, label = self.info.file, self.info.label

        def least() -> tuple[np.ndarray, np.ndarray]:
            starts, owners = np.unique(collections[sizes > 0], return_inverse=True)
            starts = starts.clip(0, file.stamp.size - self._base - _HEADER_BYTES) + self._base
            used = np.bincount(owners, sizes[sizes > 0] + _HEADER_BYTES, len(starts)).astype(int)
            return starts, starts + np.maximum(used + _HEADER_BYTES, SMALLEST_COLLECTION_BYTES)

        if (found := file.mapped_at(least, label)) is None or file.remote is None:
            return found
        starts, stops = least()
        headers = found[starts[:, None] + np.arange(_HEADER_BYTES)].view(_HEADER)[:, 0]
        is_sound = (headers["sign"] == b"GCOL") & (headers["size"] <= len(found) - starts)
        return file.remote.sparse_copy(stops, starts + headers["size"] * is_sound, label, found)

    @cached_property
    def _known(self) -> np.ndarray:
        """Eight bytes a value, which spare all but the first walk through each collection."""
        return fresh_pages(8 * math.prod(self.info.shape)).view(np.int64)

    def _damaged(self, rows: np.ndarray, place: int) -> DataError:
        row = rows[place // math.prod(self.info.row_shape)]
        return DataError(
            f"Cannot read row {row} of {self.info.label}: the file's heap of variable-length "
            "values is damaged, and has no such value. Restore the file from a good copy, or leave "
            "the row out with a Subset."
        )
