"""AnnData and 10x files, whose samples are cells, and other files that hold a sparse matrix."""

from __future__ import annotations

import posixpath

import h5py

from ...errors import DataError
from ...sources.hdf5.annotations import EarlyCategorical
from ...sources.hdf5.source import HDF5Source
from ...sources.hdf5.sparse import csr_shape, is_10x, is_sparse_matrix, text_attribute
from .hdf5_conventions import SPARSE, is_anndata
from .hdf5_summary import DatasetSummary
from .recipe import Recipe

_MOST_LABELS = 4


def recipe_for_cells(
    data: str, root: h5py.Group, found: list[DatasetSummary], remarks: list[str]
) -> Recipe | None:
    """The matrix, with the columns that are likely its labels. None if there is no such matrix."""
    study = _anndata_in(root, found)
    name = _largest_if_sparse(root, found) if study is None else _matrix_of_anndata(root, study)
    if name is None or not _has_rows(matrix := root[name]):
        return None
    others: list[str] = []
    options = {}
    if study is not None:
        table = posixpath.join(study, "obs")
        obs = root[table]
        for key in obs if isinstance(obs, h5py.Group) else obs.dtype.names or ():
            column = obs.get(key) if isinstance(obs, h5py.Group) else None
            field = f"{table}/{key}"
            if EarlyCategorical.at(root, field, column and column.id):
                others.append(field)
                options["decode"] = True
            elif column and text_attribute(column, "encoding-type") == "categorical":
                others.append(field)
        remarks.append(
            f"A sample is a cell, with a value of {name!r} for each gene. Any other column of obs, "
            "layer or array of obsm can be a field too."
        )
    elif is_10x(matrix):
        others = [f"{name}/barcodes"]
        remarks.append(f"A sample is a cell, with a count of {name!r} for each gene.")
    if study is not None and others:
        remarks.append(
            "Categories of text come as lists of strings. For class numbers, give such a field "
            f"the transform T.Labels.fit(source, {others[0]!r})."
        )
    return Recipe(HDF5Source, (data,), [name, *others[:_MOST_LABELS]], options)


def _anndata_in(root: h5py.Group, found: list[DatasetSummary]) -> str | None:
    """Its group: the root, or the largest modality of a MuData file."""

    def weight(name: str) -> int:
        return sum(one.weight for one in found if f"{one.group}/".startswith(f"/{name}/"))

    modalities = root.get("mod")
    names = [f"mod/{name}" for name in modalities] if isinstance(modalities, h5py.Group) else []
    for name in ("", *sorted(names, key=weight, reverse=True)):
        group = root.get(name or "/")
        if isinstance(group, h5py.Group) and is_anndata(group) and group.get("obs") is not None:
            return name
    return None


def _matrix_of_anndata(root: h5py.Group, study: str) -> str | None:
    layers = (f"layers/{name}" for name in root.get(posixpath.join(study, "layers"), ()))
    names = (posixpath.join(study, name) for name in ("X", *layers, "raw/X"))
    return next((name for name in names if root.get(name) is not None), None)


def _largest_if_sparse(root: h5py.Group, found: list[DatasetSummary]) -> str | None:
    parts = [one for one in found if one.role == SPARSE and one.name == "indices"]
    largest = max(parts, key=lambda one: one.weight, default=None)
    dense = max((one.weight for one in found if not one.role), default=0)
    if largest is None or not (is_10x(root[largest.group]) or 2 * largest.weight >= dense):
        return None
    return largest.group.strip("/") or "/"


def _has_rows(matrix: h5py.Group | h5py.Dataset) -> bool:
    if isinstance(matrix, h5py.Dataset):
        return bool(matrix.shape)
    try:
        return is_sparse_matrix(matrix) and bool(csr_shape(matrix, ""))
    except DataError:
        return False  # the survey has a remark on it
