"""Fields that are stored as a group of datasets: sparse matrices, and the columns of AnnData."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ...errors import DataError, warn
from ..column import Column
from ..regions import RegionSpec, resolve
from ..sparse import SparseColumn, first_with_rows
from .annotations import (
    Annotation,
    AnnotationColumn,
    EarlyCategorical,
    coded,
    is_annotation,
    read_annotation,
)
from .columns import HDF5Column
from .dataset import StoredRows
from .file import HDF5File
from .sparse import HDF5Matrix, digest_of_genes, give_one_type, is_sparse_matrix

OpenAlongAxis = Callable[[h5py.Dataset, HDF5File, int], StoredRows]


class GroupFields:
    """Those that are met while a source is opened."""

    def __init__(
        self,
        axis: int | None,
        constants: Collection[str],
        decode: bool | None,
        open_dataset: OpenAlongAxis,
        warns: bool,
    ) -> None:
        self._axis, self._constants, self._decode = axis, constants, decode
        self._open, self._warns = open_dataset, warns
        # For each name, by the number of the segment.
        self._parts: dict[str, dict[int, HDF5Matrix | Annotation]] = defaultdict(dict)
        self._genes: dict[str, dict[bytes, str]] = defaultdict(dict)
        self._left_as_codes: dict[str, str] = {}  # the label of the first such column

    def note_genes(self, name: str, parent: h5py.Group, file: HDF5File, segment: int) -> None:
        """Of any field, since a matrix may be dense. The first segment tells whether it has any."""
        if self._warns and (not segment or name in self._genes):
            with suppress(OSError):  # the matrix can be read without them
                is_there = isinstance(parent, h5py.Group) and _opened(parent, name) is not None
                if is_there and (genes := digest_of_genes(parent[name])):
                    self._genes[name].setdefault(genes, file.path)

    def add(self, name: str, parent: h5py.Group, file: HDF5File, segment: int) -> int | None:
        """The field's number of rows in this segment, or None if it is not such a field."""
        found, by_row = _opened(parent, name), self._axis == 0 and name not in self._constants
        group: Any = h5py.Group(found) if isinstance(found, h5py.h5g.GroupID) else None
        early = EarlyCategorical.at(parent, name, found) if by_row else None
        is_matrix = group is not None and is_sparse_matrix(group)
        if not (is_matrix or early or (group is not None and is_annotation(group))):
            return None
        way = posixpath.join(parent.name, name)
        label = f"{'sparse matrix' if is_matrix else 'column'} {way!r} of {file.path!r}"
        if early and not self._decode:  # the first release gave its codes
            self._left_as_codes.setdefault(name, label)
            return None
        if not by_row:
            raise DataError(
                f"The {label} can be read only row by row. Leave axis= at 0, and do not list it in "
                "constants=."
            )

        def open_dataset(dataset: h5py.Dataset) -> StoredRows:
            return self._open(dataset, file, 0)

        part: HDF5Matrix | Annotation
        if is_matrix:
            part = HDF5Matrix(group, label, open_dataset)
            self.note_genes(name, parent, file, segment)
        elif early:
            part = early.read(label, open_dataset)
        else:
            part = read_annotation(group, label, open_dataset)
        self._parts[name][segment] = part
        return part.length

    def columns(
        self,
        datasets: dict[str, list[StoredRows]],
        lengths: Sequence[int],
        regions: Mapping[str, RegionSpec],
    ) -> Iterator[tuple[str, Column]]:
        """Where such a field is a plain dataset in other segments, it leaves ``datasets``."""
        self._check_codes()
        for name, found in self._parts.items():
            plain = iter(datasets.pop(name, ()))
            parts = [found.get(segment) or next(plain) for segment in range(len(lengths))]
            if matrices := [part for part in parts if isinstance(part, HDF5Matrix)]:
                if len(matrices) < len(parts):
                    other = next(part for part in parts if not isinstance(part, HDF5Matrix))
                    raise _disagreement(matrices[0], other)
                yield name, _sparse_column(matrices, lengths, regions.get(name))
                continue
            first = next(iter(found.values()))
            if name in regions:
                resolve(regions[name], (), first.label)
            annotations = [_as_annotation(part, first) for part in parts]
            yield name, AnnotationColumn(name, annotations, lengths)
        self._check_genes()

    def _check_codes(self) -> None:
        for name, label in self._left_as_codes.items():
            cause = (
                f"The {label} is categorical, as anndata 0.7 or earlier wrote it, and comes as "
                "codes, which may mean other categories in each file. Pass decode=True for the "
                "categories"
            )
            if name in self._parts:
                raise DataError(f"{cause}, which the other files give.")
            if self._warns and self._decode is None:
                warn(f"{cause}, or decode=False if you want the codes.")

    def _check_genes(self) -> None:
        for name, genes in self._genes.items():
            if len(paths := list(genes.values())) > 1:
                warn(
                    f"{paths[0]!r} and {paths[1]!r} name different genes, or list them in another "
                    f"order, but the columns of field {name!r} are matched by position. If they "
                    "are not the same genes, give each file a source of its own, with a region= "
                    "that puts them in one order, and join those in a ConcatDataset."
                )


def _sparse_column(
    matrices: list[HDF5Matrix], lengths: Sequence[int], spec: RegionSpec | None
) -> SparseColumn:
    give_one_type(matrices)
    first = first_with_rows(matrices)
    region = None if spec is None else resolve(spec, (first.width,), first.label)
    return SparseColumn(matrices, lengths, region)


def _opened(parent: h5py.Group, name: str) -> Any:
    try:
        return h5py.h5o.open(parent.id, name.encode())  # parent[name] takes twice as long
    except (KeyError, OSError, RuntimeError, ValueError):
        return None  # whoever looks for a dataset there words the error


def _as_annotation(
    part: HDF5Matrix | Annotation | StoredRows, like: HDF5Matrix | Annotation
) -> Annotation:
    """AnnData writes text as categories only where some of it repeats."""
    if isinstance(part, Annotation):
        return part
    assert isinstance(part, StoredRows)
    column = HDF5Column([part], [part.info.length], [()])
    if column.row_type.shape or column.row_type.ragged or part.info.dtype.names:
        raise _disagreement(like, part)
    values = column.read_checked(np.arange(column.length), np.empty).gather()
    return coded(part.info.label, values, part.files)


def _disagreement(first: HDF5Matrix | Annotation, other: Annotation | StoredRows) -> DataError:
    label = other.info.label if isinstance(other, StoredRows) else other.label
    return DataError(
        f"The segments disagree: one field is both the {first.label} and the {label}. Give each "
        "kind a source of its own, and join those in a ConcatDataset."
    )
