"""Any database that SQLAlchemy reaches. Connections are made as the engine's pool makes them, but
beside it, so that the user's pool neither runs dry nor gets a changed session back."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ....errors import MissingExtraError, without_passwords
from ..params import plain_params
from ..query import Table
from ..syntax import (
    IN_NAME,
    STANDARD,
    Lexer,
    Params,
    has_named_placeholders,
    is_name,
    is_several,
    name_parts,
    quoted,
)
from .dialects import dialect_of
from .function import LinkedDatabase
from .link import Link, doubles_percent

try:
    import sqlalchemy
except ImportError as error:
    raise MissingExtraError(
        f"This database, or its :name placeholders, need SQLAlchemy, which cannot be imported "
        f"({error}). Install the extra dali-adapt[sql]."
    ) from error

from .alchemy_recipe import LiveEngine, engine_from

_COLON = "\0"  # stands for one that SQLAlchemy must not take for a placeholder's


def in_style(sql: str, params: Any, dialect: Any, lexer: Lexer = STANDARD) -> tuple[str, Params]:
    """From ``:name`` to the placeholders of a dialect, which may be given by its name."""
    if isinstance(dialect, str):
        dialect = sqlalchemy.dialects.registry.load(dialect)()
    # SQLAlchemy knows neither quotes nor comments, and overlooks a name before "::".
    sql = lexer.sub(
        lambda token: _masked(token) if token["quoted"] or token["comment"] else token[0], sql
    )
    sql = re.sub(r"(?<![:\w]):\w+(?=::)", r"\g<0> ", sql)
    lists = {}

    def listing(match: re.Match[str]) -> str:
        name = match["bare"] or match["name"]
        value = params.get(name)
        if not is_several(value):
            return f"{match['not'] or ''}IN (:{name})"
        if dialect.name == "postgresql" and not len(value):  # SQLAlchemy's is a list of integers
            return "<> ALL('{}')" if match["not"] else "= ANY('{}')"
        lists[name] = plain_params(list(value))
        return f"{match['not'] or ''}IN :{name}"

    text = sqlalchemy.text(IN_NAME.sub(listing, sql))
    names = list(text.compile().params)
    for name in set(names).difference(params):
        raise ValueError(f"params has no value for the placeholder :{name}")
    untyped = sqlalchemy.types.NullType()  # as execute() has it: the driver adapts the value
    values = [
        sqlalchemy.bindparam(name, lists.get(name, params[name]), untyped, expanding=name in lists)
        for name in names
    ]
    options = {"render_postcompile": True}
    compiled = text.bindparams(*values).compile(dialect=dialect, compile_kwargs=options)
    sql = str(compiled).replace(_COLON, ":")
    if compiled.positional:
        return sql, [compiled.params[name] for name in compiled.positiontup or ()]
    return sql, dict(compiled.params)


def _masked(token: re.Match[str]) -> str:
    """A colon after a backslash has been escaped for SQLAlchemy already."""
    return re.sub(r"(?<!\\):", _COLON, token[0])


def engine_of(given: Any) -> Any:
    """From a URL, or an engine itself. It does not connect yet."""
    if isinstance(given, sqlalchemy.Engine) and not given.dialect.is_async:
        return given
    if not isinstance(given, (str, sqlalchemy.URL)):
        raise TypeError(
            f"database is a SQLAlchemy {type(given).__name__}, but each thread and process needs "
            "a connection of its own, and one that is not async. Give the URL, or an engine from "
            "create_engine."
        )
    try:
        url = sqlalchemy.make_url(given)
    except (sqlalchemy.exc.ArgumentError, ValueError):  # its message may quote the password
        raise ValueError(
            "database is not a URL of the form dialect+driver://user:password@host:port/database."
        ) from None
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    try:
        return engine_of(sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool))
    except ImportError as error:
        raise MissingExtraError(
            f"A {url.drivername}:// URL needs a driver that cannot be imported ({error}). Install "
            "it, or name one that you have, as in mysql+pymysql://."
        ) from None
    except sqlalchemy.exc.NoSuchModuleError:
        raise ValueError(
            f"database is a {url.drivername}:// URL, but SQLAlchemy knows no such database or "
            "driver. Check its spelling, or install the package that adds it."
        ) from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise ValueError(f"database cannot be used: {without_passwords(str(error))}") from None


class EngineDatabase(LinkedDatabase):
    def __init__(self, given: LiveEngine | dict[str, Any]) -> None:
        self._engine = given.engine if isinstance(given, LiveEngine) else engine_from(given)
        url = self._engine.url
        super().__init__(repr(_bare(url).set(query={}).render_as_string()))
        hidden = [name for name in url.query if re.search("pass|pwd|secret|token|odbc", name, re.I)]
        self.url = _bare(url).difference_update_query(hidden).render_as_string()
        self.hides_secrets = bool(hidden or url.password)
        self.address = (given,)
        self._is_probed = not isinstance(given, LiveEngine)  # a private one is never pickled
        self._only_link: Link | None = None

    def tables(self, connection: Any) -> list[tuple[str, bool]]:
        inspector = connection.inspector()
        views = [(name, True) for name in inspector.get_view_names()]
        return sorted([*((name, False) for name in inspector.get_table_names()), *views])

    def release(self) -> None:
        self._only_link = None
        super().release()

    def _connect(self) -> Link:
        if not self._is_probed:
            self.is_private, self._is_probed = self._has_one_connection(), True
        if self.is_private:
            self._only_link = self._only_link or EngineLink(self._engine.connect(), is_own=False)
            return self._only_link
        pooled = self._engine.pool.recreate().connect()
        link = EngineLink(sqlalchemy.Connection(self._engine, pooled), is_own=True)
        pooled.detach()  # so that closing it ends it
        if "psycopg" in link.packages:
            link.driver.prepare_threshold = None  # a statement would stay in a pooler's session
        if self._engine.name == "sqlite":
            link.driver.execute("PRAGMA query_only = ON")
        return link

    def _has_one_connection(self) -> bool:
        """Whether a new connection would miss what the engine's own one sees."""
        engine = self._engine
        if isinstance(engine.pool, sqlalchemy.StaticPool):
            return True
        with contextlib.ExitStack() as stack:
            first, second = (
                stack.enter_context(contextlib.closing(engine.pool.recreate().connect()))
                for _ in range(2)
            )
            if first.dbapi_connection is second.dbapi_connection:
                return True
            first.detach()
            second.detach()
            if engine.name == "sqlite":
                return not Link(first, is_own=False).ask("PRAGMA database_list")[0][2]
        return engine.name == "duckdb" and (engine.url.database or ":memory:") == ":memory:"


class EngineLink(Link):
    """Statements go through SQLAlchemy, so that the engine's listeners see them."""

    def __init__(self, connection: Any, *, is_own: bool) -> None:
        super().__init__(connection.connection, is_own=is_own)
        self.connection = connection
        if "mysql" not in self.packages:
            self.style = connection.dialect.paramstyle

    def inspector(self) -> Any:
        return sqlalchemy.inspect(self.connection)

    def columns(self, table: str) -> list[tuple[str, str, bool]]:
        """Each one's name and type, and whether it is of the primary key. None are known of a
        table that may not be reflected."""
        try:
            inspector = self.inspector()
            key = inspector.get_pk_constraint(table)["constrained_columns"]
            columns = inspector.get_columns(table)
        except sqlalchemy.exc.SQLAlchemyError:
            return []
        return [(one["name"], str(one["type"]), one["name"] in key) for one in columns]

    def count_rows(self, table: str) -> int | None:
        counting = sqlalchemy.select(sqlalchemy.func.count()).select_from(sqlalchemy.table(table))
        try:
            return int(self.connection.scalar(counting))
        except sqlalchemy.exc.DBAPIError:  # it may not be read
            return None

    def quote(self, name: str, mark: str) -> str:
        written: str = self.connection.dialect.identifier_preparer.quote_identifier(name)
        return written.replace("%%", "%") if self._is_doubled() else written

    def _is_doubled(self) -> bool:
        """Whether SQLAlchemy writes %% for %. Some versions do for a driver that wants none."""
        return "%%" in self.connection.dialect.identifier_preparer.quote_identifier("%")

    def table_name(self, query: str) -> str:
        schemas = self.connection.get_execution_options().get("schema_translate_map")
        if not schemas or not is_name(query):
            return query
        *outer, name = name_parts(query)
        if (schema := outer[-1] if outer else None) not in schemas:
            return query
        return ".".join(map(quoted, filter(None, [schemas[schema], name])))

    def table_rows(self, table: Table) -> str:
        if self.connection.dialect.name == "sqlite" and not table.key:
            *schema, name = table.parts
            catalog = ".".join([*map(quoted, schema), "sqlite_master"])
            sql = f"SELECT 1 FROM {catalog} WHERE type = 'table' AND name = ? COLLATE NOCASE"
            if self.ask(sql, name):
                return f"{table.sql} ORDER BY _rowid_"  # the order that it has as a file
        return table.sql

    def primary_key(self, table: Table) -> list[str]:
        """Reflection needs the whole table granted, and on SQLite takes a temporary table for its
        namesake. There, and where it finds nothing, the dialect's answer stands."""
        if table.withheld != () or self.connection.dialect.name == "sqlite":
            return table.key
        *schemas, name = table.parts
        with contextlib.suppress(sqlalchemy.exc.SQLAlchemyError, NotImplementedError):
            found = self.inspector().get_pk_constraint(name, schemas[-1] if schemas else None)
            return list(found["constrained_columns"]) or table.key
        return table.key

    def statement(self, sql: str, params: Params) -> tuple[str, Params]:
        if has_named_placeholders(sql, params, lexer := dialect_of(self).lexer):
            sql, params = in_style(sql, params, self.connection.dialect, lexer)
            if self._is_doubled() and not doubles_percent(self.style):
                sql = sql.replace("%%", "%")
        return sql, params

    @contextlib.contextmanager
    def _executed(self, sql: str, values: Any) -> Iterator[Any]:
        options = {"no_parameters": values is None, "stream_results": False, "yield_per": None}
        values = tuple(values) if isinstance(values, list) else values
        try:
            with self.connection.exec_driver_sql(sql, values, options) as result:
                yield result.cursor if result.returns_rows else _NoRows
        except sqlalchemy.exc.DBAPIError as error:  # its message holds the whole statement
            raise error.orig or error from None

    def rollback(self) -> None:
        with contextlib.suppress(Exception):
            if self.is_own:
                self.connection.rollback()

    def close(self) -> None:
        with contextlib.closing(self.driver if self.is_own else self.connection):
            if self.is_own:  # closing would roll back, and log a traceback if the server is gone
                self.connection.invalidate()


class _NoRows:
    description = None


def _bare(url: Any) -> Any:
    return sqlalchemy.URL.create(
        url.drivername, url.username, None, url.host, url.port, url.database, url.query
    )
