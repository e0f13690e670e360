"""SQLite, through Python's own sqlite3.

A second copy of SQLite in the process, such as ADBC's, would break the file locks of the first.
"""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ....errors import DataError
from ....storage.files import Stamp
from ..database import Database, Value
from ..params import plain_params, refuse_params, time_as_text
from ..query import Query, no_table_error
from ..syntax import SQLITE, Params, has_list_placeholder, is_name, name_parts
from ..texts import decoded
from .sqlite_file import Connection, SQLiteFile, written
from .sqlite_lock import LockWait
from .sqlite_query import SQLiteQuery

# For each connection. A shuffle gains little from a cache unless that holds the whole file.
_PAGE_CACHE_KIB, _MOST_CACHED_WHOLE_KIB = 8 << 10, 32 << 10
_TABLES = "SELECT name, type = 'view' FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY 1"


class SQLiteDatabase(Database):
    is_in_process = True
    query_class = SQLiteQuery

    def __init__(self, stamp: tuple[Any, ...]) -> None:
        super().__init__()
        self._file, self.address = SQLiteFile(Stamp(*stamp)), (stamp,)
        self.label = repr(self._file.path)
        self._lock_wait = LockWait(self.label, partial(written, self._file.path))

    def version(self) -> object:
        files = (written(os.path.realpath(self._file.path) + end) for end in ("", "-wal"))
        return [tuple(file) for file in files if file.size]

    def tables(self, connection: Any) -> list[tuple[str, bool]]:
        return list(connection.execute(_TABLES))

    def query(self, connection: Any, query: str, params: Params) -> Query:
        tables = [name for name, _ in self.tables(connection)]
        first, *rest = parts = name_parts(query)
        bare = ".".join(rest if rest and first.lower() == "main" else parts)
        # SQLite tells letters beyond ASCII apart by their case, so an exact name comes first.
        named = [wanted for wanted in (query, bare) if wanted in tables]
        named += [t for wanted in (query, bare) for t in tables if t.lower() == wanted.lower()]
        if named:
            refuse_params(params, named[0])
            return SQLiteQuery(connection, named[0], query, None)
        if is_name(query, SQLITE):
            raise no_table_error(query, self.label, tables)
        params = plain_params(params, time_as_text)
        if has_list_placeholder(query, params, SQLITE):
            from .alchemy import in_style

            query, params = in_style(query, params, "sqlite", SQLITE)
        return SQLiteQuery(connection, None, query, params)

    def _gate(self) -> Any:
        self._file.check()
        return super()._gate()

    def _perform(self, work: Callable[[Any], Value], connection: Any) -> Value:
        return self._lock_wait.through(partial(self._file.read, work, connection))

    def _connect(self) -> sqlite3.Connection:
        try:
            return self._lock_wait.through(partial(self._open, "mode=ro"))
        except sqlite3.OperationalError:
            # In WAL mode even a reader makes files beside the database. Where nobody may, and no
            # log is there, nobody is writing either.
            path = self._file.path
            if os.access(os.path.dirname(path), os.W_OK) or os.path.exists(f"{path}-wal"):
                raise
            return self._open("immutable=1")

    def _open(self, options: str) -> sqlite3.Connection:
        uri = f"{Path(self._file.path).as_uri()}?{options}"
        connection = sqlite3.connect(
            uri,
            timeout=0,  # LockWait waits
            isolation_level=None,
            check_same_thread=False,
            factory=Connection,
            uri=True,
        )
        try:
            connection.text_factory = decoded
            connection.create_function("regexp", 2, _regexp, deterministic=True)
            connection.execute("PRAGMA mmap_size = 0")  # a mapped file that shrinks gives SIGBUS
            whole = self._file.size * 9 // 8 >> 10  # a cached page has a header
            cached = max(_PAGE_CACHE_KIB, whole if whole <= _MOST_CACHED_WHOLE_KIB else 0)
            connection.execute(f"PRAGMA cache_size = -{cached}")
            connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
        except BaseException:
            connection.close()
            raise
        return connection

    def _problem(self, error: Exception, doing: str) -> BaseException:
        if str(error) == "interrupted":
            return KeyboardInterrupt()
        if type(error) is sqlite3.DatabaseError:  # its subclasses are for everything but damage
            return DataError(
                f"Cannot {doing} {self.label}: {error}. The file is damaged, cut short or being "
                "written over. Make the source again from a whole database."
            )
        return super()._problem(error, doing)


def _regexp(pattern: str, text: str | None) -> bool | None:
    """SQLite leaves REGEXP to the program, and a SQLAlchemy engine has it."""
    return None if text is None else re.search(pattern, text) is not None
