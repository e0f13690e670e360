"""Sparse matrices as AnnData and 10x store them: a group of data, indices and indptr."""

from __future__ import annotations

import hashlib
import math
import posixpath
from collections.abc import Callable, Sequence

import h5py
import numpy as np

from ...errors import DataError
from ...kernels.runs import join_runs
from ...kernels.sparse import Layout, Placed
from ...rows.conversion import cast_exactly
from ...rows.ranges import compact_type, consecutive, edges_of, range_of, run_edges
from ...runtime.buffers import Allocate
from ...runtime.meter import DECODE, touching_pages
from ...storage.readahead import Sweep, storage_is_cold
from ..boxes import Boxes
from ..sparse import Matrix, StoredEntries
from .chunked import ChunkedRows
from .dataset import StoredRows
from .mapped import MappedRows
from .packing import text_of

OpenDataset = Callable[[h5py.Dataset], StoredRows]

_PARTS = ("data", "indices", "indptr")
# Chunks do not end where rows do, so the one at each end of a block is decoded twice.
_CHUNKS_IN_A_BLOCK = 4
_TO_CSR = (
    "Convert it to CSR with matrix.tocsr(), as in adata.X = adata.X.tocsr(), and write the file "
    "again or pass the result to ArraySource."
)


def is_sparse_matrix(group: h5py.Group) -> bool:
    """In the compressed layout of SciPy, AnnData and 10x, in SciPy's COO, or in MATLAB's."""
    has_shape = "shape" in group.attrs or "shape" in group  # else it may be a list of points
    return (
        "MATLAB_sparse" in group.attrs
        or all(name in group for name in _PARTS)
        or (has_shape and all(name in group for name in ("data", "row", "col")))
    )


def is_10x(group: h5py.Group) -> bool:
    return all(name in group for name in (*_PARTS, "shape", "barcodes"))


def text_attribute(owner: h5py.HLObject, name: str) -> str:
    value = owner.attrs.get(name, "")
    return text_of(value.item() if isinstance(value, np.ndarray) and value.size == 1 else value)


def csr_shape(group: h5py.Group, label: str) -> tuple[int, int]:
    """Its rows and columns. 10x stores a cell as a column in CSC form, which is a row in CSR."""
    if not all(isinstance(group.get(name), h5py.Dataset) for name in _PARTS):
        form = "MATLAB's" if "MATLAB_sparse" in group.attrs else "COO"
        raise DataError(f"The {label} is in {form} form, whose rows are scattered. {_TO_CSR}")
    listed = group.attrs.get("shape", group.attrs.get("h5sparse_shape", group.get("shape", ())))
    shape = np.asarray(listed)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape.min() < 0:
        raise DataError(
            f"The {label} does not say how many rows and columns it has. Give its group an "
            "attribute 'shape' of two integers."
        )
    rows, columns = map(int, shape)
    names = ("encoding-type", "h5sparse_format", "format")
    form = next(filter(None, (text_attribute(group, name) for name in names)), "")[:3].lower()
    if not form and is_10x(group):
        return columns, rows
    if not form and rows == columns:
        raise DataError(
            f"The {label} is square, and does not say whether it is in CSR or CSC form. If it is "
            "CSR, give its group the attribute format='csr'."
        )
    if form not in ("", "csr") or (not form and group["indptr"].shape == (columns + 1,)):
        form = (form or "csc").upper()
        raise DataError(f"The {label} is in {form} form, whose rows are scattered. {_TO_CSR}")
    return rows, columns


def digest_of_genes(matrix: h5py.HLObject) -> bytes | None:
    """Of the names of a matrix's columns, where AnnData or 10x has them."""
    in_10x = isinstance(matrix, h5py.Group) and is_10x(matrix)
    names = matrix.get("features/id", matrix.get("genes")) if in_10x else None
    folder, name = posixpath.split(matrix.name)
    if name == "X" or posixpath.basename(folder) == "layers":
        genes = (matrix.parent if name == "X" else matrix.parent.parent).get("var")
        if isinstance(genes, h5py.Group):
            names = genes.get(text_attribute(genes, "_index") or "_index")
    names = names.get("values") if isinstance(names, h5py.Group) else names
    if not (isinstance(names, h5py.Dataset) and h5py.check_string_dtype(names.dtype)):
        return None
    return hashlib.sha256(b"\0".join(np.ravel(names[()]).tolist())).digest()


class HDF5Matrix(Matrix):
    def __init__(self, group: h5py.Group, label: str, open_dataset: OpenDataset) -> None:
        shape = csr_shape(group, label)
        data, indices, indptr = (group[name] for name in _PARTS)
        super().__init__(label, shape, data.dtype)
        if data.ndim != 1 or indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise DataError(
                f"The {label} has data of shape {data.shape}, and indices of shape {indices.shape} "
                f"and type {indices.dtype}. Both need one axis, and indices are integers. Write "
                "the matrix again."
            )
        # Before anything is read, since opening loads the plug-ins that filters need.
        *parts, _ = watched = list(map(open_dataset, (indices, data, indptr)))
        self.indptr = np.asarray(indptr[()])
        self.check_structure(len(indices), len(data))
        self.indptr = self.indptr.astype(compact_type(len(data)), copy=False)
        self._placed_indptr = Layout(self.indptr.dtype), self.indptr
        self._indices, self._values = map(_Array, parts)
        self.files = tuple(dict.fromkeys(file for part in watched for file in part.files))
        self.worth_caching = len(data) > 0 and any(part.worth_caching for part in parts)
        self.scratch_bytes = max(part.scratch_bytes for part in parts)
        if (chunk := max(part.rows_per_chunk for part in parts)) > 1:
            per_row = max(1, int(self.indptr[-1])) / max(1, self.length)
            self.rows_per_chunk = math.ceil(_CHUNKS_IN_A_BLOCK * chunk / per_row)
            self.entries_at_once = max(self.entries_at_once, 2 * _CHUNKS_IN_A_BLOCK * chunk)
        part = parts[1]
        self.described = f"a sparse matrix, {part.layout}; path: {part.path}, since {part.why}"

    def entries(self, starts: np.ndarray, sizes: np.ndarray, allocate: Allocate) -> StoredEntries:
        runs = _joined(starts, sizes)
        indices, values = (array.read(*runs, allocate) for array in (self._indices, self._values))
        indices = indices.astype(f"{indices.dtype.kind}{max(4, indices.itemsize)}", copy=False)
        values = cast_exactly(values, self.dtype, f"The field that has the {self.label}")
        return StoredEntries(indices, values, edges_of(sizes)[:-1])

    def in_memory(self) -> tuple[Placed, Placed, Placed] | None:
        indices, values = self._indices.mapped(), self._values.mapped()
        return (self._placed_indptr, indices, values) if indices and values else None


def give_one_type(matrices: Sequence[HDF5Matrix]) -> None:
    """Some tools save counts as integers and others as floats. NumPy's common type holds both."""
    dtype = np.result_type(*{one.dtype for one in matrices if one.length} or [matrices[0].dtype])
    for matrix in matrices:
        matrix.dtype = dtype


class _Array:
    """A dataset of one axis, which is read in runs and not value by value."""

    def __init__(self, part: StoredRows) -> None:
        self._part, self._info, self._sweep = part, part.info, Sweep()
        self._label, self._layout = part.info.label, None
        if isinstance(part, MappedRows):
            starts = part.run_starts
            self._layout = Layout(part.info.dtype, starts, part.addresses(starts))

    def mapped(self) -> Placed | None:
        if not self._info.length:
            return Layout(self._info.dtype), np.empty(0, np.uint8)
        if self._layout is None or (mapping := self._info.file.mapped(self._label)) is None:
            return None
        return self._layout, mapping

    def read(self, starts: np.ndarray, sizes: np.ndarray, allocate: Allocate) -> np.ndarray:
        """Runs that ascend and are not empty, end to end."""
        part, edges = self._part, edges_of(sizes)
        out = allocate((int(edges[-1]),), self._info.dtype)
        if not len(out):
            return out
        if isinstance(part, MappedRows):
            starts, sizes = _cut(starts, sizes, part.run_starts)
            self._copy(part.addresses(starts), sizes * out.itemsize, out.view(np.uint8))
        elif isinstance(part, ChunkedRows):
            with touching_pages(DECODE):
                part.read_boxes(Boxes(starts[:, None], sizes[:, None], edges[:-1, None]), out)
        else:
            part.read(consecutive(starts, sizes), out)
        return out

    def _copy(self, addresses: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        file, label, order = self._info.file, self._label, np.argsort(addresses)
        ranges = addresses[order], (addresses + sizes)[order]
        if (mapping := file.mapped(label)) is None:
            stored = file.bytes.read_ranges(*ranges, label)
            for place, data in zip(edges_of(sizes)[order].tolist(), stored, strict=True):
                out[place : place + len(data)] = data  # a file that has shrunk is reported later
            return
        if storage_is_cold():
            file.bytes.will_need(*ranges, label, self._sweep)
        join_runs(mapping, addresses, sizes, out=out)


def _joined(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With no empty runs, and with neighbours made into one."""
    starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    edges = edges_of(sizes)
    firsts = run_edges(starts - edges[:-1])
    return starts[firsts[:-1]], np.diff(edges[firsts])


def _cut(starts: np.ndarray, sizes: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs, cut wherever one of these ascending places lies within one."""
    stops = starts + sizes
    firsts = range_of(at, starts) + 1
    inner = at[consecutive(firsts, np.searchsorted(at, stops) - firsts)]
    starts, stops = (np.sort(np.concatenate([ends, inner])) for ends in (starts, stops))
    return starts, stops - starts
