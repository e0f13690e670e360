"""Lists that all have one length, such as embeddings, which are then read as plain arrays."""

from __future__ import annotations

from typing import cast

import numpy as np

from .parquet import ParquetFile
from .parts import PartsTable
from .streamed_columns import Converter, StreamedColumn

_VALUES_LOOKED_AT = 1 << 19
_ROWS_LOOKED_AT_FOR_A_STACK = 1024
_FEWEST_ROWS_OF_NESTED_LISTS = 1024  # larger rows are read as fast with a shape for each


def common_shape(table: PartsTable, lists: Converter, is_stacked: bool) -> tuple[int, ...] | None:
    """That of the first rows, if the footers count as many values for every row group.

    In a stack, lists have to be alike, so the footers are not asked. Each read checks its rows.
    """
    size = 0 if np.ndim(lists.fill) else _values_in_a_row(table, lists.place)
    if not table.groups or not (size or is_stacked):
        return None
    count = -(-_VALUES_LOOKED_AT // size) if size else _ROWS_LOOKED_AT_FOR_A_STACK
    rows = np.arange(min(count, table.edges[-1]))
    shapes = StreamedColumn(table, lists).read_ragged(rows).shapes
    is_small_sample = count < min(_FEWEST_ROWS_OF_NESTED_LISTS, table.edges[-1])
    if shapes.shape[1] > 1 and is_small_sample and not is_stacked:
        return None  # the footers count as many values for an image that stands upright
    return tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else None


def _values_in_a_row(table: PartsTable, place: int) -> int:
    """Or 0 where the row groups differ in that."""
    sizes = set()
    for part in dict.fromkeys(group.part for group in table.groups):
        if (member := table.member(part, place)) is None:
            return 0
        file = cast(ParquetFile, table.files[part])
        pairs = zip(file.extents(member), file.lengths, strict=True)
        sizes |= {divmod(extent.values, length) for extent, length in pairs if length}
        if len(sizes) > 1:
            return 0
    size, rest = sizes.pop() if sizes else (0, 0)
    return size if size > 1 and not rest else 0  # an empty list counts as one value too
