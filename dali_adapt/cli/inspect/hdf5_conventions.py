"""Datasets that other libraries write beside the data, or whose rows are not samples."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Hashable
from typing import Any

import h5py
import numpy as np

from ...errors import DataError
from ...sources.hdf5.find import is_bare_dimension
from ...sources.hdf5.packing import misleading_attributes, packing_attributes
from ...sources.hdf5.sparse import csr_shape, is_sparse_matrix

SPARSE = "a part of a sparse matrix"

_PANDAS_LABELS = re.compile(r"(axis\d+|block\d+_items|index)(_(level|label)\d+)?")
# All but X, layers, obsm and obs describe genes or the whole study, and so do an obs's categories.
_ANNDATA_CELLS = re.compile(r"/(X|raw/X|(layers|obsm)(/.*)?|obs(/(?!_index$)[^/]+(/codes)?)?)")


def role_of_group(group: h5py.Group, path: str, remarks: list[str]) -> str:
    """What everything within it is, if that is not data."""
    if is_sparse_matrix(group):
        try:
            csr_shape(group, f"sparse matrix {path!r}")
        except DataError as error:
            remarks.append(str(error))
        return SPARSE
    if "pandas_type" in group.attrs:
        remarks.append(
            f"{path!r} is a pandas store, which keeps its columns in blocks by type, and may keep "
            f"text as a pickle. For columns by name, use "
            f"TableSource(pandas.read_hdf(path, {path!r}), fields). That unpickles, so do it only "
            "with a file that you trust."
        )
    is_index = posixpath.basename(path).startswith("_i_") and _text(group, "CLASS") == "TINDEX"
    return "an index of PyTables" if is_index else ""


def role_of(dataset: h5py.Dataset, group: h5py.Group, path: str, in_anndata: bool) -> str:
    """What it is, if it is not data."""
    if is_bare_dimension(dataset):
        return "a netCDF dimension, with no values"
    in_pandas = "pandas_type" in group.attrs
    is_bytes = h5py.check_vlen_dtype(dataset.dtype) == "uint8"
    if _text(dataset, "PSEUDOATOM") == "object" or (in_pandas and is_bytes):
        return "a pickle"
    if in_pandas and _PANDAS_LABELS.fullmatch(posixpath.basename(path)):
        return "labels of pandas"
    return "an annotation of AnnData" if in_anndata and not _ANNDATA_CELLS.fullmatch(path) else ""


def is_anndata(root: h5py.Group) -> bool:
    return _text(root, "encoding-type") == "anndata" or all(n in root for n in ("X", "obs", "var"))


def first_dimension(dataset: h5py.Dataset) -> Hashable:
    """Equal for datasets along one named dimension, as netCDF's all have. Else None."""
    if _text(dataset, "CLASS") == "DIMENSION_SCALE":
        return hash(dataset.id)
    scales = dataset.attrs.get("DIMENSION_LIST", ())
    return hash(dataset.file[scales[0][0]].id) if len(scales) and len(scales[0]) else None


def axis_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    """Those of its dimensions, if all have one and it is no coordinate itself."""
    scales = dataset.attrs.get("DIMENSION_LIST", ())
    if not all(map(len, scales)):
        return ()
    return tuple(posixpath.basename(dataset.file[own[0]].name) for own in scales)


def packed_by(dataset: h5py.Dataset) -> tuple[str, ...]:
    """The attributes without which its stored numbers are not its values."""
    attributes = packing_attributes(dataset.id, dataset.dtype)
    if names := misleading_attributes(attributes, dataset.dtype):
        return tuple(names)
    fills = (name for name in ("_FillValue", "missing_value") if name in attributes)
    return tuple(name for name in fills if np.any(attributes[name] == attributes[name]))  # not NaN


def _text(owner: Any, name: str) -> str:
    value = owner.attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
