"""Seeing through torch's Subset, ConcatDataset, StackDataset and TensorDataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from ..errors import DataError, warn
from ..rows.dense import DenseRows
from ..rows.dtypes import numpy_type
from ..rows.fields import Fields
from ..rows.ranges import checked_pieces, compact_type, range_of
from ..rows.slab import Rows
from ..runtime.meter import BYTES_READ, count
from ..runtime.threads import Once
from .arrays import ArraySource, array_reader
from .base import Source
from .column import MemoryColumn
from .readers.base import ReadContext, Reader
from .readers.columns import ColumnReader
from .readers.views import ReaderView
from .readers.zipped import ZippedReader

_MOST_COPIED = 1 << 20  # a copy of a list of indices takes 8 bytes a row
_FEW_PARTS = 16
_SMALL_ROW_BYTES = 64 << 10
_METHODS = ("__getitem__", "__getitems__", "__len__")


def reader_of(dataset: Any, checked_often: bool = False) -> Reader | None:
    """A reader for the dataset, or None if only its own ``__getitem__`` knows its samples.

    One that is ``checked_often`` spends memory on making ``is_current`` quick.
    """
    if _is_plain(dataset, Source, "__getitem__", "__getitems__"):
        return cast(Source, dataset)._reader()
    if _is_plain(dataset, TensorDataset, *_METHODS):
        return _TensorReader(dataset)
    if _is_plain(dataset, Subset, *_METHODS):
        inner = reader_of(dataset.dataset, checked_often)
        return None if inner is None else _SubsetReader(dataset, inner, checked_often)
    if _is_plain(dataset, ConcatDataset, *_METHODS):
        found = (reader_of(part, checked_often) for part in dataset.datasets)
        parts = [part for part in found if part is not None]
        return _ConcatReader(dataset, parts) if len(parts) == len(dataset.datasets) else None
    if _is_plain(dataset, StackDataset, *_METHODS):
        stacked = wrapped_by(dataset)
        found = (_array_reader(p) if _is_array(p) else reader_of(p, checked_often) for p in stacked)
        parts = [part for part in found if part is not None]
        return _StackDatasetReader(dataset, parts) if len(parts) == len(stacked) else None
    return None


def wrapped_by(dataset: Any) -> list[Any]:
    """The datasets within a Subset, ConcatDataset or StackDataset."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    parts = dataset.datasets if isinstance(dataset, (ConcatDataset, StackDataset)) else ()
    return list(parts.values() if isinstance(parts, dict) else parts)


def leaves_of(dataset: Any) -> list[Any]:
    parts = wrapped_by(dataset)
    return [leaf for part in parts for leaf in leaves_of(part)] if parts else [dataset]


def ordinary_parts(dataset: Any) -> list[Any]:
    """Those for which ``reader_of`` finds no reader: the dataset itself, or some that it wraps."""
    if _is_plain(dataset, Source, *_METHODS[:2]) or _is_plain(dataset, TensorDataset, *_METHODS):
        return []
    if not any(
        _is_plain(dataset, kind, *_METHODS) for kind in (Subset, ConcatDataset, StackDataset)
    ):
        return [dataset]
    takes_arrays = isinstance(dataset, StackDataset)
    parts = [part for part in wrapped_by(dataset) if not (takes_arrays and _is_array(part))]
    return [found for part in parts for found in ordinary_parts(part)]


def require_reader(dataset: Any, user: str, checked_often: bool = False) -> Reader:
    if (reader := reader_of(dataset, checked_often)) is None:
        raise TypeError(
            f"{user} takes a Source or a TensorDataset, or a Subset, ConcatDataset or "
            "StackDataset of those, without a __getitem__ of their own; it got a "
            f"{type(dataset).__name__}. Use HDF5Source or ArraySource, or subclass Source and "
            "supply read()."
        )
    return reader


def _is_plain(dataset: Any, kind: type, *methods: str) -> bool:
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods
    )


class _TensorReader(ReaderView):
    def __init__(self, dataset: TensorDataset) -> None:
        self._dataset = dataset
        self._tensors = [tensor.detach() for tensor in dataset.tensors]  # so no address is reused
        self._layout = _layout_of(self._tensors)
        arrays = {str(place): tensor for place, tensor in enumerate(self._tensors)}
        super().__init__([array_reader(Fields.parse(list(arrays)), arrays)])
        self.reads_ahead = False

    def is_current(self) -> bool:
        return _layout_of(self._dataset.tensors) == self._layout


def _layout_of(tensors: Sequence[torch.Tensor]) -> list[object]:
    return [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]


class _SubsetReader(ReaderView):
    def __init__(self, subset: Subset[Any], inner: Reader, checked_often: bool) -> None:
        self._subset = subset
        self._dataset = subset.dataset
        # Comparing lists of the same objects is many times faster than converting one again.
        indices = subset.indices
        copied = isinstance(indices, list) and (checked_often or len(indices) <= _MOST_COPIED)
        self._listed = indices[:] if copied or isinstance(indices, range) else None
        self._rows, filled = np.empty(len(indices), compact_type(inner.length)), 0
        for rows in checked_pieces(indices, inner.length, "The Subset"):
            self._rows[filled : filled + len(rows)] = rows
            filled += len(rows)
        super().__init__([inner], np.array([0, filled]))

    def segment_edges(self) -> np.ndarray:
        if self.length == 0:
            return self.edges
        segments = range_of(super().segment_edges(), self._rows)
        ends = (np.diff(self._rows) != 1) | (np.diff(segments) != 0)
        return np.concatenate([[0], np.flatnonzero(ends) + 1, [self.length]])

    def segment_names(self) -> list[Any]:
        if self.length == 0:
            return [None]
        (inner,), firsts = self.parts, self._rows[self.segment_edges()[:-1]]
        names = inner.segment_names()
        return [names[segment] for segment in range_of(inner.segment_edges(), firsts).tolist()]

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._rows[rows], np.int64)

    def identity(self) -> Iterator[bytes]:
        yield cast(bytes, self._rows.astype("<i8").view(np.uint8).data)  # with no second copy
        yield from super().identity()

    def is_current(self) -> bool:
        if self._subset.dataset is not self._dataset or not super().is_current():
            return False
        indices = self._subset.indices
        if self._listed is not None:
            return type(indices) is type(self._listed) and indices == self._listed
        compared = 0
        for rows in checked_pieces(indices, self.parts[0].length, "The Subset"):
            if not np.array_equal(rows, self._rows[compared : compared + len(rows)]):
                return False
            compared += len(rows)
        return compared == self.length


class _FirstRows(ReaderView):
    def segment_edges(self) -> np.ndarray:
        return np.asarray(np.minimum(super().segment_edges(), self.length))


def _as_counted(part: Reader, counted: int, number: int, whole: str = "ConcatDataset") -> Reader:
    """The whole numbers its rows by the lengths that its parts had when it was made."""
    if part.length == counted:
        return part
    change = (
        f"Dataset {number} of the {whole} has {part.length:,} rows, but had {counted:,} when "
        f"the {whole} was made. Make that again"
    )
    if part.length < counted:
        raise DataError(f"{change}.")
    warn(f"{change} to take in the new rows.")
    return _FirstRows([part], np.array([0, counted]))


def _is_array(part: Any) -> bool:
    """Such as labels that stand in a StackDataset as a bare tensor or array of numbers."""
    if type(part) is torch.Tensor:
        is_dense = part.layout == torch.strided and not part.is_nested
        usable = is_dense and part.is_cpu and not part.requires_grad
        return usable and numpy_type(part.dtype) is not None
    return type(part) in (np.ndarray, np.memmap) and part.dtype.kind in "biuf"


def _array_reader(part: Any) -> Reader:
    return array_reader(Fields.parse("0"), {"0": part})


def _holds_its_own_rows(leaf: Any) -> bool:
    """Whether it is the program's arrays or code, as against one of our sources of files."""
    return isinstance(leaf, ArraySource) or not type(leaf).__module__.startswith(f"{__package__}.")


class _StackDatasetReader(ZippedReader):
    def __init__(self, dataset: StackDataset[Any], parts: list[Reader]) -> None:
        self._dataset = dataset
        self._datasets = wrapped_by(dataset)  # held, so that no id is reused
        self._tensors = [part.detach() for part in self._datasets if type(part) is torch.Tensor]
        self._layout = self._layout_now()
        counted = [_as_counted(p, len(dataset), n, "StackDataset") for n, p in enumerate(parts)]
        super().__init__(counted, self._keys())
        # Programs change such parts between epochs, as with pseudo-labels.
        self.reads_ahead &= not any(map(_holds_its_own_rows, leaves_of(dataset)))

    def is_current(self) -> bool:
        return self._layout_now() == self._layout and super().is_current()

    def _keys(self) -> list[str]:
        return list(self._dataset.datasets) if isinstance(self._dataset.datasets, dict) else []

    def _layout_now(self) -> list[object]:
        parts = wrapped_by(self._dataset)
        tensors = [part for part in parts if type(part) is torch.Tensor]
        return [len(self._dataset), *self._keys(), *map(id, parts), *_layout_of(tensors)]


def _in_memory(reader: Reader, index: int) -> DenseRows | None:
    """All rows of a field, where they are an array that needs neither checks nor converting."""
    if isinstance(reader, (_TensorReader, _SubsetReader)):
        inner = _in_memory(reader.parts[0], index)
        return inner.take(reader._rows) if inner and isinstance(reader, _SubsetReader) else inner
    plain = type(reader) is ColumnReader and isinstance(reader.fields.entries[index], str)
    if not plain or index in reader.constant_fields:
        return None
    ((column, none),) = reader.stored_rows(np.empty(0, np.int64), [index], None)
    if type(column) is not MemoryColumn or column.files() or column.row_type != reader.types[index]:
        return None
    found = column.in_place(none)
    return found._replace(indices=None) if isinstance(found, DenseRows) else None


def _arrays_of(parts: list[Reader], own: list[list[int]]) -> list[list[DenseRows | None]]:
    """For each part, each of its fields."""
    return [[_in_memory(part, i) for i in fields] for part, fields in zip(parts, own, strict=True)]


class _ConcatReader(ReaderView):
    def __init__(self, dataset: ConcatDataset[Any], parts: list[Reader]) -> None:
        self._dataset = dataset
        self._datasets = list(dataset.datasets)
        self._ends = list(dataset.cumulative_sizes)
        counted = np.diff([0, *self._ends]).tolist()
        if len(counted) != len(parts):
            raise DataError("The ConcatDataset has gained or lost datasets. Make it again.")
        super().__init__(list(map(_as_counted, parts, counted, range(len(parts)))))
        self._arrays = Once(partial(_arrays_of, self.parts, self._own))

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        """Asking each of many parts for its few rows costs far more than copying them."""
        if min(len(self.parts), len(rows)) <= _FEW_PARTS:
            return super().fetch(rows, wanted, context)
        places, own, numbers, edges = self._by_owner(rows)
        arrays, restore = self._arrays(), np.argsort(places)
        found: dict[int, Rows] = {}
        for index in wanted:
            kind, held = self.types[index], [arrays[number][index] for number in numbers]
            if kind is None or kind.nbytes > _SMALL_ROW_BYTES or not all(held):
                continue
            out = context.allocate((len(rows), *kind.shape), kind.dtype)
            each = zip(pairwise(edges), cast("list[DenseRows]", held), strict=True)
            for (start, stop), (base, at, _) in each:
                out[start:stop] = base[own[start:stop] if at is None else at[own[start:stop]]]
            found[index] = DenseRows(out).take(restore)
            count(BYTES_READ, found[index].nbytes)
        if others := [index for index in wanted if index not in found]:
            found.update(zip(others, super().fetch(rows, others, context), strict=True))
        return [found[index] for index in wanted]

    def is_current(self) -> bool:
        same = list(map(id, self._dataset.datasets)) == list(map(id, self._datasets))
        return same and self._dataset.cumulative_sizes == self._ends and super().is_current()
