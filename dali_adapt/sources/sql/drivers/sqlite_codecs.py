"""Getting a SQLite column out as one string.

sqlite3 gives up the GIL for each value that it fetches, and beside a busy training loop each turn
can take milliseconds. A value that a string cannot carry exactly is marked, and fetched apart.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ....rows.conversion import decode_texts
from ....rows.dtypes import objects
from ....rows.ranges import edges_of
from ...tabular import Cells

_NOT_CARRIED, _NULL = 2**63 - 3, 2**63 - 2  # not the largest, which a cast gives when it saturates
_LARGEST_SCALED = 2**62
_FINER_BITS = 9
_MOST_FETCHED_APART = 0.002


def integers(text: str | None) -> np.ndarray:
    return np.fromstring(text, np.int64, sep=",") if text else np.empty(0, np.int64)


class ColumnCodec(ABC):
    @abstractmethod
    def aggregates(self, column: str, bind: Callable[[Any], str]) -> list[str]: ...

    @abstractmethod
    def unpack(self, parts: Iterator[Any]) -> tuple[Cells, np.ndarray]:
        """Takes what its aggregates gave. The array marks the values that were not carried."""

    def adapted(self, values: np.ndarray, not_carried: np.ndarray) -> ColumnCodec:
        """One that would have carried more of these values."""
        return self


class IntegerCodec(ColumnCodec):
    def aggregates(self, column: str, bind: Callable[[Any], str]) -> list[str]:
        plain = f"WHEN typeof({column}) = 'integer' AND {column} < {_NOT_CARRIED} THEN {column}"
        return [f"group_concat(CASE {plain} {_marks(column)} END)"]

    def unpack(self, parts: Iterator[Any]) -> tuple[Cells, np.ndarray]:
        values = integers(next(parts))
        return Cells(values, values == _NULL), values == _NOT_CARRIED


@dataclass(frozen=True)
class FloatCodec(ColumnCodec):
    """SQLite rounds a float that it prints. Times a power of two, most are integers, and exact.

    An even integer is twice the value times ``2 ** bits``. An odd one is for a smaller value, and
    has ``_FINER_BITS`` more.
    """

    bits: int = 58

    def aggregates(self, column: str, bind: Callable[[Any], str]) -> list[str]:
        cases = []
        for bits, tag in ((self.bits, ""), (self.bits + _FINER_BITS, " + 1")):
            # Bound, since SQLite may also round a float that it parses.
            up, down, twice = (bind(2.0**power) for power in (bits, -bits, bits + 1))
            is_exact = f"CAST({column} * {up} AS INTEGER) * {down} = +{column}"
            cases.append(f"WHEN {is_exact} THEN CAST({column} * {twice} AS INTEGER){tag}")
        small = bind(2.0 ** (52 - self.bits))
        large = f"WHEN +{column} NOT BETWEEN -{small} AND {small} THEN {_NOT_CARRIED}"
        return [f"group_concat(CASE {cases[0]} {large} {cases[1]} {_marks(column)} END)"]

    def unpack(self, parts: Iterator[Any]) -> tuple[Cells, np.ndarray]:
        scaled = integers(next(parts))
        values = (scaled >> 1) * np.where(
            scaled & 1, 2.0 ** -(self.bits + _FINER_BITS), 2.0**-self.bits
        )
        doubtful = (scaled > _LARGEST_SCALED) | (scaled < -_LARGEST_SCALED)
        missing = scaled == _NULL
        return Cells(values, missing), doubtful & ~missing

    def adapted(self, values: np.ndarray, not_carried: np.ndarray) -> ColumnCodec:
        sizes = np.abs(values[np.isfinite(values)])
        if not_carried.mean() <= _MOST_FETCHED_APART or not sizes.any():
            return self
        _, exponent = math.frexp(np.quantile(sizes[sizes > 0], 1 - _MOST_FETCHED_APART))
        return FloatCodec(max(-900, min(900, 60 - exponent)))


@dataclass(frozen=True)
class TextCodec(ColumnCodec):
    is_blob: bool
    weight: float = 1.0  # its claim on an allowance, beside other columns
    longest: int | None = None  # a longer value is not carried

    def aggregates(self, column: str, bind: Callable[[Any], str]) -> list[str]:
        fits = f"typeof({column}) = '{'blob' if self.is_blob else 'text'}'"
        length = f"length({column})" if self.is_blob else f"length(CAST({column} AS BLOB))"
        if self.longest is not None:
            fits += f" AND {length} <= {bind(self.longest)}"
        return [
            f"group_concat(CASE WHEN {fits} THEN {length} {_marks(column)} END)",
            f"CAST(group_concat(CASE WHEN {fits} THEN {column} END, '') AS BLOB)",
        ]

    def unpack(self, parts: Iterator[Any]) -> tuple[Cells, np.ndarray]:
        lengths, joined = integers(next(parts)), next(parts) or b""
        edges = edges_of(np.where(lengths >= _NOT_CARRIED, 0, lengths)).tolist()
        values = objects([joined[start:stop] for start, stop in pairwise(edges)])
        cut_short = len(joined) != edges[-1]  # old versions stop at a NUL
        cells = Cells(values if self.is_blob else decode_texts(values), lengths == _NULL)
        return cells, (lengths == _NOT_CARRIED) | cut_short

    def adapted(self, values: np.ndarray, not_carried: np.ndarray) -> ColumnCodec:
        return TextCodec(self.is_blob, 1 + Cells(values).value_bytes() / len(values))


def within(row_bytes: float, codecs: list[ColumnCodec]) -> list[ColumnCodec]:
    """Codecs that together carry at most so many bytes of text and blobs for one row."""
    if row_bytes == math.inf:
        return codecs
    total = sum(codec.weight for codec in codecs if isinstance(codec, TextCodec))
    return [
        replace(c, longest=int(row_bytes * c.weight / total)) if isinstance(c, TextCodec) else c
        for c in codecs
    ]


def _marks(column: str) -> str:
    return f"WHEN {column} IS NULL THEN {_NULL} ELSE {_NOT_CARRIED}"
