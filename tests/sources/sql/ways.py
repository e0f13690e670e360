"""The ways in which people reach a database."""

import functools
import sqlite3

from ...helpers import require

WAYS = {
    "sqlite": ["path", "sqlite3", "engine", "engine with a listener"],
    "postgres": ["url", "psycopg", "psycopg2", "engine", "engine with a listener", "pool"],
    "duckdb": ["function"],
    "mariadb": ["url", "pymysql", "connector", "connector engine"],
}


def every_way(*names):
    return [(name, way) for name in names or WAYS for way in WAYS[name]]


def on_connect(connection, record):
    """It does nothing, but nobody can know that."""


def engine_of(database, driver="psycopg2", **options):
    sqlalchemy = require("sqlalchemy")
    if database.name == "sqlite":
        url = sqlalchemy.URL.create("sqlite", database=str(database.address))
    else:
        url = database.address.replace("postgresql:", f"postgresql+{driver}:")
    return sqlalchemy.create_engine(url, **options)


def reach(database, way):
    """The argument for SQLSource."""
    if way in ("path", "url", "function"):
        return database.address
    if way == "sqlite3":
        return functools.partial(sqlite3.connect, database.address)
    if way in ("psycopg", "psycopg2"):
        return functools.partial(require(way).connect, database.address)
    if way == "pymysql":
        return functools.partial(require(way).connect, **database.options)
    if way == "connector":
        return functools.partial(require("mysql.connector").connect, **database.options)
    if way == "connector engine":
        url = database.address.replace("mysql+pymysql", "mariadb+mysqlconnector")
        return require("sqlalchemy").create_engine(url)
    if way == "pool":
        engine = engine_of(database, pool_size=1, max_overflow=0)
        return lambda: engine.raw_connection()
    if way == "engine":
        return engine_of(database)
    engine = engine_of(database, "psycopg")
    require("sqlalchemy").event.listen(engine, "connect", on_connect)
    return engine
