"""ExternalSource gives a DaliLoader's rows, called directly and in real DALI pipelines."""

import contextlib
import gc
import json
import pickle
import re
import runpy
import sqlite3
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import StackDataset, TensorDataset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, LoaderWarning, SQLSource
from dali_adapt.loader.external import ExternalSource
from dali_adapt.sources.hdf5.columns import HDF5Column

from ..contract import cases
from ..helpers import ROOT, Numbers, eventually, load, reader_threads, require, run_python

ROWS = 1500
X = np.random.default_rng(0).standard_normal((ROWS, 16)).astype(np.float32)
WINDOWS = {"shuffle": True, "seed": 5, "memory_limit": 60_000}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("external") / "data.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, dtype=">f4", chunks=(4, 16), compression="gzip")
        file["y"] = np.arange(ROWS)
    return path


@pytest.fixture
def source(path):
    return HDF5Source(path, ["x", "y"])


def at(iteration, epoch=0):
    return SimpleNamespace(iteration=iteration, epoch_idx=epoch)


def loaders_rows(source, size, epochs=2, **options):
    with load(source, size, **{"seed": 0, **options}) as loader:
        return [[batch[-1].tolist() for batch in loader] for _ in range(epochs)]


def pipeline_of(rows, size, **options):
    dali = require("nvidia.dali")

    @dali.pipeline_def(batch_size=size, num_threads=1, device_id=None, **options)
    def pipeline():
        return tuple(dali.fn.external_source(rows, rows.num_outputs, batch=True, batch_info=True))

    return pipeline()


def rest_of_epoch(pipeline):
    batches = []
    with contextlib.suppress(StopIteration):
        while True:
            x, y = (output.as_array() for output in pipeline.run())
            np.testing.assert_array_equal(x, X[y])
            batches.append(y.tolist())
    pipeline.reset()
    return batches


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"memory_limit": 60_000},
        WINDOWS,
        {**WINDOWS, "drop_last": True},
        *({**WINDOWS, "shard": (rank, 7)} for rank in (0, 6)),
        *({"shuffle": True, "shard": (6, 7), "remainder": way} for way in ("drop", "keep")),
    ],
    ids=str,
)
def test_a_pipeline_gets_the_loaders_rows_epoch_after_epoch(source, options):
    rows, expected = ExternalSource(source, 32, **options), loaders_rows(source, 32, **options)
    pipeline = pipeline_of(rows, 32)
    assert [rest_of_epoch(pipeline), rest_of_epoch(pipeline)] == expected
    assert (rows.steps, rows.num_outputs) == (len(expected[0]), 2)


def test_shards_have_each_row_once(source):
    shards = [ExternalSource(source, 32, shard=(rank, 3), **WINDOWS) for rank in range(3)]
    batches = [batch for rows in shards for batch in rest_of_epoch(pipeline_of(rows, 32))]
    assert sorted(np.concatenate(batches)) == list(range(ROWS))


def test_a_dali_checkpoint_goes_on_with_the_same_batches(source):
    def pipeline(**options):
        rows = ExternalSource(source, 32, shard=(1, 2), **WINDOWS)
        return pipeline_of(rows, 32, enable_checkpointing=True, **options)

    first = pipeline()
    rest_of_epoch(first)
    for _ in range(9):
        first.run()
    resumed = pipeline(checkpoint=first.checkpoint())
    _, second, third = loaders_rows(source, 32, 3, shard=(1, 2), **WINDOWS)
    assert [rest_of_epoch(resumed), rest_of_epoch(resumed)] == [second[9:], third]


IN_WORKERS = """
    import json, sys
    from nvidia.dali import fn, pipeline_def
    from torch.utils.data import StackDataset
    from dali_adapt import HDF5Source, SQLSource
    from dali_adapt.loader.external import ExternalSource
    from tests.loader.test_external_source import WINDOWS, at, rest_of_epoch

    method, path, database = sys.argv[1:]
    source = StackDataset(HDF5Source(path, "x"), SQLSource(database, "t", "y"))
    rows = ExternalSource(source, 32, shard=(1, 2), **WINDOWS)
    rows(at(3))  # so that threads run and files are open when the workers start

    @pipeline_def(batch_size=32, num_threads=1, device_id=None, enable_checkpointing=True)
    def pipeline():
        options = dict(batch=True, batch_info=True, parallel=True, prefetch_queue_depth=3)
        return tuple(fn.external_source(rows, 2, **options))

    first = pipeline(py_num_workers=2, py_start_method=method)
    epochs = [rest_of_epoch(first)]
    for _ in range(5):
        first.run()
    checkpoint = first.checkpoint()
    if method == "fork":
        first = pipeline(py_num_workers=3, py_start_method=method, checkpoint=checkpoint)
    print(json.dumps([*epochs, rest_of_epoch(first)]))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_parallel_workers_give_the_same_rows(path, tmp_path, method):
    require("nvidia.dali")
    with contextlib.closing(sqlite3.connect(tmp_path / "y.db")) as database, database:
        database.execute("CREATE TABLE t (y INTEGER PRIMARY KEY)")
        database.executemany("INSERT INTO t VALUES (?)", zip(range(ROWS)))
    source = StackDataset(HDF5Source(path, "x"), SQLSource(tmp_path / "y.db", "t", "y"))
    first, second = loaders_rows(source, 32, shard=(1, 2), **WINDOWS)
    printed = run_python(IN_WORKERS, method, path, tmp_path / "y.db")
    assert json.loads(printed) == [first, second[5:]]


@pytest.mark.parametrize("name", [*cases.SOURCES, *cases.RAGGED_SOURCES])
@pytest.mark.filterwarnings("ignore:The shuffle mixes only")
def test_every_source_reaches_dali(name, request):
    source = cases.make_source(name, request)
    pipeline = pipeline_of(ExternalSource(source, 8, shuffle=True), 8)
    seen = []
    for _ in range(7):
        *fields, numbers = ([np.array(sample) for sample in output] for output in pipeline.run())
        seen += map(int, numbers)
        for *values, row in zip(*fields, numbers, strict=True):
            if name in cases.SOURCES:
                np.testing.assert_array_equal(values[0], cases.X[row])
            else:
                np.testing.assert_array_equal(values[0], cases.TOKENS[row])
                assert values[1].dtype == np.uint8 and bytes(values[1]).decode() == cases.WORDS[row]
    assert seen == list(load(source, 8, shuffle=True, seed=0).sampler)


def test_a_batch_depends_on_the_iteration_and_the_epoch_alone(source):
    rows, expected = ExternalSource(source, 32, **WINDOWS), loaders_rows(source, 32, **WINDOWS)
    assert "block shuffle" in load(source, 32, **WINDOWS).explain()
    random = np.random.default_rng(0)
    for _ in range(40):
        epoch, first = random.integers(2), random.integers(rows.steps)
        rows = pickle.loads(pickle.dumps(rows)) if first % 5 == 0 else rows
        for step in [*range(first, rows.steps, random.integers(1, 3))[:6], first]:
            x, y = rows(at(step, epoch))
            assert y.tolist() == expected[epoch][step] and np.array_equal(x, X[y])
            assert x.flags.c_contiguous and x.dtype.isnative
            x[:], y[:] = 0, 0  # they are the caller's
    for step in (rows.steps, rows.steps + 5):
        with pytest.raises(StopIteration):
            rows(at(step))


@pytest.mark.parametrize("stride", [1, 3])
def test_a_chunk_is_decoded_once_an_epoch_also_where_steps_are_skipped(source, monkeypatch, stride):
    rows, read, chunks = ExternalSource(source, 8, **WINDOWS), HDF5Column.read, []

    def noting(column, at, out):
        chunks.extend(np.unique(at // 4) if column.worth_caching else ())
        read(column, at, out)

    monkeypatch.setattr(HDF5Column, "read", noting)
    for step in range(0, rows.steps, stride):
        rows(at(step))
    assert sorted(chunks) == list(range(ROWS // 4))


def test_steps_in_sequence_are_read_together_and_others_alone():
    rows = ExternalSource(numbers := Numbers(4000), 4)
    assert [rows(at(step))[0][0] for step in range(1000)] == list(range(0, 4000, 4))
    assert len(numbers.reads) < 200 and numbers.rows_read == 4000
    numbers.reads.clear()
    for step in range(1, 1000, 3):
        rows(at(step, 1))
    assert numbers.rows_read == 4 * 333


def test_clips_are_drawn_afresh_as_the_loader_draws_them():
    clips = Clips(ArraySource([np.arange(500)]), 3, per_segment=6)
    rows, expected = ExternalSource(clips, 6), loaders_rows(clips, 6)
    assert [[rows(at(0, epoch))[0].tolist()] for epoch in range(2)] == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(
    ("raised", "arrives"), [(KeyError, KeyError), (StopIteration, RuntimeError)]
)
def test_a_fault_reaches_only_its_own_step(raised, arrives):
    def fail(rows):
        if 41 in rows:
            raise raised

    rows = ExternalSource(Numbers(80, fail), 4)
    for step in range(20):
        with pytest.raises(arrives) if step == 10 else contextlib.nullcontext():
            assert rows(at(step))[0][0] == 4 * step


def test_bytes_empty_lists_and_missing_texts():
    points = [np.ones((2, 3), "f4"), [], np.ones((1, 3), "f4"), []]
    rows = ExternalSource(ArraySource([[b"\0\xff", b"", b"a", None], points]), 3)
    blobs, lists = rows(at(0))
    assert list(map(bytes, blobs)) == [b"\0\xff", b"", b"a"]
    assert [(row.ndim, row.size) for row in lists] == [(2, 6), (2, 0), (2, 3)]
    with pytest.raises(DataError, match=r"no value in row 3.*fill="):
        rows(at(1))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([1, 2], {}, "ExternalSource takes a Source"),
        (ArraySource(np.ones(3, complex)), {}, "DALI has no type for array"),
        (ArraySource(torch.ones(3).bfloat16()), {}, "DALI has no type for array"),
        (Clips(ArraySource([["a", "b"]]), 2), {}, "several texts"),
        (TensorDataset(torch.ones(3, requires_grad=True)), {}, "do not require gradients"),
        (Numbers(3), {"seed": None}, "seed must be an integer"),
        (Numbers(3), {"batch_size": None}, "batch_size must be an integer"),
    ],
    ids=["list", "complex", "bfloat16", "clips of text", "gradients", "seed", "batch_size"],
)
def test_wrong_arguments_are_refused_at_once(source, options, message):
    with pytest.raises(TypeError, match=message):
        ExternalSource(source, **{"batch_size": 2, **options})


def test_a_call_for_one_sample_or_with_no_epoch_says_what_to_pass():
    for given in (3, require("nvidia.dali.types").SampleInfo(0, 0, 0, 0)):
        with pytest.raises(TypeError, match="batch=True and batch_info=True"):
            ExternalSource(Numbers(3), 2)(given)


def test_the_group_is_looked_up_once_since_workers_have_none(monkeypatch):
    with monkeypatch.context() as grouped:
        grouped.setattr("dali_adapt.order.sharding.process_group", lambda: (1, 2))
        rows = ExternalSource(Numbers(8), 4, shard=True)
    assert pickle.loads(pickle.dumps(rows))(at(0))[0].tolist() == [4, 5, 6, 7]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(LoaderWarning, match="finds no process group"):
        ExternalSource(Numbers(8), 4, shard=True)


def test_threads_end_with_it(source):
    gc.collect()
    before = set(reader_threads())
    rows = ExternalSource(source, 32, **WINDOWS)
    rows(at(0))
    assert set(reader_threads()) - before
    del rows
    assert eventually(lambda: not set(reader_threads()) - before)


def test_the_example_trains_from_a_file_and_from_a_database(monkeypatch, capsys):
    require("nvidia.dali")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["own_pipeline.py", "--rows", "1000"])
    runpy.run_path(str(ROOT / "examples/own_pipeline.py"), run_name="__main__")
    losses = list(map(float, re.findall(r"loss (\S+) in 8 batches", capsys.readouterr().out)))
    assert len(losses) == 6 and losses[2] < 0.7 * losses[0] and losses[5] < 0.7 * losses[3]
