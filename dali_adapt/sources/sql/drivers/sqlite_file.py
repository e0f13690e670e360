"""Noticing that a SQLite file has been cut short or written over, while commits remain welcome.

Only sqlite3 opens the file: closing a descriptor of our own would drop the process's locks on it.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from ....errors import DataError
from ....storage.files import Stamp
from ..database import Value
from ..syntax import quoted

_VERSION_AND_SIZE = """
    SELECT data_version, page_count * page_size
    FROM pragma_data_version, pragma_page_count, pragma_page_size"""
_SOME_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage LIMIT 32"
_UNLESS_HUGE = "CASE WHEN length({0}) > 100000 THEN length({0}) ELSE {0} END"
_OVERWRITTEN = "has been written to since it was opened, and not by a commit"


class Written(NamedTuple):
    size: int
    at: int


class Connection(sqlite3.Connection):
    """It remembers the file that its cached pages came from."""

    written: Written | None = None
    version: int | None = None  # a commit changes it; None where a checkpoint may be due
    held: tuple[int, int] | None = None  # at that version: the file's size, and a sample


class SQLiteFile:
    def __init__(self, stamp: Stamp) -> None:
        self.path, self._stamp = stamp.path, stamp
        self.size = written(self.path).size
        self._change: str | None = None  # once one connection has seen it, none may read on

    def check(self) -> None:
        self._stamp.check("the database")
        if self._change:
            self._refuse(self._change)

    def read(self, work: Callable[[Connection], Value], connection: Connection) -> Value:
        """What ``work`` gives or raises counts only if the file was sound from start to end."""
        before = written(self.path)
        if before == connection.written:
            try:
                found = work(connection)
            except Exception:
                if written(self.path) == before:
                    raise
            else:
                if written(self.path) == before:
                    return found
        with self._locked(connection):
            return work(connection)

    @contextlib.contextmanager
    def _locked(self, connection: Connection) -> Iterator[None]:
        """SQLite leaves a file alone that is being read, except to copy its log into it."""
        with snapshot(connection):
            version, size = connection.execute(_VERSION_AND_SIZE).fetchone()
            has_log = written(f"{os.path.realpath(self.path)}-wal").size > 0
            least = min(size, self.size) if has_log else size  # a log has the newest pages
            before = self._at_least(least)
            if version != connection.version:
                connection.held = None if has_log else (before.size, _sample(connection))
            elif before != connection.written:
                # A rollback or a touch changes the time too, but nothing else.
                now = before.size, _sample(connection)
                if now != connection.held:
                    self._refuse(_OVERWRITTEN)
            connection.written, connection.version = before, None if has_log else version
            try:
                yield
            finally:
                if self._at_least(least) != before and not has_log:
                    self._refuse(_OVERWRITTEN)

    def _at_least(self, size: int) -> Written:
        """SQLite would read zeros past the end."""
        self.check()
        if (now := written(self.path)).size < size:
            self._refuse(f"has been cut short, from {size:,} to {now.size:,} bytes")
        self.size = now.size
        return now

    def _refuse(self, change: str) -> NoReturn:
        self._change = change
        raise DataError(
            f"Cannot read the database: the file {self.path!r} {change}, so its rows cannot be "
            "trusted. Make the source again from a whole database."
        )


@contextlib.contextmanager
def snapshot(connection: sqlite3.Connection) -> Iterator[None]:
    """Within it, all queries see the rows of one moment."""
    if connection.in_transaction:
        yield
        return
    connection.execute("BEGIN")
    try:
        yield
    finally:
        connection.rollback()


def _sample(connection: sqlite3.Connection) -> int:
    """A hash of the first and last rows of some tables, as they are in the file now."""
    connection.execute("PRAGMA shrink_memory")  # drops the cached pages
    rows: list[object] = []
    for (table,) in connection.execute(_SOME_TABLES).fetchall():
        with contextlib.suppress(sqlite3.DatabaseError):  # such as a table without a rowid
            columns = connection.execute("SELECT name FROM pragma_table_info(?)", [table])
            values = ", ".join(_UNLESS_HUGE.format(quoted(name)) for (name,) in columns)
            for order in ("", "ORDER BY _rowid_ DESC"):
                rows += connection.execute(f"SELECT {values} FROM {quoted(table)} {order} LIMIT 2")
    return hash(tuple(rows))


def written(path: str) -> Written:
    try:
        status = os.stat(path)
    except OSError:
        return Written(0, 0)
    return Written(status.st_size, status.st_mtime_ns)
