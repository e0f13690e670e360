"""From the ``database`` argument to a database. A password goes no further than the driver."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote

from ...errors import DataError, missing_file, without_passwords
from ...storage.files import Stamp
from .database import Database
from .drivers.dbapi import CallableDatabase
from .drivers.sqlite import SQLiteDatabase

_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9]*)(?:\+\w+)?://(.*?)\s*", re.S)
_SECRET_OPTION = re.compile(r"(?<=[?&;])((?:ssl)?password)=([^&]*)&?", re.I)
_HOST = r"(?:\[[^\]@]*\]|[^:@/?,\[]*)(?::\d*)?"
_PLACE = re.compile(rf"{_HOST}(?:,{_HOST})*(?:/[^@?]*)?(?:\?(?:\w+=.*)?)?", re.S)
_FORMS = (
    'a "postgresql://" or "sqlite:///" URL, the path of a SQLite file, or a function that returns '
    "a DB-API connection"
)


def database_at(address: tuple[Any, ...]) -> Database:
    """It does not connect yet."""
    driver, *arguments = address
    if driver == "postgres":
        from .drivers.postgres import PostgresDatabase

        return PostgresDatabase(*arguments)
    return SQLiteDatabase(*arguments) if driver == "sqlite" else CallableDatabase(*arguments)


def address_of(given: Any) -> tuple[Any, ...]:
    """A driver's name, and its arguments. Pickles hold it."""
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
        return "postgres", *_split_secrets(url[2])
    if url and scheme == "sqlite" and url[2].startswith("/"):
        return _sqlite_address(url[2][1:])
    if not os.path.exists(text) and (
        url or "@" in text.partition(":")[2] or without_passwords(text) != text
    ):
        found = f"a {scheme}:// URL of this form" if url else "this text"
        raise ValueError(f"database must be {_FORMS}; {found} is none of them.")
    return _sqlite_address(text)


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
