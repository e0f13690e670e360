import contextlib
import functools
import sqlite3
import uuid

import pytest

from benchmarks import servers
from dali_adapt import SQLSource

from ...helpers import require, unavailable


class Database:
    """One that a test writes to and asks through its own driver. Statements use ? marks."""

    def __init__(self, name, address, connection):
        self.name, self.address, self.connection = name, address, connection
        self.mark = "%s" if name in ("postgres", "mariadb") else "?"

    def run(self, sql, *params):
        if params and self.mark == "%s":
            sql = sql.replace("%", "%%").replace("?", "%s")
        cursor = self.connection if self.name == "duckdb" else self.connection.cursor()
        cursor.execute(sql, *[params] * bool(params))
        return list(cursor.fetchall()) if cursor.description else None

    def table(self, definition, rows, name="t"):
        self.run(f"CREATE TABLE {name} ({definition})")
        self.run("BEGIN")
        for row in rows:
            self.run(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", *row)
        self.run("COMMIT")

    def source(self, *arguments, **options):
        return SQLSource(self.address, *arguments, **options)


@pytest.fixture
def postgres(cluster):
    psycopg, name = require("psycopg"), f"test_{uuid.uuid4().hex}"
    with psycopg.connect(cluster.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    url = f"{cluster.url.rpartition('/')[0]}/{name}"
    with contextlib.closing(psycopg.connect(url, autocommit=True)) as connection:
        yield Database("postgres", url, connection)
    with psycopg.connect(cluster.url, autocommit=True) as connection:  # before it reaches the disk
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def sqlite(tmp_path):
    path = tmp_path / "a 100%?.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        yield Database("sqlite", path, connection)


def connect_to_duckdb(path):
    return require("duckdb").connect(path)


@pytest.fixture
def duckdb(tmp_path):
    connect = functools.partial(connect_to_duckdb, str(tmp_path / "a.duckdb"))
    with connect() as connection:
        yield Database("duckdb", connect, connection)


@pytest.fixture(params=["postgres", "sqlite", "duckdb"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def mariadb_port():
    if servers.MARIADB.find() is None:
        unavailable("MariaDB is not installed; make test installs it")
    with servers.throwaway_mariadb() as port:
        yield port


@pytest.fixture
def mariadb(mariadb_port):
    name, options = (
        f"test_{uuid.uuid4().hex}",
        {"host": "127.0.0.1", "port": mariadb_port, "ssl_disabled": True},
    )
    with require("pymysql").connect(user="root", autocommit=True, **options) as connection:
        database = Database(
            "mariadb",
            f"mysql+pymysql://root@127.0.0.1:{mariadb_port}/{name}?ssl_disabled=true",
            connection,
        )
        database.run(f"CREATE DATABASE {name}")
        database.run(f"USE {name}")
        database.options = {**options, "user": "root", "database": name}
        yield database


@pytest.fixture(scope="session")
def pgbouncer_port(cluster):
    if servers.PGBOUNCER.find() is None:
        unavailable("PgBouncer is not installed; make test installs it")
    with servers.throwaway_pgbouncer(cluster.port) as port:
        yield port
