"""Seeing through torch's Subset, ConcatDataset and TensorDataset, to stay on the batch path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ..errors import DataError, warn
from ..order import Draw
from ..rows import Picked, checked_rows, compact_type, concatenate, edges_of, range_of, runs_of
from ..values import RowType
from .arrays import array_reader
from .base import Source, SubclassReader
from .column import Column
from .fields import Fields
from .reader import BlockHeights, ReadContext, Reader


def reader_of(dataset: Any) -> Reader | None:
    """A reader for the dataset, or None if only its own ``__getitem__`` knows its samples."""
    if _is_plain(dataset, Source, "__getitem__", "__getitems__"):
        reader: Reader = dataset._reader()
        return _SourceReader(dataset, reader)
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


class ReaderView(Reader):
    """A reader that leaves to another one whatever it does not override."""

    def __init__(self, inner: Reader, edges: np.ndarray | None = None) -> None:
        super().__init__(inner.fields, inner.edges if edges is None else edges, inner.types)
        self.inner = inner
        self.constant_slots = inner.constant_slots
        self.reads_ahead = inner.reads_ahead

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        return self.inner.fetch(self.inner_rows(rows), slots, context)

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        return self.inner.stored_rows(self.inner_rows(rows), slots, draw)

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        return self.inner.block_keys(self.inner_rows(rows), heights, least)

    @property
    def key_limit(self) -> int:
        return self.inner.key_limit

    def segment_edges(self) -> np.ndarray:
        return self.inner.segment_edges()

    def columns(self) -> list[Column]:
        return self.inner.columns()

    def is_current(self) -> bool:
        return self.inner.is_current()

    def label(self, slot: int) -> str:
        return self.inner.label(slot)

    def release(self) -> None:
        self.inner.release()


class _SourceReader(ReaderView):
    def __init__(self, source: Source, inner: Reader) -> None:
        super().__init__(inner)
        self._source = source

    def is_current(self) -> bool:
        if isinstance(self.inner, SubclassReader):
            return self.inner.is_current()
        return self._source._reader() is self.inner


class _TensorReader(ReaderView):
    def __init__(self, dataset: TensorDataset) -> None:
        self._dataset = dataset
        self._tensors = [tensor.detach() for tensor in dataset.tensors]
        arrays = {str(place): tensor for place, tensor in enumerate(self._tensors)}
        super().__init__(array_reader(Fields.parse(list(arrays)), arrays))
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
        super().__init__(inner, np.array([0, len(rows)]))

    def segment_edges(self) -> np.ndarray:
        if self.length == 0:
            return self.edges
        segments = range_of(self.inner.segment_edges(), self._rows)
        ends = (np.diff(self._rows) != 1) | (np.diff(segments) != 0)
        return np.concatenate([[0], np.flatnonzero(ends) + 1, [self.length]])

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._rows[rows], np.int64)

    def is_current(self) -> bool:
        if self._subset.dataset is not self._dataset or not self.inner.is_current():
            return False
        indices = self._subset.indices
        if self._listed is not None:
            return type(indices) is type(self._listed) and indices == self._listed
        return np.array_equal(checked_rows(indices, self.inner.length, "The Subset"), self._rows)


class _FirstRows(ReaderView):
    def segment_edges(self) -> np.ndarray:
        return np.asarray(np.minimum(self.inner.segment_edges(), self.length))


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
    return _FirstRows(part, np.array([0, counted]))


class _ConcatReader(Reader):
    def __init__(self, dataset: ConcatDataset[Any], parts: list[Reader]) -> None:
        self._ends = list(dataset.cumulative_sizes)
        counted = np.diff([0, *self._ends]).tolist()
        if len(counted) != len(parts):
            raise DataError("The ConcatDataset has gained or lost datasets. Make it again.")
        parts = list(map(_as_counted, parts, counted, range(len(parts))))
        self._dataset = dataset
        self._datasets = list(dataset.datasets)
        self._parts = parts
        fields = parts[0].fields
        self._slots = [_matching_slots(fields, part.fields, n) for n, part in enumerate(parts)]
        super().__init__(fields, edges_of([part.length for part in parts]), [None] * len(fields))
        for slot in self.slots:
            known = {n: p.types[self._slots[n][slot]] for n, p in enumerate(parts) if p.length}
            self.types[slot] = self._common_type(slot, known)
        self.reads_ahead = all(part.reads_ahead for part in parts)
        self.constant_slots = frozenset(
            slot
            for slot in self.slots
            if all(own[slot] in p.constant_slots for p, own in zip(parts, self._slots, strict=True))
        )

    def segment_edges(self) -> np.ndarray:
        return edges_of(np.concatenate([np.diff(part.segment_edges()) for part in self._parts]))

    def fetch(self, rows: np.ndarray, slots: Sequence[int], context: ReadContext) -> list[Picked]:
        routes = list(self._route(rows)) or [(0, rows, rows)]
        found = {
            number: self._parts[number].fetch(own, [self._slots[number][s] for s in slots], context)
            for number, _, own in routes
        }
        if len(routes) == 1:
            return found[routes[0][0]]
        restore = np.empty(len(rows), np.int64)
        restore[np.concatenate([places for _, places, _ in routes])] = np.arange(len(rows))
        joined = []
        for place, slot in enumerate(slots):
            pieces = {number: picked[place] for number, picked in found.items()}
            self._common_type(slot, {n: RowType(p.dtype, p.row_shape) for n, p in pieces.items()})
            joined.append(Picked(concatenate(list(pieces.values()), context.allocate), restore))
        return joined

    def stored_rows(
        self, rows: np.ndarray, slots: Sequence[int], draw: Draw | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for number, _, own in self._route(rows):
            own_slots = [self._slots[number][slot] for slot in slots]
            yield from self._parts[number].stored_rows(own, own_slots, draw)

    def block_keys(self, rows: np.ndarray, heights: BlockHeights, least: int = 1) -> np.ndarray:
        keys = np.empty(len(rows), np.int64)
        offsets = edges_of([part.key_limit for part in self._parts])
        for number, places, own in self._route(rows):
            keys[places] = self._parts[number].block_keys(own, heights, least) + offsets[number]
        return keys

    @property
    def key_limit(self) -> int:
        return sum(part.key_limit for part in self._parts)

    def columns(self) -> list[Column]:
        return list(dict.fromkeys(column for part in self._parts for column in part.columns()))

    def is_current(self) -> bool:
        same = list(map(id, self._dataset.datasets)) == list(map(id, self._datasets))
        same = same and self._dataset.cumulative_sizes == self._ends
        return same and all(part.is_current() for part in self._parts)

    def release(self) -> None:
        for part in self._parts:
            part.release()

    def _route(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each part that holds some of the rows: their places, and their numbers within it."""
        owners = range_of(self.edges, rows)
        by_owner = np.argsort(owners, kind="stable")
        for start, stop in runs_of(owners[by_owner]):
            places = by_owner[start:stop]
            number = int(owners[places[0]])
            yield number, places, rows[places] - self.edges[number]

    def _common_type(self, slot: int, types: dict[int, RowType | None]) -> RowType | None:
        holders = {kind: number for number, kind in types.items() if kind is not None}
        if len(holders) > 1:
            described = " but ".join(
                f"{self._parts[number].label(self._slots[number][slot])} "
                f"in dataset {number} is {kind}"
                for kind, number in list(holders.items())[:2]
            )
            raise DataError(
                f"The parts of the ConcatDataset disagree: {described}. "
                "Join only data of one type and shape."
            )
        return next(iter(holders), None)


def _matching_slots(first: Fields, other: Fields, number: int) -> list[int]:
    if (other.form, len(other), set(other.keys)) != (first.form, len(first), set(first.keys)):
        raise ValueError(
            f"The parts of the ConcatDataset give batches of different forms: dataset 0 gives "
            f"{first!r} and dataset {number} gives {other!r}. Give them matching fields."
        )
    return [other.keys.index(key) for key in first.keys] or list(range(len(first)))
