"""Arrays in memory, in mapped files, or behind any object that can be sliced."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from ..errors import DataError
from ..pickles import RELEASED_IN_ARRAYS
from ..rows.conversion import refuse_sparse, stored_array
from ..rows.fields import Fields, FieldsArgument
from ..storage.files import LocalFile
from .argument_types import Arrays
from .base import BuiltInSource
from .column import Column, MemoryColumn
from .readers.base import Reader
from .readers.columns import ColumnReader, whole_columns
from .sliced import SlicedColumn, xarray_height
from .sparse import SciPyMatrix, SparseColumn

globals().update(RELEASED_IN_ARRAYS)


class ArraySource(BuiltInSource):
    """A source over arrays in memory, in mapped files, or in a store such as Zarr.

    The first axis of each array counts the rows. Arrays are used in place and are not copied,
    except that a list of numbers or arrays is converted once. Arrays that live on storage, such as
    those of Zarr, xarray or h5py, are read as batches need them.

    Args:
        arrays: One array, a list of arrays or a dict of arrays. A batch has the same form. An array
            is a NumPy array or memmap, a tensor, a SciPy CSR matrix (whose batches are dense), or
            any object with `shape`, `dtype` and slicing. Within the list or dict, it may also be a
            list of numbers, of strings, of bytes, or of arrays that differ in length. The fields
            are named by the dict's keys, or else `"0"`, `"1"` and so on.

    Raises:
        TypeError: If something in `arrays` is not an array.
        ValueError: If the list or dict is empty.
        DataError: If the arrays differ in length, if one is a scalar, or if one holds values that
            are not numbers, times, strings or bytes.

    Examples:
        >>> import numpy as np
        >>> from dali_adapt import ArraySource
        >>> images, labels = np.zeros((100, 3, 8, 8), np.uint8), np.arange(100) % 10
        >>> source = ArraySource({"image": images, "label": labels})
        >>> len(source), source[12]["label"]
        (100, tensor(2))
        >>> source[:4]["image"].shape
        torch.Size([4, 3, 8, 8])
    """

    _as_released = True  # for pickles of the first release, which did not see xarray's chunks

    def __init__(self, arrays: Arrays) -> None:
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
            isinstance(one, SlicedColumn) and xarray_height(one.array) for one in reader.columns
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
        """Pickle a memmap by its arguments, since NumPy would copy all of its data."""
        mapped = {n: given for n, one in self._arrays.items() if (given := _memmap_arguments(one))}
        arrays = self._arrays | dict.fromkeys(mapped)
        return {**super().__getstate__(), "_arrays": arrays, "_memmaps": self._memmaps | mapped}


def _memmap_arguments(array: Any) -> tuple[Any, ...] | None:
    whole = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    if not whole or array.mode == "c" or _file_behind(array) is None:
        return None
    order = "C" if array.flags.c_contiguous else "F"
    return array.filename, array.dtype, "r", array.offset, array.shape, order


def _file_behind(array: Any) -> LocalFile | None:
    path = getattr(array, "filename", None) if isinstance(array, np.memmap) else None
    return LocalFile(os.fspath(path), live=True) if path and os.path.exists(path) else None


def array_reader(fields: Fields, arrays: Mapping[str, Any], as_released: bool = False) -> Reader:
    """Make a reader of arrays that are given by name."""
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
