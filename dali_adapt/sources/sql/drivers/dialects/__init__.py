"""What differs between databases that are reached through the DB-API."""

from __future__ import annotations

from ..link import Link
from .base import Dialect
from .duckdb import DuckDB
from .mysql import MySQL
from .postgres import Postgres
from .sqlite import SQLite

__all__ = ["DIALECTS", "Dialect", "SQLite", "dialect_of"]

DIALECTS = {kind.name: kind() for kind in (Dialect, DuckDB, MySQL, Postgres, SQLite)}


def dialect_of(link: Link) -> Dialect:
    return next((one for one in DIALECTS.values() if one.is_behind(link)), DIALECTS[Dialect.name])
