"""A CSV file's text as columns of cells."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from ....errors import DataError, warn
from ...tabular import Cells, Kind
from ..base import CsvOptions, Table, Wanted, is_position
from ..parsing import DecimalClues, parse_cells, text_cells
from .records import Record, plain_columns, records
from .sniffing import sniff

_RECORDS_AT_ONCE = 1 << 14
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?", re.I)


class CsvTable(Table):
    def __init__(
        self, label: str, text: str, names: Mapping[str, str], options: CsvOptions
    ) -> None:
        """``names`` has, for each column that is wanted, the argument that asks for it."""
        self.label = label
        if "\r" in text and text.count("\n") in (0, text.count("\r\n")):
            # Every line end has been converted, so those within cells have been too.
            text = text.replace("\r\n" if "\n" in text else "\r", "\n")
        self._text = text
        self._layout = layout = sniff(text, list(names), options, label)
        self._decimal = options.decimal
        self.has_header = layout.header is not None
        if layout.header is None:
            self.names = list(map(str, range(layout.width)))
            self._require_positions(list(names))
        else:
            used = max(layout.header.used_width, min(len(layout.header.cells), layout.width))
            self.names = layout.header.cells[:used]
        for name, argument in names.items():
            self.place(name, argument)
        self._columns = self._split()
        self._warn_of_a_total()

    def where(self, row: int) -> str:
        return f"line {next(itertools.islice(self._records(), row, None)).line}"

    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        return parse_cells(self._columns[place], wanted, fill, self._clues)

    def _stored(self, place: int) -> Cells:
        return text_cells(self._columns[place])

    @cached_property
    def _clues(self) -> DecimalClues:
        return DecimalClues(self._decimal, self._layout.delimiter, self._columns)

    def _records(self) -> Iterator[Record]:
        for first in self._layout.body[:1]:
            for record in records(self._text, self._layout.delimiter, first.start, first.line):
                if record.used_width or len(self.names) == 1:
                    yield record

    def _split(self) -> list[Any]:
        layout, width = self._layout, len(self.names)
        if layout.body and layout.width >= width:
            body = self._text[layout.body[0].start :]
            columns = plain_columns(body, layout.delimiter, layout.width)
            if columns and all(extra.unique().to_pylist() == [""] for extra in columns[width:]):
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
        if not record.used_width <= width <= len(record.cells):
            others = "the header has" if self._layout.header else "other lines have"
            raise DataError(
                f"{place} has {len(record.cells)} cell(s), but {others} {width}. Put quotes "
                f"around a cell that holds {self._layout.delimiter!r}, remove a line that is no "
                "row, or pass the right delimiter=."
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
        first = self._columns[0]
        last = first[-1].as_py() if len(first) > 1 else ""
        if _TOTAL.fullmatch(last) and last not in first[:-1].unique().to_pylist():
            warn(
                f"The last line of {self.label} starts with {last!r}, and is read as a row. "
                "If it is a sum, remove it or leave it out with a Subset."
            )
