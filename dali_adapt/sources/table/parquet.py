"""One Parquet file: what its footer says, and decoding the wanted columns of a row group."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import mmap
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from pyarrow.types import is_fixed_size_binary

from .byte_file import ByteFile
from .files import Part
from .filtering import RowFilter
from .members import Member, leaf_count, leaves_of, member_of
from .stored import StoredFile

_MAGIC, _TRAILER_BYTES = b"PAR1", 8
_MOST_PARSED_FOOTER_BYTES, _FEWEST_PARSED_FOOTERS = 8 << 20, 4  # parsed, they take 6 times that
# Of a larger row group, only so much is held at a time. A request is worth more than a read().
_MOST_LOCAL_BYTES, _MOST_REMOTE_BYTES, _FEWEST_BUFFER_BYTES = 8 << 20, 128 << 20, 64 << 10
# Decoding a whole row group at once can take four times its size.
_COLUMN_BYTES_AT_ONCE, _BYTES_AT_ONCE = 1 << 20, 64 << 20
_SAMPLED_BYTES = 128
_FEWEST_GROUPS_TO_KEEP_READERS = 8  # a reader then takes less memory than its footer
_BYTES_OF_A_PAGE = 1 << 20
# As nanoseconds, Spark's INT96 times would wrap around in 2262.
_OPTIONS = {
    "pre_buffer": False,
    "coerce_int96_timestamp_unit": "us",
    "page_checksum_verification": True,
}


class Extent(NamedTuple):
    """What the footer says of one member in one row group."""

    plain_bytes: int  # before compression, but with a dictionary's values counted once
    values: int  # an empty or missing list counts as one


class _Selection(NamedTuple):
    """How some members are read."""

    leaves: list[int]
    # For each, its column among those that are read, its path, and itself if it needs more work.
    routes: list[tuple[int, list[str], Member | None]]
    names: str  # for messages


class _Footer(NamedTuple):
    metadata: Any
    idle_readers: dict[Any, list[tuple[ByteFile, Any]]]  # by ByteSource


class Footers:
    """The parsed footers of a table's files, of which only the latest are kept."""

    def __init__(self) -> None:
        self._parsed: dict[bytes, _Footer] = {}
        self._bytes = 0
        self.selections: dict[Any, dict[tuple[Member, ...], _Selection]] = {}  # by schema

    def parsed(self, packed: bytes) -> _Footer:
        """It takes no lock, which a fork could leave held. At worst one is parsed twice."""
        if (footer := self._parsed.get(packed)) is None:
            metadata = pyarrow.parquet.read_metadata(pa.BufferReader(zlib.decompress(packed)))
            if (
                self._bytes > _MOST_PARSED_FOOTER_BYTES
                and len(self._parsed) >= _FEWEST_PARSED_FOOTERS
            ):
                self._parsed, self._bytes = {}, 0
            footer = self._parsed[packed] = _Footer(metadata, {})
            self._bytes += metadata.serialized_size
        return footer


class ParquetFile(StoredFile):
    """pyarrow gets no path, which it might take for a URL, and no mapping, which might shrink."""

    def __init__(self, part: Part, footers: Footers) -> None:
        super().__init__(part)
        self._footers = footers
        with self.reading("the footer of "):
            footer = self._fetched_footer()
            self.digest = hashlib.blake2b(footer, digest_size=16).digest()
            self._packed = zlib.compress(footer, 1)
            metadata = footers.parsed(self._packed).metadata
            opened = pyarrow.parquet.ParquetFile(
                pa.BufferReader(b""), metadata=metadata, **_OPTIONS
            )
            self.schema = opened.schema_arrow
            # Older pyarrow cannot hash a schema that has metadata.
            self._selections = footers.selections.setdefault(self.schema.remove_metadata(), {})
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            self.lengths: list[int] = [group.num_rows for group in groups]
            self.group_count = len(groups)
            counts = (leaf_count(field.type) for field in self.schema)
            self._first_leaves = list(itertools.accumulate(counts, initial=0))
            widths = {self._first_leaves[-1], *(group.num_columns for group in groups)}
            if min(self.lengths, default=0) < 0 or widths != {metadata.num_columns}:
                raise OSError("its row groups do not fit its schema")
        self._unproven = frozenset(range(metadata.num_columns))
        # The damage may be in a column that nobody wants.
        with contextlib.suppress(OSError, pa.ArrowException):
            self._prove(sorted(self._unproven))
            self._unproven = frozenset()

    def _fetched_footer(self) -> bytes:
        """As a Parquet file of its own."""
        file, end = ByteFile(self.part.file, self.label), self.part.file.stamp.size - _TRAILER_BYTES
        file.seek(max(0, end))
        trailer = file.read()
        size = int.from_bytes(trailer[:4], "little")
        if trailer[4:] != _MAGIC or not 0 < size <= end - len(_MAGIC):
            raise OSError("it does not end as a Parquet file does")
        file.seek(end - size)
        return _MAGIC + file.read(size) + trailer

    @property
    def _metadata(self) -> Any:
        return self._footers.parsed(self._packed).metadata

    def length(self, group: int) -> int:
        return self.lengths[group]

    def _leaves(self, member: Member) -> list[int]:
        own = leaves_of(self.schema.field(member.column).type, member.path, member.named)
        return [self._first_leaves[member.column] + leaf for leaf in own]

    def _chunks(self, group: int, leaves: list[int]) -> list[Any]:
        """What the footer says of these leaves in a row group."""
        if self._unproven and (doubtful := self._unproven.intersection(leaves)):
            self._prove(sorted(doubtful))
            self._unproven = self._unproven - doubtful
        return list(map(self._metadata.row_group(group).column, leaves))

    def _prove(self, leaves: list[int]) -> None:
        """Raise if their entries in the footer are damaged or encrypted.

        Asking pyarrow for such an entry aborts the process. Its reader raises instead, and looks at
        every entry before it reads a page. So it is given a file of zeros, whose first page fails.
        """
        zeros = pa.BufferReader(pa.py_buffer(_zeros(self.part.file.stamp.size)))
        file = pyarrow.parquet.ParquetFile(zeros, metadata=self._metadata, pre_buffer=True)
        groups = list(range(self.group_count))
        try:
            next(file.reader.iter_batches(1, groups, leaves, use_threads=False), None)
        except OSError as error:
            if "page header" not in str(error):
                raise

    def extents(self, member: Member) -> list[Extent]:
        """One for each row group."""
        leaves, found = self._leaves(member), []
        with self.reading("the footer of "):
            for group, length in enumerate(self.lengths):
                chunks = self._chunks(group, leaves) if length else []
                plain_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
                found.append(Extent(plain_bytes, sum(chunk.num_values for chunk in chunks)))
        return found

    def null_count(self, group: int, member: Member) -> int:
        """Or 0 where the writer did not count."""
        statistics = self._statistics(group, member)
        return (statistics.null_count or 0) if statistics is not None else 0

    def largest_integer(self, group: int, member: Member) -> int:
        """In magnitude, or 0 where the footer does not say."""
        statistics = self._statistics(group, member)
        if statistics is None or not statistics.has_min_max or statistics.physical_type != "INT64":
            return 0
        return int(max(abs(statistics.min_raw), abs(statistics.max_raw)))

    def _statistics(self, group: int, member: Member) -> Any:
        return self._typed_chunks(group, self._leaves(member)[:1])[0].statistics

    def _typed_chunks(self, group: int, leaves: list[int]) -> list[Any]:
        """pyarrow aborts the process on statistics of another type than the schema's."""
        with self.reading("the footer of "):
            chunks, schema = self._chunks(group, leaves), self._metadata.schema
            for chunk, leaf in zip(chunks, leaves, strict=True):
                if chunk.physical_type != schema.column(leaf).physical_type:
                    raise OSError("its row groups do not fit its schema")
        return chunks

    def sampled_bytes(self, group: int, members: Sequence[Member]) -> list[memoryview]:
        """The last bytes of each member. With the footer, they tell it from other data."""
        leaves = sorted({leaf for member in members for leaf in self._leaves(member)})
        with self.reading("the footer of "):
            ranges = _ranges(self._chunks(group, leaves))
        ends = [(max(start, stop - _SAMPLED_BYTES, 0), max(stop, 0)) for start, stop in ranges]
        return ByteFile(self.part.file, self.label).ranges(sorted(ends))

    def possible_groups(
        self,
        row_filter: RowFilter,
        members: Iterable[Member],
        schema: Any,
        constants: Mapping[str, Any],
    ) -> list[int]:
        """Those that the statistics do not rule out. ``schema`` has the filter's columns, which
        are the file's ``members`` and ``constants``, scalars that are the same in all rows."""
        from pyarrow import dataset  # slow to import

        stored = [field.type for field in schema if field.name not in constants]
        if any(map(_has_floats, stored)) and not row_filter.drops_nan:
            return list(range(len(self.lengths)))
        leaves = [leaf for member in members for leaf in self._leaves(member)]
        for group in range(self.group_count):
            self._typed_chunks(group, leaves)
        facts = (
            pc.field(name) == value if value.is_valid else pc.field(name).is_null()
            for name, value in constants.items()
        )
        footer = pa.BufferReader(zlib.decompress(self._packed))
        with contextlib.suppress(pa.ArrowException):  # the rows themselves will tell
            fragment = dataset.ParquetFileFormat().make_fragment(
                footer, partition_expression=reduce(lambda a, b: a & b, facts, pc.scalar(True))
            )
            return [one.id for one in fragment.subset(row_filter.expression, schema).row_groups]
        return list(range(len(self.lengths)))

    def empty(self, member: Member) -> Any:
        return self._annotated(super().empty(member), member)

    def batches(
        self, group: int, members: Sequence[Member], stop: int | None = None
    ) -> Iterator[list[Any]]:
        leaves, routes, names = self._selection(tuple(members))
        with self.reading(f"{names} in row group {group} of "):
            left = length = self.lengths[group]
            for batch in self._decoded(group, leaves, stop) if length else ():
                left -= len(batch)
                if left < 0:
                    break
                arrays = batch.columns
                yield [
                    arrays[at] if one is None else self._annotated(member_of(arrays[at], path), one)
                    for at, path, one in routes
                ]
                if left and stop is not None and length - left >= stop:
                    return
            if left:
                raise OSError(f"it does not have the {length:,} rows that it should")

    def _selection(self, members: tuple[Member, ...]) -> _Selection:
        if (found := self._selections.get(members)) is None:
            leaves = sorted({leaf for member in members for leaf in self._leaves(member)})
            columns = sorted({member.column for member in members})
            places = {column: at for at, column in enumerate(columns)}
            routes = []
            for member in members:
                is_plain = not (member.path or is_fixed_size_binary(member.type_in(self.schema)))
                names = member.names_in(self.schema)
                routes.append((places[member.column], names, None if is_plain else member))
            listed = ", ".join(repr(self.schema.field(column).name) for column in columns[:3])
            more = f" and {len(columns) - 3:,} more" if len(columns) > 3 else ""
            found = self._selections[members] = _Selection(leaves, routes, listed + more)
        return found

    def _decoded(self, group: int, leaves: list[int], stop: int | None) -> Iterator[Any]:
        footer, length = self._footers.parsed(self._packed), self.lengths[group]
        chunks = self._chunks(group, leaves)
        ranges = _ranges(chunks)
        if not all(0 <= start <= end <= self.part.file.stamp.size for start, end in ranges):
            raise OSError("its footer points beyond its end")
        sizes = [max(chunk.total_uncompressed_size, 8 * chunk.num_values, 1) for chunk in chunks]
        share = min(1, _COLUMN_BYTES_AT_ONCE / max(sizes), _BYTES_AT_ONCE / sum(sizes))
        rows = max(1, min(int(length * share), stop or length))
        stored = sum(end - start for start, end in ranges)
        most = _MOST_REMOTE_BYTES if self.part.is_remote else _MOST_LOCAL_BYTES
        if stop is not None and 2 * stop < length:
            most = min(most, max(_BYTES_OF_A_PAGE, stored * stop // length))
        if stored > most:
            buffer_size = max(_FEWEST_BUFFER_BYTES, most // len(leaves))
            reader = _reader(ByteFile(self.part.file, self.label), footer.metadata, buffer_size)
            yield from reader.iter_batches(rows, [group], leaves, use_threads=False)
            return
        try:  # opening a reader takes as long as decoding a small column
            file, reader = self._idle(footer).pop()
        except IndexError:
            reader = _reader(file := ByteFile(self.part.file, self.label), footer.metadata, 0)
        file.fetch(_joined(ranges))
        # By number, since names may come twice or hold dots.
        yield from reader.iter_batches(rows, [group], leaves, use_threads=False)
        file.fetch([])
        if self.group_count >= _FEWEST_GROUPS_TO_KEEP_READERS:
            self._idle(footer).append((file, reader))

    def _idle(self, footer: _Footer) -> list[tuple[ByteFile, Any]]:
        """Two files may have the same footer, and other data."""
        return footer.idle_readers.setdefault(self.part.file, [])

    def _annotated(self, column: Any, member: Member) -> Any:
        """pyarrow gives the bare bytes of intervals, and in some versions those of UUIDs."""
        if not is_fixed_size_binary(column.type):
            return column
        leaf = self._metadata.schema.column(self._leaves(member)[0])
        if leaf.logical_type.type == "UUID":
            return pa.uuid().wrap_array(column)
        return _durations(column) if leaf.converted_type == "INTERVAL" else column


def _zeros(size: int) -> mmap.mmap:
    """They take no memory, since they cannot be written to."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size, access=mmap.ACCESS_READ)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)


def _reader(file: ByteFile, metadata: Any, buffer_size: int) -> Any:
    options = {"metadata": metadata, "buffer_size": buffer_size, **_OPTIONS}
    return pyarrow.parquet.ParquetFile(pa.PythonFile(file, "r"), **options).reader


def _ranges(chunks: Sequence[Any]) -> list[tuple[int, int]]:
    """Some writers give 0 for the offset of a page that is not there."""
    starts = (
        min(c.data_page_offset, c.dictionary_page_offset or c.data_page_offset) for c in chunks
    )
    return sorted((at, at + c.total_compressed_size) for at, c in zip(starts, chunks, strict=True))


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Columns mostly lie end to end."""
    joined = ranges[:1]
    for start, stop in ranges[1:]:
        if start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _has_floats(kind: Any) -> bool:
    members = (kind.field(place).type for place in range(kind.num_fields))
    return pa.types.is_floating(kind) or any(map(_has_floats, members))


def _durations(column: Any) -> Any:
    stored = b"".join(column.fill_null(bytes(12)).to_pylist())
    months, days, milliseconds = np.frombuffer(stored, "<u4").reshape(-1, 3).astype(np.int64).T
    if months.any():  # they have no one length
        return pa.nulls(len(column), pa.month_day_nano_interval())
    missing = column.is_null().to_numpy(zero_copy_only=False)
    return pa.array(days * 86_400_000 + milliseconds, pa.duration("ms"), mask=missing)
