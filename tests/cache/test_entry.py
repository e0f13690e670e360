"""``cache_key``: one entry serves a machine's ranks and later runs, and only for its own data."""

import contextlib
import datetime
import errno
import io
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
import time
import types
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset

from benchmarks.range_server import RangeServer
from dali_adapt import (
    ArraySource,
    Clips,
    DataError,
    HDF5Source,
    LoaderWarning,
    SQLSource,
    TableSource,
)
from dali_adapt import transforms as T
from dali_adapt.cache import fingerprint, media
from dali_adapt.sources.patches.source import Patches

from ..helpers import Numbers, eventually, ids, load, require, write
from .test_cache import TRANSFORMS, WORDS, assert_equal_batches

FINGERPRINT_ROWS = 32
ZEROS, BUT_ONE = np.zeros(200, int), np.eye(200, dtype=int)[1]  # alike in every sampled row
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def keyed(tmp_path):
    (folder := tmp_path / "caches").mkdir()

    def keyed(dataset, batch_size=4, **options):
        options = {"cache": "disk", "cache_dir": folder, "cache_key": "train", **options}
        return load(dataset, batch_size, **options)

    keyed.entry = folder / "train.dali-cache"
    return keyed


def files_in(entry):
    return {path: path.stat().st_mtime_ns for path in entry.rglob("*") if path.is_file()}


def refused(loader, why):
    with pytest.raises(DataError, match=rf"train\.dali-cache.*{why}.*Remove that folder"):
        next(iter(loader))


@contextlib.contextmanager
def started(*works):
    """Yields the processes, and a function that gives what one returned or raised."""

    def run(work, sender):
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    def result(number):
        assert pipes[number][0].poll(100)
        return pipes[number][0].recv()

    pipes = [FORK.Pipe(False) for _ in works]
    ranks = [FORK.Process(target=run, args=(w, p[1])) for w, p in zip(works, pipes, strict=True)]
    try:
        for rank in ranks:
            rank.start()
        yield ranks, result
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


class Squares(Dataset):
    def __init__(self, length=200, offset=0):
        self.length, self.offset, self.calls = length, offset, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls += 1
        return {"x": torch.tensor([index, index**2 + self.offset]), "name": f"n{index}"}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_second_loader_gets_the_same_batches_and_writes_nothing(keyed, name):
    values, transform = TRANSFORMS[name]
    halves = torch.arange(50, dtype=torch.bfloat16)
    source = Subset(ArraySource([values, halves, np.empty((50, 0))]), [9, 2, 40, 2, 17, 30])
    options = {"shuffle": True, "seed": 0, "transform": transform}
    expected = list(load(source, 4, **options))
    assert_equal_batches(list(keyed(source, **options)), expected)
    before = files_in(keyed.entry)
    assert_equal_batches(list(keyed(pickle.loads(pickle.dumps(source)), **options)), expected)
    assert files_in(keyed.entry) == before


def test_a_second_run_reads_only_the_fingerprint(keyed, backend):
    first, second = Numbers(5000), Numbers(5000)
    assert ids(keyed(first, 500)) == list(range(5000))
    assert first.rows_read == 5000 + FINGERPRINT_ROWS
    loader = keyed(second, 64, shuffle=True, backend=backend, transform=T.Cast(torch.int32))
    assert sorted(ids(loader)) == list(range(5000))
    assert second.rows_read == FINGERPRINT_ROWS
    assert str(keyed.entry) in loader.explain()
    assert sorted(ids(pickle.loads(pickle.dumps(keyed(second, 500))))) == list(range(5000))


def test_frames_serve_any_clips_and_rows_read_out_of_order_keep_their_place(keyed, tmp_path):
    values = np.arange(3000)[:, None].repeat(1024, axis=1)
    path = write(tmp_path / "a.h5", x=values, options={"chunks": (50, 1024), "compression": 1})
    chosen = np.random.default_rng(0).permutation(3000)
    source = Subset(HDF5Source(path, "x"), chosen)
    for _ in range(2):
        assert torch.cat(list(keyed(source, 500)))[:, 0].tolist() == chosen.tolist()
    assert json.loads((keyed.entry / "rows/manifest.json").read_text())["places"]
    for span in (3, 5):
        clips, options = Clips(HDF5Source(path, "x"), span, per_segment=9), {"seed": 0}
        cached = keyed(clips, cache_key="frames", **options)
        assert_equal_batches(list(cached), list(load(clips, 4, **options)))


def test_a_column_that_was_stored_again_leaves_no_file_behind(keyed):
    class Uneven(Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index if index < 4 else index + 0.5

    for _ in range(2):
        assert ids(keyed(Uneven())) == [*range(4), *np.arange(4.5, 12)]
    assert len(list(keyed.entry.glob("rows/*.bin"))) == 1


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}], ids=["stacked", "samples"])
def test_an_ordinary_dataset(keyed, options):
    def names(dataset):
        batches = list(keyed(dataset, **options))
        samples = [one for batch in batches for one in batch] if options else batches
        assert torch.vstack([one["x"] for one in samples])[:, 1].tolist() == [
            n**2 for n in range(200)
        ]
        return np.hstack([one["name"] for one in samples]).tolist()

    assert names(Squares()) == names(second := Squares()) == [f"n{n}" for n in range(200)]
    assert second.calls <= FINGERPRINT_ROWS + 4
    refused(keyed(Squares(offset=1), **options), "other samples")
    refused(keyed(Squares(201), **options), "number of rows")
    swapped = [0, 2, 1, *range(3, 200)]
    refused(keyed(Subset(Squares(), swapped), **options), "another choice of rows")
    refused(keyed(Squares(), **({} if options else {"collate_fn": list})), "collating")


def test_samples_of_any_kind_are_told_apart_by_their_values(keyed):
    def samples(year):
        sample = types.SimpleNamespace(tags={"a", "b"}, day=datetime.date(year, 1, 1))
        sample.itself, sample.image = sample, require("PIL.Image").new("L", (2, 2))
        return [sample, torch.eye(2).to_sparse()]

    for _ in range(2):
        assert next(iter(keyed(samples(2000), None))).day.year == 2000
    refused(keyed(samples(2001), None), "other samples")


def test_four_ranks_read_the_source_once_and_map_one_copy(keyed):
    all_there = FORK.Barrier(4)

    def rank(number):
        source = Numbers(4000, lambda rows: source.reads or all_there.wait(100))
        rows = ids(loader := keyed(source, 100, shuffle=True, shard=(number, 4)))
        mapped = {one.path for one in psutil.Process().memory_maps() if "dali-cache" in one.path}
        return rows, source.rows_read, mapped, len(loader)

    with started(*(lambda n=n: rank(n) for n in range(4))) as (_, result):
        rows, reads, mapped, _ = zip(*map(result, range(4)), strict=True)
    assert sorted(np.concatenate(rows)) == list(range(4000))
    assert sorted(reads) == [FINGERPRINT_ROWS] * 3 + [4000 + FINGERPRINT_ROWS]
    (stored,) = keyed.entry.rglob("*.bin")
    assert mapped == ({str(stored)},) * 4 and stored.stat().st_size == 4000 * 8


def test_another_takes_over_from_a_killed_filler_whose_child_lives_on(keyed):
    child, is_waiting = FORK.Value("i"), FORK.Event()

    def stall(rows):
        if len(rows) > FINGERPRINT_ROWS:
            if not (forked := os.fork()):
                time.sleep(200)
                os._exit(0)
            child.value = forked
            time.sleep(200)

    def second():
        assert eventually(lambda: child.value)
        return ids(keyed(Numbers(4000, lambda _: is_waiting.set()), 100))

    try:
        with started(lambda: list(keyed(Numbers(4000, stall), 100)), second) as (ranks, result):
            assert is_waiting.wait(100) and not (keyed.entry / "rows").exists()
            ranks[0].kill()
            assert result(1) == list(range(4000))
    finally:
        if child.value:
            os.kill(child.value, signal.SIGKILL)
    assert sorted(path.name for path in keyed.entry.iterdir()) == ["lock", "rows"]


def test_a_fault_or_ctrl_c_in_filling_leaves_no_entry_and_no_lock(keyed):
    faults = [KeyboardInterrupt(), OSError("the source's own")]

    def fail(rows):
        if len(rows) > FINGERPRINT_ROWS and faults:
            raise faults.pop()

    loader = keyed(Numbers(400, fail), num_workers=1)
    for kind in (OSError, KeyboardInterrupt):
        with pytest.raises(kind):
            list(loader)
        assert [path.name for path in keyed.entry.iterdir()] == ["lock"]
    assert ids(loader) == list(range(400))


def test_a_disk_that_fills_up_is_an_error_on_every_rank(keyed):
    def rank():
        resource = require("resource")
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        return ids(keyed(Numbers(4000), 100))

    with started(rank, rank, rank) as (_, result):
        for error in map(result, range(3)):
            assert isinstance(error, DataError)
            assert "Cannot write the cache to the disk" in str(error) and "cache_dir" in str(error)
    assert [path.name for path in keyed.entry.iterdir()] == ["lock"]


def test_a_disk_that_says_it_is_full_only_when_it_is_flushed(keyed, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(DataError, match="No space left"):
        list(keyed(Numbers(40)))
    assert not (keyed.entry / "rows").exists()


def test_only_an_entry_that_is_not_there_yet_needs_room(keyed, monkeypatch):
    source = ArraySource(np.arange(400))
    list(keyed(source))
    monkeypatch.setattr(media.Disk, "_free_bytes", lambda _: 100)
    assert ids(keyed(source)) == list(range(400))
    with pytest.raises(DataError, match="will not fit"):
        keyed(source, cache_key="other")
    shutil.rmtree(keyed.entry / "rows")
    with pytest.raises(DataError, match="will not fit"):
        list(keyed(source))


def test_other_or_changed_hdf5_data_is_refused(keyed, tmp_path):
    x = np.arange(200)
    path = write(tmp_path / "a.h5", **{"train/x": x, "test/x": -x, "train/y": x})

    def source(field="x", group="train"):
        return HDF5Source(path, field, group=group)

    list(keyed(source()))
    refused(keyed(source("y")), "other fields")
    refused(keyed(source(group="test")), "another part")
    refused(keyed(Subset(source(), range(199))), "number of rows")
    refused(keyed(Subset(source(), [0, 2, 1, *range(3, 200)])), "another choice of rows")
    (tmp_path / "moved").mkdir()
    path = path.rename(tmp_path / "moved/a.h5")
    assert ids(keyed(source())) == x.tolist()
    os.utime(path, (0, 0))  # a clock may be too coarse to tell this test's two writes apart
    list(keyed(source(), cache_key="old"))
    with h5py.File(path, "r+") as file:
        file["train/x"][1] = 7  # in a row that is not sampled
    with pytest.raises(DataError, match="these have changed"):
        list(keyed(source(), cache_key="old"))


def test_files_in_another_order_or_another_region_are_refused(keyed, tmp_path):
    """The rows that are sampled are all zeros."""
    values = np.zeros((7, 10, 2))
    values[1, 0, 0] = 1
    paths = [write(tmp_path / f"{number}.h5", x=x) for number, x in enumerate(values)]
    list(keyed(HDF5Source(paths, "x", region={"x": np.s_[:1]})))
    refused(keyed(HDF5Source(paths, "x", region={"x": np.s_[1:]})), "another part")
    paths[1], paths[2] = paths[2], paths[1]
    refused(keyed(HDF5Source(paths, "x", region={"x": np.s_[:1]})), "other files")


def test_a_sparse_matrix_stays_sparse_and_one_changed_entry_is_refused(keyed):
    matrix = require("scipy.sparse").eye(500, format="csr")
    for _ in range(2):
        assert torch.equal(torch.cat(list(keyed(ArraySource(matrix), 50))), torch.eye(500).double())
    assert sum(path.stat().st_size for path in files_in(keyed.entry)) < 500 * 50
    matrix.data[1] = 2
    refused(keyed(ArraySource(matrix)), "other values")


def test_an_entry_of_a_url_holds_no_secret_and_follows_the_objects_version(keyed, tmp_path):
    def loader(signature):
        server.query = f"signature={signature}"
        return keyed(HDF5Source(f"{server.url}/a.h5?{server.query}", "x"), 100)

    require("aiohttp")
    path = write(tmp_path / "a.h5", x=np.arange(200))
    with RangeServer(tmp_path) as server:
        assert ids(loader("hunter2")) == ids(loader("hunter3")) == list(range(200))
        stored = b"".join(os.fsencode(one) + one.read_bytes() for one in files_in(keyed.entry))
        assert b"hunter" not in stored and b"127.0.0.1" not in stored
        write(path, x=np.arange(200) * (np.arange(200) != 1))
        os.utime(path, (0, 0))
        refused(loader("hunter2"), "these have changed")


@pytest.mark.parametrize("where", ["open file", "server"])
def test_a_file_that_tells_no_version_is_known_by_its_bytes(keyed, tmp_path, monkeypatch, where):
    def source(x):
        stored = write(tmp_path / "a.h5", x=x).read_bytes()
        return HDF5Source(f"{server.url}/a.h5" if where == "server" else io.BytesIO(stored), "x")

    require("aiohttp")
    monkeypatch.setattr(fingerprint, "_PIECE_BYTES", 1000)
    with RangeServer(tmp_path) as server:
        server.version_header = None
        assert ids(keyed(source(ZEROS))) == ids(keyed(source(ZEROS))) == ZEROS.tolist()
        refused(keyed(source(BUT_ONE)), "these have changed")
        monkeypatch.setattr(fingerprint, "_MOST_BYTES_READ_QUIETLY", 1000)
        with pytest.warns(LoaderWarning, match="tells no version"):
            list(keyed(source(ZEROS)))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("other", [np.s_[200:, 0], np.s_[:200, 1], np.s_[::2, 0]], ids=str)
def test_another_part_of_a_memmap_is_refused(keyed, tmp_path, mode, other):
    values = np.zeros((400, 2), int)
    values[other][1] = 1
    np.save(path := tmp_path / "a.npy", values)
    for _ in range(2):
        assert ids(keyed(ArraySource(np.load(path, mode)[:200, 0]))) == values[:200, 0].tolist()
    refused(keyed(ArraySource(np.load(path, mode)[other])), "other")


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_memmap_that_has_been_written_to_is_refused(keyed, tmp_path, mode):
    np.save(path := tmp_path / "a.npy", ZEROS)
    (mapped := np.load(path, mode))[1] = 1
    os.utime(path, (0, 0))
    source = ArraySource(mapped)
    assert ids(keyed(source)) == BUT_ONE.tolist()
    mapped[1] = 2
    refused(keyed(source), "other")


def test_a_change_that_h5py_has_not_flushed_is_refused(keyed, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=ZEROS, chunks=(50,))
        file.flush()
        assert ids(keyed(HDF5Source(path, "x"))) == ZEROS.tolist()
        x[1] = 1
        refused(keyed(HDF5Source(path, "x")), "other")


def test_the_same_sources_joined_in_another_way_are_refused(keyed, tmp_path):
    zeros, but_one = ArraySource(ZEROS), ArraySource(BUT_ONE)
    list(keyed(ConcatDataset([zeros, but_one, zeros])))
    refused(keyed(ConcatDataset([zeros, but_one, but_one])), "other fields")
    shutil.rmtree(keyed.entry)

    def named(keys):
        return HDF5Source(path, dict(zip(keys, "xy", strict=True)))

    path = write(tmp_path / "a.h5", x=ZEROS, y=ZEROS + 1)
    list(keyed(ConcatDataset([named("ab"), named("ab")])))
    refused(keyed(ConcatDataset([named("ab"), named("ba")])), "other fields")


def test_a_stack_and_its_patches(keyed):
    volumes = np.arange(6 * 64).reshape(6, 8, 8)
    stack = StackDataset(x=ArraySource(volumes), y=ArraySource(np.arange(6)))
    for dataset in (stack, Patches(stack, (4, 4)), stack):
        torch.testing.assert_close(list(keyed(dataset)), list(load(dataset, 4)))


@pytest.mark.parametrize("column", ["number", "text", "list"])
def test_one_changed_cell_of_a_table_in_memory_is_refused(keyed, column):
    def table(changed):
        values = [7 if changed and row == 1 else row for row in range(500)]
        cells = {"number": values, "text": [*map(str, values)], "list": [[v] * v for v in values]}
        return TableSource(require("pyarrow").table(cells), column)

    list(keyed(table(False), 1))
    refused(keyed(table(True), 1), "other values")


def test_other_steps_before_the_cache_are_refused(keyed):
    source = ArraySource(np.array(["a", "b"] * 4))
    assert ids(keyed(source, transform=T.Labels(["a", "b"]))) == [0, 1] * 4
    for steps in (T.Labels(["b", "a"]), T.Labels(["a", "b"], unknown=5), T.CodePoints(), None):
        refused(keyed(source, transform=steps), "another CodePoints, Labels or Pad")


def test_a_changed_sqlite_file_or_query_is_refused(keyed, tmp_path):
    def source(factor=1):
        query = "SELECT id, CASE id WHEN 1 THEN x * ? ELSE x END AS x FROM t"
        return SQLSource(tmp_path / "a.db", query, "x", key="id", params=[factor])

    with contextlib.closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, x)")
        database.executemany("INSERT INTO t VALUES (?1, ?1)", [(n,) for n in range(100)])
        assert ids(keyed(source())) == ids(keyed(source())) == list(range(100))
        refused(keyed(source(2)), "another query")
        database.execute("UPDATE t SET x = 7 WHERE id = 1")
        refused(keyed(source()), "these have changed")


def test_an_entry_of_a_server_holds_no_secret(keyed, cluster):
    with require("psycopg").connect(cluster.url, autocommit=True) as database:
        database.execute("CREATE TABLE lasting AS SELECT n, n AS x FROM generate_series(0, 99) n")
        database.execute("ALTER TABLE lasting ADD PRIMARY KEY (n)")
        url = f"{cluster.url}{'&' if '?' in cluster.url else '?'}sslpassword=hunter2"
        query = "SELECT * FROM lasting WHERE %s::text <> ''"

        def source():
            return SQLSource(url, query, "x", key="n", params=["hunter2"])

        assert ids(keyed(source())) == ids(keyed(source())) == list(range(100))
        stored = b"".join(os.fsencode(path) + path.read_bytes() for path in files_in(keyed.entry))
        assert b"hunter2" not in stored and b"postgres" not in stored and b"lasting" not in stored
        database.execute("UPDATE lasting SET x = x + 1")
        refused(keyed(source()), "other values")


@pytest.mark.parametrize("damage", ["short", "missing", "manifest", "no manifest", "newer"])
def test_a_damaged_or_newer_entry_is_refused(keyed, damage):
    source = ConcatDataset([ArraySource([WORDS])] * 2)
    list(keyed(source))
    manifest, stored = keyed.entry / "rows/manifest.json", min(keyed.entry.rglob("*.bin"))
    {
        "short": lambda: os.truncate(stored, 8),
        "missing": stored.unlink,
        "manifest": lambda: os.truncate(manifest, 30),
        "no manifest": manifest.unlink,
        "newer": lambda: manifest.write_text('{"version": 2}'),
    }[damage]()
    refused(keyed(source), "version 2.*newer dali_adapt" if damage == "newer" else "is damaged")


def test_an_entry_may_be_removed_while_it_is_read_but_not_cut_short(keyed):
    source = ArraySource(np.arange(1 << 16))
    list(loader := keyed(source, 1 << 12))
    shutil.rmtree(keyed.entry)
    assert ids(loader) == ids(loader) == list(range(1 << 16))
    list(loader := keyed(source, 1 << 12))
    os.truncate(*keyed.entry.rglob("*.bin"), 0)
    with pytest.raises(DataError, match="while it was in use"):
        for _ in range(20):  # some epochs have been read ahead
            assert ids(loader) == list(range(1 << 16))


def test_closing_returns_descriptors_and_keeps_the_entry(keyed):
    with keyed(ArraySource([WORDS])) as loader:
        list(loader)
    opened = psutil.Process().open_files
    assert eventually(lambda: not [one for one in opened() if str(keyed.entry) in one.path], 5)
    assert (keyed.entry / "rows").is_dir() and keyed.entry.stat().st_mode & 0o077 == 0


def test_a_strangers_entry_in_a_public_folder_is_not_opened(keyed, monkeypatch):
    list(keyed(Numbers(8)))
    keyed.entry.parent.chmod(0o1777)
    list(keyed(Numbers(8)))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(DataError, match="belongs to another user"):
        list(keyed(Numbers(8)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cache_key": "../up"}, ValueError, "path separator.*cache_dir"),
        ({"cache_key": "a\\b"}, ValueError, "path separator"),
        ({"cache_key": ""}, ValueError, "1 to 200 bytes"),
        ({"cache_key": "é" * 101}, ValueError, "1 to 200 bytes"),
        ({"cache_key": "a\0"}, ValueError, "printable"),
        ({"cache_key": Path("a")}, TypeError, "must be a string"),
        ({"cache": "host", "cache_dir": None}, ValueError, 'cache_key is for cache="disk"'),
    ],
)
def test_wrong_keys(keyed, options, error, words):
    with pytest.raises(error, match=words):
        keyed(Numbers(8), **options)
    assert not list(keyed.entry.parent.iterdir())
