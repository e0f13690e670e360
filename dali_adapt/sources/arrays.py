"""Arrays in memory, in mapped files, or behind any object that can be sliced."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import h5py
import numpy as np
import torch

from ..errors import DataError
from ..rows.dtypes import (
    OBJECT,
    RowType,
    as_array,
    convert,
    decode_texts,
    delivered_type,
    holds_arrays,
)
from ..rows.fields import Fields, FieldsArgument
from ..rows.ranges import Picked
from ..storage.files import WatchedFile
from .base import BuiltInSource, stored_array
from .column import Column
from .readers.base import ColumnReader, Located, Reader, require_equal_lengths
from .slicing import spans

_THREAD_SAFE_LIBRARIES = ("h5py", "torch", "zarr")
_slicing_lock = threading.RLock()  # one for all: netCDF4, for one, is unsafe even across files


def _renew_lock() -> None:
    global _slicing_lock
    _slicing_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class ArraySource(BuiltInSource):
    """Rows of one array, or of a list or a dict of arrays. A batch has the same form.

    An array is a NumPy array or memmap, a tensor, a list of texts or of variable-length arrays,
    or anything with ``shape``, ``dtype`` and slicing. Arrays are used in place, not copied.
    """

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
        self._arrays = dict(zip(self._source_fields.names(), values, strict=True))
        self._columns = array_reader(self._source_fields, self._arrays)

    def _own_reader(self) -> Reader:
        return self._columns

    def __getstate__(self) -> dict[str, Any]:
        arrays = {name: _by_reference(array) for name, array in self._arrays.items()}
        return {**self.__dict__, "_arrays": arrays, "_columns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._arrays = {
            name: np.memmap(*array) if isinstance(array, _MemmapArguments) else array
            for name, array in self._arrays.items()
        }
        self._columns = array_reader(self._source_fields, self._arrays)


class _MemmapArguments(tuple[Any, ...]):
    """Stands for a memmap in a pickle, into which NumPy would copy all of its data."""


def _by_reference(array: Any) -> Any:
    whole = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    if not whole or array.mode == "c" or _file_behind(array) is None:
        return array
    order = "C" if array.flags.c_contiguous else "F"
    return _MemmapArguments((array.filename, array.dtype, "r", array.offset, array.shape, order))


def _file_behind(array: Any) -> WatchedFile | None:
    path = getattr(array, "filename", None) if isinstance(array, np.memmap) else None
    return WatchedFile(os.fspath(path), live=True) if path and os.path.exists(path) else None


def array_reader(fields: Fields, arrays: Mapping[str, Any]) -> ColumnReader:
    columns = {name: _column(array, f"array {name!r}") for name, array in arrays.items()}
    length = require_equal_lengths({n: c.length for n, c in columns.items()}, "the arrays")
    located = {name: Located.whole(column) for name, column in columns.items()}
    return ColumnReader(fields, located, np.array([0, length]))


def _column(array: Any, label: str) -> Column:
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
        return ArrayColumn(stored_array(array, label), label, _file_behind(array))
    return SlicedColumn(array, label)


class ArrayColumn(Column):
    def __init__(self, array: np.ndarray, label: str, file: WatchedFile | None = None) -> None:
        dtype = delivered_type(array.dtype, label)
        super().__init__(label, RowType(dtype, array.shape[1:], holds_arrays(array)), len(array))
        self._array = array
        self._files = [file] if file else []

    def described(self) -> list[str]:
        return [f"gathered from {'a memory map' if self._files else 'memory'}"]

    def in_place(self, rows: np.ndarray) -> Picked | None:
        picked = Picked(self._array, rows, borrowed=True)
        return picked if picked.dtype == self.row_type.dtype else None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        convert(self._array[rows], out, self.label, rows)

    def files(self, rows: np.ndarray | None = None) -> Iterable[WatchedFile]:
        return self._files


class SlicedColumn(Column):
    """An array that is only ever asked for slices. Its ``chunks``, if any, are read whole."""

    def __init__(self, array: Any, label: str) -> None:
        length, *shape = map(int, array.shape)
        self._array = array
        self._thread_safe = type(array).__module__.split(".")[0] in _THREAD_SAFE_LIBRARIES
        if isinstance(array, torch.Tensor):
            stored = as_array(array[:0], label).dtype
        else:
            stored = np.dtype(array.dtype)
        self._encoded = h5py.check_string_dtype(stored) is not None and stored == OBJECT
        if stored == OBJECT and length and not isinstance(array[0:1].flat[0], (str, bytes)):
            raise DataError(f"{label} holds objects other than text. Pass them as a list.")
        super().__init__(label, RowType(delivered_type(stored, label), tuple(shape)), length)
        chunks = getattr(array, "chunks", None)
        if isinstance(chunks, tuple) and chunks and isinstance(chunks[0], int):
            self.heights[0] = max(1, min(chunks[0], length))
            self.costly = self.banded

    def described(self) -> list[str]:
        chunks = f", in its chunks of {self.heights[0]:,} rows" * self.banded
        alone = ", one thread at a time since it may not be safe for more" * (not self._thread_safe)
        return [f"sliced from a {type(self._array).__name__}{chunks}{alone}"]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        row_bytes = math.prod(self.row_type.shape) * self.row_type.dtype.itemsize
        for start, stop in spans(rows, int(self.heights[0]), row_bytes):
            first, last = int(rows[start]), int(rows[stop - 1])
            with contextlib.nullcontext() if self._thread_safe else _slicing_lock:
                span = stored_array(self._array[first : last + 1], self.label)
            if span.shape != (last + 1 - first, *self.row_type.shape):
                raise DataError(
                    f"Rows {first} to {last} of {self.label} came back with shape {span.shape}. "
                    "If the array has changed its shape, make the source again."
                )
            wanted = span[rows[start:stop] - first]
            wanted = decode_texts(wanted) if self._encoded else wanted
            convert(wanted, out[start:stop], self.label, rows[start:stop])
