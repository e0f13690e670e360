"""How stored values become those of a batch: numbers that torch has a type for, and text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from .dtypes import BFLOAT16, OBJECT, as_array, has_tensor, objects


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
            return arrays[0]
    arrays = [as_array(i, label) if isinstance(i, torch.Tensor) else np.asarray(i) for i in items]
    for item, array in zip(items, arrays, strict=True):
        if array.dtype.kind not in "biufc" and array.dtype != BFLOAT16:
            raise DataError(
                f"{label} holds {item!r:.80}, but a field must be all numbers, all arrays of "
                "numbers, or all text. Use NaN for a missing number."
            )
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or {arrays[0].dtype})
    return objects([array.astype(dtype, copy=False) for array in arrays])


def stored_array(values: Any, label: str) -> np.ndarray:
    """A user's array, tensor or list as an array, sharing its memory where that is possible."""
    if isinstance(values, torch.Tensor):
        return as_array(values, label)
    if isinstance(values, (list, tuple)):
        return array_from_list(values, label)
    if np.ma.is_masked(values):
        raise DataError(f"{label} has masked values. Say what they become, with .filled(value).")
    array = np.asarray(values)
    if array.dtype == OBJECT and array.ndim:
        flat = array_from_list(array.ravel().tolist(), label)
        return flat.reshape(*array.shape, *flat.shape[1:])
    return array
