"""Fetching rows by key, and making sure that each came exactly once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import DataError
from ...rows.dtypes import RowType
from ...rows.fields import Fields
from ...rows.ranges import Picked, storage_order
from ...runtime import meter
from ..column import estimated_bytes
from ..readers.base import NamedReader, ReadContext, slot_type
from ..tabular import CellError, ColumnRule, join_rows
from .database import Database
from .keys import Keys
from .query import ROWS_AT_ONCE, Found, Result

_QUERY_BYTES = 16 << 20
_FIRST_QUERY_ROWS = 64


class KeyedReader(NamedReader):
    most_read_seconds = 0.25

    def __init__(
        self,
        fields: Fields,
        database: Database,
        result: Result,
        keys: Keys,
        columns: Mapping[str, tuple[int, ColumnRule]],
    ) -> None:
        known = {name: kind for name, (_, rule) in columns.items() if (kind := rule.row_type)}
        types: list[RowType | None] = [
            slot_type(entry, known) if known.keys() >= set(fields.names([slot])) else None
            for slot, entry in enumerate(fields.entries)
        ]
        super().__init__(fields, keys.edges, types)
        self._database = database
        self._result = result
        self._keys = keys
        self._columns = columns
        self._rows_at_once: dict[tuple[str, ...], int] = {}  # follows the size of what has come

    def fetch_named(
        self, rows: np.ndarray, names: Sequence[str], context: ReadContext
    ) -> dict[str, Picked]:
        distinct, restore = storage_order(rows)
        pieces: list[list[np.ndarray]] = []
        done = 0
        while done < len(distinct) or not pieces:
            count = self._rows_at_once.get(tuple(names), _FIRST_QUERY_ROWS)
            with meter.stage(meter.READ):
                pieces.append(self._read(distinct[done : done + count], names))
            done += count
            size = sum(map(estimated_bytes, pieces[-1]))
            meter.count(meter.BYTES_READ, size)
            fitting = _QUERY_BYTES * len(pieces[-1][0]) // max(1, size)
            self._rows_at_once[tuple(names)] = max(1, min(fitting, ROWS_AT_ONCE))
        joined = map(join_rows, zip(*pieces, strict=True))
        return {name: Picked(values, restore) for name, values in zip(names, joined, strict=True)}

    def label(self, slot: int) -> str:
        entry = self.fields.entries[slot]
        return self._columns[entry][1].label if isinstance(entry, str) else super().label(slot)

    def routes(self, slot: int) -> Iterator[tuple[str, None]]:
        key = ", ".join(repr(self._result.names[column]) for column in self._result.key)
        where = self._database.label
        yield f"fetched from {where} by the key {key}, many batches a query and thread", None

    def identity(self) -> Iterator[bytes]:
        yield from super().identity()
        yield ascii(sorted(self._columns)).encode()
        yield from self._keys.identity()

    def release(self) -> None:
        self._database.release()

    def _read(self, rows: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        columns, rules = zip(*(self._columns[name] for name in names), strict=True)
        if not len(rows):
            kinds = [rule.row_type or RowType(np.dtype(float), (0,)) for rule in rules]
            return [np.empty((0, *kind.shape), kind.dtype) for kind in kinds]
        found = self._database.run(
            partial(self._find, rows, columns), f"read {self._result.label} from"
        )
        order = self._arrival_order(rows, found.ids)

        def where(place: int) -> str:
            return "a new row" if place < 0 else self._keys.describe(int(rows[place]))

        delivered = []
        for cells, rule in zip(found.columns, rules, strict=True):
            if isinstance(cells, CellError):
                raise cells.located(rule.label, lambda place: where(found.ids[place]))
            delivered.append(rule.deliver(cells if order is None else cells.take(order), where))
        return delivered

    def _find(self, rows: np.ndarray, columns: Sequence[int], connection: Any) -> Found:
        """Its ids are places in ``rows``, and -1 for a row that nobody asked for."""
        keys = self._keys.at(rows)
        if not self._keys.is_one_integer or rows[-1] - rows[0] >= len(rows):
            return self._result.by_keys(connection, keys, columns)
        (wanted,) = keys
        found = self._result.by_range(connection, int(wanted[0]), int(wanted[-1]), columns)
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
                f"{self._result.label} in {self._database.label} since the source was made. Make "
                "the source again, and use a query that gives the same rows each time."
            )
        return np.argsort(ids)[-len(rows) :]
