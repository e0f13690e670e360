"""A stored matrix in CSR form, and reading the entries of its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError
from ...kernels.runs import join_runs
from ...kernels.sparse import Layout, Placed, collect_compiled
from ...rows.conversion import delivered_type
from ...runtime.buffers import Allocate
from ...storage.base import Watched

_MOST_COLUMNS = 2**31 - 1
_RESTORE = "Write the matrix again, or restore it from a good copy."


class StoredEntries(NamedTuple):
    """Some rows as they are stored. Both arrays hold each row from its start."""

    indices: np.ndarray
    values: np.ndarray
    starts: np.ndarray


class Matrix(ABC):
    """One stored matrix. Row ``r`` has the entries from ``indptr[r]`` up to ``indptr[r + 1]``."""

    rows_per_chunk = 1
    worth_caching = False
    scratch_bytes = 0
    entries_at_once = 1 << 19
    files: tuple[Watched, ...] = ()
    indptr: np.ndarray
    described: str

    def __init__(self, label: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self.label, (self.length, self.width) = label, shape
        self.dtype = delivered_type(dtype, f"The {label}")
        if self.dtype.kind not in "biufc" or self.width > _MOST_COLUMNS:
            raise DataError(
                f"The {label} has {self.width:,} columns of {dtype}. A sparse matrix must hold "
                f"numbers, in at most {_MOST_COLUMNS:,} columns. Leave it out."
            )

    @abstractmethod
    def entries(self, starts: np.ndarray, sizes: np.ndarray, allocate: Allocate) -> StoredEntries:
        """Of runs that ascend and do not overlap."""

    @abstractmethod
    def in_memory(self) -> tuple[Placed, Placed, Placed] | None:
        """The indptr, the indices and the values, where a kernel can take them as they lie."""

    def check_runs(self, starts: np.ndarray, stops: np.ndarray) -> None:  # noqa: B027
        """For a matrix that may have changed since its structure was checked."""

    def check_structure(self, index_count: int, value_count: int) -> None:
        indptr = self.indptr
        if indptr.shape != (self.length + 1,) or indptr.dtype.kind not in "iu":
            cause = (
                f"it has shape {indptr.shape} and type {indptr.dtype}, but {self.length:,} rows "
                f"need {self.length + 1:,} integers"
            )
        elif indptr[0] != 0:
            cause = f"it starts at {indptr[0]}, not at 0"
        elif (falls := indptr[1:] < indptr[:-1]).any():
            row = int(falls.argmax())
            cause = f"row {row} starts at {indptr[row]:,} and ends at {indptr[row + 1]:,}"
        elif index_count != value_count or indptr[-1] > value_count:
            cause = (
                f"it counts {indptr[-1]:,} entries, and there are {index_count:,} indices and "
                f"{value_count:,} values"
            )
        else:
            return
        raise DataError(f"The indptr of the {self.label} is broken: {cause}. {_RESTORE}")


class SciPyMatrix(Matrix):
    """Used in place, so its arrays are looked up for each read."""

    described = "a sparse matrix, gathered from memory"

    def __init__(self, matrix: Any, label: str) -> None:
        if matrix.format != "csr" or matrix.ndim != 2:
            raise DataError(
                f"{label} is a sparse {matrix.format.upper()} matrix of shape {matrix.shape}, and "
                "rows can be read only from a CSR matrix with two axes. Pass matrix.tocsr()."
            )
        super().__init__(f"sparse {label}", matrix.shape, matrix.dtype)
        self._matrix = matrix
        self.check_structure(len(matrix.indices), len(matrix.data))

    @property
    def indptr(self) -> np.ndarray:  # type: ignore[override]
        return np.asarray(self._matrix.indptr)

    def entries(self, starts: np.ndarray, sizes: np.ndarray, allocate: Allocate) -> StoredEntries:
        return StoredEntries(self._matrix.indices, self._matrix.data, starts)

    def check_runs(self, starts: np.ndarray, stops: np.ndarray) -> None:
        counts = len(self._matrix.indices), len(self._matrix.data)
        if starts.min() < 0 or (stops < starts).any() or stops.max() > min(counts):
            self.check_structure(*counts)

    def in_memory(self) -> tuple[Placed, Placed, Placed]:
        parts = self.indptr, self._matrix.indices, self._matrix.data
        indptr, indices, values = ((Layout(part.dtype), part) for part in parts)
        return indptr, indices, values


def first_with_rows(matrices: Sequence[Matrix]) -> Matrix:
    """All others that have rows must be as wide."""
    first, *others = [matrix for matrix in matrices if matrix.length] or matrices[:1]
    for other in others:
        if other.width != first.width:
            raise DataError(
                f"The segments disagree: the {first.label} has {first.width:,} columns, but the "
                f"{other.label} has {other.width:,}. Write them with the same columns, or give "
                "each a source of its own, with a region= of the columns that they share, and join "
                "those in a ConcatDataset."
            )
    return first


class Piece(NamedTuple):
    """Some rows of one matrix."""

    matrix: Matrix
    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    def collect(self, places: np.ndarray | None, out: np.ndarray, allocate: Allocate) -> np.ndarray:
        """Write their entries to ``out``, and return how many each row has."""
        stored = self.matrix.entries(self.starts, self.sizes, allocate)
        kept = collect_compiled(*stored, self.sizes, self.matrix.width, places, out)
        return _collect(self, stored, places, out) if kept is None else kept


def _collect(
    piece: Piece, stored: StoredEntries, places: np.ndarray | None, out: np.ndarray
) -> np.ndarray:
    """As the kernel, but it also adds up the values of an index that a row has twice."""
    matrix, rows, _, sizes = piece
    indices, values = (join_runs(one, stored.starts, sizes) for one in stored[:2])
    owners = np.arange(len(sizes)).repeat(sizes)
    if (outside := (indices < 0) | (indices >= matrix.width)).any():
        at = outside.argmax()
        raise DataError(
            f"Row {rows[owners[at]]} of the {matrix.label} has the index {indices[at]}, which is "
            f"out of range: the matrix has {matrix.width:,} columns. {_RESTORE}"
        )
    columns = indices.astype(np.int64) if places is None else places[indices]
    if places is not None:
        owners, values, columns = (one[columns >= 0] for one in (owners, values, columns))
    keys = owners * 2**31 + columns
    if (keys[1:] <= keys[:-1]).any():
        _, firsts, merged = np.unique(keys, return_index=True, return_inverse=True)
        later = np.ones(len(keys), bool)
        later[firsts] = False
        sums = values[firsts]
        with np.errstate(all="ignore"):
            np.add.at(sums, merged[later], values[later])  # in their order, as SciPy does
        owners, values, columns = owners[firsts], sums, columns[firsts]
    out["column"][: len(values)], out["value"][: len(values)] = columns, values
    return np.bincount(owners, minlength=len(sizes))
