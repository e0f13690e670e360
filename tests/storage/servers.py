"""Fixtures for remote files. ``tests/conftest.py`` gives them to every test."""

import pytest

from benchmarks import s3_server
from benchmarks.range_server import RangeServer
from dali_adapt.storage import store

from ..helpers import require, unavailable


@pytest.fixture(scope="session")
def s3():
    """``s3.put(name, path)`` gives a URL, to be read with ``storage_options=s3.options``."""
    require("s3fs")
    if s3_server.program() is None:
        unavailable("SeaweedFS is not installed; make test installs it")
    with s3_server.throwaway_s3() as started:
        yield started


@pytest.fixture
def http(tmp_path):
    """Serves ``tmp_path`` at ``http.url``."""
    require("aiohttp")
    require("fsspec")
    with RangeServer(tmp_path) as server:
        yield server


@pytest.fixture
def counted(monkeypatch):
    """Only a failure leads to another attempt, and at once, so that the server sees each."""
    monkeypatch.setattr(store, "PATIENCE_SECONDS", (60.0,) * len(store.PATIENCE_SECONDS))
    monkeypatch.setattr(store, "LONGEST_PAUSE_SECONDS", 0.002)


@pytest.fixture
def impatient(monkeypatch):
    """A stalled request is soon tried again. The last attempts leave a busy machine its time."""
    monkeypatch.setattr(store, "PATIENCE_SECONDS", (0.1,) * 6 + (0.5, 0.5, 2.0, 5.0))
    monkeypatch.setattr(store, "LONGEST_PAUSE_SECONDS", 0.002)
