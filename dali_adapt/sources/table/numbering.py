"""What a table needs for "#row", "#segment" and ``segment_names``."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from ...errors import DataError
from ...rows.dtypes import objects
from ..readers.numbers import NUMBER_FIELDS, no_rows_error, series_names
from ..tabular import Cells
from .base import Table
from .csv.table import CsvTable
from .parts import PartsTable

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def open_stored(
    open_table: Callable[[list[str]], Table], names: list[str], has_series: bool
) -> tuple[Table, list[str]]:
    """The table, and those of the names that it is to supply."""
    others = [name for name in names if name not in NUMBER_FIELDS]
    table = open_table(others)
    stored = [name for name in names if name in others or _has(table, name)]
    if not stored and not has_series:
        raise no_rows_error(names)
    if stored != others and isinstance(table, PartsTable):  # which reads only what it is asked for
        table = open_table(stored)
    return table, stored


def _has(table: Table, name: str) -> bool:
    try:
        table.place(name, "fields")
    except DataError:
        return name in table.names  # twice, which reading it reports
    return True


def segment_names(table: Table, series: Cells, edges: np.ndarray) -> np.ndarray | None:
    """A CSV file's names are text, unless all are plain integers."""
    if (names := series_names(series.values, series.missing, edges)) is None:
        return None
    if (coded := series.coded) is not None:
        if is_time := hasattr(coded.type, "unit"):
            coded = coded.cast("int64")
        values = [v // 1000 if is_time and v is not None else v for v in coded.to_pylist()]
        return objects(values)[names]
    if isinstance(table, CsvTable):
        texts = names.tolist()
        if all(text is None or _INTEGER.fullmatch(text) for text in texts):
            return objects([None if text is None else int(text) for text in texts])
    return names
