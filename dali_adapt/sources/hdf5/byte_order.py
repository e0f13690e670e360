"""h5py gives variable-length rows of big-endian numbers their stored bytes, but a native type."""

from __future__ import annotations

import functools
import io
from typing import Any

import h5py
import numpy as np


def foreign_item_type(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Of the numbers in variable-length rows, where their byte order is not this machine's."""
    item = h5py.check_vlen_dtype(dtype.base)
    return item if isinstance(item, np.dtype) and not item.isnative and not item.names else None


def mend_rows(values: np.ndarray, dtype: np.dtype[Any]) -> None:
    """Correct in place what h5py has just read from a dataset of this type."""
    for name in dtype.names or ():
        if dtype[name].hasobject:
            mend_rows(values[name], dtype[name].base)
    if foreign_item_type(dtype) is not None and h5py_mislabels_them():
        for row in values.flat:
            row.byteswap(inplace=True)


@functools.cache
def h5py_mislabels_them() -> bool:
    """Tried out, so that a version of h5py which reads them rightly is not undone."""
    one = np.ones(1, np.dtype(np.int16).newbyteorder())
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("rows", (1,), h5py.vlen_dtype(one.dtype))
        dataset[0] = one
        return bool(dataset[0][0] != 1)
