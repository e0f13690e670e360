"""Pickles of the public classes: their format's version, and opening those of earlier releases.

A pickle holds a public class, a version, and plain data. Those of version 0 have no version, and
name classes that are gone. Each opens as a mere record, from which the plain data is taken.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import sys
from types import ModuleType
from typing import Any, ClassVar

VERSION = 1
_VERSION_KEY = "_pickle_version"


class Pickled:
    """Its attributes are arguments and plain data. Those in ``_not_pickled`` are left out."""

    _not_pickled: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        upgrade(self)  # a subclass's own __setstate__ may have left that undone
        kept = {
            name: value for name, value in vars(self).items() if name not in type(self)._not_pickled
        }
        return {**kept, **in_slots(self), _VERSION_KEY: VERSION}

    def __setstate__(self, state: Any) -> None:
        state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)
        if (version := state.pop(_VERSION_KEY, 0)) > VERSION:
            raise ValueError(
                f"This {type(self).__name__} was pickled in format version {version}, and this "
                f"dali_adapt reads up to version {VERSION}. Upgrade: install a newer dali_adapt."
            )
        for name, value in state.items():
            if inspect.ismemberdescriptor(getattr(type(self), name, None)):
                object.__setattr__(self, name, value)
            else:
                vars(self)[name] = value
        upgrade(self)


def in_slots(owner: Any) -> dict[str, Any]:
    """The attributes that ``vars`` leaves out."""
    return {
        name: getattr(owner, name)
        for kind in type(owner).__mro__[::-1]
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member) and hasattr(owner, name)
    }


def plain(value: Any) -> Any:
    """With our named tuples, dataclasses and records as mere tuples."""
    if isinstance(value, _Record) or dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value


class _Record:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # it has whatever the pickle gave it


class _Tuple:
    def __new__(cls, *items: Any) -> Any:
        return items


class _Memmap(tuple[Any, ...]):
    pass


def _same_as(today: str) -> type:
    """For a class that has only moved."""
    module, _, name = f"dali_adapt.{today}".rpartition(".")

    def new(_: type) -> Any:
        return object.__new__(getattr(importlib.import_module(module), name))

    return type(name, (), {"__new__": new})


# The modules that are gone, and the classes in them that do not open as records.
_GONE = """
    comparison.result epochs samplers settings sharding state stats values sources.cells
    sources.fields sources.hdf5.scan sources.reader sources.table.columns sources.watch
    sources.sql.dbapi sources.sql.keys sources.sql.postgres sources.sql.postgres_wire
    sources.sql.reader sources.sql.sqlite sources.sql.sqlite_wire"""
_TUPLES = "Deal Epoch Kind Located RowType Segment Share State TypeFacts"
_CLASSES: dict[str, type] = {
    **dict.fromkeys(_TUPLES.split(), _Tuple),
    "BatchingFacts": _same_as("loader.facades.BatchSamplerFacade"),
    "Comparison": _same_as("comparison.compare.Comparison"),
    "OwnSampler": _same_as("loader.facades.SamplerFacade"),
    "Stats": _same_as("loader.stats.Stats"),
}
# For the two modules that are still there.
RELEASED_IN_ORDER = {"Draw": _Tuple}
RELEASED_IN_ARRAYS = {"ArrayColumn": _Record, "_MemmapArguments": _Memmap}


class _GoneModule(ModuleType):
    def __getattr__(self, name: str) -> type:
        if not name.lstrip("_")[:1].isupper():
            raise AttributeError(name)
        return str if self.__name__.endswith("table.columns") else _CLASSES.get(name, _Record)


sys.modules.update({(n := f"dali_adapt.{old}"): _GoneModule(n) for old in _GONE.split()})


def upgrade(owner: Any) -> None:
    """Bring the attributes of a loader or a source from version 0 to version 1, if they need it."""
    state = vars(owner)
    if isinstance(state.get("_following"), _Record):
        following = state.pop("_following")
        state["_settings"] = vars(state["_settings"])
        state["_sampler_driver"] = following._told, following._first_draws
        state["_tracker"], state["_restored"] = plain((state["_tracker"], state["_restored"]))
    elif isinstance(fields := state.get("_source_fields"), _Record):
        names = fields.entries[0] if fields.form == "single" else list(fields.entries)
        state["_source_fields"] = dict(zip(fields.keys, names, strict=False)) or names
        _upgrade_source(state)


def _upgrade_source(state: dict[str, Any]) -> None:
    if isinstance(request := state.get("_request"), _Record):
        state["_request"] = request.patterns, request.group, request.axis, request.constants
        state["_stamps"] = plain(state["_stamps"])
    if isinstance(arrays := state.get("_arrays"), dict) and state.get("_columns", 0) is None:
        mapped = {name: tuple(one) for name, one in arrays.items() if isinstance(one, _Memmap)}
        state["_arrays"], state["_memmaps"] = arrays | dict.fromkeys(mapped), mapped
    if isinstance(database := state.get("_database"), _Record):
        if hasattr(database, "_file"):
            state["_database"] = "sqlite", plain(database._file)
        elif hasattr(database, "url"):
            state["_database"] = "postgres", database.url, database._secrets
        else:
            state["_database"] = "dbapi", database._make
    if isinstance(reader := state.get("_rows"), _Record):
        state["_rows"] = _keyed_rows(reader) if hasattr(reader, "_keys") else _kept_rows(reader)


def _kept_rows(reader: Any) -> dict[str, Any]:
    columns = {
        name: (column.label, column._array) for name, (column, *_) in reader._located.items()
    }
    return {"columns": columns, "edges": reader.edges}


def _keyed_rows(reader: Any) -> dict[str, Any]:
    query, keys = dict(vars(reader._result)), reader._keys
    query["_sql"] = query.pop("_query")
    if "_carriers" in query:
        query["_carried"] = list(query.pop("_carriers"))
    if "_wires" in query:  # only a vector's modifier counts, which is its length
        shapes = [getattr(wire, "kind", (None,) * 3)[2] for wire in query.pop("_wires")]
        query["_modifiers"] = [shape[0] if shape else -1 for shape in shapes]
    columns = {name: place for name, (place, _) in reader._columns.items()}
    return {
        "columns": columns,
        "edges": keys.edges,
        "query": query,
        "keys": (keys._names, keys.columns),
    }
