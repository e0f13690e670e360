"""Fetching rows by key, and making sure that each came exactly once."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import DataError
from ...rows.dense import DenseRows
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.ranges import storage_order
from ...rows.slab import Rows, concatenate
from ...runtime import meter
from ...runtime.allowance import OverAllowance, bytes_left, reserve
from ..readers.base import ReadContext
from ..readers.columns import NamedReader, field_type
from ..tabular import CellError, ColumnRule, kept_rows
from .database import Database
from .key_columns import Keys
from .query import ROWS_AT_ONCE, Found, Query

_QUERY_BYTES = 16 << 20
_FIRST_QUERY_ROWS = 64
_MOST_READ_SECONDS = 0.25


class KeyedReader(NamedReader):
    most_read_seconds = _MOST_READ_SECONDS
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
        self._surveyed, self._surveyed_keys = surveyed, surveyed["keys"]
        keys = Keys(surveyed["keys"][0], surveyed["keys"][1], label)
        known = {name: kind for name, (_, rule) in columns.items() if (kind := rule.row_type)}
        super().__init__(fields, surveyed["edges"], [None] * len(fields))
        for index, entry in enumerate(fields.entries):
            if known.keys() >= set(fields.names([index])):
                self.types[index] = field_type(entry, known)
            if isinstance(entry, str):
                self.labels[index] = columns[entry][1].label
        self._database, self._query, self._keys, self._columns = database, query, keys, columns
        self._rows_at_once: dict[tuple[str, ...], int] = {}  # follows the size of what has come

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Rows]:
        distinct, restore = storage_order(rows)
        pieces: list[list[Rows]] = []
        done = 0
        while done < len(distinct) or not pieces:
            count = self._rows_at_once.get(tuple(names), _FIRST_QUERY_ROWS)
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
            self._rows_at_once[tuple(names)] = max(1, min(fitting, ROWS_AT_ONCE))
        joined = map(concatenate, zip(*pieces, strict=True))
        return {name: read.take(restore) for name, read in zip(names, joined, strict=True)}

    def kept(self) -> dict[str, Any]:
        """All rows, in the form that a source without a key keeps them in."""
        read = self.fetch_named(np.arange(self.length), list(self._columns), ReadContext())
        labelled = {name: (self._columns[name][1].label, rows) for name, rows in read.items()}
        return kept_rows(labelled, self.edges)

    def describe(self, index: int) -> Iterator[tuple[str, None]]:
        key = ", ".join(repr(self._query.names[column]) for column in self._query.key)
        where = self._database.label
        yield f"fetched from {where} by the key {key}, many batches a query and thread", None

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        yield ascii(sorted(self._columns)).encode()
        yield from self._keys.identity()

    def is_current(self) -> bool:
        return self._surveyed["keys"] is self._surveyed_keys

    def number_as_released(self) -> list[Callable[[], None]]:
        """The first release numbered rows by key despite an ORDER BY, and its states count so."""
        surveyed, before = self._surveyed, dict(self._surveyed)
        if (series := surveyed.get("series_in_own_order")) is None:
            return []
        keys = Keys(surveyed["keys"][0], [], self._query.label)
        scan = partial(keys.scan, query=self._query, series=series, by_key=True)
        edges = self._database.run(scan, "run the query on")
        self._database.release()
        surveyed.update(keys=(keys.names, keys.columns), edges=edges, series_in_own_order=None)
        return [partial(surveyed.update, before)]

    def release(self) -> None:
        self._database.release()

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

    def _find(self, rows: np.ndarray, columns: Sequence[int], connection: Any) -> Found:
        """Its ids are places in ``rows``, and -1 for a row that nobody asked for."""
        keys = self._keys.at(rows)
        if not self._keys.are_rising_integers or rows[-1] - rows[0] >= len(rows):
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
