"""Connections: lent to one thread at a time, tried again when dropped, never shared by a fork."""

from __future__ import annotations

import contextlib
import re
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from ...errors import DataError, without_passwords
from ...runtime.allowance import OverAllowance
from ...runtime.process import on_fork
from ...runtime.threads import asked_to_stop
from .query import Query
from .syntax import Params

Value = TypeVar("Value")

RETRY_SECONDS = 30.0  # long enough for a server to restart
_MOST_DROPS = 8  # a query that ends its own connection must not be sent for ever
_LONGEST_PAUSE = 1.0

_CHECK_THE_QUERY = "Check the query and the names in it."
# By what the database has said. The first that matches counts.
_CURES = {
    "permission denied|command denied": "Use an account that may read it, or have it granted.",
    "does not exist|no such|unknown column|not found|syntax": _CHECK_THE_QUERY,
    "read.only transaction|readonly database": "Give a query that only reads.",
    "statement timeout|max_statement_time|maximum statement execution|lock timeout": (
        "Raise that timeout for the account, or make the query quicker."
    ),
    "binding|placeholder|format string|parameters|string formatting|index out of range": (
        "Check that params has a value of a plain type for each placeholder, and no more. Where "
        "placeholders are %s, write %% for a percent sign."
    ),
    "unable to parse date|(date|timestamp) too (large|small)": (
        "A time is infinite, or beyond the years 1 to 9999. Replace it in the query."
    ),
    "duplicate column name": "Give the columns of the result names of their own, with AS.",
    "closed the connection|terminating connection|lost connection|gone away": (
        "The connection was lost. Check that the database is up, and see its log."
    ),
    "division by zero|out of range|overflow|invalid input|conversion error|cannot convert": (
        "The query fails on a value in the data. Leave such rows out, or change the expression."
    ),
}

_databases: weakref.WeakSet[Database] = weakref.WeakSet()
# Closing one in a forked child would end its parent's session.
_inherited_connections: list[Any] = []


class Database(ABC):
    label: str  # never holds a password
    address: tuple[Any, ...]  # the arguments that make it again
    query_class: type[Query]
    hides_secrets = False  # whether its ``url``, if it has one, lacks a password that was given
    is_in_process = False  # whether a library in this process does the database's work
    keeps_connections = True  # between reads
    is_private = False  # whether only this thread can reach it, so that its rows have to be kept

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[Any]] = {}
        self._generation = 0
        self._down_since: float | None = None
        weakref.finalize(self, _close_all, self._idle)
        _databases.add(self)

    @abstractmethod
    def query(self, connection: Any, query: str, params: Params) -> Query:
        """What a table's name or a SELECT stands for."""

    def tables(self, connection: Any) -> list[tuple[str, bool]]:
        """The name of each that may be read, and whether it is a view."""
        return []

    def version(self) -> object:
        """What tells it from another database, and if it can be known, from its earlier self."""
        return self.label

    def released_key(self, connection: Any, query: Query, name: str) -> list[str]:
        """The default key that the first release found for the table that was named so."""
        return query.default_key(connection)

    @abstractmethod
    def _connect(self) -> Any: ...

    def _perform(self, work: Callable[[Any], Value], connection: Any) -> Value:
        return work(connection)

    def _was_dropped(self, error: Exception, connection: Any) -> bool:
        """Whether another connection may succeed. It is None where connecting failed."""
        return False

    def _borrower(self) -> Hashable:
        """Who may use the connections that this thread makes."""
        return None

    def run(self, work: Callable[[Any], Value], doing: str, *, patient: bool = True) -> Value:
        """Call ``work`` with a connection, and again with another if that one is dropped."""
        drops, pause = 0, 0.02
        while True:
            connection = None
            try:
                with self._gate(), self._lent() as connection:
                    self._down_since = None
                    return self._perform(work, connection)
            except (DataError, FileNotFoundError, MemoryError, OverAllowance, Warning):
                raise
            except Exception as error:
                if connection is not None and type(error) in (TypeError, ValueError):
                    raise  # about an argument, and not the driver's
                if connection is None:
                    # Shared, so that each batch does not wait for a dead server anew.
                    self._down_since = self._down_since or time.monotonic()
                drops += connection is not None
                waited = time.monotonic() - (self._down_since or time.monotonic())
                may_retry = patient and drops < _MOST_DROPS and waited < RETRY_SECONDS
                if not (may_retry and self._was_dropped(error, connection)) or asked_to_stop():
                    problem = self._problem(error, "connect to" if connection is None else doing)
                    break
            self.release()  # the idle ones have probably been dropped too
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise problem  # out here, so that it does not refer to the driver's error and arguments

    def release(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        self._generation += 1
        _close_all(self._idle)

    def __reduce__(self) -> Any:
        return type(self), self.address

    def _gate(self) -> contextlib.AbstractContextManager[Any]:
        return _fork_gate.reading() if self.is_in_process else contextlib.nullcontext()

    def _problem(self, error: Exception, doing: str) -> BaseException:
        said = without_passwords(str(error).strip())
        fitting = (cure for words, cure in _CURES.items() if re.search(words, said, re.I))
        cure = next(fitting, _CHECK_THE_QUERY)
        if doing == "connect to" and re.search("sqlite|duckdb", type(error).__module__):
            cure = "Check that it is a whole database, and that it may be read."
        elif doing == "connect to":
            cure = "Check the address and the account, and that the database is up."
        return DataError(f"Cannot {doing} {self.label}. {type(error).__name__}: {said}\n{cure}")

    @contextlib.contextmanager
    def _lent(self) -> Iterator[Any]:
        generation = self._generation
        try:
            connection = self._idle.get(self._borrower(), []).pop()
        except IndexError:
            connection = self._connect()
        sound = False
        try:
            yield connection
            sound = True
        except OverAllowance:
            sound = True
            raise
        finally:
            if sound and self.keeps_connections:
                self._idle.setdefault(self._borrower(), []).append(connection)
            else:
                _close(connection)
            if generation != self._generation:
                _close_all(self._idle)


def abandon(connection: Any) -> None:
    """For a connection that this process has inherited from its parent."""
    _inherited_connections.append(connection)


def _close(connection: Any) -> None:
    with contextlib.suppress(Exception):
        connection.close()


def _close_all(idle: dict[Hashable, list[Any]]) -> None:
    for borrower in list(idle):
        connections = idle.pop(borrower, [])
        with contextlib.suppress(IndexError):  # none left
            while True:
                _close(connections.pop())


class _ForkGate:
    """Makes a fork wait for the reads under way. SQLite keeps locks of its own in memory, and a
    child would inherit them taken, with no thread to let go."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[int] = []
        self._forking = False
        on_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._readers.append(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(threading.get_ident())
                self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self._forking = True
            self._changed.wait_for(lambda: set(self._readers) <= {threading.get_ident()})
        for database in list(_databases):
            if database.is_in_process:
                database.release()

    def _open(self) -> None:
        with self._changed:
            self._forking = False
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed, self._forking = threading.Condition(), False
        for database in list(_databases):
            for connections in database._idle.values():
                _inherited_connections.extend(connections)
                connections.clear()
            database._idle.clear()


_fork_gate = _ForkGate()
