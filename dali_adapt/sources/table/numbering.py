"""What a table needs for "#row", "#segment" and ``segment_names``."""

from __future__ import annotations

import numpy as np

from ...errors import DataError
from ...rows.dtypes import objects
from ..readers.numbers import NUMBER_FIELDS, no_rows_error, series_names
from ..tabular import Cells
from .base import Table
from .csv.table import CsvTable
from .filtering import FilteredText
from .parsing import WHOLE


def stored_names(table: Table, names: list[str], has_series: bool) -> list[str]:
    """Those that the table is to supply."""
    stored = [name for name in names if name not in NUMBER_FIELDS or _has(table, name)]
    if not stored and not has_series:
        raise no_rows_error(names)
    return stored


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
        return np.asarray(objects(values)[names])
    if isinstance(table, (CsvTable, FilteredText)):
        texts = names.tolist()
        if all(text is None or WHOLE.fullmatch(text) for text in texts):
            return objects([None if text is None else int(text) for text in texts])
    return names
