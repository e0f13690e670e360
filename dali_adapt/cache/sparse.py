"""A sparse field in a cache. Only its entries are kept, on the host or on disk."""

from __future__ import annotations

from typing import cast

import numpy as np

from ..rows.dtypes import RowType
from ..rows.ragged import RaggedRows
from ..rows.slab import Rows, as_ragged
from ..rows.sparse import SparseRows
from ..runtime.buffers import Allocate
from .columns import CachedRagged, Numbers


def are_rows_of_a_matrix(piece: Rows) -> bool:
    """Whether they are sparse, and each is one row of its matrix and not a clip of several."""
    return isinstance(piece, SparseRows) and piece.row_type.shape == piece.shape


class CachedSparse(CachedRagged):
    row_type: RowType | None = None

    def takes(self, piece: Rows) -> bool:
        """Some parts of a ConcatDataset may be dense."""
        return are_rows_of_a_matrix(piece) and self.row_type in (None, piece.row_type)

    def as_stored(self, piece: Rows) -> RaggedRows:
        self.row_type = piece.row_type
        return cast(SparseRows, piece).entries.compacted()

    def arrays(self) -> list[np.ndarray]:
        assert self.row_type is not None
        return [*super().arrays(), np.array(self.row_type.shape, np.int64)]

    def restore(self, *arrays: np.ndarray) -> None:
        *entries, shape = arrays
        super().restore(*entries)
        self.row_type = RowType(entries[0].dtype["value"], tuple(shape.tolist()))

    def pick(self, numbers: Numbers, allocate: Allocate) -> Rows:
        assert self.row_type is not None
        return SparseRows(as_ragged(super().pick(numbers, allocate)), self.row_type.shape)
