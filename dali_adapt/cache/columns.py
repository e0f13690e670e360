"""One field's rows in a cache. They are added piece by piece, and numbered as they came."""

from __future__ import annotations

import io
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ..errors import DataError
from ..rows.dense import DenseRows, SelectedRows
from ..rows.dtypes import RowType, as_array, as_tensor, numpy_type, objects
from ..rows.ragged import RaggedRows, joined_shapes, sizes_of
from ..rows.slab import Rows, as_ragged, as_rows
from ..runtime.buffers import Allocate, AppendBuffer
from ..runtime.streams import on_side_stream
from ..sources.readers.base import ReadContext
from ..storage.readahead import storage_is_cold, will_need
from .media import FileBuffer, Host, Medium

# From a device, or None for the host, to row numbers there. For clips they have several axes.
Numbers = Callable[[torch.device | None], Any]


class Filled(NamedTuple):
    columns: list[CachedColumn]
    places: np.ndarray | None  # where each row is in the columns, unless its own number says
    nbytes: int
    files: Sequence[Any] = ()  # those that have a name, so that others could write to them

    def watch(self, context: ReadContext) -> None:
        for file in self.files:
            file.before_reading()
            context.watch(file, "the cache")

    def samples(self, rows: np.ndarray) -> list[Any]:
        """Where its one column holds whole samples."""
        with ReadContext() as context:
            self.watch(context)
            return list(cast(CachedPickles, self.columns[0]).loaded(rows))


class CachedColumn(ABC):
    exact = False  # whether every row takes as much as any other
    descriptor: int | None = None  # of the file that holds its values

    def __init__(self, medium: Medium, label: str) -> None:
        self.medium = medium
        self.length = 0
        self._label = label
        self._buffer: AppendBuffer | None = None

    @abstractmethod
    def as_stored(self, piece: Rows) -> Any:
        """The rows in the form that ``add`` takes."""

    @abstractmethod
    def add(self, piece: Any, expected_bytes: int) -> None:
        """``expected_bytes`` is a guess at the size of all pieces."""

    @abstractmethod
    def close(self) -> None:
        """There are no more pieces."""

    @abstractmethod
    def pick(self, numbers: Numbers, allocate: Allocate) -> Rows: ...

    @property
    def file(self) -> Any:
        """The name of the file that its values went to, or None."""
        return self._buffer.name if isinstance(self._buffer, FileBuffer) else None

    def _append(self, values: np.ndarray, expected_bytes: int) -> None:
        self._buffer = self._buffer or self.medium.buffer(expected_bytes)
        self.descriptor = self._buffer.descriptor
        self._buffer.append(values)

    def _contents(self, dtype: np.dtype[Any]) -> Any:
        return (self._buffer or self.medium.buffer(0)).contents(dtype)

    def _will_need(self, starts: np.ndarray, counts: Callable[[], Any], item_bytes: int) -> None:
        if self.descriptor is not None and starts.size and storage_is_cold():
            edges = np.stack([starts, starts + counts()]).reshape(2, -1).astype(np.int64)
            will_need(self.descriptor, *np.sort(edges * item_bytes))


class CachedDense(CachedColumn):
    exact = True
    row_type: RowType

    def as_stored(self, piece: Rows) -> DenseRows:
        return DenseRows(piece.gather())

    def add(self, piece: DenseRows, expected_bytes: int) -> None:
        self._append(piece.base, expected_bytes)
        self.row_type, self.length = piece.row_type, self.length + piece.length

    def close(self) -> None:
        dtype, shape, _ = self.row_type
        self._values = self._contents(dtype).reshape(self.length, *shape)

    def arrays(self) -> list[np.ndarray]:
        """All that a closed column holds, its values first. ``restore`` takes them back."""
        return [self._values]

    def restore(self, *arrays: np.ndarray) -> None:
        (self._values,) = arrays
        self.row_type, self.length = DenseRows(self._values).row_type, len(self._values)

    def pick(self, numbers: Numbers, allocate: Allocate) -> Rows:
        at = numbers(self.medium.device)
        if self.medium.device is not None:
            return SelectedRows(self._values, at, borrowed=True)
        self._will_need(at, lambda: 1, self.row_type.nbytes)
        return _taken(DenseRows(self._values, borrowed=True), at, allocate)


class CachedRagged(CachedColumn):
    """Rows that will be ``padded`` must agree after their first axis."""

    def __init__(self, medium: Medium, label: str, padded: bool = False) -> None:
        super().__init__(medium, label)
        self.kind: RowType | None = None  # of one position along a row
        self._padded = padded
        self._shapes: list[np.ndarray] = []

    def as_stored(self, piece: Rows) -> RaggedRows:
        return as_ragged(piece).compacted()

    def add(self, piece: RaggedRows, expected_bytes: int) -> None:
        kind = RowType(piece.dtype, piece.trailing_shape() if self._padded else ())
        if len(piece.values):  # an empty row does not tell the type and shape of the others
            if self._buffer and self.kind and kind != self.kind:
                first, other = (f"{one.dtype} {one.shape}" for one in (self.kind, kind))
                raise DataError(
                    f"The rows of {self._label} cannot be cached: some are {first} and others "
                    f"{other}. Give them one type, and one shape after their first axis; or leave "
                    "cache out."
                )
            self._append(piece.values, expected_bytes * 5 // 4)
        if len(piece.values) or not self.kind:
            self.kind = kind
        self._shapes.append(piece.shapes)
        self.length += piece.length

    def close(self) -> None:
        assert self.kind is not None
        values, dtype, device = self._contents(self.kind.dtype), self.kind.dtype, self.medium.device
        rows, self._shapes = RaggedRows.end_to_end(values, joined_shapes(self._shapes)), []
        if device is not None:
            positions = rows.starts // max(1, math.prod(self.kind.shape))
            extents = np.stack([positions, rows.shapes[..., 0]], axis=-1)
            with on_side_stream(device):
                rows = rows._replace(extents=torch.tensor(extents).to(device))
        elif self._padded and isinstance(self.medium, Host) and dtype.kind in "iu" and values.size:
            # Most of the work of padding is moving bytes, and most text needs one a character.
            narrow = np.result_type(*map(np.min_scalar_type, (values.min(), values.max())))
            if narrow.itemsize < dtype.itemsize:
                rows = rows._replace(values=values.astype(narrow), stands_for=dtype)
                self._buffer = None
        self._rows = rows

    def arrays(self) -> list[np.ndarray]:
        return list(self._rows[:3])

    def restore(self, *arrays: np.ndarray) -> None:
        values, starts, shapes = arrays
        self._rows, self.length = RaggedRows(values, starts, shapes), len(starts)

    def pick(self, numbers: Numbers, allocate: Allocate) -> Rows:
        rows = self._rows._replace(extents=None).take(numbers(None))
        if self.medium.device is not None:
            return rows._replace(extents=self._rows.extents[numbers(self.medium.device)])
        self._will_need(rows.starts, lambda: sizes_of(rows.shapes), rows.values.itemsize)
        return rows


class CachedObjects(CachedColumn):
    """Text, and arrays that differ in type, as they are. They stay on the host."""

    def __init__(self, medium: Medium, label: str) -> None:
        super().__init__(medium, label)
        self._pieces: list[np.ndarray] = []

    def as_stored(self, piece: Rows) -> DenseRows:
        return DenseRows(as_objects(piece))

    def add(self, piece: DenseRows, expected_bytes: int) -> None:
        self._pieces.append(piece.base)

    def close(self) -> None:
        self._rows, self._pieces = as_rows(np.concatenate(self._pieces), borrowed=True), []

    def pick(self, numbers: Numbers, allocate: Allocate) -> Rows:
        return _taken(self._rows, numbers(None), allocate)


class CachedPickles(CachedRagged):
    """Any objects. Each reader gets a copy of its own."""

    def as_stored(self, piece: Rows) -> RaggedRows:
        return pickled(as_objects(piece))

    def pick(self, numbers: Numbers, allocate: Allocate) -> Rows:
        return as_rows(self.loaded(numbers(None)))

    def loaded(self, numbers: np.ndarray) -> np.ndarray:
        stored = as_ragged(super().pick(lambda _: numbers, np.empty))
        data, starts = stored.values.data, stored.starts.ravel().tolist()
        spans = zip(starts, stored.shapes.ravel().tolist(), strict=True)
        loaded = objects([pickle.loads(data[start : start + size]) for start, size in spans])
        return loaded.reshape(stored.starts.shape)


def as_objects(rows: Rows) -> np.ndarray:
    values: np.ndarray = rows.gather()
    return values if values.dtype.hasobject else objects(list(map(np.asarray, values)))


def pickled(items: np.ndarray) -> RaggedRows:
    buffer, ends = io.BytesIO(), [0]
    for item in items.flat:
        _RowPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(item)
        ends.append(buffer.tell())
    lengths = np.diff(ends).reshape(*items.shape, 1)
    return RaggedRows.end_to_end(np.frombuffer(buffer.getvalue(), np.uint8), lengths)


class _RowPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would store all of the tensor that a sample is a view of."""
        plain = type(value) is torch.Tensor and value.layout == torch.strided
        if plain and value.device.type == "cpu" and numpy_type(value.dtype) is not None:
            return as_tensor, (as_array(value).copy(),)
        return NotImplemented


def _taken(rows: Rows, numbers: np.ndarray, allocate: Allocate) -> Rows:
    taken = rows.take(numbers.ravel())
    return taken if numbers.ndim == 1 else taken.grouped(numbers.shape, allocate)
