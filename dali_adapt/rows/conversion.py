"""How stored values become those of a batch: numbers that torch has a type for, and text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from .dtypes import BFLOAT16, OBJECT, as_array, as_tensor, has_tensor, objects

_EXACT_IN_FLOAT64 = 2**53


def delivered_type(stored: np.dtype[Any], label: str) -> np.dtype[Any]:
    """The type in which values stored as ``stored`` travel to a batch."""
    if stored.kind in "OSUT" or (stored.kind == "V" and not stored.names):
        return OBJECT
    if stored.kind in "Mm":
        return np.dtype(np.int64)
    if stored == BFLOAT16:
        return BFLOAT16
    if stored.kind in "biufc":
        # By name, which drops byte order, h5py's enum metadata and aliases such as longlong.
        plain = np.dtype(stored.name)
        if has_tensor(plain):
            return plain
    raise DataError(
        f"{label} has the type {stored}, for which torch has no tensor. "
        "Leave the field out, or read it with a Source of your own that converts it."
    )


def convert(stored: np.ndarray, out: np.ndarray, label: str, rows: np.ndarray) -> None:
    """Write stored values to ``out``, which has their delivered type. ``rows`` are for messages."""
    if stored.dtype.kind in "Mm":
        missing = np.isnat(stored).reshape(len(stored), -1).any(axis=1) if stored.size else []
        if np.any(missing):
            raise DataError(
                f"{label} has no time (NaT) in row {rows[np.argmax(missing)]}, and int64 cannot "
                "say so. Fill it in, or leave the row out with a Subset."
            )
        out[...] = stored.astype(f"{stored.dtype.kind}8[us]").view(np.int64)
    elif out.dtype != OBJECT or stored.dtype.kind != "S":
        out[...] = stored
    else:
        out[...] = decode_texts(stored)


def decode_texts(stored: np.ndarray) -> np.ndarray:
    texts = stored.ravel().tolist()
    try:
        decoded = list(map(bytes.decode, texts))
    except UnicodeDecodeError:
        decoded = [decode_leniently(text) for text in texts]
    return objects(decoded).reshape(stored.shape)


def decode_leniently(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("latin-1")


def stored_bytes(value: str | bytes) -> bytes:
    """A binary file that is stored as a string is no UTF-8, so it has arrived as Latin-1."""
    try:
        return value.encode("latin-1") if isinstance(value, str) else value
    except UnicodeEncodeError:
        return str(value).encode(errors="surrogatepass")


def array_from_list(items: Sequence[Any], label: str) -> np.ndarray:
    """A list of numbers, texts or arrays as one array; arrays of differing length stay objects."""
    if all(item is None or isinstance(item, (str, bytes)) for item in items):
        return objects(items)
    if all(isinstance(item, (int, float, np.number, np.bool_)) for item in items):
        arrays = [np.array(items)]
        if arrays[0].dtype != OBJECT:
            return _unrounded(arrays[0], items, label)
    arrays = [as_array(i, label) if isinstance(i, torch.Tensor) else np.asarray(i) for i in items]
    for item, array in zip(items, arrays, strict=True):
        if array.dtype.kind not in "biufc" and array.dtype != BFLOAT16:
            refuse_sparse(item, f"A row of {label}")
            raise DataError(
                f"{label} holds {item!r:.80}, but a field must be all numbers, all arrays of "
                "numbers, or all text. Use NaN for a missing number, and str() for a path."
            )
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    dtype = np.result_type(*dtypes)
    if len(dtypes) > 1:
        arrays = [cast_exactly(array, dtype, label) for array in arrays]
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return objects([array.astype(dtype, copy=False) for array in arrays])


def _unrounded(array: np.ndarray, items: Sequence[Any], label: str) -> np.ndarray:
    """NumPy makes floats of a list of integers that also holds a float, or two kinds of integer."""
    large = np.flatnonzero(abs(array) >= _EXACT_IN_FLOAT64) if array.dtype.kind in "fc" else ()
    for place in map(int, large):
        if isinstance(item := items[place], (int, np.integer)) and int(item) != array[place].item():
            raise _rounding_error(label, item, array.dtype)
    return array


def cast_exactly(values: np.ndarray, dtype: np.dtype[Any], label: str) -> np.ndarray:
    """To the common type of several, which may not hold every 64-bit integer."""
    if values.dtype == BFLOAT16 != dtype:
        values = as_tensor(values).float().numpy()
    cast = values.astype(dtype, copy=False) if values.size else np.empty(values.shape, dtype)
    if values.dtype != dtype and values.dtype.kind in "iu" and values.itemsize == 8:
        with np.errstate(invalid="ignore"):
            changed = (cast.real.astype(values.dtype) != values) | (cast.real < 0) & (values > 0)
        if changed.any():
            raise _rounding_error(label, values[changed][0], dtype)
    return cast


def _rounding_error(label: str, value: Any, dtype: np.dtype[Any]) -> DataError:
    return DataError(
        f"{label} mixes types of number, and their common type {dtype} cannot hold the integer "
        f"{value} exactly. Give all of its values one type."
    )


def exact_common_type(arrays: Sequence[np.ndarray]) -> np.dtype[Any] | None:
    """A type for all of these numbers, or None. Large integers never become floats."""
    filled = [array for array in arrays if array.size] or arrays[:1]
    dtypes = {array.dtype for array in filled}
    common = np.result_type(*dtypes)
    if common.kind in "biu" or not any(one.kind in "iu" and one.itemsize == 8 for one in dtypes):
        return common
    integers = [n for array in filled if array.dtype.kind in "iu" for n in array.ravel().tolist()]
    has_floats = any(one.kind in "fc" for one in dtypes)
    if has_floats and max(map(abs, integers)) <= _EXACT_IN_FLOAT64:
        return common
    numbers = [number for array in filled for number in array.ravel().tolist()]
    if common.kind == "c" or not all(float(number).is_integer() for number in numbers):
        return None
    if min(numbers) >= -(2**63) and max(numbers) < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64) if min(numbers) >= 0 and max(numbers) < 2**64 else None


def refuse_sparse(values: Any, label: str) -> None:
    """SciPy's and PyData's matrices, which NumPy would take for one object."""
    if hasattr(type(values), "nnz"):
        dense = "toarray" if hasattr(values, "toarray") else "todense"
        raise DataError(
            f"{label} is a sparse matrix, where only a dense array can be taken. Give ArraySource "
            "one whole CSR matrix of SciPy, or HDF5Source the file that holds one. A Source of "
            f"your own returns matrix[rows].{dense}() from read()."
        )


def stored_array(values: Any, label: str) -> np.ndarray:
    """A user's array, tensor or list as an array, sharing its memory where that is possible."""
    if isinstance(values, torch.Tensor):
        return as_array(values, label)
    if isinstance(values, (list, tuple)):
        return array_from_list(values, label)
    refuse_sparse(values, label)
    if np.ma.is_masked(values):
        raise DataError(f"{label} has masked values. Say what they become, with .filled(value).")
    array = np.asarray(values)
    if array.dtype == OBJECT and array.ndim:
        flat = array_from_list(array.ravel().tolist(), label)
        return flat.reshape(*array.shape, *flat.shape[1:])
    return array
