"""The public face of table reading."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ...errors import MissingExtraError
from ..base import BuiltInSource
from ..readers.base import Reader
from ..readers.numbers import NUMBER_FIELDS
from ..tabular import ColumnRule, by_field, kept_reader, kept_rows, plain_name, series_edges
from .base import ColumnPosition, CsvOptions, Table, Wanted, checked_dtype, warn_of_rounded_stack


class TableSource(BuiltInSource):
    """The rows of a table, held in memory or streamed from Parquet files.

    Args:
        table: A CSV or TSV file (also compressed), a Parquet, Feather or Arrow file, a folder of
            Parquet or Arrow files, a DataFrame or an Arrow table. Several files are one table: give
            a pattern such as "data/train-*.parquet", which is read in natural order, or a list. A
            file may be a URL, such as "s3://bucket/train/*.parquet", or an open binary file.
        fields: A column's name or position, or a list or dict of them. A list within the list or
            dict is stacked along a new last axis. "image.path" is a member of the struct "image".
        fill: A dict from a column to the value for its missing cells.
        dtypes: A dict from a column to a NumPy type, ``str``, or a date format such as "%d/%m/%Y".
            A format with no day, such as "%H:%M", gives microseconds since midnight.
        segment_by: A column whose runs of equal values are the segments.
        filter: A pyarrow expression that is true for the rows to keep.
        stream: Whether to leave Parquet files where they are. A loader then decodes their row
            groups as it needs them, within its ``memory_limit``.
        storage_options: The settings for URLs, as pandas and fsspec take them.
        header: Whether a CSV file has a line of column names.
        delimiter: The character between its cells.
        decimal: Its decimal mark, "." or ",".
        encoding: Its encoding, by Python's name.

    Raises:
        DataError: If a value cannot be delivered unchanged, or a file can be read in two ways. The
            message names the argument that settles it. Also if one of several files lacks a
            column that has no ``fill``; for floats and text in memory, that is a warning.
        MemoryError: If Parquet files will not fit in memory, and ``stream`` is False.

    Example:
        >>> import pyarrow as pa, pyarrow.compute as pc, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"x": [0.5, 1.5], "year": [2019, 2020]}), "t.parquet")
        >>> len(TableSource("t.parquet", "x", filter=pc.field("year") >= 2020, stream=True))
        1
    """

    def __init__(
        self,
        table: Any,
        fields: Any,
        *,
        fill: Mapping[Any, Any] | None = None,
        dtypes: Mapping[Any, Any] | None = None,
        segment_by: str | int | None = None,
        filter: Any = None,
        stream: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        header: bool | Literal["auto"] | None = "auto",
        delimiter: str = "auto",
        decimal: Literal["auto", ".", ","] = "auto",
        encoding: str = "auto",
    ) -> None:
        asked: dict[str, str] = {}
        super().__init__(_as_names(fields, asked))
        names = [asked[name] for name in self._fields().names()]
        series = [] if segment_by is None else [_as_names(segment_by, asked)]
        fills = by_field("fill", fill, names)
        wanted = list(dict.fromkeys(names + series))
        options = CsvOptions.checked(header, delimiter, decimal, encoding)
        if not isinstance(stream, bool):
            raise TypeError(f"stream must be True or False, not {stream!r:.80}")
        require_extra()
        from .arrow import return_memory
        from .filtering import RowFilter
        from .numbering import stored_names
        from .opening import open_table
        from .parts import PartsTable
        from .sizes import require_room
        from .stream import open_stream

        row_filter = None if filter is None else RowFilter(filter)
        if row_filter is not None and isinstance(dtypes, Mapping):
            known = set(map(plain_name, wanted))
            wanted += [
                n for n in map(str, dtypes) if row_filter.mentions(n) and plain_name(n) not in known
            ]
        given = by_field("dtypes", dtypes, wanted)
        types = {name: checked_dtype(name, one) for name, one in given.items()}
        named = [(name, "segment_by") for name in series]
        named += [(name, "fields") for name in names if name not in NUMBER_FIELDS]
        opened = open_table(table, named, options, types, row_filter, storage_options, stream)
        names, self._holder = stored_names(opened, names, bool(series)), opened.label
        if series and isinstance(opened, PartsTable):
            place = opened.place(series[0], "segment_by")
            opened.warn_if_lacking(place, "segment_by finds no segments within it")
        if stream:
            assert isinstance(opened, PartsTable)
            self._rows, self._source_reader = open_stream(
                opened, self._fields(), names, series, types, fills, storage_options
            )
        else:
            if isinstance(opened, PartsTable):
                places = {str(name): opened.place(name, "fields") for name in names}
                require_room(opened, self._fields(), places)
                opened.load([*places.values(), *(opened.place(n, "segment_by") for n in series)])
            self._rows = _rows_in_memory(opened, names, series, types, fills)
            del opened  # so that stacking frees each column that it takes in
            self._own_reader()
            self._warn_of_rounded_stacks()
        return_memory()

    def _warn_of_rounded_stacks(self) -> None:
        stacks = [entry for entry in self._fields().entries if not isinstance(entry, str)]
        for name in dict.fromkeys(name for stack in stacks for name in stack):
            label, held = self._rows["columns"][name]
            # A column keeps an array of its own only where its stack does not equal it.
            if isinstance(held, np.ndarray) and held.dtype.kind in "iu":
                warn_of_rounded_stack(name, label)

    def column(self, name: str | int) -> Any:
        """One whole field. An integer is a column's position, where ``fields`` has that."""
        return super().column(str(name) if str(name) in self._fields().names() else name)

    def _new_reader(self) -> Reader:
        if "files" in self._rows:
            from .stream import reopened_stream

            return reopened_stream(self._holder, self._fields(), self._rows)
        reader = kept_reader(self._fields(), self._rows).with_lists(self._rows.get("lists", ()))
        return reader.with_segment_names(self._rows.get("segment_names"))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._holder}, {self._fields()!r}, {len(self):,} rows)"


def _rows_in_memory(
    table: Table,
    names: list[str],
    series: list[str],
    types: Mapping[str, Wanted],
    fills: Mapping[str, Any],
) -> dict[str, Any]:
    from .numbering import segment_names

    kept, lists = {}, []
    for name in names:
        kind, cells = table.column(name, types.get(name), fills.get(name))
        rule = ColumnRule(name, table.column_label(name), kind, fills.get(name))
        kept[str(name)] = rule.label, rule.deliver(cells, table.where)
        if kind.shape is None:
            lists.append(str(name))
    rows = {**kept_rows(kept, None), "lists": lists}
    if series:
        rows["edges"] = edges = series_edges(cells := table.series(series[0]))
        rows["segment_names"] = segment_names(table, cells, edges)
    return rows


def require_extra() -> None:
    for package in ("pyarrow", "chardet"):
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(
                f"TableSource needs {package}. Install the extra dali-adapt[tables]."
            )


def _as_names(fields: Any, asked: dict[str, str]) -> Any:
    """With positions as text. ``asked`` notes which those are."""
    if isinstance(fields, Mapping):
        return {key: _as_names(entry, asked) for key, entry in fields.items()}
    if isinstance(fields, (list, tuple, range)) or getattr(fields, "ndim", 0) == 1:
        return [_as_names(entry, asked) for entry in fields]
    if isinstance(fields, bool) or not isinstance(fields, (str, int, np.integer)):
        return fields
    name = str(fields) if isinstance(fields, str) else ColumnPosition(fields)
    if type(asked.setdefault(name, name)) is not type(name):
        raise ValueError(f"{name} is given both as a name and as a position. Use one of the two.")
    return name
