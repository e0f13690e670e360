"""The base class of all sources."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ..errors import DataError, nearest_first
from ..pickles import Pickled, upgrade
from ..rows.conversion import convert, delivered_type, stored_array
from ..rows.dense import object_bytes
from ..rows.dtypes import OBJECT, as_tensor, holds_arrays
from ..rows.fields import Fields, FieldsArgument
from ..rows.ragged import RaggedRows
from ..rows.ranges import checked_rows, edges_of, storage_order
from ..rows.slab import Rows, as_batch, as_rows, concatenate
from ..runtime.allowance import allowance, bytes_left, reserve
from ..runtime.meter import BYTES_READ, READ, count, timed
from .readers.base import ReadContext, Reader
from .readers.columns import NamedReader

_UNSIZED_ROWS_AT_ONCE = 1024  # of a subclass, whose rows only its read() can tell the size of


class _Default:
    """A property that a subclass may replace with an attribute of its own, as ``self.fields``."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, source: Any, owner: type | None = None) -> Any:
        return self if source is None else self._getter(source)


class Source(Pickled, Dataset[Any], ABC):
    """Data that is read many rows at a time. A source is a map-style torch Dataset too.

    For a new format, subclass it: pass ``fields`` to ``super().__init__``, and supply ``__len__``
    and a thread-safe ``read``.
    """

    def __init__(self, fields: FieldsArgument) -> None:
        self._source_fields = Fields.parse(fields).as_argument()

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
        values = list(map(as_batch, reader.read(rows, reader.all_fields), reader.labels))
        return reader.fields.arrange([value[0] for value in values] if single else values)

    def column(self, name: str | int) -> Any:
        """One whole field: a tensor, or a list for text and for rows of differing lengths."""
        reader = self._reader()
        rows = np.arange(reader.length)
        if name in reader.fields.keys or name not in reader.fields.names():
            (found,) = reader.read(rows, reader.fields.indices_of(name, "column()")[:1])
        else:
            found = SubclassReader(self).fetch_named(rows, [str(name)], ReadContext())[str(name)]
        if isinstance(found, RaggedRows) and len({row.shape for row in found.gather().flat}) > 1:
            return np.frompyfunc(lambda row: as_tensor(row.copy()), 1, 1)(found.gather()).tolist()
        return as_batch(found, f"field {name!r}")

    @property
    def segments(self) -> list[range]:
        """The row ranges of the source's files, groups or series."""
        return [range(start, stop) for start, stop in pairwise(self._segment_edges().tolist())]

    @_Default
    def fields(self) -> Any:
        """What was asked for: a name, or a list or dict of names."""
        return self._fields().as_argument()

    @_Default
    def segment_names(self) -> list[Any]:
        """For each of ``segments``, its file and group or its ``segment_by`` value, or None."""
        if isinstance(self, BuiltInSource) and type(self).segments is Source.segments:
            return self._own_reader().segment_names()
        return [None] * len(self.segments)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._fields()!r}, {len(self):,} rows)"

    def _fields(self) -> Fields:
        upgrade(self)  # a subclass's own __setstate__ may have left that undone
        if not hasattr(self, "_source_fields"):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__(fields)")
        return Fields.parse(self._source_fields)

    def _reader(self) -> Reader:
        return SubclassReader(self)

    def _segment_edges(self) -> np.ndarray:
        return np.array([0, len(self)])


class BuiltInSource(Source):
    """A source with a reader of its own, which is used unless a subclass changes what is read."""

    _not_pickled = ("_source_reader",)
    _source_reader: Reader | None = None

    @abstractmethod
    def _new_reader(self) -> Reader:
        """From the source's attributes alone, so that an unpickled source can make one."""

    def _own_reader(self) -> Reader:
        if self._source_reader is None or not self._source_reader.is_current():
            upgrade(self)
            self._source_reader = self._new_reader()
        return self._source_reader

    def __len__(self) -> int:
        return self._own_reader().length

    def read(self, rows: Any, names: Sequence[str]) -> dict[str, Any]:
        """Return named fields of any rows, as arrays; text and variable-length rows as lists."""
        reader = self._own_reader()
        rows = checked_rows(rows, reader.length, "read()")
        for name in set(names).difference(reader.fields.names()):
            listed = nearest_first(str(name), reader.fields.names())
            raise ValueError(f"read() names {name!r}, but this source reads {listed}")
        with ReadContext() as context:
            if isinstance(reader, NamedReader):
                named = reader.fetch_named(rows, names, context)
            else:
                wanted = [reader.fields.indices_of(name, "read()")[0] for name in names]
                named = dict(zip(names, reader.fetch(rows, wanted, context), strict=True))
            return {name: _as_read(found.gather()) for name, found in named.items()}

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
    _sizes_vary = False  # until text or variable-length rows have come
    _is_read_whole = False

    def __init__(self, source: Source) -> None:
        fields = source._fields()
        super().__init__(fields, _checked_edges(source), [None] * len(fields))
        self._source = source
        self.labels = [f"{label} of {type(source).__name__}" for label in self.labels]

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        distinct, restore = storage_order(rows)
        cuts = range(_UNSIZED_ROWS_AT_ONCE, len(distinct), _UNSIZED_ROWS_AT_ONCE)
        in_pieces = self._sizes_vary and not self._is_read_whole and bytes_left() < math.inf
        pieces = [
            self._read(some, names, context)
            for some in np.split(distinct, cuts if in_pieces else 1)
        ]
        if len(pieces) > 1 and any(_were_padded_apart([p[name] for p in pieces]) for name in names):
            self._is_read_whole, pieces = True, [self._read(distinct, names, context)]
        return {
            name: concatenate([piece[name] for piece in pieces], context.allocate).take(restore)
            for name in names
        }

    def _read(
        self, distinct: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        with timed(READ), allowance(math.inf):  # whatever it calls must not raise into its code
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
            named[name] = as_rows(copy)
            count(BYTES_READ, named[name].nbytes)
            if copy.dtype.hasobject:
                self._sizes_vary = True
                reserve(object_bytes(copy))
        return named

    def segment_names(self) -> list[Any]:
        return list(self._source.segment_names)

    def is_current(self) -> bool:
        return len(self._source) == self.length

    def describe(self, index: int) -> Iterator[tuple[str, None]]:
        yield f"from {type(self._source).__name__}.read, many rows a call, in ascending order", None

    def release(self) -> None:
        if isinstance(self._source, BuiltInSource):
            self._source._own_reader().release()


def _were_padded_apart(pieces: list[Rows]) -> bool:
    """As by a tokenizer, to the longest row of each call. A batch cannot mix such rows."""
    kinds = {piece.row_type for piece in pieces}
    return len(kinds) > 1 and not any(kind.ragged for kind in kinds)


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
