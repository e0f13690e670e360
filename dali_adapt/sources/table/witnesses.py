"""Giving every row group the type that the whole column would have.

Mostly the schema tells it. Where it depends on values, one pass finds the few rows that decide it.
These *witnesses* are then converted together with each group, by the code for tables in memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ..tabular import CellError, changed_by
from .arrow import column_of
from .arrow_cells import is_coded_text, is_list, is_text, plain, taken
from .base import Wanted, is_for_text
from .joining import Piece
from .parts import PartsTable

Witness = tuple[int, Piece]  # its row in the table, and a piece of that row or of none

_NUMBER_TYPES = list(map(np.dtype, "?bhiqBHIQefd"))
_DIGITS_OF_A_FLOAT = 15
_MOST_WITNESSES = 256
# What is left of a text tells its decimal mark, and which of its numbers cannot be months.
_FORMS = [(r"\b(?:1[3-9]|[2-9][0-9])\b", "D"), (r"[0-9]{4,}", "N"), (r"[0-9]", "0")]


def find_witnesses(table: PartsTable, place: int, wanted: Wanted, fill: Any) -> list[Witness]:
    """A CellError's place is a row of the table."""
    empties: dict[Hashable, Piece] = {}
    for part in range(len(table.files)):
        piece = table.empty(part, place)
        empties.setdefault((piece.column.type, piece.is_untyped), piece)
    typed = [piece for piece in empties.values() if not types.is_null(piece.column.type)]
    if not _depends_on_values(typed, wanted):
        return [(0, (typed or list(empties.values()))[0])]
    found: dict[Hashable, Witness] = {}
    for start, piece in pieces_of(table, place):
        try:
            telling = dict(_telling_rows(piece, wanted, fill))
        except CellError as error:
            raise error.renumbered(partial(add, start)) from None
        for trait, row in telling.items():
            key = piece.column.type, piece.is_untyped, trait
            if key not in found and (len(found) < _MOST_WITNESSES or not isinstance(trait, str)):
                found[key] = (
                    start + row,
                    piece._replace(column=taken(piece.column, np.array([row]))),
                )
    lead = [(0, next(iter(empties.values())))]  # the first file's type counts, even with no rows
    return lead + sorted(dict(found.values()).items())


def pieces_of(table: PartsTable, place: int) -> Iterator[tuple[int, Piece]]:
    """A whole column, piece by piece, each with its first row."""
    start = 0
    for group in table.groups:
        for (piece,) in table.batches(group, [place]):
            yield start, piece
            start += len(piece.column)


def _depends_on_values(typed: list[Piece], wanted: Wanted) -> bool:
    kinds = [piece.column.type for piece in typed]
    if any(piece.is_untyped for piece in typed):
        return True
    if all(map(_holds_text, kinds)):
        return isinstance(wanted, np.dtype) and not is_for_text(wanted)
    if len(kinds) > 1:
        return True
    (kind,) = kinds
    while is_list(kind) or types.is_dictionary(kind):
        kind = kind.value_type
    is_wide = types.is_decimal(kind) and kind.precision - kind.scale > _DIGITS_OF_A_FLOAT
    return bool(is_wide) and wanted is None


def _holds_text(kind: Any) -> bool:
    return is_text(kind) or is_coded_text(kind)


def _telling_rows(piece: Piece, wanted: Wanted, fill: Any) -> Iterator[tuple[Hashable, int]]:
    """The first row with each trait that bears on the column's type."""
    if _holds_text(piece.column.type):
        forms = plain(piece.column).cast(pa.large_string()).fill_null("")
        for pattern, stand_in in _FORMS:
            forms = pc.replace_substring_regex(forms, pattern, stand_in)
        distinct = forms.unique()[:_MOST_WITNESSES]
        yield from zip(distinct.to_pylist(), pc.index_in(distinct, forms).to_pylist(), strict=True)
        return
    _, cells = column_of([piece], wanted, fill)
    missing = np.zeros(len(cells.values), bool) if cells.missing is None else cells.missing
    traits = [missing, ~missing]
    if not cells.values.dtype.hasobject:
        traits += [changed_by(cells.values, dtype) & ~missing for dtype in _NUMBER_TYPES]
    for trait, marks in enumerate(traits):
        if marks.any():
            yield trait, cells.row_of(int(marks.argmax()))
    if cells.absent is not None and not cells.absent.all():
        yield -1, int(cells.absent.argmin())
