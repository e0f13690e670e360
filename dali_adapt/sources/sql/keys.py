"""The keys of a result, in order: row ``i`` is the one with the ``i``-th key."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import DataError
from ...rows.dtypes import objects

_TEXT = np.dtypes.StringDType()
_KEYS_AT_ONCE = 1 << 16


class Keys:
    def __init__(
        self, names: Sequence[str], label: str, pieces: Iterable[Sequence[Any]], segmented: bool
    ):
        """``pieces`` are lists of rows in key order, each ending in its series if ``segmented``."""
        self._names = names
        self._label = label
        kept: list[list[np.ndarray]] = [[] for _ in names]
        starts, count = [0], 0
        last: list[Any] = []
        for rows in pieces:
            overlap, rows = len(last), [*last, *rows]
            columns = [_compact(values) for values in zip(*rows, strict=True)]
            self._check(columns[: len(names)])
            if segmented:
                starts += (np.flatnonzero(_changes(columns[-1])) + count + 1 - overlap).tolist()
            for parts, values in zip(kept, columns, strict=False):
                parts.append(values[overlap:])
            count, last = count + len(rows) - overlap, rows[-1:]
        self.columns = [_joined(parts) for parts in kept]
        self.edges = np.array([*starts, count])

    @property
    def is_one_integer(self) -> bool:
        return len(self.columns) == 1 and self.columns[0].dtype.kind == "i"

    def at(self, rows: np.ndarray) -> list[np.ndarray]:
        return [column[rows] for column in self.columns]

    def describe(self, row: int) -> str:
        return f"row {row} ({self._spelt(self.columns, row)})"

    def identity(self) -> Iterator[bytes]:
        for column in self.columns:
            for start in range(0, len(column), _KEYS_AT_ONCE):
                piece = column[start : start + _KEYS_AT_ONCE]
                yield piece.tobytes() if piece.dtype.kind == "i" else ascii(piece.tolist()).encode()

    def repeated_error(self, which: str) -> DataError:
        return DataError(
            f"The key of {self._label} is not unique: there are several rows for {which}. Give "
            "key= a unique column or a tuple of columns, or leave it out to read the result once."
        )

    def _check(self, columns: list[np.ndarray]) -> None:
        for name, values in zip(self._names, columns, strict=True):
            if values.dtype == object and any(value is None for value in values):
                raise DataError(
                    f"The key {name!r} of {self._label} is NULL in some rows, which could not be "
                    "fetched. Leave them out with WHERE, or give key= another column."
                )
        differs = np.logical_or.reduce([_changes(values) for values in columns])
        if not differs.all():
            raise self.repeated_error(self._spelt(columns, int(differs.argmin())))

    def _spelt(self, columns: list[np.ndarray], place: int) -> str:
        pairs = zip(self._names, columns, strict=True)
        return ", ".join(
            f"{name} = {values[place : place + 1].tolist()[0]!r:.80}" for name, values in pairs
        )


def _changes(values: np.ndarray) -> np.ndarray:
    """Between neighbours. NaN equals NaN, as in a database."""
    before, after = values[:-1], values[1:]
    return np.asarray((before != after) & ((before == before) | (after == after)))


def _compact(values: Sequence[Any]) -> np.ndarray:
    types = set(map(type, values))
    with contextlib.suppress(OverflowError):
        if types == {int}:
            return np.array(values, np.int64)
    if types == {str} and "\0" not in "".join(values):  # NumPy's comparisons stop at a NUL
        return np.array(values, _TEXT)
    return objects([bytes(v) if isinstance(v, (memoryview, bytearray)) else v for v in values])


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(object) for part in parts]
    return np.concatenate(parts) if parts else np.empty(0, np.int64)
