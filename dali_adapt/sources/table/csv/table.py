"""One or more CSV files as a table. A column's type is judged from the cells of them all."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ....errors import DataError, warn
from ...tabular import FLOAT, INTEGER, CellError, Cells, Kind, plain_name
from ..base import ColumnPosition, CsvOptions, Table, Wanted, as_wanted
from ..parsing import DecimalClues, parse_cells, text_cells
from .file import CsvFile


class CsvTable(Table):
    def __init__(
        self,
        label: str,
        files: Sequence[CsvFile],
        asked: Sequence[str],
        options: CsvOptions,
        texts: Collection[str],
    ) -> None:
        """``texts`` are the columns that the user has called text."""
        self.label = label
        headers = {frozenset(map(plain_name, file.names)) for file in files if file.has_header}
        files = [file.under_one_of(headers) for file in files]
        for file in files:
            file.warn_of_doubts()
        self._files, self._decimal, self._texts = files, options.decimal, texts
        first = files[0]
        self.names, self.has_header = first.names, first.has_header
        self.used_width = max(file.used_width for file in files)
        from_the_end = {n for n in asked if isinstance(n, ColumnPosition) and n.startswith("-")}
        self._skipped_at_end = len(self.names) - self.used_width if "-1" in from_the_end else 0
        is_plain = self._skipped_at_end and self.has_header  # else it may be a column of gaps
        if from_the_end and self.used_width < len(self.names) and not is_plain:
            warn(
                f"The lines of {label} end in a delimiter, and position {min(from_the_end)} "
                f"{'skips' if self._skipped_at_end else 'counts'} the empty column after it. Give "
                "positions from the start."
            )

    def place(self, name: str, argument: str) -> int:
        if isinstance(name, ColumnPosition) and name.startswith("-") and self._skipped_at_end:
            name = ColumnPosition(int(name) - self._skipped_at_end)
        return self._files[0].place(name, argument)

    def where(self, row: int) -> str:
        for file in self._files:
            if row < len(file):
                break
            row -= len(file)
        return f"line {file.line(row)}" + (f" of {file.label}" if len(self._files) > 1 else "")

    def _read(self, place: int, wanted: Wanted, fill: Any) -> tuple[Kind, Cells]:
        kind, cells = parse_cells(self._column(place), wanted, fill, self._clues)
        if kind.name in (FLOAT.name, INTEGER.name) and len(self._delimiters) > 1:
            self._require_one_mark(place, wanted, cells)
        return as_wanted(kind, cells, wanted)

    def _stored(self, place: int) -> Cells:
        return text_cells(self._column(place))

    def _column(self, place: int) -> Any:
        chunks = [chunk for file in self._files for chunk in self._own(file, place).chunks]
        return pa.chunked_array(chunks, pa.string())

    def _own(self, file: CsvFile, place: int) -> Any:
        """A file's cells of the column that the first file has at that place."""
        first = self._files[0]
        if file is first or file.names == first.names:
            return file.columns[place]
        if file.has_header and first.has_header and plain_name(first.names[place]):
            return file.columns[file.place(first.names[place], "fields")]
        if file.used_width != first.used_width:
            raise DataError(
                f"{first.label} has {first.used_width} column(s), but {file.label} has "
                f"{file.used_width}, and there are no names to match them by. Name only the files "
                "that belong to the table."
            )
        return file.columns[file.place(ColumnPosition(place), "fields")]

    @cached_property
    def _delimiters(self) -> set[str]:
        return {file.delimiter for file in self._files}

    @cached_property
    def _clues(self) -> DecimalClues:
        return self._clues_of(self._files)

    def _clues_of(self, files: Sequence[CsvFile]) -> DecimalClues:
        places = [self.place(name, "dtypes") for name in self._texts]
        texts = {id(self._own(file, place)) for file in files for place in places}
        columns = [column for file in files for column in file.columns if id(column) not in texts]
        return DecimalClues(self._decimal, files[0].delimiter, columns, self.label)

    def _require_one_mark(self, place: int, wanted: Wanted, together: Cells) -> None:
        """Files with different delimiters may have different decimal marks too."""
        start = 0
        for file in self._files:
            rows = slice(start, start := start + len(file))
            try:
                own = parse_cells(self._own(file, place), wanted, 0, self._clues_of([file]))[1]
            except CellError as error:
                error.place = rows.start + (error.place or 0)
                raise
            differs = own.values != together.values[rows]
            if np.any(differs if own.missing is None else differs & ~own.missing):
                raise CellError(
                    "its files differ in their decimal mark. Make a source of each, and join them "
                    "with ConcatDataset",
                    rows.start + int(differs.argmax()),
                )
