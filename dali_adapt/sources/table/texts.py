"""Columns of a few texts that come again and again, such as the names of classes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from ...rows.dtypes import objects
from ..tabular import Cells

_ROWS_SAMPLED = 1 << 14


def repeats_itself(column: Any) -> bool:
    first = column[:_ROWS_SAMPLED]
    return 2 * len(first.unique()) < len(first)


def shared_texts(column: Any) -> Cells:
    """Of a dictionary column. Equal texts are one object: small, and quick for Labels."""
    distinct: dict[str | None, str | None] = {}
    values, missing, start = np.empty(len(column), object), np.empty(len(column), bool), 0
    dictionary = None
    for chunk in getattr(column, "chunks", [column]):
        if dictionary is None or not chunk.dictionary.equals(dictionary):
            dictionary = chunk.dictionary
            texts = objects([distinct.setdefault(t, t) for t in [*dictionary.to_pylist(), None]])
            is_null = np.array([text is None for text in texts])
        codes = chunk.indices.cast(pa.int64()).fill_null(len(dictionary)).to_numpy()
        rows = slice(start, start := start + len(chunk))
        values[rows], missing[rows] = texts[codes], is_null[codes]
    return Cells(values, missing)
