"""Faults that users of other loaders have reported, each in its smallest scenario."""

import contextlib
import multiprocessing
import os
import pickle
import sqlite3
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, DaliLoader, HDF5Source, LoaderWarning, SQLSource, TableSource
from dali_adapt import transforms as T

from ..helpers import epoch, eventually, ids, load, require, traced_memory, write
from ..internals import Route, routes, watch_decoding

# These are tested where their feature is:
# - memory that climbs: test_memory.test_memory_threads_and_descriptors_level_off
# - a cold page cache: hdf5/test_layouts.test_a_cold_file_is_hinted_from_the_order_...
# - "database is locked": sql/test_sqlite.test_two_loaders_beside_a_brief_writer
# - a PostgreSQL session across a fork: sql/test_postgres.test_no_connection_crosses_a_fork
# - empty or missing epochs: test_epochs.test_an_abandoned_or_counted_out_epoch_is_followed_...
# - a last batch that disappears: test_epochs.test_batch_sizes_are_the_same_in_every_epoch
# - batches that change: test_contract.test_a_batch_is_the_callers


def in_children(method, work, *arguments, count=2):
    context = multiprocessing.get_context(method)
    children = [context.Process(target=work, args=arguments) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


def require_numbered_rows(source):
    x, y = epoch(load(source, 8, True))
    assert sorted(y.tolist()) == list(range(len(source))) and (x == y).all()


def as_hdf5(folder):
    rows = np.arange(200)
    path = write(folder / "a.h5", options={"chunks": (8,), "scaleoffset": 0}, x=rows)
    return HDF5Source(write(path, "a", y=rows), ["x", "y"])


def as_sqlite(folder):
    with contextlib.closing(sqlite3.connect(folder / "a.db")) as database, database:
        database.execute("CREATE TABLE t (x, y)")
        database.executemany("INSERT INTO t VALUES (?1, ?1)", zip(range(200)))
    return SQLSource(folder / "a.db", "t", ["x", "y"])


@pytest.mark.parametrize("make", [as_hdf5, as_sqlite])
def test_a_source_that_was_read_before_two_forks_is_right_in_all_three(tmp_path, make):
    source = make(tmp_path)
    source[list(range(len(source)))[:8]]
    in_children("fork", require_numbered_rows, source)
    require_numbered_rows(source)


def test_a_source_is_spawned_before_and_after_its_first_read(tmp_path):
    source = as_hdf5(tmp_path)
    unread = pickle.loads(pickle.dumps(source))
    require_numbered_rows(source)
    in_children("spawn", list, map(require_numbered_rows, [unread, source]), count=1)


def without_privileges(path):
    if os.geteuid() == 0:
        os.setuid(65534)
    require_numbered_rows(HDF5Source(path, ["x", "y"]))


def test_two_processes_load_one_file_in_a_read_only_folder():
    with tempfile.TemporaryDirectory() as name:
        require_numbered_rows(as_hdf5(folder := Path(name)))  # which imports all that is needed
        before = (folder / "a.h5").read_bytes()
        (folder / "a.h5").chmod(0o444)
        folder.chmod(0o555)
        in_children("fork", without_privileges, folder / "a.h5")
        assert os.listdir(folder) == ["a.h5"] and (folder / "a.h5").read_bytes() == before
        folder.chmod(0o755)


def test_shuffled_rows_of_tall_chunks_do_not_decode_them_again_and_again(tmp_path, monkeypatch):
    options = {"chunks": (1000, 25), "compression": "gzip"}
    source = HDF5Source(write(tmp_path / "a.h5", options=options, x=np.ones((10_000, 25))), "x")
    decoded = []
    watch_decoding(monkeypatch, lambda *_: decoded.append(1))
    with pytest.warns(LoaderWarning, match="chunks of 1,000 rows"):
        loader = load(source, 100, True, memory_limit="1MB")
        assert sum(map(len, loader)) == 10_000
    loader.close()
    assert 10 <= len(decoded) <= 14  # with a start on the next epoch
    assert loader.stats().bytes_read == len(decoded) * 200_000


def test_thousands_of_groups_are_resolved_once_and_not_kept_open(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(5000):
            file[f"g{number}/x"], file[f"g{number}/y"] = np.full(1 + number % 3, number), number
    source = HDF5Source(tmp_path / "a.h5", ["x", "y"], group="g*", axis=None)
    monkeypatch.setattr(h5py.Group, "__getitem__", None)
    loader = load(source, 250, transform=T.Pad(3))
    for _ in range(2):
        x, y = epoch(loader)
        assert x[:, 0].tolist() == y.tolist() == list(range(5000))
    assert len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET)) < 100


def test_unsorted_and_repeated_rows_through_h5py(tmp_path):
    source = as_hdf5(tmp_path)
    assert routes(source)[0] == Route.H5PY
    assert [field.tolist() for field in epoch(load(source, 4, sampler=[3, 1, 3, 0]))] == [
        [3, 1, 3, 0]
    ] * 2


@pytest.fixture
def postgres(cluster):
    with require("psycopg").connect(cluster.url, autocommit=True) as database:
        yield database


def test_an_update_in_mid_epoch_repeats_no_row_between_shards(cluster, postgres):
    postgres.execute("CREATE TABLE midway (id int PRIMARY KEY, v int)")
    postgres.execute("INSERT INTO midway SELECT n, 0 FROM generate_series(1, 100) n")
    source = SQLSource(cluster.url, "midway", "id")
    ranks = [iter(load(source, 5, shard=(rank, 2), memory_limit=1)) for rank in range(2)]
    seen = ids(map(next, ranks))
    postgres.execute("UPDATE midway SET v = 1 WHERE id % 3 = 0")  # which moves them in the table
    assert sorted(seen + ids(ranks[0]) + ids(ranks[1])) == list(range(1, 101))


def test_one_batch_of_a_million_large_rows_takes_little_and_stopping_ends_it(cluster, postgres):
    postgres.execute("CREATE TABLE million AS SELECT generate_series(1, 1000000) id")
    postgres.execute("CREATE UNIQUE INDEX ON million (id); ANALYZE million")
    query = "SELECT id, repeat('x', 1000) AS text FROM million"
    named = cluster.url + "?application_name=million"
    loader = load(SQLSource(named, query, "text", key="id"), 100)
    with traced_memory(loader) as peak:
        assert next(iter(loader)) == ["x" * 1000] * 100
        assert peak() < 50e6
    sessions = "SELECT FROM pg_stat_activity WHERE application_name = 'million'"
    assert eventually(lambda: not postgres.execute(sessions).fetchall())


def test_csv_rows_come_once_whatever_the_workers_and_ranks(tmp_path):
    require("pyarrow")
    (tmp_path / "a.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(10)))
    source = TableSource(tmp_path / "a.csv", "id")
    ranks = [load(source, 2, True, num_workers=3, shard=(rank, 2)) for rank in range(2)]
    assert sorted(ids(ranks[0]) + ids(ranks[1])) == list(range(10))


@pytest.mark.parametrize(("remainder", "steps"), [("pad", 2), ("drop", 1)])
def test_nine_rows_give_two_ranks_equal_steps(remainder, steps):
    for rank in range(2):
        loader = load(ArraySource(np.arange(9)), 4, shard=(rank, 2), remainder=remainder)
        assert len(list(loader)) == len(loader) == steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loaders_are_built_in_any_order_after_the_model_is_on_its_device(backend, device):
    model, x = torch.nn.Linear(4, 1).to(device), np.ones((8, 4), "f4")
    options = {"transform": T.Normalize(0, 2), "backend": backend, "device": device}
    for dataset, workers in ((ArraySource(x), 0), (list(x), 2), (ArraySource(x), 2)):
        outputs = torch.cat(
            [model(b) for b in DaliLoader(dataset, 4, num_workers=workers, **options)]
        )
        torch.testing.assert_close(outputs, model(torch.full((8, 4), 0.5, device=device)))
