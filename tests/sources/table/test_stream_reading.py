"""What streamed Parquet reads and holds, from disk and through URLs, and when that goes wrong."""

import gzip
import io
import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest

from dali_adapt import DataError, LoaderWarning, TableSource
from dali_adapt import transforms as T
from dali_adapt.sources.table import parquet as parquet_module
from dali_adapt.sources.table import sizes

from ...helpers import epoch, load, require, run_python

pa, parquet, pc = require("pyarrow"), require("pyarrow.parquet"), require("pyarrow.compute")
pytestmark = pytest.mark.filterwarnings("ignore:The shuffle mixes only")
ROWS, GROUP_ROWS = 2400, 100
N = np.arange(ROWS)
FIELDS = [["a", "b"], "text", "image", "tokens", "n"]
SMALL = {"memory_limit": "600kB", "transform": {"tokens": T.Pad(value=-1)}}


def table_of(rows):
    images = [{"bytes": row.tobytes() * (5 + row % 90), "path": str(row) * 9} for row in rows]
    columns = {"a": rows / 2, "b": -rows, "unused": rows**2, "image": images}
    tokens = [np.arange(row, row + row % 30) for row in rows]
    return pa.table(
        {**columns, "text": [f"{r} " * (r % 40) for r in rows], "tokens": tokens, "n": rows}
    )


def write(path, rows=N, **options):
    parquet.write_table(table_of(rows), path, GROUP_ROWS, **options)
    return path


def checked_rows(batches):
    rows = []
    for stack, text, image, tokens, n in batches:
        expected = table_of(n.numpy())
        assert stack.tolist() == [[row / 2, -row] for row in n.tolist()]
        assert text == expected["text"].to_pylist()
        assert image == [one["bytes"] for one in expected["image"].to_pylist()]
        assert [row[row >= 0].tolist() for row in tokens] == expected["tokens"].to_pylist()
        rows += n.tolist()
    return rows


def chunks_fetched(server, path):
    """How often the middle of each column of each row group was served."""
    metadata, counts = parquet.read_metadata(path), Counter()
    for group in range(metadata.num_row_groups):
        for chunk in map(metadata.row_group(group).column, range(metadata.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            middle = start + chunk.total_compressed_size // 4
            served = sum(low <= middle < high for _, low, high in server.ranges)
            counts[chunk.path_in_schema.removesuffix(".list.element"), group] += served
    return +counts


def test_an_epoch_reads_each_wanted_group_of_each_wanted_column_once(tmp_path, http):
    path, kept = write(tmp_path / "a.parquet"), (pc.field("n") >= 450) & (pc.field("n") != 777)
    source = TableSource(f"{http.url}/a.parquet", FIELDS, filter=kept, stream=True)
    assert not {name for name, group in chunks_fetched(http, path) if 0 < group < 4}
    with load(source, 50, shuffle=True, seed=1, **SMALL) as loader:
        order = checked_rows(loader)
    assert sorted(order) == [row for row in N[450:] if row != 777]
    assert len({row // GROUP_ROWS for row in order[:50]}) > 1
    source._reader().reads_ahead = False  # into the next epoch, which would be counted too
    with load(source, 50, shuffle=True, seed=1, **SMALL) as loader:
        loader.state_dict()
        http.reset_counts()
        assert checked_rows(loader) == order
    names = ["a", "b", "text", "image.bytes", "tokens", "n"]
    assert chunks_fetched(http, path) == {(n, group): 1 for n in names for group in range(4, 24)}


def test_a_table_in_memory_fetches_only_its_columns(tmp_path, http):
    path = write(tmp_path / "a.parquet")
    assert TableSource(f"{http.url}/a.parquet", "n")[:].tolist() == N.tolist()
    assert {name for name, group in chunks_fetched(http, path) if group} == {"n"}


def test_large_row_groups_are_read_in_pieces(tmp_path, monkeypatch):
    parquet.write_table(table_of(N), path := tmp_path / "a.parquet", data_page_size=4096)
    monkeypatch.setattr(parquet_module, "_MOST_LOCAL_BYTES", 1000)
    monkeypatch.setattr(parquet_module, "_COLUMN_BYTES_AT_ONCE", 50_000)
    source = TableSource(path, FIELDS, stream=True, filter=pc.field("unused") != 49)
    loader = load(source, 500, shuffle=True, transform=SMALL["transform"])
    assert sorted(checked_rows(loader)) == [row for row in N if row != 7]
    assert [source[row][-1] for row in (1000, 3)] == [1001, 3]


def test_row_groups_too_large_to_mix(tmp_path):
    source = TableSource(write(tmp_path / "a.parquet"), FIELDS, stream=True)
    with pytest.warns(LoaderWarning, match=r"mixes only \d block.*'image'.* of 100 rows"):
        explained = load(source, 50, shuffle=True, **SMALL).explain()
    assert "24 Parquet row group(s) of up to 100 rows" in explained


def test_ranks_share_the_rows_and_resume_on_another_number(tmp_path, as_rank):
    for number, rows in enumerate(np.array_split(N, 2)):
        write(tmp_path / f"{number}.parquet", rows)
    saved, rows = pickle.dumps(TableSource(tmp_path, FIELDS, stream=True)), []
    assert len(saved) < 5000

    def loader(rank, ranks):
        as_rank(rank, ranks)
        return load(pickle.loads(saved), 50, shuffle=True, seed=3, shard=True, **SMALL)

    for rank in range(2):
        with loader(rank, 2) as one:
            rows += checked_rows(batch for _, batch in zip(range(6), one, strict=False))
            state = json.dumps(one.state_dict())
    for rank in range(3):
        with loader(rank, 3) as one:
            one.load_state_dict(json.loads(state))
            rows += checked_rows(one)
    assert sorted(rows) == N.tolist()


def test_a_state_fits_the_same_rows_anywhere_and_no_others(tmp_path, http):
    def loader(table, kept=None):
        return load(TableSource(table, "n", stream=True, filter=kept), 50, shuffle=True)

    first = loader(write(tmp_path / "a.parquet"), pc.field("n") != 5)
    batches = iter(first)
    next(batches)
    state, expected = first.state_dict(), next(batches).tolist()
    (remote := loader(f"{http.url}/a.parquet", pc.field("n") != 5)).load_state_dict(state)
    assert next(iter(remote)).tolist() == expected
    for other in (
        loader(tmp_path / "a.parquet", pc.field("n") != 1005),
        loader(write(tmp_path / "b.parquet", N + 1), pc.field("n") != 6),
    ):
        with pytest.raises(ValueError, match="other data"):
            other.load_state_dict(state)


def test_a_lasting_cache_tells_filters_apart(tmp_path, http):
    write(path := tmp_path / "a.parquet")

    def rows(left_out):
        kept = pc.field("n") != left_out
        source = TableSource(f"{http.url}/a.parquet", FIELDS, filter=kept, stream=True)
        http.reset_counts()
        options = {"cache": "disk", "cache_key": "a", "cache_dir": tmp_path}
        with load(source, 800, transform=SMALL["transform"], **options) as loader:
            return checked_rows(loader)

    for _ in range(2):
        assert rows(1200) == [row for row in N if row != 1200]
    assert {group for _, group in chunks_fetched(http, path)} <= {0, 23}
    with pytest.raises(ValueError, match="other data"):
        rows(1201)


def test_failing_requests_cost_no_row(tmp_path, http, impatient):
    for number, rows in enumerate(np.array_split(N, 3)):
        write(tmp_path / f"{number}.parquet", rows)
    http.fault_share = 0.2
    urls = [f"{http.url}/{number}.parquet" for number in range(3)]
    source = TableSource(urls, FIELDS, stream=True, filter=pc.field("unused") != 4)
    with load(source, 50, shuffle=True, **SMALL) as loader:
        assert sorted(checked_rows(loader)) == [row for row in N if row != 2]
    assert http.faults_made > 20


@pytest.mark.parametrize("change", ["replaced", "cut short", "removed"])
@pytest.mark.parametrize("place", ["disk", "http"])
def test_a_file_that_changes_in_mid_epoch(tmp_path, http, place, change):
    path = write(tmp_path / "a.parquet")
    source = TableSource(f"{http.url}/a.parquet" if place == "http" else path, FIELDS, stream=True)
    saved = pickle.dumps(source)
    with load(source, 50, **SMALL) as loader:
        rows = checked_rows([next(batches := iter(loader))])
        if change == "replaced":
            os.replace(write(tmp_path / "b.parquet", N[::-1]), path)
        else:
            os.truncate(path, 5000) if change == "cut short" else path.unlink()
        with pytest.raises(DataError, match=r"a\.parquet' has .* since it was opened"):
            for batch in batches:
                rows += checked_rows([batch])
    assert rows == N[: len(rows)].tolist()
    with pytest.raises(DataError, match="since it was opened"):
        len(pickle.loads(saved))


@pytest.mark.parametrize("stream", [False, True])
def test_damaged_footers(tmp_path, stream):
    whole = write(path := tmp_path / "a.parquet", N[:300]).read_bytes()
    start = len(whole) - 8 - parquet.read_metadata(path).serialized_size
    for data in (
        whole[:-1],
        whole[:-8] + b"\xff\xff\xff\x7fPAR1",
        whole[:start] + bytes(40) + whole[start + 40 :],
        whole[:1000] + whole[start:],
    ):
        path.write_bytes(data)
        with pytest.raises(DataError, match=r"(?s)a\.parquet' \(.*damaged or cut short"):
            TableSource(path, ["image", "n"], stream=stream)[:]


@pytest.mark.parametrize(("place", "value"), [(1, 4), (3, 0)], ids=["wider", "required"])
def test_a_schema_that_its_row_groups_do_not_fit_aborts_nothing(tmp_path, place, value):
    table = pa.table({"n": np.arange(4, dtype=np.int32), "sound": range(4)})
    parquet.write_table(table, path := tmp_path / "a.parquet", store_schema=False)
    data = bytearray(path.read_bytes())
    data[data.index(b"\x15\x02\x25\x02\x18\x01n") + place] = value  # an optional int32 named n
    path.write_bytes(data)
    for options in ({}, {"stream": True}, {"filter": pc.field("n") > 1}):
        with pytest.raises(DataError, match="damaged"):
            TableSource(path, "n", **options)[:]
    assert TableSource(path, "sound", stream=True)[:].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("stream", [False, True])
def test_row_groups_with_no_rows(tmp_path, stream):
    table = table_of(N[:10])
    with parquet.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for rows in (table[:0], table[:4], table[:0], table[4:]):
            writer.write_table(rows)
    source = TableSource(tmp_path, FIELDS, stream=stream, filter=pc.field("n") > 1)
    assert checked_rows(load(source, 3, **SMALL)) == list(range(2, 10))


def test_a_damaged_row_group_fails_its_own_batches(tmp_path):
    path = write(tmp_path / "a.parquet", N[:400], write_page_checksum=True, compression="none")
    chunk = parquet.read_metadata(path).row_group(2).column(0)
    data = bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + 300] ^= 1
    path.write_bytes(data)
    batches = iter(load(TableSource(path, "a", stream=True), 100))
    assert [next(batches)[0] for _ in range(2)] == [0, 50]
    with pytest.raises(DataError, match=r"'a' in row group 2 of .*a\.parquet.*damaged"):
        next(batches)
    assert next(batches)[0] == 150


def test_secrets_are_shown_nowhere(tmp_path, http):
    write(tmp_path / "a.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    http.query, http.authorization = "signature=hunter2", "Bearer hunter2"
    options = {"stream": True, "storage_options": {"Authorization": http.authorization}}

    def source(name, fields="n", **more):
        return TableSource(f"{http.url}/{name}.parquet?{http.query}", fields, **options | more)

    with load(good := source("a"), 50) as loader:
        next(iter(loader))
        shown = [repr(good), repr(loader), loader.explain(), loader.state_dict(), loader.stats()]
    assert pickle.loads(pickle.dumps(good))[7] == 7
    for kind, attempt in (
        (FileNotFoundError, lambda: source("absent")),
        (PermissionError, lambda: source("a", storage_options={"Authorization": "hunter2 too"})),
        (DataError, lambda: source("cut")),
        (DataError, lambda: source("a", "absent")),
    ):
        with pytest.raises(kind, match=r"\.parquet") as caught:
            attempt()
        shown += [caught.value, caught.value.__cause__, caught.value.__context__]
    assert "hunter2" not in " ".join(map(str, shown))


@pytest.mark.parametrize("stream", [False, True])
def test_patterns_and_folders_in_a_bucket(tmp_path, s3, stream):
    for year, part, rows in ((2020, 2, N[:3]), (2020, 10, N[3:5]), (2021, 0, N[5:9])):
        s3.put(f"{stream}/year={year}/{part}.parquet", write(tmp_path / "a", rows))
    s3.put(f"{stream}/README.md", b"words")
    # Not empty: with the oldest versions, the upload after an empty one hangs.
    folder = s3.put(f"{stream}/_SUCCESS", b"{}").removesuffix("/_SUCCESS")

    def read(table, fields="n", **options):
        return TableSource(table, fields, stream=stream, storage_options=s3.options, **options)[:]

    # Sources share the connections of one that is alive.
    kept = TableSource(
        f"{folder}/year=2021/0.parquet", "n", stream=True, storage_options=s3.options
    )
    assert len(kept) == 4
    assert read(f"{folder}/*/*.parquet").tolist() == read(f"{folder}/**").tolist() == list(range(9))
    assert read(folder).tolist() == read(f"{folder}/").tolist() == [3, 4, 0, 1, 2, 5, 6, 7, 8]
    assert read(folder, "year", filter=pc.field("year") > 2020).tolist() == [2021] * 4
    assert read([f"{folder}/year=2021", tmp_path / "a"]).tolist() == [5, 6, 7, 8] * 2
    for absent in ("none.parquet", "none/", "*.pq"):
        with pytest.raises(FileNotFoundError, match=f"{stream}/"):
            read([f"{folder}/year=2020/2.parquet", f"{folder}/{absent}"])


def test_an_object_that_is_replaced_in_its_bucket(tmp_path, s3):
    url = s3.put("replaced.parquet", write(tmp_path / "a"))
    source = TableSource(url, "n", stream=True, storage_options=s3.options)
    assert source[150] == 150
    s3.put("replaced.parquet", write(tmp_path / "a", N[::-1]))
    with pytest.raises(DataError, match="has been replaced") as caught:
        source[150]
    assert s3.options["secret"] not in str(caught.value) + repr(source)


def test_every_format_through_a_url_and_an_open_file(tmp_path, http):
    table = pa.table({"n": range(5)})
    parquet.write_table(table, tmp_path / "parquet")
    require("pyarrow.feather").write_feather(table, tmp_path / "feather")
    (tmp_path / "csv").write_text("n\n0\n1\n2\n3\n4\n")
    (tmp_path / "gzip").write_bytes(gzip.compress((tmp_path / "csv").read_bytes()))
    for name in ("parquet", "feather", "csv", "gzip"):
        with open(tmp_path / name, "rb") as file:
            for form in (
                f"{http.url}/{name}",
                f"file://{tmp_path}/{name}",
                file,
                io.BytesIO(file.read()),
            ):
                assert TableSource(form, "n")[:].tolist() == [0, 1, 2, 3, 4]
            assert not file.closed
    source = TableSource(held := io.BytesIO(write(tmp_path / "a").read_bytes()), ["n"], stream=True)
    assert epoch(load(pickle.loads(pickle.dumps(source)), 999))[0].tolist() == N.tolist()
    held.close()
    with pytest.raises(DataError, match="has been closed"):
        source[0]


def test_a_table_that_will_not_fit_is_refused_before_it_is_read(tmp_path, http, monkeypatch):
    path, url = write(tmp_path / "a.parquet"), f"{http.url}/a.parquet"
    monkeypatch.setattr(sizes, "free_memory", lambda: 600_000)
    monkeypatch.setattr(sizes, "free_swap", lambda: 0)
    with pytest.raises(MemoryError, match=r"a\.parquet' takes at least .* Pass stream=True"):
        TableSource(url, ["image", "n"])
    assert not any(group for _, group in chunks_fetched(http, path))
    assert len(TableSource(url, ["text", "n"])) == len(TableSource(url, "image", stream=True))
    assert len(TableSource(url, "image", filter=pc.field("n") < 100)) == 100
    monkeypatch.setattr(sizes, "free_swap", lambda: 1 << 30)
    assert len(TableSource(url, "image")) == len(TableSource(url, "n"))


def test_peak_memory_is_the_same_for_ten_times_the_rows(tmp_path):
    values = np.random.default_rng(0).random((8, 400_000))
    table = pa.table(list(values), list("abcdefgh"))
    parquet.write_table(table, tmp_path / "a.parquet", 20_000, use_dictionary=False)
    code = """
        import re, warnings
        from dali_adapt import DaliLoader, TableSource
        warnings.simplefilter("ignore")
        for copies in (1, 1, 10):
            source = TableSource(["a.parquet"] * copies, [list("abcdefgh")], stream=True)
            options = {"device": "cpu", "backend": "torch", "memory_limit": "16MB"}
            with DaliLoader(source, 4096, True, **options) as loader:
                assert sum(len(x) for x, in loader) == copies * 400_000
            print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    _, small, large = (1024 * int(peak) for peak in run_python(code, cwd=tmp_path).split())
    assert large - small < values.nbytes  # a tenth of the larger table
