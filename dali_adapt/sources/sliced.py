"""A column over an array of another library, such as Zarr or xarray, that is read by slices."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from ..rows.conversion import convert, decode_texts, delivered_type, stored_array
from ..rows.dtypes import OBJECT, RowType, as_array
from ..runtime.process import on_fork
from .boxes import BoxAccess, Boxes
from .chunks import Chunking, spans
from .column import Column

_THREAD_SAFE_LIBRARIES = ("h5py", "torch", "zarr")
_LIBRARIES_THAT_SLICE_ANY_AXIS = (*_THREAD_SAFE_LIBRARIES, "dask", "h5netcdf", "netCDF4", "xarray")
_NETCDF_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_slicing_lock = threading.RLock()  # one for all: netCDF4, for one, is unsafe even across files


def _renew_lock() -> None:
    global _slicing_lock
    _slicing_lock = threading.RLock()


on_fork(after_in_child=_renew_lock)


class SlicedColumn(Column):
    """An array that is only ever asked for slices. Its ``chunks``, if any, are read whole."""

    def __init__(self, array: Any, label: str, as_released: bool = False) -> None:
        length, *shape = map(int, array.shape)
        self.array = array
        self._library = type(array).__module__.split(".")[0]
        self._thread_safe = self._library in _THREAD_SAFE_LIBRARIES
        if isinstance(array, torch.Tensor):
            stored = as_array(array[:0], label).dtype
        elif length and any(hasattr(array, name) for name in _NETCDF_PACKING):
            with _slicing_lock:  # netCDF4 unpacks what it reads, but its dtype is the stored one
                stored = array[0:1].dtype
        else:
            stored = np.dtype(array.dtype)
        # h5py marks its strings so, and gives them as bytes.
        self._encoded = stored == OBJECT and stored.metadata in ({"vlen": str}, {"vlen": bytes})
        if stored == OBJECT and length and not isinstance(array[0:1].flat[0], (str, bytes)):
            raise DataError(f"{label} holds objects other than text. Pass them as a list.")
        super().__init__(label, RowType(delivered_type(stored, label), tuple(shape)), length)
        self._height_in_xarray = 0 if as_released else xarray_height(array)
        chunks = (
            (self._height_in_xarray,) if self._height_in_xarray else getattr(array, "chunks", None)
        )
        if isinstance(chunks, tuple) and chunks and isinstance(chunks[0], int):
            self.chunking = Chunking.even(length, max(1, min(chunks[0], length)))
            self.worth_caching = self.chunking.tallest > 1

    def described(self) -> list[str]:
        chunks = f", in its chunks of {self.chunking.tallest:,} rows" if self.worth_caching else ""
        alone = (
            "" if self._thread_safe else ", one thread at a time since it may not be safe for more"
        )
        return [f"sliced from an array of type {type(self.array).__name__}{chunks}{alone}"]

    def identity(self) -> Iterator[bytes]:
        if self._height_in_xarray:  # the first release shuffled such an array in another way
            yield b"in chunks"
        yield from super().identity()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        height = self.chunking.tallest
        for start, stop in spans(rows, height, self.row_type.nbytes, bridges_gaps=height == 1):
            first, last = int(rows[start]), int(rows[stop - 1])
            span = self._sliced(slice(first, last + 1), (), self.row_type.shape)
            self._deliver(span[rows[start:stop] - first], out[start:stop], rows[start:stop])

    def box_access(self) -> BoxAccess | None:
        dtype, shape, _ = self.row_type
        if self._library not in _LIBRARIES_THAT_SLICE_ANY_AXIS or dtype.hasobject:
            return None
        chunk = _stored_chunk(self.array)
        return BoxAccess.of_one_run((self.length, *shape), dtype, self._read_boxes, chunk)

    def _read_boxes(self, boxes: Boxes, out: np.ndarray) -> None:
        for (rows, *within), target in boxes.slices():
            values = self._sliced(rows, within, out[target].shape[1:])
            self._deliver(values, out[target], np.arange(rows.start, rows.stop))

    def _sliced(self, rows: slice, within: Sequence[slice], shape: tuple[int, ...]) -> np.ndarray:
        with contextlib.nullcontext() if self._thread_safe else _slicing_lock:
            values = stored_array(self.array[(rows, *within) if within else rows], self.label)
        if values.shape != (rows.stop - rows.start, *shape):
            raise DataError(
                f"Rows {rows.start} to {rows.stop - 1} of {self.label} came back with shape "
                f"{values.shape}. If the array has changed its shape, make the source again."
            )
        return values

    def _deliver(self, values: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        values = decode_texts(values) if self._encoded else values
        convert(values, out, self.label, rows)
        is_other = values.dtype.kind in "biufc" and values.dtype.name != out.dtype.name
        if is_other and not np.array_equal(values, out, out.dtype.kind in "fc"):
            raise DataError(
                f"Rows {rows[0]} to {rows[-1]} of {self.label} came back as {values.dtype}, and "
                f"its dtype, {out.dtype}, cannot hold them. Give it the dtype that its slices have."
            )


def _xarray_chunk(array: Any) -> tuple[int, ...]:
    """That of its file, unless it has been loaded, which no public name tells."""
    if not type(array).__module__.startswith("xarray.") or getattr(array, "_in_memory", True):
        return ()
    by_name = array.encoding.get("preferred_chunks") or {}
    return tuple(by_name[n] for n in array.dims) if set(array.dims) <= set(by_name) else ()


def xarray_height(array: Any) -> int:
    """The rows in a chunk of its file, where those are several, or else 0."""
    chunk = _xarray_chunk(array)
    height = chunk[0] if chunk else 0
    return height if isinstance(height, int) and height > 1 else 0


def _stored_chunk(array: Any) -> tuple[int, ...] | None:
    chunk = _xarray_chunk(array) or getattr(array, "chunks", None)
    if not isinstance(chunk, tuple) or len(chunk) != len(array.shape):
        return None
    return chunk if all(isinstance(n, int) and n > 0 for n in chunk) else None
