"""Getting a PostgreSQL column out as one string of bytes, in the server's own binary format."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ....rows.conversion import decode_leniently
from ....rows.dtypes import objects
from ....rows.ranges import edges_of
from ...tabular import BOOLEAN, FLOAT, INTEGER, TEXT, TIME, CellError, Cells, Kind
from ..query import INFINITE_TIME
from .postgres_catalog import AS_STORED

# One text for equal numbers: 1.0 and 1.00 are the same.
DIGITS = "(CASE WHEN scale({0}) > 0 THEN rtrim(rtrim({0}::text, '0'), '.') ELSE {0}::text END)"
_MICROSECONDS_TO_2000 = 946_684_800_000_000


class TypeFacts(NamedTuple):
    """From pg_type."""

    name: str
    category: str
    element: str | None  # the name of an array's elements' type
    send: str  # the function that gives its binary form
    written: str  # as a cast names it


class ColumnCodec(ABC):
    kind: Kind

    @abstractmethod
    def aggregates(self, column: str) -> list[str]:
        """They pass over NULLs."""

    @abstractmethod
    def size(self, column: str) -> int | str:
        """About the bytes that one value is sent as, or an expression for them."""

    @abstractmethod
    def unpack(self, parts: list[bytes], count: int) -> Cells:
        """The ``count`` values that are not NULL."""

    def cells(self, parts: list[bytes], null: np.ndarray) -> Cells:
        present = np.flatnonzero(~null)
        try:
            cells = self.unpack(parts, len(present))
        except CellError as error:
            raise error.renumbered(present.item) from None
        if len(present) == len(null):
            return cells
        own = cells.values if cells.shapes is None else cells.shapes
        spread = np.zeros((len(null), *own.shape[1:]), own.dtype)
        spread[present] = own
        return (
            Cells(spread, null)
            if cells.shapes is None
            else cells._replace(shapes=spread, absent=null)
        )


@dataclass(frozen=True)
class _Number(ColumnCodec):
    kind: Kind
    stored: str
    sent_as: str  # the type that it is cast to
    cast: str = "{}"

    def aggregates(self, column: str) -> list[str]:
        send = f"{self.sent_as}{'_' * (self.kind == TIME and self.sent_as != 'int8')}send"
        return [f"string_agg({send}({self.cast.format(column)}), '')"]

    def size(self, column: str) -> int:
        return np.dtype(self.stored).itemsize

    def unpack(self, parts: list[bytes], count: int) -> Cells:
        return Cells(self.native(np.frombuffer(parts[0], self.stored, count)))

    def native(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(self.kind.dtype)
        if not self.sent_as.startswith("timestamp"):
            return values
        endless = (values >= 2**63 - _MICROSECONDS_TO_2000) | (values == -(2**63))
        if endless.any():
            place = int(endless.reshape(len(endless), -1).any(axis=1).argmax())
            raise CellError(INFINITE_TIME, place)
        return np.asarray(values + _MICROSECONDS_TO_2000)


_NUMBERS = {
    "bool": _Number(BOOLEAN, "?", "bool"),
    "int2": _Number(INTEGER, ">i2", "int2"),
    "int4": _Number(INTEGER, ">i4", "int4"),
    "int8": _Number(INTEGER, ">i8", "int8"),
    "oid": _Number(INTEGER, ">i8", "int8", "{}::int8"),
    "float4": _Number(Kind(FLOAT.name, np.dtype(np.float32)), ">f4", "float4"),
    "float8": _Number(FLOAT, ">f8", "float8"),
    "numeric": _Number(FLOAT, ">f8", "float8", "{}::float8"),
    "date": _Number(TIME, ">i8", "timestamp", "{}::timestamp"),
    "timestamp": _Number(TIME, ">i8", "timestamp"),
    "timestamptz": _Number(TIME, ">i8", "timestamptz"),
    "time": _Number(TIME, ">i8", "time"),
    "interval": _Number(TIME, ">i8", "int8", "(extract(epoch FROM {}) * 1000000)::int8"),
}


@dataclass(frozen=True)
class _Text(ColumnCodec):
    send: str = "textsend({}::text)"
    kind = TEXT

    def aggregates(self, column: str) -> list[str]:
        return [f"string_agg({self.send.format(column)}, decode('00', 'hex'))"]  # no text has a NUL

    def size(self, column: str) -> str:
        return f"1 + octet_length({self.send.format(column)})"

    def unpack(self, parts: list[bytes], count: int) -> Cells:
        try:
            texts = parts[0].decode().split("\0")
        except UnicodeDecodeError:
            texts = list(map(decode_leniently, parts[0].split(b"\0")))
        return Cells(objects(texts[:count]))


class _Bytes(ColumnCodec):
    kind = TEXT

    def aggregates(self, column: str) -> list[str]:
        return [f"string_agg(int4send(octet_length({column})), '')", f"string_agg({column}, '')"]

    def size(self, column: str) -> str:
        return f"4 + octet_length({column})"

    def unpack(self, parts: list[bytes], count: int) -> Cells:
        edges = edges_of(np.frombuffer(parts[0], ">i4", count)).tolist()
        return Cells(objects([parts[1][start:stop] for start, stop in pairwise(edges)]))


@dataclass(frozen=True)
class _Vector(ColumnCodec):
    """pgvector sends two 16-bit numbers, the first of them the length, and then the values."""

    kind: Kind
    send: str

    def aggregates(self, column: str) -> list[str]:
        return [f"string_agg({self.send}({column}), '')"]

    def size(self, column: str) -> str:
        return f"octet_length({self.send}({column}))"

    def unpack(self, parts: list[bytes], count: int) -> Cells:
        (data,), dtype = parts, self.kind.dtype
        stored = dtype.newbyteorder(">")
        if (table := _alike_rows(data, count, 4)) is not None:
            values = table[:, 4:].view(stored).astype(dtype)
            return Cells(values.ravel(), None, np.full((count, 1), values.shape[1]))
        rows, offset = [], 0
        while offset < len(data):
            (length,) = struct.unpack_from(">h", data, offset)
            rows.append(np.frombuffer(data, stored, length, offset + 4))
            offset += 4 + rows[-1].nbytes
        return Cells.of_arrays(rows, dtype)


@dataclass(frozen=True)
class _Array(ColumnCodec):
    """An array is its number of axes, a flag for NULLs, its type, each axis's length and first
    index, and then each value after its own length."""

    kind: Kind
    element: _Number

    def aggregates(self, column: str) -> list[str]:
        return [f"string_agg(array_send({column}::{self.element.sent_as}[]), '')"]

    def size(self, column: str) -> str:
        return f"20 + cardinality({column})::int8 * {4 + self.element.size(column)}"

    def unpack(self, parts: list[bytes], count: int) -> Cells:
        (data,) = parts
        entry = np.dtype([("length", ">i4"), ("value", self.element.stored)])
        axes, has_nulls = struct.unpack_from(">ii", data) if count else (0, 0)
        header = 12 + 8 * axes
        if axes and not has_nulls and (table := _alike_rows(data, count, header)) is not None:
            shape = table[0, 12:header].view(">i4")[::2].astype(np.int64)
            if table.shape[1] == header + shape.prod() * entry.itemsize:
                values = self.element.native(table[:, header:].view(entry)["value"])
                return Cells(values.ravel(), None, np.broadcast_to(shape, (count, axes)))
        cells = Cells.of_arrays(list(_arrays(data, entry)), entry["value"].newbyteorder("="))
        try:
            return cells._replace(values=self.element.native(cells.values))
        except CellError as error:
            raise CellError(str(error), None) from None


def _alike_rows(data: bytes, count: int, header: int) -> np.ndarray | None:
    """The bytes with a line for each row, if all rows start with the same header."""
    if not count or len(data) % count or len(data) // count < header:
        return None
    table = np.frombuffer(data, np.uint8).reshape(count, -1)
    return table if (table[:, :header] == table[0, :header]).all() else None


def _arrays(data: bytes, entry: np.dtype[Any]) -> Iterator[np.ndarray]:
    offset = 0
    while offset < len(data):
        axes, has_nulls = struct.unpack_from(">ii", data, offset)
        shape = struct.unpack_from(f">{2 * axes}i", data, offset + 12)[::2] or (0,)
        offset += 12 + 8 * axes
        if not has_nulls:
            entries = np.frombuffer(data, entry, math.prod(shape), offset)
            offset += entries.nbytes
            yield entries["value"].reshape(shape)
            continue
        values, null = np.zeros(shape, entry["value"]), np.zeros(shape, bool)
        for place in np.ndindex(shape):
            null[place] = struct.unpack_from(">i", data, offset)[0] < 0
            if not null[place]:
                values[place] = np.frombuffer(data, entry, 1, offset)["value"][0]
            offset += 4 if null[place] else entry.itemsize
        yield np.ma.array(values, mask=null)


def digits_codec() -> ColumnCodec:
    """For a numeric whose values have to be told apart."""
    return _Text(f"textsend({DIGITS})")


def ids_codec(facts: TypeFacts) -> ColumnCodec:
    """For a numeric that holds whole numbers. A fraction that is added later fails."""
    cast = "(CASE WHEN {0} = trunc({0}) THEN {0}::int8 ELSE {0}::text::int8 END)"
    element = _Number(INTEGER, ">i8", "int8", cast)
    return _Array(INTEGER._replace(shape=None), element) if facts.category == "A" else element


def codec_for(facts: TypeFacts, modifier: int, unchecked: bool) -> ColumnCodec | None:
    """None for a type that has no tensor. ``modifier`` is the 3 of ``vector(3)``, and
    ``unchecked`` is for a database whose text may be in any encoding."""
    if facts.name in _NUMBERS:
        return _NUMBERS[facts.name]
    if facts.category == "A" and facts.element in _NUMBERS and facts.element != "interval":
        element = _NUMBERS[facts.element]
        return _Array(element.kind._replace(shape=None), element)
    if facts.name in ("vector", "halfvec"):
        dtype = np.dtype(np.float32 if facts.name == "vector" else np.float16)
        return _Vector(Kind(FLOAT.name, dtype, (modifier,) if modifier > 0 else None), facts.send)
    if facts.name == "bytea":
        return _Bytes()
    if facts.name == "bpchar":
        # A cast would drop its trailing spaces.
        return _Text(AS_STORED.format("textin(bpcharout({}))") if unchecked else "bpcharsend({})")
    is_text = facts.category in "SE" or facts.name in ("uuid", "json", "jsonb", "xml", "char")
    text = _Text(AS_STORED) if unchecked else _Text()
    return text if is_text else None
