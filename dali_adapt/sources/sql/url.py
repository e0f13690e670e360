"""From the ``database`` argument to a database. A password goes no further than the driver."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote

from .database import Database, without_passwords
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


def database_for(given: Any) -> Database:
    if hasattr(given, "cursor"):
        raise TypeError(
            "database is an open connection, but each thread and process needs its own. "
            f"Give {_FORMS}."
        )
    if callable(given):
        return CallableDatabase(given)
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"database must be {_FORMS}, not a {type(given).__name__}")
    text = os.fsdecode(given)
    url = _URL.fullmatch(text)
    scheme = url[1].lower() if url else None
    if url and scheme in ("postgresql", "postgres"):
        from .drivers.postgres import PostgresDatabase

        return PostgresDatabase(*_split_secrets(url[2]))
    if url and scheme == "sqlite" and url[2].startswith("/"):
        return SQLiteDatabase(url[2][1:])
    if not os.path.exists(text) and (
        url or "@" in text.partition(":")[2] or without_passwords(text) != text
    ):
        found = f"a {scheme}:// URL of this form" if url else "this text"
        raise ValueError(f"database must be {_FORMS}; {found} is none of them.")
    return SQLiteDatabase(text)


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
    return f"postgresql://{user}{'@' * bool(user)}{place}", secrets
