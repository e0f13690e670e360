"""A CSV or Parquet file's columns, and how to load them."""

from __future__ import annotations

import os
from typing import Any

from ...errors import DataError, describe_bytes
from ...sources.table.base import ColumnPosition, CsvOptions
from ...sources.table.source import TableSource, require_extra
from .recipe import Choice, Recipe, Survey, split_names, stacked_columns

_TEXT_BYTES_WORTH_CONVERTING = 50 << 20


def survey_table(data: str, choice: Choice) -> Survey:
    require_extra()
    from ...sources.table.csv.table import CsvTable
    from ...sources.table.opening import open_table

    table = open_table(data, [], [], CsvOptions())
    is_csv = isinstance(table, CsvTable)
    names = list(table.names)
    if not is_csv:  # which reads only the columns that are asked for
        table = open_table(data, list(map(ColumnPosition, range(len(names)))), [], CsvOptions())
    unnamed = isinstance(table, CsvTable) and not table.has_header
    survey = Survey(f"{'CSV' if is_csv else 'Parquet'} table {data!r}", ["column", "rows", "type"])
    kinds: dict[Any, str] = {}
    for place, name in enumerate(names):
        by_place = unnamed or not name.strip() or names.count(name) > 1
        try:
            kind, cells = table.column(ColumnPosition(place) if by_place else name, None, None)
        except DataError as error:
            survey.rows.append([name, "", "unreadable"])
            survey.remarks.append(f"Left out: {error}")
            continue
        is_array = cells.shapes is not None
        count = len(cells.values if cells.shapes is None else cells.shapes)
        survey.rows.append([name, f"{count:,}", f"{kind.name} arrays" if is_array else kind.name])
        kinds[place if by_place else name] = "" if is_array else kind.name
    fields: list[Any] = split_names(choice.fields, set(names))
    if unnamed:
        fields = [int(name) if name.lstrip("-").isdecimal() else name for name in fields]
    if fields or kinds:
        survey.settle(Recipe(TableSource, (data,), fields or stacked_columns(kinds)), bool(fields))
    if (
        is_csv
        and (size := os.path.getsize(os.path.expanduser(data))) > _TEXT_BYTES_WORTH_CONVERTING
    ):
        survey.slow.append(
            f"{describe_bytes(size)} of text are parsed each time that the source is made. Cure: "
            "save it as Parquet."
        )
    return survey
