"""Byte ranges of remote files, whatever format they hold."""

import gc
import gzip
import io
import itertools
import os
import threading
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt import DataError
from dali_adapt.sources.paths import locate, pattern_of, reopened
from dali_adapt.storage import clients, remote, store, urls
from dali_adapt.storage.block_cache import CachedFile
from dali_adapt.storage.open_files import OpenFile

from ..helpers import require, run_python

DATA = np.random.default_rng(0).bytes(300_000)
PLACES = st.integers(0, len(DATA) + 1000)


def opened(path, options=None):
    (file,) = locate([pattern_of(path)], options)
    return file


@pytest.fixture
def url(http, tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return f"{http.url}/data"


def every_other_piece(file, size=1000):
    starts = np.arange(0, len(DATA), 2 * size)
    out = np.empty(len(starts) * size, np.uint8)
    file.read_into(starts, starts + size, out, "it")
    assert out.tobytes() == b"".join(DATA[start : start + size] for start in starts)


@given(st.lists(st.tuples(PLACES, st.integers(0, 9000)), max_size=40))
def test_any_ranges_give_the_files_bytes(ranges):
    file, ranges = OpenFile(io.BytesIO(DATA)), sorted(ranges)
    starts, sizes = np.array(ranges, np.int64).reshape(-1, 2).T
    expected = [DATA[start : start + size] for start, size in ranges]
    assert list(map(bytes, file.read_ranges(starts, starts + sizes, "it"))) == expected
    copy = file.sparse_copy(starts[::-1], (starts + sizes)[::-1], "it")
    assert [copy[start : start + size].tobytes() for start, size in ranges] == expected


@given(st.lists(st.integers(0, len(DATA)), max_size=600))
def test_ranges_are_laid_end_to_end(cuts):
    starts, stops = np.array(sorted(cuts)[: len(cuts) // 2 * 2], np.int64).reshape(-1, 2).T
    out = np.empty((stops - starts).sum(), np.uint8)
    OpenFile(io.BytesIO(DATA)).read_into(starts, stops, out, "it")
    assert out.tobytes() == b"".join(DATA[a:b] for a, b in zip(starts, stops, strict=True))


@given(st.lists(st.tuples(PLACES, st.integers(0, 200_000)), max_size=20))
def test_the_block_cache_reads_as_a_file_does(reads):
    asked = []
    file = CachedFile("it", len(DATA), lambda a, b: asked.append(a) or memoryview(DATA)[a:b], b"")
    for again in (False, True):
        asked.clear()
        for start, size in reads:
            file.seek(start)
            assert file.read(size) == DATA[start : start + size]
        assert not (again and asked)


def test_near_ranges_share_a_request_and_far_ones_do_not():
    starts = np.array([0, 100_000, 200_100, 900_000])
    spans = remote.merged(starts, starts + 100_000)
    assert [(span.start, span.stop) for span in spans] == [(0, 300_100), (900_000, 1_000_000)]


def test_many_requests_are_in_flight(http, url):
    file, http.delay = opened(url), 0.2
    every_other_piece(file, 5000)
    assert http.most_in_flight > 8


@pytest.mark.parametrize("fault", ["fail", "cut", "stall", "drop"])
def test_each_fault_is_tried_again(http, url, impatient, fault):
    http.fault_share, http.faults = 0.2, [fault]
    every_other_piece(opened(url))
    assert http.faults_made > 10


def test_a_server_that_is_down_costs_few_attempts_and_may_come_back(http, url, counted):
    file = opened(url)
    http.fault_share, http.faults = 1, ["fail"]
    for attempts in (len(store.PATIENCE_SECONDS), 2):
        http.reset_counts()
        with pytest.raises(DataError, match=r"/data.*failed each time.*503"):
            file.read(0, 10)
        assert http.requests == attempts
    http.fault_share = 0
    assert file.read(0, 10) == DATA[:10]


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", None])
def test_a_read_is_tied_to_the_version(http, url, tmp_path, header):
    http.version_header = header
    file = opened(url)
    (tmp_path / "data").write_bytes(DATA[::-1] + b"longer" * (header is None))
    os.utime(tmp_path / "data", (1, 1))
    for one in (file, reopened(file.saved(), None)):
        with pytest.raises(DataError, match="has been replaced"):
            one.read(0, 10)


def test_urls_that_differ_only_in_their_queries_have_different_names(url):
    files = locate([pattern_of(f"{url}?part={n}") for n in (1, 2, 1)], None)
    assert [file.name for file in files] == [url, f"{url} (2)", url]


@pytest.mark.parametrize("options", [{"Authorization": "x"}, {"headers": {"Authorization": "x"}}])
def test_headers_are_given_as_to_pandas_or_to_fsspec(http, url, options):
    http.authorization = "x"
    assert opened(url, options).read(9000, 9010) == DATA[9000:9010]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:word@host/a.h5?X-Amz-Signature=1", "https://host/a.h5"),
        ("https://host:80/a@b/c?d", "https://host:80/a@b/c"),
        ("s3://key:a/b+c@bucket/a?.h5", "s3://bucket/a?.h5"),
        ("az://box/a.h5?sv=1&sig=2", "az://box/a.h5"),
        ("/a/b?c=d", "/a/b?c=d"),
    ],
)
def test_a_name_keeps_all_but_its_secrets(given, shown):
    assert urls.public_name(given) == shown


def test_other_file_systems_of_fsspecs(tmp_path):
    files = require("fsspec").filesystem("memory")
    files.pipe({f"/{tmp_path.name}/{n}": DATA for n in (10, 2)})
    found = locate([pattern_of(f"memory://{tmp_path.name}/*")], None)
    assert [file.name.rpartition("/")[2] for file in found] == ["2", "10"]
    every_other_piece(found[0], 30_000)
    files.pipe(f"/{tmp_path.name}/2", DATA[::-1])
    with pytest.raises(DataError, match="has been replaced"):
        found[0].read(0, 10)
    files.rm(f"/{tmp_path.name}", recursive=True)


def test_open_files_stay_as_they_were(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(DATA, 1))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", DATA)
    with gzip.open(tmp_path / "a.gz") as packed, zipfile.ZipFile(tmp_path / "a.zip") as archive:
        for file in (packed, archive.open("a"), io.BytesIO(DATA)):
            file.seek(7)
            every_other_piece(source := opened(file), 30_000)
            assert file.tell() == 7
            file.close()
            with pytest.raises(DataError, match="has been closed"):
                source.read(0, 10)


def test_a_file_that_is_text_or_a_pipe_is_refused():
    with pytest.raises(TypeError, match="'rb'"):
        opened(io.StringIO())
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb"), pytest.raises(TypeError, match="seek"):
        opened(pipe)


def test_ctrl_c_during_a_collection_is_not_lost():
    code = """
        import _thread, gc, signal, time
        import dali_adapt.storage.store
        signal.signal(signal.SIGINT, signal.default_int_handler)
        class Garbage:
            __del__ = staticmethod(_thread.interrupt_main)
        cycle = Garbage()
        cycle.own = cycle
        try:
            del cycle
            gc.collect()
            time.sleep(0.01)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code).strip() == "interrupted"


def test_collecting_h5pys_objects_on_the_networks_thread_is_no_deadlock(url, monkeypatch):
    file, get, calls = opened(url), clients.HTTPClient.get, itertools.count()

    async def collecting(*arguments):
        if next(calls) == 0:
            gc.collect()
        await get(*arguments)

    def read_as_h5py_does():
        cycle = [h5py.h5s.create_simple((1,))]
        cycle.append(cycle)
        del cycle
        with h5py._objects.phil:
            read.append(bytes(file.read(9000, 9010)))

    monkeypatch.setattr(clients.HTTPClient, "get", collecting)
    monkeypatch.setattr(store, "PATIENCE_SECONDS", (60,))
    read, thread = [], threading.Thread(target=read_as_h5py_does, daemon=True)
    gc.disable()
    try:
        thread.start()
        thread.join(20)
    finally:
        gc.enable()
    assert read == [DATA[9000:9010]] and next(calls) == 2
