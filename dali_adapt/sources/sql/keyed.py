"""Fetching rows by key, and making sure that each came exactly once."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ...errors import DataError, describe_bytes
from ...rows.dense import DenseRows
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.ranges import storage_order
from ...rows.slab import Rows, concatenate
from ...runtime import meter
from ...runtime.allowance import OverAllowance, allowance, bytes_left, reserve
from ..readers.base import ReadContext
from ..readers.columns import NamedReader, field_type
from ..readers.numbers import number_columns
from ..tabular import CellError, ColumnRule, kept_rows
from . import query as limits
from .database import Database
from .key_columns import Keys
from .query import ROWS_AT_ONCE, Found, Query
from .scanned import MOST_SCANNED_BYTES, ScannedRows

_QUERY_BYTES = 16 << 20
_FIRST_QUERY_ROWS = 64
_MOST_READ_SECONDS = 0.25
_ROWS_WORTH_ALL = 4 * ROWS_AT_ONCE  # with no index, more would take too many scans


class KeyedReader(NamedReader):
    most_read_seconds = _MOST_READ_SECONDS
    is_superseded = False  # by another numbering of its source's rows
    _quickest = math.inf  # of the queries so far, in seconds

    def __init__(
        self,
        fields: Fields,
        surveyed: dict[str, Any],
        database: Database,
        query: Query,
        label: str,
        columns: Mapping[str, tuple[int, ColumnRule]],
    ) -> None:
        """``surveyed`` is the source's own record of its keys and segments."""
        keys = Keys(surveyed["keys"][0], surveyed["keys"][1], label)
        known = {name: kind for name, (_, rule) in columns.items() if (kind := rule.row_type)}
        super().__init__(fields, surveyed["edges"], [None] * len(fields))
        self.with_segment_names(surveyed.get("segment_names"))
        self._computed = number_columns(fields.names(), columns, self.edges)
        known |= {name: column.row_type for name, column in self._computed.items()}
        for index, entry in enumerate(fields.entries):
            if known.keys() >= set(fields.names([index])):
                self.types[index] = field_type(entry, known)
            if isinstance(entry, str) and entry in columns:
                self.labels[index] = columns[entry][1].label
        self._database, self._query, self._keys, self._columns = database, query, keys, columns
        self._rows_at_once: dict[tuple[str, ...], int] = {}  # follows the size of what has come
        scans = surveyed.get("is_unindexed") and self.length > ROWS_AT_ONCE
        self._scanned = ScannedRows(self.length) if scans else None

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        stored = [name for name in names if name in self._columns]
        named = self._fetched(rows, stored, context) if stored else {}
        return {n: named[n] if n in named else self._computed[n].in_place(rows) for n in names}

    def _fetched(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        scanned: dict[str, Rows] = {}
        if self._scanned and context.rows_on:  # a loader's slab; others get the current values
            scanned = self._scanned.serving(len(rows), context.seed, self._scan)
        elif self._scanned and len(rows) > _ROWS_WORTH_ALL and not self._is_range(np.unique(rows)):
            scanned = self._scanned.fresh(self._scan)
        if scanned:
            named = {name: scanned[name].lent().take(rows) for name in names}
            varying = [n for n in names if self._query.kinds[self._columns[n][0]].varies]
            reserve(sum(named[name].nbytes for name in varying))
            return named
        return self._looked_up(rows, names)

    def _looked_up(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Rows]:
        distinct, restore = storage_order(rows)
        pieces: list[list[Rows]] = []
        done = 0
        most = len(distinct) if self._scanned and self._is_range(distinct) else ROWS_AT_ONCE
        while done < len(distinct) or not pieces:
            count = min(most, self._rows_at_once.get(tuple(names), _FIRST_QUERY_ROWS))
            some, started = distinct[done : done + count], time.perf_counter()
            try:
                with meter.timed(meter.READ):
                    pieces.append(self._read(some, names))
            except OverAllowance:
                if bytes_left() < math.inf:
                    raise
                self._rows_at_once[tuple(names)] = self._fewer(some)
                continue
            done += count
            if len(some):
                self._note_seconds(time.perf_counter() - started)
            size = sum(piece.nbytes for piece in pieces[-1])
            meter.count(meter.BYTES_READ, size)
            fitting = _QUERY_BYTES * pieces[-1][0].length // max(1, size)
            self._rows_at_once[tuple(names)] = max(1, fitting)
        joined = map(concatenate, zip(*pieces, strict=True))
        return {name: read.take(restore) for name, read in zip(names, joined, strict=True)}

    def kept(self) -> dict[str, Any]:
        """All rows, in the form that a source without a key keeps them in."""
        try:
            read = self._read_all(limits.MOST_KEYLESS_BYTES, self._looked_up)
        except OverAllowance:
            raise DataError(
                f"Only one connection reaches {self._database.label}, so {self._query.label} is "
                "read once and kept, and it is larger than the "
                f"{describe_bytes(limits.MOST_KEYLESS_BYTES)} that this allows. Give the URL of a "
                "file or a server, and rows are fetched as they are needed."
            ) from None
        labelled = {name: (self._columns[name][1].label, rows) for name, rows in read.items()}
        return {**kept_rows(labelled, self.edges), "segment_names": self._segment_names}

    def describe(self, index: int) -> Iterator[tuple[str, None]]:
        if computed := self._computed.get(cast(str, self.fields.entries[index])):
            yield computed.described()[0], None
            return
        key = ", ".join(repr(self._query.names[column]) for column in self._query.key)
        where = self._database.label
        yield f"fetched from {where} by the key {key}, many batches a query and thread", None

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        yield ascii(sorted(self._columns)).encode()
        yield from self._keys.identity()

    def origin(self) -> Iterator[bytes]:
        asked = [self._query.saved().get(name) for name in ("_sql", "_params")]
        fills = [rule._fill for _, rule in self._columns.values()]
        yield ascii([*asked, *map(str, fills), self._database.version()]).encode()

    def is_current(self) -> bool:
        return not self.is_superseded

    def release(self) -> None:
        if self._scanned:
            self._scanned = ScannedRows(self.length)
        self._database.release()

    def _read_all(self, most_bytes: float, read: Callable[..., Any]) -> Any:
        """Raises OverAllowance for a larger result."""
        types = [rule.row_type for _, rule in self._columns.values()]
        row_bytes = sum(t.dtype.itemsize * math.prod(t.shape) for t in types if t and not t.ragged)
        with allowance(most_bytes):
            reserve(self.length * row_bytes)
            return read(np.arange(self.length), list(self._columns)) if self._columns else {}

    def _scan(self) -> dict[str, Rows]:
        with meter.timed(meter.READ):
            read = self._read_all(MOST_SCANNED_BYTES, self._read)
        meter.count(meter.BYTES_READ, sum(rows.nbytes for rows in read))
        return dict(zip(self._columns, read, strict=True))

    def _fewer(self, rows: np.ndarray) -> int:
        """For rows that pass the database's own limit on one answer."""
        if len(rows) > 1:
            return max(1, len(rows) // 16)
        raise DataError(
            f"In {self._query.label}, {self._keys.describe(int(rows[0]))} is larger than the 1 GB "
            f"that {self._database.label} can send at once. Read fewer fields, or a part of each."
        )

    def _note_seconds(self, seconds: float) -> None:
        """With no index a query costs a scan, however few its keys. Smaller slabs would only
        multiply the scans."""
        self._quickest = min(self._quickest, seconds)
        self.most_read_seconds = max(_MOST_READ_SECONDS, 4 * self._quickest)

    def _read(self, rows: np.ndarray, names: Sequence[str]) -> list[Rows]:
        columns, rules = zip(*(self._columns[name] for name in names), strict=True)
        if not len(rows):
            kinds = [rule.row_type or RowType(np.dtype(float), (0,)) for rule in rules]
            return [DenseRows(np.empty((0, *kind.shape), kind.dtype)) for kind in kinds]
        found = self._database.run(
            partial(self._find, rows, columns), f"read {self._query.label} from"
        )
        order = self._arrival_order(rows, found.ids)

        def where(place: int) -> str:
            return "a new row" if place < 0 else self._keys.describe(int(rows[place]))

        delivered = []
        for cells, column, rule in zip(found.columns, columns, rules, strict=True):
            if isinstance(cells, CellError):
                raise cells.located(rule.label, lambda place: where(found.ids[place]))
            if bytes_left() < math.inf and self._query.kinds[column].varies:
                reserve(cells.value_bytes())
            delivered.append(rule.deliver(cells if order is None else cells.take(order), where))
        return delivered

    def _is_range(self, rows: np.ndarray) -> bool:
        """Of keys. The rows are distinct, and ascend."""
        return self._keys.are_rising_integers and len(rows) > 0 and rows[-1] - rows[0] < len(rows)

    def _find(self, rows: np.ndarray, columns: Sequence[int], connection: Any) -> Found:
        """Its ids are places in ``rows``, and -1 for a row that nobody asked for."""
        keys = self._keys.at(rows)
        if not self._is_range(rows):
            return self._query.by_keys(connection, keys, columns)
        (wanted,) = keys
        found = self._query.by_range(connection, int(wanted[0]), int(wanted[-1]), columns)
        places = np.minimum(np.searchsorted(wanted, found.ids), len(wanted) - 1)
        return found._replace(ids=np.where(wanted[places] == found.ids, places, -1))

    def _arrival_order(self, rows: np.ndarray, ids: np.ndarray) -> np.ndarray | None:
        """Where each row is among those that came. None if they came in order."""
        if np.array_equal(ids, np.arange(len(rows))):
            return None
        counts = np.bincount(ids[ids >= 0], minlength=len(rows))
        if counts.max() > 1:
            raise self._keys.repeated_error(self._keys.describe(int(rows[counts.argmax()])))
        if counts.min() == 0:
            raise DataError(
                f"The key of {self._keys.describe(int(rows[counts.argmin()]))} has vanished from "
                f"{self._query.label} in {self._database.label} since the source was made. Make "
                "the source again, and use a query that gives the same rows each time."
            )
        return np.argsort(ids)[-len(rows) :]
