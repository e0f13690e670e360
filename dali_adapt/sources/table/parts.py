"""Reading the wanted columns of Parquet and Arrow files, without holding them twice."""

from __future__ import annotations

import contextlib
import importlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from ...errors import DataError
from ...rows.ranges import edges_of
from ..tabular import plain_name
from .arrow import ArrowTable
from .files import PARQUET, Part
from .joining import Piece

_BUFFER_BYTES = 1 << 18  # for each column
_VALUES_AT_ONCE = 1 << 17
_LISTS_AT_ONCE = 1 << 10  # decoding them takes several times their size


class PartsTable(ArrowTable):
    """Its columns are those of all its files, matched by name, and then those that folders name."""

    def __init__(self, label: str, parts: Sequence[Part], asked: Sequence[tuple[str, str]]) -> None:
        """``asked`` has a column and the argument that names it, for each time it will be read."""
        self._parts = parts
        self.format = parts[0].format
        names: list[str] = []
        matched: dict[tuple[str, ...], dict[int, int]] = {}
        stored = [tuple(_names(part)) for part in parts]
        in_folders = [tuple(part.partitions) for part in parts]
        for own in dict.fromkeys(stored + in_folders):
            matched[own] = _matched(own, names)
        super().__init__(label, names, self._handed_over)
        self._uses = Counter(self.place(*one) for one in asked)
        self._pieces: dict[int, list[Piece]] = {place: [] for place in self._uses}
        lengths = []
        for part, own, keys in zip(parts, stored, in_folders, strict=True):
            at, in_folder = matched[own], matched[keys]
            wanted = sorted(at[place] for place in self._uses if place in at)
            length, columns = _read(part, wanted) if asked else (0, {})
            for place, pieces in self._pieces.items():
                if place in at:  # the file's own values come before its folder's name
                    pieces.append(Piece(columns[at[place]], repr(part.path)))
                elif place in in_folder:
                    text = pa.scalar(part.partitions[keys[in_folder[place]]], pa.large_string())
                    pieces.append(Piece(pa.repeat(text, length), repr(part.path), is_untyped=True))
                else:
                    pieces.append(Piece(pa.nulls(length), repr(part.path), is_absent=True))
            lengths.append(length)
        self._edges = edges_of(lengths)

    def place(self, name: str, argument: str) -> int:
        try:
            return super().place(name, argument)
        except DataError as error:
            for level in PurePath(self._parts[0].path).parent.parts:
                key, is_pair, _ = level.partition("=")
                if is_pair and plain_name(key) == plain_name(name) and key not in self.names:
                    raise DataError(
                        f"{error} The folder {level!r} gives a column only below the folder that "
                        f"you name, or in a pattern. Write it as {f'[{level[0]}]{level[1:]}'!r}."
                    ) from None
            raise

    def where(self, row: int) -> str:
        if len(self._parts) == 1:
            return super().where(row)
        index = int(np.searchsorted(self._edges, row, "right")) - 1
        return f"row {row - self._edges[index]} of {self._parts[index].path!r}"

    def _handed_over(self, place: int) -> list[Piece]:
        """A column is let go at its last use."""
        self._uses[place] -= 1
        return list(self._pieces[place]) if self._uses[place] else self._pieces.pop(place)


def _matched(own: Sequence[str], names: list[str]) -> dict[int, int]:
    """From a place in ``names`` to one in ``own``. Names that are new are added to ``names``."""
    found: dict[int, int] = {}
    left = dict(enumerate(own))
    for spelling in (str, plain_name):
        free: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            if place not in found:
                free.setdefault(spelling(name), []).append(place)
        for index, name in list(left.items()):
            if places := free.get(spelling(name)):
                found[places.pop(0)] = index
                del left[index]
    found.update(enumerate(left, len(names)))
    names += left.values()
    return found


@contextlib.contextmanager
def _opened(part: Part) -> Iterator[Any]:
    """pyarrow gets no path, which it might take for a URL, and no mapping, which might shrink."""
    try:
        with pa.OSFile(part.path) as file:
            yield file
    except (PermissionError, MemoryError):
        raise
    except pa.ArrowNotImplementedError as error:
        raise DataError(
            f"Cannot read {part.path!r} ({error}). Upgrade pyarrow, or write the file without that."
        ) from error
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot read {part.path!r} ({error}). It is damaged or cut short. Try a fresh copy."
        ) from error


def _names(part: Part) -> list[str]:
    with _opened(part) as file:
        is_parquet = part.format == PARQUET
        schema = _parquet(file).schema_arrow if is_parquet else _arrow(file, []).schema
        return list(schema.names)


def _read(part: Part, places: list[int]) -> tuple[int, dict[int, Any]]:
    """The number of rows, and the columns at these ascending places."""
    with _opened(part) as file:
        if part.format == PARQUET:
            return _parquet_columns(_parquet(file), places)
        reader = _arrow(file, places or [0])
        table = reader if isinstance(reader, pa.Table) else reader.read_all()
        table.validate(full=True)  # nothing else looks at this format's offsets
        return table.num_rows, dict(zip(places, table.columns, strict=False))


def _arrow(file: Any, places: list[int]) -> Any:
    """A reader of those columns, or of all."""
    start, options = file.read(4), pyarrow.ipc.IpcReadOptions(included_fields=places)
    file.seek(0)
    if start == b"FEA1":  # Feather's first version, which is not Arrow IPC
        return importlib.import_module("pyarrow.feather").read_table(file, places or None)
    opener = pyarrow.ipc.open_file if start == b"ARRO" else pyarrow.ipc.open_stream
    return opener(file, options=options)


def _parquet(file: Any) -> Any:
    # As nanoseconds, Spark's INT96 times would wrap around in 2262.
    options = {"pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    return pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, **options)


def _parquet_columns(file: Any, places: list[int]) -> tuple[int, dict[int, Any]]:
    """In batches, since decoding a whole row group at once can take four times its size."""
    schema = file.schema_arrow
    fields = {place: schema.field(place) for place in places}
    kinds = [getattr(field.type, "storage_type", field.type) for field in fields.values()]
    rows = _LISTS_AT_ONCE if any(map(pa.types.is_nested, kinds)) else _VALUES_AT_ONCE
    names = list(dict.fromkeys(field.name for field in fields.values()))
    chunks: dict[int, list[Any]] = {place: [] for place in places}
    twins = {p: schema.get_all_field_indices(field.name).index(p) for p, field in fields.items()}
    for group in range(file.num_row_groups if places else 0):
        # A batch of lists may not span two dictionaries, and so not two row groups.
        for batch in file.iter_batches(rows, [group], names, use_threads=False):
            find = batch.schema.get_all_field_indices
            for place, field in fields.items():
                chunks[place].append(batch.column(find(field.name)[twins[place]]))
    columns = {
        place: _annotated(pa.chunked_array(chunks[place], field.type), file.schema, field.name)
        for place, field in fields.items()
    }
    return file.metadata.num_rows, columns


def _annotated(column: Any, schema: Any, name: str) -> Any:
    """pyarrow gives the bare bytes of intervals, and in some versions those of UUIDs."""
    if not pa.types.is_fixed_size_binary(column.type):
        return column
    leaves = [leaf for leaf in schema if leaf.path == name]
    if any(leaf.logical_type.type == "UUID" for leaf in leaves):
        return pa.uuid().wrap_array(column)
    if not any(leaf.converted_type == "INTERVAL" for leaf in leaves):
        return column
    stored = b"".join(column.fill_null(bytes(12)).to_pylist())
    months, days, milliseconds = np.frombuffer(stored, "<u4").reshape(-1, 3).astype(np.int64).T
    if months.any():  # they have no one length
        return pa.nulls(len(column), pa.month_day_nano_interval())
    missing = column.is_null().to_numpy(zero_copy_only=False)
    return pa.array(days * 86_400_000 + milliseconds, pa.duration("ms"), mask=missing)
