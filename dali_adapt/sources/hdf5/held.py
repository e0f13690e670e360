"""Telling HDF5 files among the values that an ordinary Dataset holds."""

from __future__ import annotations

import contextlib
import os
from pathlib import PurePath
from typing import NamedTuple

import h5py

# No other file is opened: closing a SQLite file would drop the program's own locks on it.
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".loom", ".mat", ".nc", ".nc4", ".nxs")


class Held(NamedTuple):
    path: str
    dataset: str | None = None  # where the value is a dataset that has rows


def held_file(value: object) -> Held | None:
    """For an open file, group or dataset of h5py, or the path of an HDF5 file."""
    with contextlib.suppress(OSError, ValueError):  # closed, locked, or no path at all
        if isinstance(value, (h5py.Group, h5py.Dataset)):
            if value and os.path.isfile(path := value.file.filename):
                has_rows = isinstance(value, h5py.Dataset) and value.shape and value.name
                return Held(path, value.name.lstrip("/") if has_rows else None)
        elif isinstance(value, (str, bytes, PurePath)):
            is_named_so = (path := os.fsdecode(value)).lower().endswith(_SUFFIXES)
            if is_named_so and os.path.isfile(path) and h5py.is_hdf5(path):
                return Held(path)
    return None
