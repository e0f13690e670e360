"""Whole segments as samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from torch.utils.data import Dataset

from ..errors import DataError, whole_number
from ..order.shuffle import EpochSeed
from ..rows.dense import DenseRows
from ..rows.dtypes import OBJECT, RowType, objects
from ..rows.ragged import RaggedRows
from ..rows.ranges import bounds_of, consecutive, edges_of, range_of
from ..rows.slab import Rows
from ..runtime.allowance import reserve
from .base import BuiltInSource
from .column import Column
from .frames import FRAMES_AT_ONCE
from .readers.base import ChooseBlocks, ReadContext, Reader
from .readers.columns import ColumnReader
from .readers.numbers import NumberColumn
from .readers.views import ReaderView, columns_of
from .wrappers import require_reader

_ROW_NUMBER_BYTES = 24  # while a row is read: its number, and two more to put it in order


class Segments(BuiltInSource):
    """A source whose samples are whole segments, such as an event's pulses or a user's history.

    A segment is a file, a group, or a run of rows with equal values in the `segment_by` column. A
    gap in a `Subset` ends a segment too. Sample `i` is segment `i` of the source.

    Each field gains a first axis that counts the segment's rows, so a batch usually needs
    `transforms.Pad`. A field of strings gives a list of strings per sample. A constant, which has
    one value per segment, stays a single value.

    Args:
        source: A source or a `TensorDataset`, or a `Subset`, `ConcatDataset` or `StackDataset` of
            those.
        last: The largest number of rows in a sample. Of a longer segment, only the last rows are
            read. None gives all rows.

    Raises:
        TypeError: If `source` is another kind of Dataset, or `last` is not an integer.
        ValueError: If `last` is less than 1.
        DataError: When a sample is read, if the rows within its segment differ in shape.

    Examples:
        >>> import pyarrow as pa
        >>> from dali_adapt import DaliLoader, Segments, TableSource
        >>> from dali_adapt import transforms as T
        >>> table = pa.table({"user": [1, 1, 1, 2], "price": [3, 5, 7, 9]})
        >>> histories = Segments(TableSource(table, "price", segment_by="user"), last=2)
        >>> histories[0]
        tensor([5, 7])
        >>> with DaliLoader(histories, batch_size=2, transform=T.Pad()) as loader:
        ...     next(iter(loader)).tolist()
        [[5, 7], [9, 0]]
    """

    def __init__(self, source: Dataset[object], *, last: int | None = None) -> None:
        inner = require_reader(source, "Segments", checked_often=True)
        super().__init__(inner.fields.as_argument())
        self._source = source
        self._last = None if last is None else whole_number("last", last, least=1)
        self._source_reader = _SegmentReader(inner, self._last)

    def _new_reader(self) -> Reader:
        inner = require_reader(self._source, "Segments", checked_often=True)
        return _SegmentReader(inner, self._last)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} segments of {self._source!r})"


class _SegmentReader(ReaderView):
    def __init__(self, inner: Reader, last: int | None) -> None:
        edges = inner.segment_edges() if inner.length else np.zeros(1, np.int64)
        self._counts = np.minimum(np.diff(edges), last or inner.length)
        self._starts = edges[1:] - self._counts
        super().__init__([inner], np.array([0, len(self._counts)]))
        self.key_limit = max(self.length, inner.key_limit)
        self.rows_in_a_sample *= max(1, int(self._counts.sum()) // max(1, self.length))
        self._constants, self.constant_fields = self.constant_fields, frozenset()
        # A cache then holds the rows under the clips or patches, so that draws stay fresh. It
        # would have no row for the constants of an empty segment.
        self.has_clips = inner.has_clips and bool(self._counts.all() or not self._constants)
        self._are_dense = self.has_clips and len(np.unique(self._counts)) == 1
        self.assembles |= self.has_clips and not self._are_dense
        for index in set(self.all_fields) - self._constants:
            kind = self.types[index]
            if kind and self._are_dense:
                self.types[index] = kind._replace(shape=(int(self._counts[0]), *kind.shape))
            elif kind:
                self.types[index] = RowType(OBJECT, (), ragged=not kind.is_text)

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        constants, others = self._apart(wanted)
        found: dict[int, Rows] = {}
        if constants:
            reader, at = self._holder_of_constants(rows)
            found.update(zip(constants, reader.fetch(at, constants, context), strict=True))
        if others:
            counts, (inner,) = self._counts[rows], self.parts
            row_bytes = sum(kind.nbytes for index in others if (kind := inner.types[index]))
            reserve(int(counts.sum()) * (row_bytes + _ROW_NUMBER_BYTES))
            read = inner.fetch(consecutive(self._starts[rows], counts), others, context)
            for index, own in zip(others, read, strict=True):
                found[index] = self._joined(own, rows, index, context)
        return [found[index] for index in wanted]

    def _joined(self, read: Rows, samples: np.ndarray, index: int, context: ReadContext) -> Rows:
        counts = self._counts[samples]
        if self._are_dense:
            return read.grouped((len(samples), int(self._counts[0])), context.allocate)
        if isinstance(read, RaggedRows):
            return self._joined_ragged(read.compacted(), samples, index)
        values = read.gather(context.allocate)
        if values.dtype.hasobject:
            texts = values.tolist()
            return DenseRows(objects([texts[a:b] for a, b in bounds_of(counts.tolist())]))
        shapes = np.empty((len(samples), values.ndim), np.int64)
        shapes[:, 0], shapes[:, 1:] = counts, values.shape[1:]
        starts = edges_of(counts)[:-1] * math.prod(values.shape[1:])
        return RaggedRows(values.reshape(-1), starts, shapes)

    def _joined_ragged(self, read: RaggedRows, samples: np.ndarray, index: int) -> RaggedRows:
        """Rows may differ between segments, but those of one have to make an array."""
        counts, frames = self._counts[samples], read.starts.shape[1:]
        shapes = read.shapes.reshape(-1, read.shapes.shape[-1])
        edges = edges_of(counts * math.prod(frames))
        own = np.zeros((len(samples), shapes.shape[1]), np.int64)
        own[counts > 0] = shapes[edges[:-1][counts > 0]]
        if (differs := (shapes != own.repeat(np.diff(edges), axis=0)).any(axis=1)).any():
            place = int(range_of(edges, differs.argmax()))
            raise DataError(
                f"Segment {samples[place]} of {self.labels[index]} has rows of the shapes "
                f"{tuple(own[place].tolist())} and {tuple(shapes[differs.argmax()].tolist())}, "
                "which do not make one array. Leave the field out, or use Clips, whose rows "
                "T.Pad() pads one by one."
            )
        between = np.tile(np.array(frames, np.int64), (len(samples), 1))
        return RaggedRows.end_to_end(read.values, np.column_stack([counts, between, own]))

    def stored_rows(
        self, rows: np.ndarray, wanted: Sequence[int], seed: EpochSeed | None
    ) -> Iterator[tuple[Column, np.ndarray]]:
        for reader, at, fields in self._reads(rows, wanted):
            yield from reader.stored_rows(at, fields, seed)

    def clip_columns(self, rows: np.ndarray, wanted: Sequence[int]) -> Iterator[Column]:
        for reader, at, fields in self._reads(rows, wanted):
            yield from columns_of(reader, at, fields)

    def _reads(
        self, rows: np.ndarray, wanted: Sequence[int]
    ) -> Iterator[tuple[Reader, np.ndarray, list[int]]]:
        """What ``fetch`` would ask of whom, a bounded number of rows at a time."""
        constants, others = self._apart(wanted)
        if constants:
            yield *self._holder_of_constants(rows), constants
        if not others:
            return
        edges = edges_of(self._counts[rows])
        shifts = self._starts[rows] - edges[:-1]
        for first in range(0, edges[-1], FRAMES_AT_ONCE):
            places = np.arange(first, min(first + FRAMES_AT_ONCE, edges[-1]))
            yield self.parts[0], places + shifts[range_of(edges, places)], others

    def block_keys(self, rows: np.ndarray, choose: ChooseBlocks, least: int = 1) -> np.ndarray:
        (inner,) = self.parts
        firsts = np.minimum(self._starts[rows], inner.length - 1)
        return inner.block_keys(firsts, choose, least * max(1, inner.length // self.length))

    def stored_at(self, index: int, row: int) -> str:
        if not self._counts[row]:
            return ""
        first = self.parts[0].stored_at(index, int(self._starts[row]))
        return first and f"the segment from {first}"

    def segment_edges(self) -> np.ndarray:
        return self.edges

    def identity(self) -> Iterator[bytes]:
        yield b"segments" + np.concatenate([self._starts, self._counts]).astype("<i8").tobytes()
        yield from super().identity()

    def _apart(self, wanted: Sequence[int]) -> tuple[list[int], list[int]]:
        """The constants, and the other fields."""
        constants = [index for index in wanted if index in self._constants]
        return constants, [index for index in wanted if index not in self._constants]

    def _holder_of_constants(self, samples: np.ndarray) -> tuple[Reader, np.ndarray]:
        if self._by_segment is None:
            return self.parts[0], self._starts[samples]
        return self._by_segment, samples

    @cached_property
    def _by_segment(self) -> Reader | None:
        """For an event with no pulses, which has a label but no row to read it from."""
        return None if self._counts.all() else _constants_of(self.parts[0])


class _FirstOfEach(ReaderView):
    def __init__(self, inner: Reader) -> None:
        self._firsts = inner.segment_edges()[:-1]
        super().__init__([inner], np.array([0, len(self._firsts)]))

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._firsts[rows])


def _constants_of(reader: Reader) -> Reader:
    """A reader with a row for each segment, of which only the constants may be read."""
    lengths = np.diff(reader.segment_edges())
    if lengths.all():
        return _FirstOfEach(reader)
    if isinstance(reader, ColumnReader):
        located = {
            n: at for n, at in reader.located.items() if not isinstance(at.column, NumberColumn)
        }
        names = reader.fields.names(sorted(reader.constant_fields))
        if all(located[name].per_segment for name in names if name in located):
            return ColumnReader(reader.fields, located, np.arange(len(lengths) + 1))
    if isinstance(reader, ReaderView) and type(reader).segment_edges is ReaderView.segment_edges:
        return ReaderView(list(map(_constants_of, reader.parts)))
    raise DataError(
        f"Segment {lengths.argmin()} of {reader.labels[0]} has no rows, so its constants cannot be "
        "read. To leave such segments out, use Segments(Subset(source, range(len(source))))."
    )
