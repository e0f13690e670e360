"""Rows read through h5py: always right, but one thread at a time."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil as h5py_lock

from ...errors import DataError
from ...rows.dense import object_bytes
from ...rows.ranges import runs_of
from ...runtime.allowance import bytes_left, reserve
from ...storage.base import Watched
from ..boxes import Boxes
from ..chunks import spans
from .byte_order import mend_rows
from .dataset import DatasetInfo, Route, StoredRows, describe_rows
from .links import opened

# Variable-length values are fetched one by one, so skipped ones cost far more than their size.
_OBJECT_COST_BYTES = 2048
_MOST_ROWS_LISTED = 128  # HDF5 takes quadratic time over a list of rows
_SOURCES_OPEN_AT_ONCE = 32
_SPARE_DESCRIPTORS = 8


class H5pyRows(StoredRows):
    def __init__(
        self,
        info: DatasetInfo,
        reason: str,
        rows_per_chunk: int = 1,
        also_needs: Sequence[Watched] = (),
    ) -> None:
        super().__init__(info)
        self.route, self.reason = Route.H5PY, reason
        self.why = "only h5py is sure to read it right, though one thread at a time"
        self.rows_per_chunk = rows_per_chunk
        self.files = (info.file, *also_needs)
        # What a writer in this process changes must show, so its rows are not kept.
        self.worth_caching = not info.file.written_here
        self.scratch_bytes = rows_per_chunk * info.row_bytes

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        info = self.info
        cost = info.row_bytes + info.dtype.hasobject * _OBJECT_COST_BYTES
        alone: list[int] = []
        with self._dataset(rows) as dataset:
            for start, stop in spans(rows, self.rows_per_chunk, cost):
                first, last = int(rows[start]), int(rows[stop - 1])
                if stop - start == 1 and info.dtype.hasobject and info.axis is not None:
                    alone.append(start)
                    continue
                span = self._select(dataset, slice(first, last + 1), ())
                dense = len(span) == stop - start
                out[start:stop] = span if dense else span[rows[start:stop] - first]
            for start in range(0, len(alone), _MOST_ROWS_LISTED):
                places = alone[start : start + _MOST_ROWS_LISTED]
                out[places] = self._select(dataset, rows[places], ())

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        firsts = boxes.starts[:, 0]
        last = (firsts + boxes.sizes[:, 0]).max() - 1
        with self._dataset(np.unique([firsts.min(), last])) as dataset:
            whole_axes = len(self.info.shape) - dataset.ndim  # those of an array type
            for (rows, *region), target in boxes.slices():
                within: Any = (..., *region[len(region) - whole_axes :])
                out[target] = self._select(dataset, rows, region)[within]

    def region(self, rows: slice, region: Sequence[slice]) -> np.ndarray:
        with self._dataset(np.array([rows.start, rows.stop - 1])) as dataset:
            return self._select(dataset, rows, region)

    def element(self, row: int, place: Sequence[int]) -> np.ndarray:
        return self.region(slice(row, row + 1), [slice(at, at + 1) for at in place])

    def _select(self, dataset: h5py.Dataset, rows: Any, region: Sequence[slice]) -> np.ndarray:
        info = self.info
        # Bounded by the known shape, since a live dataset may have grown along any axis.
        selection = list(region or (slice(0, size) for size in info.row_shape))
        if info.axis is not None:
            selection.insert(info.axis, rows)
        # An array type's own axes cannot be selected, and chunks never cut them.
        stored = dataset[tuple(selection[: dataset.ndim])]
        if dataset.ndim == 0 and not dataset.dtype.shape:
            stored, value = np.empty((), info.dtype), stored
            stored[()] = value
        if info.dtype.hasobject:
            mend_rows(stored, info.dtype)
            if bytes_left() < math.inf:
                reserve(object_bytes(stored))
        return info.by_row(stored)

    @contextlib.contextmanager
    def _dataset(self, rows: np.ndarray) -> Iterator[h5py.Dataset]:
        # Opened for each read. HDF5 can crash on a dataset that is open through two handles
        # when the first is closed, and the user may well hold one.
        info = self.info
        info.file.check(info.label)  # libhdf5 may crash on a file that has changed under it
        try:
            handle = info.file.handle()
            dataset = opened(handle, info.name)
            if handle.swmr_mode and handle.mode == "r":
                dataset.refresh()
            now = (*dataset.shape, *dataset.dtype.shape)
            if len(now) != len(info.shape) or any(map(int.__lt__, now, info.shape)):
                raise DataError(
                    f"Cannot read {info.label}: its shape has gone from {info.shape} to {now}. "
                    "Call the source's refresh()."
                )
            yield dataset
        except (OSError, KeyError, RuntimeError) as error:
            if "flag values don't match" in str(error):
                raise DataError(
                    f"Cannot read {info.label}: this process has a file that it refers to open "
                    f"with another locking= ({error}). Close that file, or leave locking= out."
                ) from error
            raise DataError(
                f"Cannot read {describe_rows(rows)} of {info.label}: it may be damaged ({error}). "
                "Restore the file from a good copy, or leave these rows out with a Subset."
            ) from error


class VirtualRows(H5pyRows):
    """HDF5 keeps each source open until the dataset is closed. Once descriptors run out, it takes
    further sources for missing, and reads them as fill."""

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for start, stop in runs_of(rows // self._rows_at_once):
            with h5py_lock:  # or threads would keep the dataset open for one another
                super().read(rows[start:stop], out[start:stop])

    def read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        pieces, places = boxes.split([self._rows_at_once, *self.info.row_shape])
        for _, some in pieces.by(places[:, 0]):
            with h5py_lock:
                super().read_boxes(some, out)

    @property
    def _rows_at_once(self) -> int:
        rows = _SOURCES_OPEN_AT_ONCE * self.info.length // len(self.files)
        return max(1, rows // self.rows_per_chunk) * self.rows_per_chunk

    def _select(self, dataset: h5py.Dataset, rows: Any, region: Sequence[slice]) -> np.ndarray:
        values = super()._select(dataset, rows, region)
        with contextlib.ExitStack() as spare:
            try:
                for _ in range(_SPARE_DESCRIPTORS):
                    spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            except OSError as error:
                raise DataError(
                    f"Cannot read the virtual {self.info.label}: the process cannot open all of "
                    f"its sources ({error.strerror}). Raise the limit with ulimit -n."
                ) from error
        return values
