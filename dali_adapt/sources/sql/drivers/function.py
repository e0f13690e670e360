"""Databases behind connections that the user's code makes."""

from __future__ import annotations

import contextlib
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from ....errors import DataError
from ....runtime.process import Owner, on_fork
from .. import released
from ..database import Database, Value, abandon
from ..query import Query
from ..syntax import Params
from .dbapi import CursorQuery
from .dialects import DIALECTS, Dialect, SQLite, dialect_of
from .link import Link
from .sqlite_lock import LockWait

_one_at_a_time = threading.Lock()
_forked_at = [0.0]
on_fork(after_in_child=lambda: _forked_at.append(time.time()))


class LinkedDatabase(Database):
    """Its connections are Links."""

    is_in_process = True  # it may be
    query_class = CursorQuery

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self._dialect = DIALECTS[Dialect.name]  # until a connection has told
        self._lock_wait = LockWait(label)

    @abstractmethod
    def _connect(self) -> Link: ...

    def query(self, connection: Any, query: str, params: Params) -> Query:
        return CursorQuery.of(connection, query, params, self.label)

    def _perform(self, work: Callable[[Any], Value], connection: Any) -> Value:
        dialect = self._dialect = dialect_of(connection)

        def read() -> Value:
            with dialect.reading(connection):
                return work(connection)

        return self._lock_wait.through(read) if isinstance(dialect, SQLite) else read()

    def _borrower(self) -> Hashable:
        return threading.current_thread()  # many drivers insist

    def _was_dropped(self, error: Exception, connection: Any) -> bool:
        return self._dialect.may_pass(error)


class CallableDatabase(LinkedDatabase):
    def __init__(self, make: Callable[[], Any]) -> None:
        named = getattr(make, "func", make)  # a partial's repr would show its arguments
        super().__init__(f"the database from {getattr(named, '__name__', type(named).__name__)}()")
        self._make, self.address = make, (make,)
        self._lends_one: bool | None = None
        self._owner = Owner()

    def released_key(self, connection: Any, query: Query, name: str) -> list[str]:
        key = released.primary_key(connection.ask, name, isinstance(self._dialect, SQLite))
        return [column for column in key if column in query.names]

    def _connect(self) -> Link:
        connection = self._make()
        if not hasattr(connection, "cursor"):
            raise DataError(
                f"The function given as database returned a {type(connection).__name__}, which is "
                "not a DB-API connection. Have it return one, or give a SQLAlchemy engine itself."
            )
        if hasattr(connection, "dbapi_connection"):
            return self._from_pool(connection)
        if self._lends_one is None:
            other = self._make()
            self._lends_one = other is connection
            if not self._lends_one:
                other.close()
        if self._lends_one and not self._owner.is_here:
            raise DataError(
                "The function given as database returns the same connection each time, and that "
                "cannot cross into another process. Have it open a new one."
            )
        return Link(connection, is_own=not self._lends_one)

    def _from_pool(self, connection: Any) -> Link:
        """A SQLAlchemy pool may hold too few for all threads, so each goes back after its read."""
        from .alchemy_recipe import opened_at

        self.keeps_connections = False
        while opened_at(connection) < _forked_at[-1]:  # the parent's
            connection.detach()
            abandon(connection)
            connection = self._make()
        return Link(connection, is_own=True)

    def _gate(self) -> contextlib.AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        stack.enter_context(super()._gate())
        if self._lends_one:
            stack.enter_context(_one_at_a_time)
        return stack
