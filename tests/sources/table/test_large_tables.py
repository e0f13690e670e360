"""Stacked, wide and long tables: the work and the memory that they take."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

from dali_adapt import LoaderWarning, TableSource
from dali_adapt.sources import tabular
from dali_adapt.sources.readers.base import ReadContext

from ...helpers import assert_same, epoch, load, require, run_python

pa, parquet = require("pyarrow"), require("pyarrow.parquet")
ROWS = 20_000


def mixed_columns():
    counts = np.arange(ROWS)
    return {"a": counts / 3, "b": counts, "c": counts % 2 == 0, "d": np.float32(counts / 7)}


def test_a_stack_reaches_the_backend_as_rows_of_one_array():
    columns = mixed_columns()
    source = TableSource(pa.table(columns), [list(columns), "a", ["b", "a"]])
    reader, rows = source._reader(), np.array([7, 2])
    first, second = (reader.fetch(rows, [0, 1], ReadContext()) for _ in range(2))
    assert first[0].base is second[0].base and first[0].base.flags.c_contiguous
    assert first[0].borrowed and first[0].indices is rows
    stack, a, pair = epoch(load(source, 1000))
    assert_same(stack, np.stack(list(columns.values()), axis=-1))
    assert_same(a, columns["a"])
    assert_same(pair, stack[:, [1, 0]])


def test_stacked_columns_keep_their_types_values_and_identity():
    columns = {**mixed_columns(), "e": 2**62 + np.arange(ROWS)}  # a float would round these
    with pytest.warns(LoaderWarning, match="round the large integers in column 'e'"):
        source = TableSource(pa.table(columns), [list(columns)])
    apart = TableSource(pa.table(columns), list(columns))
    copies = [pickle.loads(pickle.dumps(source, protocol)) for protocol in (2, 5)]
    for one in (source, copy.copy(source), copy.deepcopy(source), *copies):
        assert list(one._reader().identity()) == list(apart._reader().identity())
        for name, values in columns.items():
            assert_same(one.column(name).numpy(), values)


def test_a_stack_is_held_once_and_pickled_once():
    columns = mixed_columns()
    pickled = pickle.dumps(TableSource(pa.table(columns), [list(columns)]))
    assert len(pickled) < sum(values.nbytes for values in columns.values()) + 2000
    assert b"Layer" not in pickled
    tracemalloc.start()
    try:
        source = pickle.loads(pickled)
        assert len(source) == ROWS
        assert tracemalloc.get_traced_memory()[0] < 1.1 * ROWS * 4 * 8
    finally:
        tracemalloc.stop()


def test_a_wide_csv_takes_little_work_for_each_column(tmp_path, monkeypatch):
    names = [f"C{n}" for n in range(300)]
    values = np.random.default_rng(0).standard_normal((20, 300))
    np.savetxt(tmp_path / "a.csv", values, "%.17g", ",", header=",".join(names), comments="")
    compute, patterns, spellings = require("pyarrow.compute"), [], []
    match, plain = compute.match_substring_regex, tabular.plain_name
    monkeypatch.setattr(
        compute, "match_substring_regex", lambda *a: patterns.append(1) or match(*a)
    )
    monkeypatch.setattr(tabular, "plain_name", lambda name: spellings.append(1) or plain(name))
    asked = [name.lower() for name in names]
    assert_same(TableSource(tmp_path / "a.csv", [asked])[:][0].numpy(), values)
    assert len(patterns) <= 300 and len(spellings) < 10 * 300


@pytest.mark.parametrize("last", ["", "NA", "-0", "1e-05", "1.5E3", "1e999", "007", "1234567e12"])
def test_plain_floats_are_read_as_all_others_are(tmp_path, monkeypatch, last):
    (tmp_path / "a.csv").write_text(f"x,y\n0.25,1\n-3,1\n{last},1\n")

    def outcome():
        try:
            return repr(TableSource(tmp_path / "a.csv", "x")[:])
        except ValueError as error:
            return str(error)

    quick = outcome()
    monkeypatch.setattr("dali_adapt.sources.table.parsing._plain_floats", lambda *_: None)
    assert quick == outcome()


@pytest.mark.parametrize("form", ["dictionary", "plain", "csv"])
def test_equal_texts_are_one_object(tmp_path, form):
    parts = [["cat", None, "dog"] * 20, ["dog", "eel"] * 20]
    chunks = [pa.array(part) for part in parts]
    chunks = [chunk.dictionary_encode() for chunk in chunks] if form == "dictionary" else chunks
    table = pa.table({"kind": pa.chunked_array(chunks), "n": range(100)})
    require("pyarrow.csv").write_csv(table, tmp_path / "a.csv")
    got = TableSource(tmp_path / "a.csv" if form == "csv" else table, "kind", fill={"kind": "?"})[:]
    assert got == [text or "?" for part in parts for text in part]
    assert len(set(map(id, got))) == 4


@pytest.mark.parametrize(("form", "most"), [("apart", 2), ("stacked", 2.6), ("lists", 2.7)])
def test_the_memory_that_loading_parquet_takes(tmp_path, form, most):
    values = np.random.default_rng(0).random((20, 600_000))
    columns = {f"c{n}": column for n, column in enumerate(values)}
    if form == "lists":
        columns = {"c0": pa.FixedSizeListArray.from_arrays(values.ravel(), 100)}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet", use_dictionary=False)
    parquet.write_table(pa.table({"x": [1]}), tmp_path / "small.parquet")
    code = f"""
        import re
        from dali_adapt import TableSource
        def taken(what):
            return 1024 * int(re.search(what + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        TableSource("small.parquet", "x")
        before = taken("VmRSS")
        source = TableSource("a.parquet", {[list(columns)] if form == "stacked" else list(columns)})
        print(taken("VmHWM") - before, taken("VmRSS") - before)
    """
    # The allocator of older pyarrow keeps memory that the source has freed.
    pool = {"ARROW_DEFAULT_MEMORY_POOL": "system"} if pa.cpp_version_info.major < 23 else {}
    peak, kept = map(int, run_python(code, cwd=tmp_path, **pool).split())
    assert peak < most * values.nbytes and kept < 1.6 * values.nbytes
