"""Arrays in memory, in mapped files, or behind any object that can be sliced."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from ..errors import DataError
from ..pickles import RELEASED_IN_ARRAYS
from ..rows.conversion import convert, decode_texts, delivered_type, refuse_sparse, stored_array
from ..rows.dtypes import OBJECT, RowType, as_array
from ..rows.fields import Fields, FieldsArgument
from ..runtime.process import on_fork
from ..storage.files import LocalFile
from .base import BuiltInSource
from .boxes import BoxAccess, Boxes
from .chunks import Chunking, spans
from .column import Column, MemoryColumn
from .readers.base import Reader
from .readers.columns import ColumnReader, whole_columns
from .sparse import SciPyMatrix, SparseColumn

_THREAD_SAFE_LIBRARIES = ("h5py", "torch", "zarr")
_LIBRARIES_THAT_SLICE_ANY_AXIS = (*_THREAD_SAFE_LIBRARIES, "dask", "h5netcdf", "netCDF4", "xarray")
_NETCDF_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_slicing_lock = threading.RLock()  # one for all: netCDF4, for one, is unsafe even across files


def _renew_lock() -> None:
    global _slicing_lock
    _slicing_lock = threading.RLock()


on_fork(after_in_child=_renew_lock)
globals().update(RELEASED_IN_ARRAYS)


class ArraySource(BuiltInSource):
    """Rows of one array, or of a list or a dict of arrays. A batch has the same form.

    An array is a NumPy array or memmap, a tensor, a list of texts or of variable-length arrays,
    a SciPy CSR matrix, whose batches are dense, or anything with ``shape``, ``dtype`` and slicing.
    Arrays are used in place, not copied.
    """

    _as_released = True  # for pickles of the first release, which did not see xarray's chunks

    def __init__(self, arrays: Any) -> None:
        fields: FieldsArgument
        if isinstance(arrays, Mapping):
            fields, values = {key: str(key) for key in arrays}, list(arrays.values())
        elif isinstance(arrays, (list, tuple)):
            fields, values = [str(place) for place in range(len(arrays))], list(arrays)
        else:
            fields, values = "0", [arrays]
        if not values:
            raise ValueError("ArraySource needs at least one array")
        super().__init__(fields)
        self._arrays = dict(zip(self._fields().names(), values, strict=True))
        self._memmaps: dict[str, tuple[Any, ...]] = {}  # of an unpickled source, yet to be mapped
        self._as_released = False
        self._own_reader()

    def _new_reader(self) -> Reader:
        self._arrays = self._arrays | {n: np.memmap(*given) for n, given in self._memmaps.items()}
        reader = array_reader(self._fields(), self._arrays, self._as_released)
        if any(
            isinstance(one, SlicedColumn) and _xarray_height(one.array) for one in reader.columns
        ):
            renumber = partial(
                ArraySource._take_as_released, weakref.proxy(self), not self._as_released
            )
            reader.number_as_released = renumber  # type: ignore[method-assign]
        return reader

    def _take_as_released(self, as_released: bool) -> list[Callable[[], Any]]:
        """See Reader.number_as_released."""
        cast(ColumnReader, self._own_reader()).is_superseded = True
        self._as_released = as_released
        return [partial(self._take_as_released, not as_released)]

    def __getstate__(self) -> dict[str, Any]:
        """A memmap goes by its arguments, since NumPy would copy all of its data."""
        mapped = {n: given for n, array in self._arrays.items() if (given := _arguments(array))}
        arrays = self._arrays | dict.fromkeys(mapped)
        return {**super().__getstate__(), "_arrays": arrays, "_memmaps": self._memmaps | mapped}


def _arguments(array: Any) -> tuple[Any, ...] | None:
    whole = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    if not whole or array.mode == "c" or _file_behind(array) is None:
        return None
    order = "C" if array.flags.c_contiguous else "F"
    return array.filename, array.dtype, "r", array.offset, array.shape, order


def _file_behind(array: Any) -> LocalFile | None:
    path = getattr(array, "filename", None) if isinstance(array, np.memmap) else None
    return LocalFile(os.fspath(path), live=True) if path and os.path.exists(path) else None


def array_reader(fields: Fields, arrays: Mapping[str, Any], as_released: bool = False) -> Reader:
    columns = {
        name: _column(array, f"array {name!r}", as_released) for name, array in arrays.items()
    }
    lists = {name for name, array in arrays.items() if isinstance(array, (list, tuple))}
    return whole_columns(fields, columns).with_lists(lists)


def _column(array: Any, label: str, as_released: bool) -> Column:
    if hasattr(array, "tocsr") and hasattr(array, "format"):
        return SparseColumn([SciPyMatrix(array, label)])
    refuse_sparse(array, label)
    if not isinstance(array, (list, tuple)):
        if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
            raise TypeError(
                f"{label} is of type {type(array).__name__}, but an array needs shape, dtype and "
                'slicing. A list of texts or numbers goes inside a list or dict: {"name": texts}.'
            )
        if len(array.shape) == 0:
            raise DataError(f"{label} is a scalar, so it has no rows. Give it a first axis.")
    on_cpu = isinstance(array, torch.Tensor) and array.device.type == "cpu"
    if on_cpu or isinstance(array, (list, tuple, np.ndarray)) or hasattr(array, "iloc"):
        return MemoryColumn(stored_array(array, label), label, _file_behind(array))
    return SlicedColumn(array, label, as_released)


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
        self._xarray_height = 0 if as_released else _xarray_height(array)
        chunks = (self._xarray_height,) if self._xarray_height else getattr(array, "chunks", None)
        if isinstance(chunks, tuple) and chunks and isinstance(chunks[0], int):
            self.chunking = Chunking.even(length, max(1, min(chunks[0], length)))
            self.worth_caching = self.chunking.tallest > 1

    def described(self) -> list[str]:
        chunks = f", in its chunks of {self.chunking.tallest:,} rows" if self.worth_caching else ""
        alone = (
            "" if self._thread_safe else ", one thread at a time since it may not be safe for more"
        )
        return [f"sliced from a {type(self.array).__name__}{chunks}{alone}"]

    def identity(self) -> Iterator[bytes]:
        if self._xarray_height:  # the first release shuffled such an array in another way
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


def _xarray_height(array: Any) -> int:
    """The rows in a chunk of its file, where those are several, or else 0."""
    height, *_ = *_xarray_chunk(array), 0
    return height if isinstance(height, int) and height > 1 else 0


def _stored_chunk(array: Any) -> tuple[int, ...] | None:
    chunk = _xarray_chunk(array) or getattr(array, "chunks", None)
    is_regular = isinstance(chunk, tuple) and all(isinstance(n, int) and n > 0 for n in chunk)
    return chunk if is_regular and len(chunk or ()) == len(array.shape) else None
