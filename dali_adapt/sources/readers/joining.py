"""One type for a field of a ConcatDataset, whose parts may each have their own.

Variable-length rows come dense from a part where they happen to be of one length, and their row
type does not tell the type of their numbers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ...rows.conversion import cast_exactly
from ...rows.dense import DenseRows
from ...rows.dtypes import BFLOAT16, OBJECT, RowType
from ...rows.ragged import RaggedRows
from ...rows.slab import Rows
from ...runtime.allowance import allowance
from .base import Reader


def holds_sequences(kind: RowType) -> bool:
    return kind.ragged or (bool(kind.shape) and not kind.dtype.hasobject)


def joined_type(kinds: Collection[RowType], may_be_ragged: bool) -> RowType | None:
    """For rows of several types, or None. With ``may_be_ragged``, no dense type is final."""
    if not all(map(holds_sequences, kinds)):
        return None
    ragged = next((kind for kind in kinds if kind.ragged), None)
    if ragged is None:
        alike = may_be_ragged and len({len(kind.shape) for kind in kinds}) == 1
        return RowType(OBJECT, (), ragged=True) if alike else None
    frames = ragged.shape
    fit = (k == ragged if k.ragged else k.shape[:-1][: len(frames)] == frames for k in kinds)
    return ragged if all(fit) else None


def as_type(rows: Rows, kind: RowType) -> Rows:
    """``kind`` is their own, or a ragged one from ``joined_type``."""
    if isinstance(rows, RaggedRows) or not kind.ragged:
        return rows
    values = rows.gather()
    outer, inner = np.split(values.shape, [1 + len(kind.shape)])
    return RaggedRows.of(values.reshape(outer.prod(), *inner)).grouped(tuple(outer), np.empty)


def number_type(rows: Rows) -> np.dtype[Any] | None:
    """None for text, and for an empty list, which has no type."""
    if isinstance(rows, DenseRows):
        kind = rows.row_type
        return kind.dtype if kind.nbytes and not kind.dtype.hasobject else None
    if rows.shapes is not None:
        return rows.dtype
    return next((row.dtype for at in rows.starts.flat if (row := rows.values[at]).size), None)


def sampled_number_types(fields: Iterable[tuple[Reader, int]]) -> set[np.dtype[Any]]:
    """Of each part's field, from the first of its first, middle and last rows that tells."""
    found = set()
    for part, index in fields:
        for row in sorted({0, part.length // 2, part.length - 1}) if part.length else ():
            # A fault is raised again with the batch that holds its row.
            with contextlib.suppress(Exception), allowance(math.inf):
                if (dtype := number_type(part.read(np.array([row]), [index])[0])) is not None:
                    found.add(dtype)
                    break
    return found


def common_number_type(dtypes: Collection[np.dtype[Any]]) -> np.dtype[Any]:
    """NumPy's, except that integers stay integers."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    common = np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    whole = all(dtype.kind in "biu" for dtype in dtypes)
    return np.dtype(np.int64) if whole and common.kind == "f" else common


def with_numbers(rows: Rows, dtype: np.dtype[Any], label: str) -> Rows:
    if rows.row_type.is_text or ((own := number_type(rows)) is not None and own == dtype):
        return rows
    if isinstance(rows, DenseRows):
        return DenseRows(cast_exactly(rows.gather(), dtype, label))
    rows = rows.compacted()
    return rows._replace(values=cast_exactly(rows.values, dtype, label))
