"""Opening pickles that name modules which have moved."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_MOVED = {
    "settings": "engines.settings",
    "epochs": "order.position",
    "samplers": "order.samplers",
    "sharding": "order.sharding",
    "state": "order.state",
    "stats": "loader.stats",
    "values": "rows.dtypes",
    "sources.cells": "sources.tabular",
    "sources.fields": "rows.fields",
    "sources.reader": "sources.readers.base",
    "sources.watch": "storage.files",
    "sources.hdf5.scan": "sources.hdf5.opening",
    "sources.sql.dbapi": "sources.sql.drivers.dbapi",
    "sources.sql.postgres": "sources.sql.drivers.postgres",
    "sources.sql.postgres_wire": "sources.sql.drivers.postgres_codecs",
    "sources.sql.sqlite": "sources.sql.drivers.sqlite",
    "sources.sql.sqlite_wire": "sources.sql.drivers.sqlite_codecs",
    "sources.sql.reader": "sources.sql.keyed",
    "sources.table.columns": "sources.table.base",
}


def _moved_class(home: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"dali_adapt.{home}"), name)


for _old, _new in _MOVED.items():
    _module = sys.modules[f"dali_adapt.{_old}"] = ModuleType(f"dali_adapt.{_old}")
    vars(_module)["__getattr__"] = partial(_moved_class, _new)
