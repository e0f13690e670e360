"""Choosing how a dataset is read. Whatever is in doubt goes through h5py."""

from __future__ import annotations

import contextlib
import math
import sys
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from ...errors import DataError, describe_bytes
from ...kernels.heap import REFERENCE
from ...kernels.loops.codes import GZIP
from ...storage.base import Watched
from .chunk_index import ChunkIndex, index_chunks
from .chunked import ChunkedRows
from .codecs import Filter, can_decode
from .dataset import DatasetInfo, StoredRows
from .fetched import FetchedRows, FetchedTransposedRows, require_local
from .file import HDF5File, OpenFiles
from .heap import HeapRows, heap_item_type
from .links import holder_of, own_name
from .mapped import MappedRows, TransposedRows
from .via_h5py import H5pyRows, VirtualRows
from .virtual import external_files, if_relative, virtual_sources

MOST_CHUNK_BYTES = 1 << 30
_MOST_VIRTUAL_DEPTH = 16
_VARIABLE_LENGTH = "variable-length values"
_LAYOUTS = {
    h5py.h5d.COMPACT: "compact",
    h5py.h5d.CONTIGUOUS: "contiguous",
    h5py.h5d.VIRTUAL: "virtual",
}


def describe(
    dataset: h5py.Dataset, file: HDF5File, axis: int | None, files: OpenFiles
) -> DatasetInfo:
    """``file`` is the one that holds the dataset."""
    name = own_name(dataset, file, files)
    label = f"dataset {name!r} of {file.path!r}"
    shape = dataset.shape
    if shape is None:
        raise DataError(f"The {label} is empty, without even a shape. Leave it out.")
    if axis is not None and not shape:
        raise DataError(
            f"The {label} is a scalar, so it has no rows. To give every row its value, list it in "
            "constants=; to make each group one sample, pass axis=None."
        )
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise DataError(f"The {label} has shape {shape}, so it has no axis {axis}. Change axis=.")
    dtype = dataset.dtype
    axis = None if axis is None else axis % len(shape)
    return DatasetInfo(file, name, dtype.base, (*shape, *dtype.shape), axis)


def stored_rows(dataset: h5py.Dataset, info: DatasetInfo, files: OpenFiles) -> StoredRows:
    creation = dataset.id.get_create_plist()
    rows = _chosen(dataset, creation, info, files)
    rows.layout = sys.intern(describe_layout(creation))
    rows.compressed = creation.get_nfilters() > 0
    return rows


def describe_layout(creation: Any) -> str:
    if creation.get_layout() != h5py.h5d.CHUNKED:
        return "external" if creation.get_external_count() else _LAYOUTS[creation.get_layout()]
    names = ", ".join(one.name for one in _listed_filters(creation))
    return f"chunks of {creation.get_chunk()} with {names or 'no filter'}"


def _chosen(
    dataset: h5py.Dataset, creation: Any, info: DatasetInfo, files: OpenFiles
) -> StoredRows:
    layout = creation.get_layout()
    if layout == h5py.h5d.VIRTUAL or creation.get_external_count():
        require_local(info)
    if layout == h5py.h5d.VIRTUAL:
        needs, rows_per_chunk = _virtual_needs(dataset, info, files, depth=0)
        return VirtualRows(info, "virtual dataset", rows_per_chunk, needs)
    if creation.get_external_count():
        return H5pyRows(info, "external storage", 1, list(external_files(dataset, info.label)))
    choose = _chunked if layout == h5py.h5d.CHUNKED else _contiguous
    rows = choose(dataset, info, _why_not_direct(dataset, info))
    if not (isinstance(rows, H5pyRows) and rows.reason == _VARIABLE_LENGTH):
        return rows
    if info.file.swmr or 0 in info.shape or (item := heap_item_type(dataset)) is None:
        return rows
    references = choose(dataset, replace(info, dtype=REFERENCE), None)
    if isinstance(references, H5pyRows) or (
        isinstance(references, ChunkedRows) and references.may_need_h5py()
    ):
        return rows
    return HeapRows(rows, references, item, info.file.handle().userblock_size)


def _why_not_direct(dataset: h5py.Dataset, info: DatasetInfo) -> str | None:
    if info.file.written_here or not info.file.plain:
        return "the file is open for writing" if info.file.plain else "another file driver"
    if info.dtype.hasobject:
        return _VARIABLE_LENGTH
    if info.length * info.row_bytes == 0:
        return "empty"
    # h5py's dtype is what it converts to: 12-bit integers, say, are not stored that way.
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return "the stored type needs converting"
    return None


def _contiguous(dataset: h5py.Dataset, info: DatasetInfo, reason: str | None) -> StoredRows:
    if reason:
        return H5pyRows(info, reason)
    offset = dataset.id.get_offset()  # None for a compact dataset
    size = info.length * info.row_bytes
    # The size too: with a user block, data that was never written reports a false offset.
    if offset is None or dataset.id.get_storage_size() != size:
        return H5pyRows(info, "compact or never written")
    _require_within_file(offset + size, info)
    remote = info.file.remote
    if not remote and info.file.mapped(info.label) is None:
        return H5pyRows(info, "the file cannot be mapped")
    if info.axis and math.prod(info.shape[: info.axis]) > 1:
        return (FetchedTransposedRows if remote else TransposedRows)(info, info.axis, offset)
    return (FetchedRows if remote else MappedRows).contiguous(info, offset)


def _chunked(dataset: h5py.Dataset, info: DatasetInfo, reason: str | None) -> StoredRows:
    chunk_shape = (*dataset.chunks, *dataset.dtype.shape)
    rows_per_chunk, *tile_shape = info.rows_first(chunk_shape, 1)
    filters = _filters(dataset)
    _require_readable_chunks(dataset, filters, info.label)
    if not reason and filters and info.file.swmr:
        reason = "compressed chunks move under a SWMR writer"
    if not reason and not can_decode(filters):
        reason = f"filters {', '.join(one.name for one in filters)}"
    index = None if reason else index_chunks(dataset, info)
    if index is None or (info.file.swmr and not index.sizes.all()):
        _require_filters(dataset, filters, info.label)
        shares_chunks = filters or tuple(tile_shape) != info.row_shape
        reason = reason or "the chunk index is in doubt"
        rows = H5pyRows(info, reason, rows_per_chunk if shares_chunks else 1)
        rows.chunk_shape = (rows_per_chunk, *tile_shape) if shares_chunks else None
        return rows
    _require_within_file(int((index.addresses + index.sizes).max()), info)
    plain = not filters and _holds_whole_rows(index, info, chunk_shape)
    if plain and (info.file.remote or info.file.mapped(info.label) is not None):
        return (FetchedRows if info.file.remote else MappedRows)(
            info, np.arange(len(index.addresses)) * rows_per_chunk, index.addresses[:, 0]
        )
    return ChunkedRows(H5pyRows(info, "single chunks"), chunk_shape, index, filters)


def _holds_whole_rows(index: ChunkIndex, info: DatasetInfo, chunk_shape: tuple[int, ...]) -> bool:
    rows_per_chunk, *tile_shape = info.rows_first(chunk_shape, 1)
    rows_are_runs = not info.axis or rows_per_chunk == 1 or math.prod(chunk_shape[: info.axis]) == 1
    whole = tuple(tile_shape) == info.row_shape
    return rows_are_runs and whole and bool((index.sizes == rows_per_chunk * info.row_bytes).all())


def _listed_filters(creation: Any) -> list[Filter]:
    """All of them, in order. ``dataset.compression`` leaves some out."""
    filters = []
    for number, _, values, stored in map(creation.get_filter, range(creation.get_nfilters())):
        name = stored.decode(errors="replace").split(";")[0] or str(number)
        filters.append(Filter(number, values, "gzip" if number == GZIP else name))
    return filters


def _filters(dataset: h5py.Dataset) -> list[Filter]:
    filters = _listed_filters(dataset.id.get_create_plist())
    if _unavailable(filters):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401  (importing registers its filters)
    return filters


def _unavailable(filters: list[Filter]) -> list[Filter]:
    return [one for one in filters if not h5py.h5z.filter_avail(one.number)]


def _require_filters(dataset: h5py.Dataset, filters: list[Filter], label: str) -> None:
    missing = _unavailable(filters)
    if missing and dataset.id.get_storage_size():
        raise DataError(
            f"The {label} is compressed with filter {missing[0].number} ({missing[0].name!r}), "
            "which is not installed. The extra dali-adapt[plugins] has the common ones (from "
            "hdf5plugin); for any other, set HDF5_PLUGIN_PATH."
        )


def _require_readable_chunks(dataset: h5py.Dataset, filters: list[Filter], label: str) -> None:
    size = math.prod(dataset.chunks) * dataset.dtype.itemsize
    if filters and size > MOST_CHUNK_BYTES:
        raise DataError(
            f"A chunk of the {label} holds {describe_bytes(size)} and must be decoded whole; the "
            f"limit is {describe_bytes(MOST_CHUNK_BYTES)}. Rewrite it with smaller chunks, for "
            "example with h5repack -l CHUNK=..."
        )


def _require_within_file(end: int, info: DatasetInfo) -> None:
    if not info.file.bytes.holds(end):
        raise DataError(
            f"The {info.label} ends at byte {end:,}, but the file has "
            f"{info.file.stamp.size:,}: it is cut short. Copy or write it again."
        )


def _virtual_needs(
    dataset: h5py.Dataset, info: DatasetInfo, files: OpenFiles, depth: int
) -> tuple[list[Watched], int]:
    """The files behind a virtual dataset, and the height of their tallest compressed chunk."""
    if depth > _MOST_VIRTUAL_DEPTH:
        raise DataError(f"The virtual {info.label} refers to itself. Make it again.")
    needs: list[Watched] = []
    rows_per_chunk = 1
    for path, source in virtual_sources(dataset, info.file, files, info.label):
        file = holder_of(source, files[path], files)
        same_axes = source.ndim == dataset.ndim
        inner = describe(source, file, info.axis if same_axes else None, files)
        needs += [files[path], file, *if_relative(path)]
        if source.is_virtual:
            deeper, inner_height = _virtual_needs(source, inner, files, depth + 1)
            needs += deeper
            rows_per_chunk = max(rows_per_chunk, inner_height)
        elif source.external:
            needs += external_files(source, inner.label)
        elif filters := _filters(source):
            _require_readable_chunks(source, filters, inner.label)
            _require_filters(source, filters, inner.label)
            rows_per_chunk = max(rows_per_chunk, inner.rows_first(source.chunks, 1)[0])
    return list(dict.fromkeys(needs)), rows_per_chunk
