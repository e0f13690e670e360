"""A field's rows on their way from a column to a backend, whether dense or ragged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..runtime.allowance import reserve
from ..runtime.buffers import Allocate
from .dense import DenseRows
from .dtypes import OBJECT, as_tensor, holds_arrays
from .ragged import RaggedRows, joined_shapes
from .ranges import bounds_of
from .sparse import SparseRows

Rows = DenseRows | RaggedRows

_CURE_FOR_INDEXING = (
    "Index one row at a time, or use a DaliLoader with a T.Pad() transform or with batch_size=1."
)


def as_rows(values: np.ndarray, borrowed: bool = False) -> Rows:
    """From numbers, text, or arrays as objects."""
    return RaggedRows.of(values) if holds_arrays(values) else DenseRows(values, None, borrowed)


def concatenate(pieces: Sequence[Rows], allocate: Allocate = np.empty) -> Rows:
    """The result is ragged unless all pieces are dense and of one type."""
    if len(pieces) == 1:
        return pieces[0]
    dense = [piece for piece in pieces if isinstance(piece, DenseRows)]
    if len(dense) == len(pieces) and len({piece.row_type for piece in dense}) == 1:
        if len(sparse := [p for p in dense if isinstance(p, SparseRows)]) == len(dense):
            return SparseRows.joined(sparse)
        bounds, (dtype, shape, _) = bounds_of([p.length for p in dense]), dense[0].row_type
        out = allocate((bounds[-1][1], *shape), dtype)
        for piece, (start, stop) in zip(dense, bounds, strict=True):
            piece.gather_into(out[start:stop])
        return DenseRows(out)
    ragged = list(map(as_ragged, pieces))
    reserve(sum(piece.nbytes for piece in ragged if piece.shapes is not None))
    if any(p.shapes is None for p in ragged) or len({piece.dtype for piece in ragged}) > 1:
        return RaggedRows.of(np.concatenate([piece.gather() for piece in ragged]))
    values = np.concatenate([piece.compacted().values for piece in ragged])
    return RaggedRows.end_to_end(values, joined_shapes([piece.shapes for piece in ragged]))


def as_ragged(rows: Rows) -> RaggedRows:
    return rows if isinstance(rows, RaggedRows) else RaggedRows.of(rows.gather())


def as_batch(rows: Rows, label: str) -> Any:
    """A field of a source that is indexed: a tensor, or a list of texts."""
    ragged = isinstance(rows, RaggedRows) and rows.length
    values = as_ragged(rows).stacked(label, _CURE_FOR_INDEXING) if ragged else rows.gather()
    return values.tolist() if values.dtype == OBJECT else as_tensor(values)
