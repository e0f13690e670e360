"""The public face of table reading."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ...errors import MissingExtraError
from ..argument_types import ColumnTypes, TableArgument, TableFields
from ..base import BuiltInSource
from ..paths import StorageOptions
from ..readers.base import Reader
from ..readers.numbers import NUMBER_FIELDS
from ..tabular import ColumnRule, by_field, kept_reader, kept_rows, plain_name, series_edges
from .base import ColumnPosition, CsvOptions, Table, Wanted, checked_dtype, warn_of_rounded_stack

if TYPE_CHECKING:
    from pyarrow.compute import Expression
else:  # so that typing.get_type_hints works without importing an optional package
    Expression = Any


class TableSource(BuiltInSource):
    """A source over a table: CSV, Parquet or Arrow files, a DataFrame or an Arrow table.

    The fields are read when the source is made, and held in memory. Parquet files that are too
    large for that can be streamed. It needs the extra `tables`.

    Numbers, booleans and lists of numbers come as tensors, and strings and bytes as lists. Dates
    and timestamps come as int64 microseconds since 1970 UTC.

    Args:
        table: A CSV or TSV file (also compressed), a Parquet, Feather or Arrow file, a pandas or
            Polars DataFrame, or an Arrow table. Several files make one table: give a list, a folder
            of Parquet or Arrow files, or a pattern such as `"train-*.parquet"`, whose matches come
            in natural order. A file may also be an open binary file, or a URL such as
            `"s3://bucket/train.parquet"`, which needs the extra `remote`.
        fields: A column's name or position, or a list or dict of those, which gives a batch its
            form. A list or range within the list or dict is stacked along a new last axis, as in
            `[range(784), 784]`. `"box.width"` is a member of the struct `"box"`. `"#row"` and
            `"#segment"` are the numbers of the row and its segment.
        fill: A dict from a column to the value for its missing cells. Without it, a missing cell is
            NaN among floats, None among strings or bytes, and a `DataError` elsewhere. In a CSV
            file, a column of integers with missing cells becomes float64.
        dtypes: A dict from a column to a NumPy type, `str`, or a date format such as `"%d/%m/%Y"`.
            A format with no day, such as `"%H:%M"`, gives microseconds since midnight. Other
            columns keep their stored type, which for CSV is judged from the cells.
        segment_by: A column whose runs of equal values are the segments, for `Clips` and
            `Segments`. With None, all rows are one segment.
        filter: A pyarrow expression that is true for the rows to keep, such as
            `pyarrow.compute.field("year") >= 2020`. Its columns need not be among `fields`. None
            keeps all rows.
        stream: Whether to leave Parquet files where they are. A loader then decodes their row
            groups as it needs them, within its `memory_limit`.
        storage_options: The settings for URLs, such as credentials, as pandas and fsspec take them.
            None uses the store's own defaults.
        header: Whether a CSV file has a line of column names. `"auto"` looks for the line that
            holds the names in `fields`. With positions, it looks for a line of words above numbers,
            dates or booleans. None is the same as False.
        delimiter: The character between the cells of a CSV file. `"auto"` chooses among a tab, `;`,
            `|` and `,`, or follows a `sep=` line.
        decimal: The decimal mark of a CSV file, `"."` or `","`. `"auto"` judges it from the cells.
        encoding: The encoding of a CSV file, by its name in Python. `"auto"` chooses among UTF-8,
            UTF-16, UTF-32 and Windows-1252, the last with a `LoaderWarning`.

    Raises:
        FileNotFoundError: If a path or pattern matches no file.
        TypeError: If an argument has the wrong type.
        ValueError: If an option for CSV is given for another kind of table, or if `stream` is True
            for anything but Parquet files.
        ImportError: If the extra `tables` is not installed.
        DataError: If a column is missing, a value cannot be delivered unchanged, or a file can be
            read in two ways. The message names the argument that settles it. Also if one of several
            files lacks a column that has no `fill`, though for floats and strings that are not
            streamed, that is only a `LoaderWarning`.
        MemoryError: If Parquet files will not fit in memory and `stream` is False.

    Examples:
        >>> from dali_adapt import TableSource
        >>> with open("homes.csv", "w") as file:
        ...     for line in ["rooms,area,year", "2,40,2019", "3,75,2021"]:
        ...         print(line, file=file)
        >>> source = TableSource("homes.csv", [["rooms", "area"], "year"])
        >>> len(source), source[1]
        (2, [tensor([ 3, 75]), tensor(2021)])

        A filter chooses rows:

        >>> import pyarrow.compute as pc
        >>> TableSource("homes.csv", "area", filter=pc.field("year") >= 2020)[:]
        tensor([75])
    """

    def __init__(
        self,
        table: TableArgument,
        fields: TableFields,
        *,
        fill: Mapping[Any, object] | None = None,
        dtypes: ColumnTypes | None = None,
        segment_by: str | int | None = None,
        filter: Expression | None = None,
        stream: bool = False,
        storage_options: StorageOptions = None,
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
        """Read one field of all rows into memory, such as the labels for class weights or folds.

        Args:
            name: The field's name, or its key in a dict batch. An integer is a column's position in
                the table if `fields` has that integer, and otherwise a position in the batch. One
                of the columns within a stacked field works too.

        Returns:
            A tensor with one entry per row. Strings, bytes and rows of differing shapes come as a
            list instead.

        Raises:
            ValueError: If the source has no such field.
            DataError: If a row of a streamed file cannot be read.

        Examples:
            >>> import pyarrow as pa
            >>> from dali_adapt import TableSource
            >>> table = pa.table({"width": [1, 2], "height": [3, 4], "label": [0, 1]})
            >>> TableSource(table, [range(2), 2]).column(2)
            tensor([0, 1])
        """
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
        cells = table.series(series[0])
        rows["edges"] = edges = series_edges(cells)
        rows["segment_names"] = segment_names(table, cells, edges)
    return rows


def require_extra() -> None:
    """Raise ImportError unless the extra `tables` is installed."""
    for package in ("pyarrow", "chardet"):
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(
                f"TableSource needs {package}. Install the extra dali-adapt[tables]."
            )


def _as_names(fields: Any, asked: dict[str, str]) -> Any:
    """Turn positions into strings. ``asked`` notes which strings those are."""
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
