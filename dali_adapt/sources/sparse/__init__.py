"""Sparse matrices, in memory or in a format's files."""

from __future__ import annotations

from .column import SparseColumn, is_sparse_field
from .matrix import Matrix, SciPyMatrix, StoredEntries, first_with_rows

__all__ = [
    "Matrix",
    "SciPyMatrix",
    "SparseColumn",
    "StoredEntries",
    "first_with_rows",
    "is_sparse_field",
]
