"""A CSV file's text as columns of cells."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from ....errors import DataError, warn
from ...tabular import ColumnNames, plain_name
from ..base import ColumnPosition, CsvOptions, is_position, place_among
from ..parsing import is_typed
from .headers import without_hash
from .quoting import quotes_are_text
from .records import Record, plain_columns, records
from .sniffing import sniff

_RECORDS_AT_ONCE = 1 << 14
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?", re.I)


class CsvFile:
    def __init__(
        self, label: str, text: str, names: Mapping[str, str], options: CsvOptions
    ) -> None:
        """``names`` has, for each column that is wanted, the argument that asks for it."""
        self.label, self._arguments = label, (names, options)
        if "\r" in text and text.count("\n") in (0, text.count("\r\n")):
            # Every line end has been converted, so those within cells have been too.
            text = text.replace("\r\n" if "\n" in text else "\r", "\n")
        self._text = text
        layout = sniff(text, list(names), options, label, quoted=True)
        self._quoted = not quotes_are_text(text, layout, label)
        if not self._quoted:
            options = options._replace(delimiter=layout.delimiter)
            layout = sniff(text, list(names), options, label, quoted=False)
        self._layout, self.delimiter = layout, layout.delimiter
        self.has_header = layout.header is not None
        self.names = layout.names
        self._first_spellings: set[str] = set()
        if layout.header is None:
            self._require_positions(list(names))
        else:
            self._allow_for_a_hash()
        for name, argument in names.items():
            self.place(name, argument)
        self.columns = self._split()

    def __len__(self) -> int:
        return len(self.columns[0])

    def under_one_of(self, headers: Collection[frozenset[str]]) -> CsvFile:
        """With its first row as its header, if that has the names of another file's."""
        if self.has_header or not len(self) or self._arguments[1].header is not None:
            return self
        if frozenset(plain_name(column[0].as_py()) for column in self.columns) not in headers:
            return self
        names, options = self._arguments
        return CsvFile(self.label, self._text, names, options._replace(header=True))

    def warn_of_doubts(self) -> None:
        self._warn_of_a_total()
        for doubt in self._layout.doubts:
            warn(doubt)

    def place(self, name: str, argument: str) -> int:
        if not isinstance(name, ColumnPosition) and plain_name(name) in self._first_spellings:
            return 0
        return place_among(self._by_name, len(self.names), name, argument, self.label)

    def line(self, row: int) -> int:
        return next(itertools.islice(self._records(), row, None)).line

    @cached_property
    def used_width(self) -> int:
        """Without the columns that delimiters at the ends of lines make."""
        width = len(self.names)
        while width > 1 and not (self.has_header and self.names[width - 1]):
            if not _is_empty(self.columns[width - 1]):
                break
            width -= 1
        return width

    @cached_property
    def _by_name(self) -> ColumnNames:
        return ColumnNames(self.names, self.label)

    def _allow_for_a_hash(self) -> None:
        """np.savetxt writes its header as a comment. The first name is found with or without it."""
        first, *others = self.names
        bare = without_hash(first)
        if bare != first and plain_name(bare) not in map(plain_name, others):
            self._first_spellings = {plain_name(first), plain_name(bare)}
            if all(is_typed(cell) for record in self._layout.body[:1] for cell in record.cells):
                self.names[0] = bare

    def _records(self) -> Iterator[Record]:
        for first in self._layout.body[:1]:
            for one in records(self._text, self.delimiter, first.start, first.line, self._quoted):
                if one.used_width or len(self.names) == 1:
                    yield one

    def _split(self) -> list[Any]:
        layout, width = self._layout, len(self.names)
        if layout.body and layout.width >= width:
            body = self._text[layout.body[0].start :]
            columns = plain_columns(body, self.delimiter, layout.width, self._quoted)
            if columns and all(map(_is_empty, columns[width:])):
                return columns[:width]
        chunks: list[list[Any]] = [[] for _ in range(width)]
        rows = map(self._checked_cells, self._records())
        while some := list(itertools.islice(rows, _RECORDS_AT_ONCE)):
            for own, cells in zip(chunks, zip(*some, strict=True), strict=True):
                own.append(pa.array(cells, pa.string()))
        return [pa.chunked_array(own, pa.string()) for own in chunks]

    def _checked_cells(self, record: Record) -> list[str]:
        width, place = len(self.names), f"Line {record.line} of {self.label}"
        if record.bad_quote:
            raise DataError(
                f"{place} opens a quote that does not close at the end of its cell. Close it, and "
                "double any quote within the cell."
            )
        if not record.fits(width):
            others = "the header has" if self._layout.header else "other lines have"
            unnamed = self.has_header and self._layout.width == width + 1
            raise DataError(
                f"{place} has {len(record.cells)} cell(s), but {others} {width}. Put quotes "
                f"around a cell that holds {self.delimiter!r}, remove a line that is no row, "
                f"{'give every column a name, ' * unnamed}or pass the right delimiter=."
            )
        return record.cells[:width]

    def _require_positions(self, names: Sequence[str]) -> None:
        for name in names:
            if not is_position(name, len(self.names)):
                raise DataError(
                    f"There is no column {name!r} in {self.label}: no header was found, so columns "
                    f"go by position, from 0 to {len(self.names) - 1}. If it has one, pass "
                    "header=True and the right delimiter=."
                )

    def _warn_of_a_total(self) -> None:
        if len(self) < 2:
            return
        first = next((column for column in self.columns if column[-1].as_py()), self.columns[0])
        last = first[-1].as_py()
        if _TOTAL.fullmatch(last) and last not in first[:-1].unique().to_pylist():
            warn(
                f"The last line of {self.label} starts with {last!r}, and is read as a row. "
                "If it is a sum, remove it or leave it out with a Subset."
            )


def _is_empty(column: Any) -> bool:
    return not column[:1].to_pylist()[0] and len(column.unique()) == 1 if len(column) else True
