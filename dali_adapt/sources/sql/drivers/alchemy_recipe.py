"""What a SQLAlchemy engine was made of: enough to make it again in another process, and to tell
whether a driver of our own would reach the same database in the same way.

SQLAlchemy publishes neither an engine's ``connect_args`` nor its listeners, so this is the one file
that uses its private names.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import sqlalchemy
from sqlalchemy.engine.events import ConnectionEvents, DialectEvents
from sqlalchemy.pool.events import PoolEvents

from ....errors import missing_file

_HARMLESS_OPTIONS = {"isolation_level", "postgresql_readonly", "logging_token", "stream_results"}
_HARMLESS_ARGUMENTS = {
    "sqlite": {"check_same_thread", "timeout", "isolation_level", "cached_statements"},
    "postgresql": {"prepare_threshold", "autocommit"},
}


class LiveEngine:
    """It pickles as a dict for ``engine_from``."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __reduce__(self) -> Any:
        engine, recipe = self.engine, _recipe(self.engine)
        url = engine.url.set(database=path) if (path := _sqlite_path(engine)) else engine.url
        parts = (url.drivername, url.username, url.password, url.host, url.port, url.database)
        return dict, ({**recipe, "url": (*parts, dict(url.query))},)


def engine_from(recipe: dict[str, Any]) -> Any:
    engine = sqlalchemy.create_engine(
        sqlalchemy.URL.create(*recipe["url"]),
        poolclass=sqlalchemy.NullPool,
        connect_args=recipe["connect_args"],
        execution_options=recipe["execution_options"],
        **({"creator": recipe["creator"]} if recipe["creator"] else {}),
    )
    of_all_engines = list(_listeners(engine))
    for name, listener, options in recipe["listeners"]:
        if (name, listener, options) not in of_all_engines:
            sqlalchemy.event.listen(engine, name, listener, **options)
    return engine


def plain_place(engine: Any) -> str | dict[str, Any] | None:
    """The path of a SQLite file or libpq's options, where the engine adds nothing to them."""
    recipe, path = _recipe(engine), _sqlite_path(engine)
    if (file := path or _file_of_uri(engine)) and not os.path.exists(file):
        raise missing_file(file)  # connecting would make it
    if (
        recipe["creator"]
        or recipe["listeners"]
        or set(recipe["execution_options"]) - _HARMLESS_OPTIONS
        or isinstance(engine.pool, sqlalchemy.StaticPool)  # its one session may have been changed
    ):
        return None
    added = set(recipe["connect_args"]) - _HARMLESS_ARGUMENTS.get(engine.name, set())
    arguments, options = _connect_arguments(engine)
    if path:
        return None if added or options.get("detect_types") else path
    if engine.name != "postgresql" or engine.driver not in ("psycopg", "psycopg2"):
        return None
    if any(arguments) or {"client_encoding", "context"}.intersection(added):
        return None
    ignored = {"context", *_HARMLESS_ARGUMENTS["postgresql"]}
    options = {name: value for name, value in options.items() if name not in ignored}
    return options if all(isinstance(value, (str, int)) for value in options.values()) else None


def opened_at(pooled: Any) -> float:
    """When a pool's connection was made, by ``time.time``."""
    return float(getattr(pooled._connection_record, "starttime", math.inf))


def _recipe(engine: Any) -> dict[str, Any]:
    creator = engine.pool._creator
    from_url = engine.dialect.create_connect_args(engine.url)[1]
    added = {
        name: value
        for name, value in _connect_arguments(engine)[1].items()
        if name not in from_url or from_url[name] != value
    }
    if encoding := getattr(engine.dialect, "client_encoding", None):
        added["client_encoding"] = encoding
    return {
        "creator": None if _is_sqlalchemys(creator) else creator,
        "connect_args": added,
        "execution_options": dict(engine.get_execution_options()),
        "listeners": list(_listeners(engine)),
    }


def _connect_arguments(engine: Any) -> tuple[list[Any], dict[str, Any]]:
    """Those that the driver's ``connect`` gets."""
    if not _is_sqlalchemys(creator := engine.pool._creator):
        return [], {}
    held = inspect.getclosurevars(creator).nonlocals
    return list(held["cargs" if "cargs" in held else "cargs_tup"]), dict(held["cparams"])


def _sqlite_path(engine: Any) -> str | None:
    arguments, options = _connect_arguments(engine)
    is_path = engine.driver == "pysqlite" and arguments and not options.get("uri")
    return arguments[0] if is_path and arguments[0] != ":memory:" else None


def _file_of_uri(engine: Any) -> str | None:
    arguments, options = _connect_arguments(engine)
    if engine.driver != "pysqlite" or not options.get("uri"):
        return None
    uri = urlsplit(arguments[0])
    is_in_memory = uri.path == ":memory:" or "mode=memory" in uri.query or "vfs=" in uri.query
    return unquote(uri.path) if uri.scheme == "file" and not is_in_memory else None


def _listeners(engine: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The user's, with the event's name and the options for ``listen``."""
    owners = {DialectEvents: engine.dialect, PoolEvents: engine.pool, ConnectionEvents: engine}
    for events, owner in owners.items():
        for name, _ in inspect.getmembers(events, inspect.isfunction):
            if name.startswith("_"):
                continue
            for listener in getattr(owner.dispatch, name):
                inner = _unwrapped(listener)
                returns = inner is listener and name in ("before_execute", "before_cursor_execute")
                if not _is_sqlalchemys(inner):
                    yield name, inner, {"retval": True} if returns else {}


def _unwrapped(listener: Any) -> Any:
    if not (_is_sqlalchemys(listener) and inspect.isfunction(listener)):
        return listener
    held = inspect.getclosurevars(listener).nonlocals
    inner = held.get("orig_fn") or held.get("fn")
    return _unwrapped(inner) if callable(inner) else listener


def _is_sqlalchemys(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("sqlalchemy.")
