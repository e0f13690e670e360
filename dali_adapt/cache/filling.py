"""Reading every row once, and keeping each field in the kind of column that suits it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import SampleError
from ..rows.dense import DenseRows
from ..rows.dtypes import OBJECT, RowType, as_array
from ..rows.ragged import RaggedRows
from ..rows.ranges import listed_on
from ..rows.slab import Rows, as_ragged
from ..runtime.formatting import progress_bar
from ..runtime.streams import on_side_stream
from ..sources.readers.base import Reader
from ..sources.sparse import is_sparse_field
from ..transforms import CodePoints
from ..transforms.chain import TransformChain
from .columns import CachedColumn, CachedDense, CachedObjects, CachedPickles, CachedRagged
from .media import Disk, Medium
from .sparse import CachedSparse, are_rows_of_a_matrix

_ROWS_TO_JUDGE_BY = 256
_SECONDS_WITHOUT_A_BAR = 0.5


def known_bytes(reader: Reader) -> int:
    """Of the fields whose size can be told without reading."""
    dense = (kind for at, kind in enumerate(reader.types) if not is_sparse_field(reader, at))
    kinds = [kind for kind in dense if kind and not kind.dtype.hasobject]
    return reader.length * sum(kind.nbytes for kind in kinds)


def suits_the_device(chain: TransformChain, kind: RowType, has_clips: bool) -> bool:
    """Whether a field of this type is kept there. One whose steps need the host is kept on that."""
    if chain.needs_host_rows:
        return False
    if chain.pad or isinstance(chain.encoder, CodePoints):
        ragged = kind.ragged or isinstance(chain.encoder, CodePoints)
        return not chain.before_pad and (ragged or not (has_clips or chain.encoder))
    return not chain.decodes and (bool(chain.encoder) or not kind.dtype.hasobject)


def fill(pieces: Iterable[Sequence[tuple[CachedColumn, Any]]], length: int) -> int:
    """Add the pieces to their columns, and return their bytes.

    It stops as soon as it is plain that they will not fit.
    """
    sizes: Counter[CachedColumn] = Counter()
    options = {"unit": " rows", "unit_scale": True, "delay": _SECONDS_WITHOUT_A_BAR}
    try:
        with progress_bar(total=length, desc="Filling the cache", **options) as bar:
            done = 0
            for stored in pieces:
                done += stored[0][1].length
                _add(stored, sizes, done, length)
                bar.update(stored[0][1].length)
            last = [column for column, _ in stored] if done else []
        for column in last:
            column.close()
    except BaseException:
        for column in sizes:
            column.medium.discard()
        raise
    return sizes.total()


def _add(
    stored: Sequence[tuple[CachedColumn, Any]], sizes: Counter[CachedColumn], done: int, length: int
) -> None:
    needs: Counter[Medium] = Counter()
    for column, piece in stored:
        sizes[column] += piece.nbytes
        judged = column.exact or done >= _ROWS_TO_JUDGE_BY
        judged = judged or not column.medium.has_room(16 * sizes[column])
        needs[column.medium] += sizes[column] * (length if judged else done) // done
    for medium, need in needs.items():
        medium.require_room(need)
    for column, piece in stored:
        column.add(piece, min(sizes[column] * length // done, needs[column.medium]))


class FieldFiller:
    """Encodes one field's pieces. The first decides the column, until one does not fit it."""

    column: Any = None

    def __init__(self, chain: TransformChain, medium: Medium, host: Medium, has_clips: bool):
        self._chain, self._has_clips = chain, has_clips
        self._medium, self._off_device = medium, host if medium.device else medium

    def stored(self, rows: np.ndarray, piece: Rows) -> tuple[CachedColumn, Any]:
        chain, kind = self._chain, piece.row_type
        if chain.encoder or not self._has_clips:
            chain.check(kind)
        try:
            piece = chain.encode(piece)
        except SampleError as error:
            raise chain.bad_row(error, rows) from None
        if chain.pad and (piece.row_type.ragged or (piece.row_type.shape and not self._has_clips)):
            with chain.naming_the_field():
                (piece := as_ragged(piece).packed()).trailing_shape()
        if isinstance(self.column, CachedSparse) and not self.column.takes(piece):
            self._store_again(CachedDense(self.column.medium, chain.label), lambda some: some)
        if self.column is None:
            self.column = self._column_for(piece, suits_the_device(chain, kind, self._has_clips))
        elif isinstance(self.column, CachedDense) and piece.row_type != self.column.row_type:
            piece = self._widen_dense(piece)
        if type(self.column) is CachedRagged and not (chain.pad or self._is_of_one_type(piece)):
            self._store_again(self._objects_column(), lambda some: some)
        return self.column, self.column.as_stored(piece)

    def _widen_dense(self, piece: Rows) -> Rows:
        """Variable-length rows come dense where those of one piece happen to agree."""
        kept, kind = self.column.row_type, piece.row_type
        if kind.shape != kept.shape or kind.dtype.hasobject:
            padded = bool(self._chain.pad)
            self._store_again(CachedRagged(self._off_device, self._chain.label, padded), as_ragged)
            return piece
        common = np.result_type(kind.dtype, kept.dtype)  # such as labels of 0 and of 0.5

        def widened(rows: Rows) -> Rows:
            return DenseRows(rows.gather().astype(common))

        if common != kept.dtype:
            self._store_again(CachedDense(self.column.medium, self._chain.label), widened)
        return widened(piece)

    def _is_of_one_type(self, piece: Rows) -> bool:
        rows, kept = as_ragged(piece), self.column.kind
        each = rows.gather().flat if rows.shapes is None else [rows]
        types = {getattr(row, "dtype", OBJECT) for row in each} | ({kept.dtype} if kept else set())
        return len(types) == 1 and not types.pop().hasobject

    def _store_again(self, column: CachedColumn, change: Callable[[Rows], Rows]) -> None:
        earlier, self.column = self.column, column
        if earlier.length:
            earlier.close()
        for start in range(0, earlier.length, _ROWS_TO_JUDGE_BY):
            numbers = np.arange(start, min(start + _ROWS_TO_JUDGE_BY, earlier.length))
            with on_side_stream(earlier.medium.device):
                some = earlier.pick(partial(listed_on, numbers), np.empty)
                some = DenseRows(as_array(some.gather())) if some.on_device else some
            column.add(column.as_stored(change(some)), 0)

    def _column_for(self, piece: Rows, on_device: bool) -> CachedColumn:
        chain, medium = self._chain, self._medium if on_device else self._off_device
        if are_rows_of_a_matrix(piece):
            return CachedSparse(self._off_device, chain.label)
        if isinstance(piece, RaggedRows):
            return CachedRagged(medium, chain.label, padded=bool(chain.pad or chain.encoder))
        if piece.row_type.is_text:
            return self._objects_column()
        return CachedDense(medium, chain.label)

    def _objects_column(self) -> CachedColumn:
        kind = CachedPickles if isinstance(self._off_device, Disk) else CachedObjects
        return kind(self._off_device, self._chain.label)
