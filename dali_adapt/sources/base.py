"""The base class of all sources."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..errors import DataError, nearest_first
from ..rows.dtypes import (
    OBJECT,
    array_from_list,
    as_array,
    as_batch,
    as_tensor,
    convert,
    delivered_type,
    holds_arrays,
)
from ..rows.fields import Fields, FieldsArgument
from ..rows.ranges import Picked, checked_rows, edges_of, storage_order
from ..runtime.meter import BYTES_READ, READ, count, stage
from .column import estimated_bytes
from .readers.base import NamedReader, ReadContext, Reader


class Source(Dataset[Any], ABC):
    """Data that is read many rows at a time. A source is a map-style torch Dataset too.

    For a new format, subclass it: pass ``fields`` to ``super().__init__``, and supply ``__len__``
    and a thread-safe ``read``.
    """

    def __init__(self, fields: FieldsArgument) -> None:
        self._source_fields = Fields.parse(fields)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: np.ndarray, names: Sequence[str]) -> Mapping[str, Any]:
        """Return, for each of ``names``, an array or a list with one entry for each of ``rows``.

        The loader passes distinct int64 rows in ascending order, and copies what it gets.
        """

    def __getitem__(self, index: Any) -> Any:
        """A sample for a row number; a batch for a list, an array or a slice of them."""
        reader = self._reader()
        if isinstance(index, slice):
            index = range(reader.length)[index]
        single = not isinstance(index, (list, tuple, range)) and getattr(index, "ndim", 0) == 0
        rows = checked_rows([index] if single else index, reader.length, "The index")
        picked = reader.fetch(rows, reader.slots, ReadContext())
        values = [as_batch(p.gather(), reader.label(slot)) for slot, p in enumerate(picked)]
        return reader.fields.arrange([value[0] for value in values] if single else values)

    def column(self, name: str | int) -> Any:
        """One whole field: a tensor, or a list for text and for rows of differing lengths."""
        reader = self._reader()
        if name in reader.fields.keys or name not in reader.fields.names():
            slot = reader.fields.slots(name, "column()")[0]
            rows = np.arange(reader.length)
            values = reader.fetch(rows, [slot], ReadContext())[0].gather()
        else:
            values = self._named_column(str(name))
        if holds_arrays(values) and len({row.shape for row in values.flat}) > 1:
            return np.frompyfunc(lambda row: as_tensor(row.copy()), 1, 1)(values).tolist()
        return as_batch(values, f"field {name!r}")

    @property
    def segments(self) -> list[range]:
        """The row ranges of the source's files, groups or series."""
        return [range(start, stop) for start, stop in pairwise(self._segment_edges().tolist())]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._fields()!r}, {len(self):,} rows)"

    def _fields(self) -> Fields:
        try:
            return self._source_fields
        except AttributeError:
            raise TypeError(
                f"{type(self).__name__}.__init__ must call super().__init__(fields)"
            ) from None

    def _reader(self) -> Reader:
        return SubclassReader(self)

    def _segment_edges(self) -> np.ndarray:
        return np.array([0, len(self)])

    def _named_column(self, name: str) -> np.ndarray:
        named = SubclassReader(self).fetch_named(np.arange(len(self)), [name], ReadContext())
        return named[name].gather()


class BuiltInSource(Source):
    """A source with a reader of its own, which is used unless a subclass changes what is read."""

    @abstractmethod
    def _own_reader(self) -> Reader: ...

    def __len__(self) -> int:
        return self._own_reader().length

    def read(self, rows: Any, names: Sequence[str]) -> dict[str, Any]:
        """Return named fields of any rows, as arrays; text and variable-length rows as lists."""
        reader = self._own_reader()
        rows = checked_rows(rows, reader.length, "read()")
        for name in set(names).difference(reader.fields.names()):
            listed = nearest_first(str(name), reader.fields.names())
            raise ValueError(f"read() names {name!r}, but this source reads {listed}")
        if isinstance(reader, NamedReader):
            named = reader.fetch_named(rows, names, ReadContext())
        else:
            slots = [reader.fields.slots(name, "read()")[0] for name in names]
            named = dict(zip(names, reader.fetch(rows, slots, ReadContext()), strict=True))
        return {name: _as_read(picked.gather()) for name, picked in named.items()}

    def _reader(self) -> Reader:
        kind = type(self)
        if kind.read is BuiltInSource.read and kind.__len__ is BuiltInSource.__len__:
            return self._own_reader()
        return SubclassReader(self)

    def _segment_edges(self) -> np.ndarray:
        # A subclass may change the length.
        edges: np.ndarray = np.minimum(self._own_reader().edges, len(self))
        edges[-1] = len(self)
        return edges


def _as_read(values: np.ndarray) -> Any:
    if holds_arrays(values):
        values = np.frompyfunc(np.copy, 1, 1)(values)
    if values.dtype.names:
        return as_tensor(values)
    return values.tolist() if values.dtype == OBJECT else values


class SubclassReader(NamedReader):
    """Reads through a subclass's ``read``, and trusts nothing about what comes back."""

    most_read_seconds = 0.05

    def __init__(self, source: Source) -> None:
        fields = source._fields()
        super().__init__(fields, _checked_edges(source), [None] * len(fields))
        self._source = source

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Picked]:
        distinct, restore = storage_order(rows)
        with stage(READ):
            result = self._source.read(distinct.astype(np.int64), list(names))
        method = f"{type(self._source).__name__}.read"
        if not isinstance(result, Mapping):
            raise TypeError(f"{method} must return a dict, not a {type(result).__name__}")
        named = {}
        for name in names:
            if name not in result:
                listed = nearest_first(name, map(str, result))
                raise DataError(f"{method} must return field {name!r}, but returned {listed}.")
            label = f"field {name!r} from {method}"
            stored = stored_array(result[name], label)
            if stored.shape[:1] != distinct.shape:
                raise DataError(
                    f"{label} has shape {stored.shape} for {len(distinct)} rows, starting at row "
                    f"{distinct[:1].tolist()}. Return one entry for each row, in their order."
                )
            # Copied at once: read() may have returned its own data, or a buffer that it reuses.
            copy = context.allocate(stored.shape, delivered_type(stored.dtype, label))
            convert(stored, copy, label, distinct)
            count(BYTES_READ, estimated_bytes(copy))
            named[name] = Picked(copy, restore)
        return named

    def is_current(self) -> bool:
        return len(self._source) == self.length

    def label(self, slot: int) -> str:
        return f"{super().label(slot)} of {type(self._source).__name__}"

    def routes(self, slot: int) -> Iterator[tuple[str, None]]:
        yield f"from {type(self._source).__name__}.read, many rows a call, in ascending order", None

    def release(self) -> None:
        if isinstance(self._source, BuiltInSource):
            self._source._own_reader().release()


def stored_array(values: Any, label: str) -> np.ndarray:
    """A user's array, tensor or list as an array, sharing its memory where that is possible."""
    if isinstance(values, torch.Tensor):
        return as_array(values, label)
    if isinstance(values, (list, tuple)):
        return array_from_list(values, label)
    if np.ma.is_masked(values):
        raise DataError(f"{label} has masked values. Say what they become, with .filled(value).")
    array = np.asarray(values)
    if array.dtype == OBJECT and array.ndim:
        flat = array_from_list(array.ravel().tolist(), label)
        return flat.reshape(*array.shape, *flat.shape[1:])
    return array


def _checked_edges(source: Source) -> np.ndarray:
    if type(source).segments is Source.segments:
        return source._segment_edges()
    segments = source.segments
    edges = edges_of([operator.length_hint(segment) for segment in segments])
    if edges[-1] != len(source) or segments != [range(*pair) for pair in pairwise(edges.tolist())]:
        raise DataError(
            f"{type(source).__name__}.segments must be a list of ranges that follow one another "
            f"from row 0 to row {len(source)}."
        )
    return edges
