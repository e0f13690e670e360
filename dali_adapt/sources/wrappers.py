"""Seeing through torch's Subset, ConcatDataset and TensorDataset, to stay on the batch path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ..errors import DataError, warn
from ..rows.fields import Fields
from ..rows.ranges import checked_rows, compact_type, range_of
from .arrays import array_reader
from .base import Source
from .readers.base import Reader
from .readers.views import ReaderView


def reader_of(dataset: Any) -> Reader | None:
    """A reader for the dataset, or None if only its own ``__getitem__`` knows its samples."""
    if _is_plain(dataset, Source, "__getitem__", "__getitems__"):
        return cast(Source, dataset)._reader()
    methods = ("__getitem__", "__getitems__", "__len__")
    if _is_plain(dataset, TensorDataset, *methods):
        return _TensorReader(dataset)
    if _is_plain(dataset, Subset, *methods):
        inner = reader_of(dataset.dataset)
        return None if inner is None else _SubsetReader(dataset, inner)
    if _is_plain(dataset, ConcatDataset, *methods):
        parts = [part for part in map(reader_of, dataset.datasets) if part is not None]
        return _ConcatReader(dataset, parts) if len(parts) == len(dataset.datasets) else None
    return None


def require_reader(dataset: Any, user: str) -> Reader:
    if (reader := reader_of(dataset)) is None:
        raise TypeError(
            f"{user} takes a Source or a TensorDataset, or a Subset or ConcatDataset of those, "
            f"without a __getitem__ of their own; it got a {type(dataset).__name__}. Use "
            "HDF5Source or ArraySource, or subclass Source and supply read()."
        )
    return reader


def _is_plain(dataset: Any, kind: type, *methods: str) -> bool:
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods
    )


class _TensorReader(ReaderView):
    def __init__(self, dataset: TensorDataset) -> None:
        self._dataset = dataset
        self._tensors = [tensor.detach() for tensor in dataset.tensors]
        arrays = {str(place): tensor for place, tensor in enumerate(self._tensors)}
        super().__init__([array_reader(Fields.parse(list(arrays)), arrays)])
        self.reads_ahead = False

    def is_current(self) -> bool:
        def identity(tensors: Sequence[torch.Tensor]) -> list[object]:
            return [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]

        return identity(self._dataset.tensors) == identity(self._tensors)


class _SubsetReader(ReaderView):
    def __init__(self, subset: Subset[Any], inner: Reader) -> None:
        self._subset = subset
        self._dataset = subset.dataset
        # Comparing lists of the same objects is many times faster than converting one again.
        self._listed = subset.indices[:] if isinstance(subset.indices, (list, range)) else None
        rows = checked_rows(subset.indices, inner.length, "The Subset")
        self._rows = rows.astype(compact_type(inner.length))
        super().__init__([inner], np.array([0, len(rows)]))

    def segment_edges(self) -> np.ndarray:
        if self.length == 0:
            return self.edges
        segments = range_of(super().segment_edges(), self._rows)
        ends = (np.diff(self._rows) != 1) | (np.diff(segments) != 0)
        return np.concatenate([[0], np.flatnonzero(ends) + 1, [self.length]])

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._rows[rows], np.int64)

    def identity(self) -> Iterator[bytes]:
        yield self._rows.astype("<i8").tobytes()
        yield from super().identity()

    def is_current(self) -> bool:
        if self._subset.dataset is not self._dataset or not super().is_current():
            return False
        indices = self._subset.indices
        if self._listed is not None:
            return type(indices) is type(self._listed) and indices == self._listed
        return np.array_equal(checked_rows(indices, self.parts[0].length, "The Subset"), self._rows)


class _FirstRows(ReaderView):
    def segment_edges(self) -> np.ndarray:
        return np.asarray(np.minimum(super().segment_edges(), self.length))


def _as_counted(part: Reader, counted: int, number: int) -> Reader:
    """A ConcatDataset numbers its rows by the lengths that its parts had when it was made."""
    if part.length == counted:
        return part
    change = (
        f"Dataset {number} of the ConcatDataset has {part.length:,} rows, but had {counted:,} when "
        "the ConcatDataset was made. Make that again"
    )
    if part.length < counted:
        raise DataError(f"{change}.")
    warn(f"{change} to take in the new rows.")
    return _FirstRows([part], np.array([0, counted]))


class _ConcatReader(ReaderView):
    def __init__(self, dataset: ConcatDataset[Any], parts: list[Reader]) -> None:
        self._dataset = dataset
        self._datasets = list(dataset.datasets)
        self._ends = list(dataset.cumulative_sizes)
        counted = np.diff([0, *self._ends]).tolist()
        if len(counted) != len(parts):
            raise DataError("The ConcatDataset has gained or lost datasets. Make it again.")
        super().__init__(list(map(_as_counted, parts, counted, range(len(parts)))))

    def is_current(self) -> bool:
        same = list(map(id, self._dataset.datasets)) == list(map(id, self._datasets))
        return same and self._dataset.cumulative_sizes == self._ends and super().is_current()
