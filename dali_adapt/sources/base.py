"""The base class of all sources."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Generic, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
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
from .argument_types import Index, Integers
from .readers.base import ReadContext, Reader
from .readers.columns import NamedReader

_UNSIZED_ROWS_AT_ONCE = 1024  # of a subclass, whose rows only its read() can tell the size of

_Value = TypeVar("_Value")


class _Default(Generic[_Value]):
    """A property that a subclass may replace with an attribute of its own, as ``self.fields``."""

    def __init__(self, getter: Callable[[Any], _Value]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__
        self._shown = property(getter)  # so that help() lists it among the properties

    @overload
    def __get__(self, source: None, owner: type | None = None) -> property: ...

    @overload
    def __get__(self, source: Source, owner: type | None = None) -> _Value: ...

    def __get__(self, source: Source | None, owner: type | None = None) -> _Value | property:
        if source is not None:
            return self._getter(source)
        name = self._getter.__name__
        if name in vars(owner).get("__annotations__", ()):
            raise AttributeError(name)  # or a dataclass would take the property for a default
        return self._shown


class Source(Pickled, Dataset[Any], ABC):
    """The base class of all sources: data that is read many rows at a time.

    A row is one sample, and a field is one of its values, such as the image or the label. A
    segment is a run of related rows, such as one file or one episode. Every source is also a
    map-style torch Dataset. `Subset`, `ConcatDataset`, `StackDataset` and `random_split` work on
    it, and `DaliLoader` still reads whole batches through them.

    To read a format of your own, subclass `Source`. Pass `fields` to `super().__init__`, and
    define `__len__` and a thread-safe `read`. Override `segments` if the data has several.

    Args:
        fields: The names to read, which also give a batch its form. With `"x"` the batch is that
            field. With `["x", "y"]` it is a list, and with `{"pixels": "x", "labels": "y"}` a dict
            with those keys. A list within the list or dict, as in `[["a", "b"], "y"]`, makes one
            field of several names, stacked along a new last axis.

    Raises:
        TypeError: If `fields` has none of these forms.
        ValueError: If `fields` is empty.

    Examples:
        >>> from dali_adapt import DaliLoader, Source
        >>> class Squares(Source):
        ...     def __init__(self):
        ...         super().__init__(["number", "square"])
        ...
        ...     def __len__(self):
        ...         return 1000
        ...
        ...     def read(self, rows, names):
        ...         return {"number": rows, "square": rows**2}
        >>> with DaliLoader(Squares(), batch_size=4, device="cpu") as loader:
        ...     next(iter(loader))
        [tensor([0, 1, 2, 3]), tensor([0, 1, 4, 9])]
    """

    def __init__(self, fields: FieldsArgument) -> None:
        self._source_fields = Fields.parse(fields).as_argument()

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of rows, which is the number of samples."""

    @abstractmethod
    def read(self, rows: NDArray[np.int64], names: Sequence[str]) -> Mapping[str, Any]:
        """Read some fields of some rows. A subclass must define this method.

        The loader calls it from several threads at once. It checks and copies the result, so the
        method may return views of its own data.

        Args:
            rows: The row numbers, as an int64 array. They are distinct and in ascending order.
            names: The names to read, which are some or all of those in `fields`.

        Returns:
            A dict from each name to an array, tensor or list with one entry per row, in the order
            of `rows`. Strings, bytes and rows of differing lengths go in a list. If a name is
            absent or has the wrong number of entries, the loader raises `DataError`.

        Examples:
            >>> from dali_adapt import Source
            >>> class Words(Source):
            ...     words = ["tea", "jam", "rye"]
            ...
            ...     def __len__(self):
            ...         return len(self.words)
            ...
            ...     def read(self, rows, names):
            ...         return {"word": [self.words[row] for row in rows]}
            >>> Words("word")[[2, 0]]
            ['rye', 'tea']
        """

    def __getitem__(self, index: Index) -> Any:
        """Read one sample, or a batch of samples.

        Args:
            index: A row number for one sample. A list, range, array, tensor or slice of row numbers
                gives a batch, in that order. Negative numbers count from the end.

        Returns:
            One value, a list or a dict, as `fields` has it. Numbers come as tensors on the CPU. In
            a batch, strings and bytes come as lists.

        Raises:
            IndexError: If a row number is out of range. The exception is a `DataError` too.
            TypeError: If `index` holds anything but integers, such as a boolean mask.
            DataError: If a row cannot be read, or if the rows of a batch differ in shape.

        Examples:
            >>> from dali_adapt import ArraySource
            >>> source = ArraySource({"word": ["tea", "jam", "rye"], "price": [5, 7, 9]})
            >>> source[1]
            {'word': 'jam', 'price': tensor(7)}
            >>> source[[2, 0]]
            {'word': ['rye', 'tea'], 'price': tensor([9, 5])}
        """
        reader = self._reader()
        if isinstance(index, slice):
            index = range(reader.length)[index]
        single = not isinstance(index, (list, tuple, range)) and getattr(index, "ndim", 0) == 0
        rows = checked_rows([index] if single else index, reader.length, "The index")
        values = list(map(as_batch, reader.read(rows, reader.all_fields), reader.labels))
        return reader.fields.arrange([value[0] for value in values] if single else values)

    def column(self, name: str | int) -> Any:
        """Read one field of all rows into memory, such as the labels for class weights or folds.

        Args:
            name: The field's name, its key in a dict batch, or its position in the batch. One of
                the names within a stacked field works too.

        Returns:
            A tensor with one entry per row. Strings, bytes and rows of differing shapes come as a
            list instead.

        Raises:
            ValueError: If the source has no such field.
            DataError: If a row cannot be read.

        Examples:
            >>> from dali_adapt import ArraySource
            >>> source = ArraySource({"size": [0.5, 1.5, 2.5], "label": [0, 1, 1]})
            >>> source.column("label").bincount()
            tensor([1, 2])
        """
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
        """The range of row numbers of each segment, in order.

        A segment is an HDF5 file or group, a video file, or a run of rows with equal values in the
        `segment_by` column. Other data is one segment. A subclass may override this property with
        ranges that follow one another from row 0 to the last row.

        Examples:
            >>> import pyarrow as pa
            >>> from dali_adapt import TableSource
            >>> table = pa.table({"user": ["ada", "ada", "bo"], "price": [5, 7, 9]})
            >>> TableSource(table, "price", segment_by="user").segments
            [range(0, 2), range(2, 3)]
        """
        return [range(start, stop) for start, stop in pairwise(self._segment_edges().tolist())]

    @_Default
    def fields(self) -> Any:
        """The `fields` that the source was made with: a name, or a list or dict of names.

        Examples:
            >>> import pyarrow as pa
            >>> from dali_adapt import TableSource
            >>> table = pa.table({"size": [0.5, 1.5], "price": [5, 7]})
            >>> TableSource(table, {"x": "size", "y": "price"}).fields
            {'x': 'size', 'y': 'price'}
        """
        return self._fields().as_argument()

    @_Default
    def segment_names(self) -> list[Any]:
        """The name of each segment, in the order of `segments`.

        A name is a tuple of the file's path and the group for HDF5, the file's path for a video,
        and the `segment_by` value for a table or a database. A segment with no name has None. The
        field `"#segment"` is an index into this list.

        Examples:
            >>> import pyarrow as pa
            >>> from dali_adapt import TableSource
            >>> table = pa.table({"user": ["ada", "ada", "bo"], "price": [5, 7, 9]})
            >>> TableSource(table, "price", segment_by="user").segment_names
            ['ada', 'bo']
        """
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
        """Make a reader from the attributes alone, so that an unpickled source can too."""

    def _own_reader(self) -> Reader:
        if self._source_reader is None or not self._source_reader.is_current():
            upgrade(self)
            self._source_reader = self._new_reader()
        return self._source_reader

    def __len__(self) -> int:
        """Return the number of rows, which is the number of samples."""
        return self._own_reader().length

    def read(self, rows: Integers, names: Sequence[str]) -> dict[str, Any]:
        """Read some fields of some rows, as NumPy arrays.

        A subclass may override this method and call `super().read(rows, names)`, to change the
        values on their way to the loader.

        Args:
            rows: The row numbers, as a list, range, array or tensor. They may be in any order and
                may repeat. Negative numbers count from the end.
            names: The names to read, which are some or all of those in `fields`.

        Returns:
            A dict from each name to an array with one entry per row. Strings, bytes and
            variable-length rows come as lists, and bfloat16 values as a tensor.

        Raises:
            ValueError: If a name is not among those in `fields`.
            IndexError: If a row number is out of range. The exception is a `DataError` too.
            DataError: If a row cannot be read.

        Examples:
            >>> from dali_adapt import ArraySource
            >>> source = ArraySource({"word": ["tea", "jam", "rye"], "price": [5, 7, 9]})
            >>> source.read([2, 0], ["price"])
            {'price': array([9, 5])}
        """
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
        """Read the distinct rows in ascending order, and return them in the order asked for."""
        distinct, restore = storage_order(rows)
        cuts = range(0)
        if self._sizes_vary and not self._is_read_whole and bytes_left() < math.inf:
            cuts = range(_UNSIZED_ROWS_AT_ONCE, len(distinct), _UNSIZED_ROWS_AT_ONCE)
        pieces = [self._read(some, names, context) for some in np.split(distinct, cuts)]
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
        """Return the names that the subclass gives its segments."""
        return list(self._source.segment_names)

    def is_current(self) -> bool:
        """Tell whether the source still has the length that it had."""
        return len(self._source) == self.length

    def describe(self, index: int) -> Iterator[tuple[str, None]]:
        """Say how a field is read, for `explain()`."""
        yield f"from {type(self._source).__name__}.read, many rows a call, in ascending order", None

    def release(self) -> None:
        """Close the files and connections of a built-in source that has been subclassed."""
        if isinstance(self._source, BuiltInSource):
            self._source._own_reader().release()


def _were_padded_apart(pieces: list[Rows]) -> bool:
    """Tell whether each call padded to its own longest row. A batch cannot mix such rows."""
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
