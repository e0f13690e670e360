"""From the ``database`` argument to a database. A password goes no further than the driver."""

from __future__ import annotations

import importlib.util
import os
import re
from typing import Any
from urllib.parse import unquote

from ...errors import DataError, missing_file, without_passwords
from ...storage.files import Stamp
from .database import Database
from .drivers.function import CallableDatabase
from .drivers.sqlite import SQLiteDatabase

_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9]*)(?:\+\w+)?://(.*?)\s*", re.S)
_SECRET_OPTION = re.compile(r"(?<=[?&;])((?:ssl)?password)=([^&]*)&?", re.I)
_HOST = r"(?:\[[^\]@]*\]|[^:@/?,\[]*)(?::\d*)?"
_PLACE = re.compile(rf"{_HOST}(?:,{_HOST})*(?:/[^@?]*)?(?:\?(?:\w+=.*)?)?", re.S)
_LIBPQ = re.compile(r"\s*(?:\w+\s*=.*\s)?(?:host|hostaddr|dbname|service|user|password)\s*=", re.S)
_FORMS = (
    'a URL such as "postgresql://", "mysql+pymysql://" or "sqlite:///", a SQLAlchemy engine, the '
    "path of a SQLite file, or a function that returns a DB-API connection"
)


def database_at(address: tuple[Any, ...]) -> Database:
    """It does not connect yet."""
    driver, *arguments = address
    if driver == "postgres":
        from .drivers.postgres import PostgresDatabase

        return PostgresDatabase(*arguments)
    if driver == "sqlalchemy":
        from .drivers.alchemy import EngineDatabase

        return EngineDatabase(*arguments)
    return SQLiteDatabase(*arguments) if driver == "sqlite" else CallableDatabase(*arguments)


def address_of(given: Any) -> tuple[Any, ...]:
    """A driver's name, and its arguments. Pickles hold it."""
    if _is_sqlalchemys(given):
        return _engine_address(given)
    if getattr(given, "__name__", "") == "raw_connection" and _is_sqlalchemys(
        engine := getattr(given, "__self__", None)
    ):
        return _engine_address(engine, plain=False)
    if hasattr(given, "cursor"):
        raise TypeError(
            "database is an open connection, but each thread and process needs its own. "
            f"Give {_FORMS}."
        )
    if callable(given):
        return "dbapi", given
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"database must be {_FORMS}, not a {type(given).__name__}")
    text = os.fsdecode(given)
    url = _URL.fullmatch(text)
    scheme = url[1].lower() if url else None
    if url and scheme in ("postgresql", "postgres"):
        shown, secrets = _split_secrets(url[2])
        if "+" in text.partition(":")[0]:  # in SQLAlchemy's options, + is a space
            place, mark, options = shown.partition("?")
            shown = place + mark + options.replace("+", "%20")
        return "postgres", shown, secrets
    if url and scheme == "sqlite":
        path = url[2][1:]
        if not url[2].startswith("/") or path in ("", ":memory:"):
            raise ValueError(
                "database is a sqlite:// URL that names no file. Write sqlite:///path, or for a "
                "database in memory give its engine."
            )
        if os.path.exists(os.path.expanduser(path)) or not re.search("[?%]", path):
            return _sqlite_address(path)
    if os.path.exists(text):
        return _sqlite_address(text)
    if url:
        if url[2].partition(":")[2].count("@") > 1:  # a part of the password would be the host
            raise ValueError("database is a URL with an @ in its password. Write %40 for it.")
        return _engine_address(text.strip())
    if is_libpq_string(text):
        return _libpq_address(text)
    if "@" in text.partition(":")[2] or without_passwords(text) != text:
        raise ValueError(f"database must be {_FORMS}; this text is none of them.")
    return _sqlite_address(text)


def is_libpq_string(text: str) -> bool:
    return _LIBPQ.match(text) is not None


def _libpq_address(text: str) -> tuple[Any, ...]:
    from .drivers.postgres import libpq_arguments

    if (arguments := libpq_arguments(text)) is None:
        raise ValueError(
            "database is not a libpq string of the form host=... port=... dbname=... user=.... "
            "Check its keywords, and put a value with spaces in single quotes."
        )
    return "postgres", *arguments


def _is_sqlalchemys(given: Any) -> bool:
    return any(kind.__module__.startswith("sqlalchemy.") for kind in type(given).__mro__)


def _engine_address(given: Any, *, plain: bool = True) -> tuple[Any, ...]:
    """With ``plain``, a driver of our own takes over where it reaches the same database."""
    from .drivers.alchemy import engine_of
    from .drivers.alchemy_recipe import LiveEngine, plain_place

    engine = engine_of(given)
    place = plain_place(engine) if plain else None
    if isinstance(place, str):
        return _sqlite_address(place)
    if place is not None and importlib.util.find_spec("psycopg"):
        from .drivers.postgres import libpq_arguments

        if arguments := libpq_arguments(**place):
            return "postgres", *arguments
    return "sqlalchemy", LiveEngine(engine)


def _sqlite_address(path: str) -> tuple[Any, ...]:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(path):
        raise missing_file(path)
    if os.path.isdir(path):
        raise DataError(f"{path!r} is a folder. Name a SQLite file.")
    return "sqlite", tuple(Stamp.of(path, live=True)._replace(size=0))  # VACUUM shrinks a file


def _split_secrets(rest: str) -> tuple[str, dict[str, str]]:
    """A URL that is safe to show, and what was taken out. A password may hold @, / or ?."""
    account, _, place = rest.rpartition("@")
    starts = [0, *(mark.end() for mark in re.finditer("@", account))] if account else []
    # An @ within an option would make a host of what follows it, and send the password there.
    within_option = any(
        _PLACE.fullmatch(account, at) and re.match(r"[^?]*/.*\?", account[at:]) for at in starts
    )
    if within_option or not _PLACE.fullmatch(place):
        raise ValueError(
            "database is not a PostgreSQL URL of the form "
            "postgresql://user:password@host:port/database?option=value. Write %40 for any other @."
        )
    user, colon, password = account.partition(":")
    secrets = {"password": unquote(password)} if colon else {}
    secrets.update((name.lower(), unquote(value)) for name, value in _SECRET_OPTION.findall(place))
    place = _SECRET_OPTION.sub("", place).rstrip("?&;")
    return f"postgresql://{user}{'@' if user else ''}{place}", secrets
