"""HDF5 files behind a server that can fail, compared with what h5py reads from the disk."""

import gc
import io
import os
import pickle

import h5py
import numpy as np
import psutil
import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

from dali_adapt import Clips, DataError, HDF5Source
from dali_adapt.sources.patches.source import Patches
from dali_adapt.storage import clients, store

from ..helpers import assert_same, epoch, eventually, ids, load, reader_threads, run_python, write
from .test_s3 import fails_without

ROWS = 2000
X = np.random.default_rng(0).random((ROWS, 16, 32), np.float32)
Y = np.arange(ROWS)
LIMIT = "2MB"
LAYOUTS = {
    "contiguous": {},
    "big-endian": {"dtype": ">f4"},
    "plain chunks": {"chunks": (3, 16, 32)},
    "gzip rows": {"chunks": (1, 16, 32), "compression": 1},
    "gzip tiles": {"chunks": (3, 9, 32), "compression": 1, "shuffle": True, "fletcher32": True},
    "through h5py": {"chunks": (3, 16, 32), "maxshape": (ROWS, None, 32)},
}


@pytest.fixture
def serve(http, tmp_path):
    def written(file_options=None, x=X, **options):
        write(tmp_path / "a.h5", file_options=file_options, options=options, x=x)
        write(tmp_path / "a.h5", "a", y=np.arange(len(x)))
        return f"{http.url}/a.h5"

    return written


def assert_an_epoch(source, limit=LIMIT, **options):
    with load(source, 50, True, memory_limit=limit, **options) as loader:
        x, y = epoch(loader)
    assert_same(np.sort(y), Y)
    assert_same(x, X[y])
    return y


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_h5pys_rows(serve, layout):
    source = HDF5Source(serve({"userblock_size": 512}, **LAYOUTS[layout]), ["x", "y"])
    assert_an_epoch(source)
    assert_same(source[[9, 1999, 9, 3]][0].numpy(), X[[9, 1999, 9, 3]])
    assert ("path: h5py" in load(source).explain()) == (layout == "through h5py")


def test_chunks_that_were_written_backwards_or_never(http, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, first in (("all", 0), ("some", 20)):
            data = file.create_dataset(name, (60, 16, 32), "f4", chunks=(4, 16, 32), fillvalue=7)
            for start in range(56, first - 1, -4):
                data[start : start + 4] = X[start : start + 4]
                file.flush()
        expected = [file["all"][:], file["some"][:]]
    source = HDF5Source(f"{http.url}/a.h5", ["all", "some"])
    for got, wanted in zip(epoch(load(source, 7)), expected, strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_sample_axis_that_is_not_the_first(serve, axis):
    source = HDF5Source(serve(x=np.moveaxis(X[:200], 0, axis)), "x", axis=axis)
    assert_same(source[[7, 3, 199, 4]].numpy(), X[[7, 3, 199, 4]])
    assert_same(source[:].numpy(), X[:200])


def test_a_group_for_each_sample_is_read_in_few_requests(http, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for row in range(99, -1, -1):
            file[f"s{row}/x"] = X[row]
            file[f"s{row}"].attrs["y"] = row
    source = HDF5Source(f"{http.url}/a.h5", ["x", "@y"], group="s*", axis=None)
    with load(source, 10, True) as loader:
        x, y = epoch(loader)
    assert_same(x, X[y])
    assert sorted(y) == list(range(100)) and http.requests < 200


@pytest.mark.parametrize("options", [{}, {"chunks": (2,), "compression": 1}], ids=len)
def test_text_and_variable_length_rows(http, tmp_path, options):
    lengths = np.random.default_rng(0).integers(0, 200, 600)
    lengths[77] = 40_000
    rows = np.fromiter((np.arange(n, dtype="i4") + n for n in lengths), h5py.vlen_dtype("i4"))
    texts = np.array(["é" * (n % 300) for n in lengths], h5py.string_dtype())
    write(
        tmp_path / "a.h5", options=options, file_options={"userblock_size": 1024}, r=rows, t=texts
    )
    source = HDF5Source(f"{http.url}/a.h5", ["r", "t", "#row"])
    with load(source, 1, True, memory_limit="400kB") as loader:
        assert loader.explain().count("the heap, read directly") == 2
        seen = {int(n): (row[0].tolist(), text[0]) for row, text, n in loader}
    assert seen == {n: (rows[n].tolist(), texts[n]) for n in range(600)}


def test_a_damaged_heap_is_refused(http, tmp_path):
    path = write(tmp_path / "a.h5", t=np.array(["text"] * 9, h5py.string_dtype()))
    data = bytearray(path.read_bytes())
    data[(at := data.index(b"GCOL")) + 8 : at + 16] = (2**62).to_bytes(8, "little")
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"heap.*is damaged"):
        HDF5Source(f"{http.url}/a.h5", "t")[:]


def test_urls_paths_and_open_files_in_one_list(http, tmp_path):
    parts = np.array_split(Y, 5)
    paths = [write(tmp_path / f"{n}.h5", x=X[rows], y=rows) for n, rows in enumerate(parts)]
    memory = [io.BytesIO(path.read_bytes()) for path in paths[2:4]]
    with open(paths[4], "rb") as plain:
        source = HDF5Source([paths[0], f"{http.url}/1.h5", *memory, plain], ["x", "y"])
    assert_same(source[:][1].numpy(), Y)
    assert_an_epoch(pickle.loads(pickle.dumps(source)))


def test_views_samplers_and_caches(serve, tmp_path):
    source = HDF5Source(serve(), ["x", "y"])
    assert_an_epoch(ConcatDataset([Subset(source, range(900)), Subset(source, Y[:899:-1])]))
    assert_an_epoch(source, cache="disk", cache_dir=tmp_path)
    chosen = np.random.default_rng(0).integers(0, ROWS, 300).tolist()
    assert_same(epoch(load(source, 50, sampler=chosen, memory_limit=LIMIT))[0], X[chosen])
    x, y = epoch(load(Clips(source, 2, step=2), 50, True, memory_limit=LIMIT))
    assert_same(x, X[y])
    assert_same(np.sort(y, axis=None), Y)


@pytest.mark.parametrize("chunks", [None, (1, 16, 16, 16)], ids=["contiguous", "gzip"])
def test_only_what_lies_under_a_region_is_fetched(http, serve, chunks):
    volumes = np.random.default_rng(0).random((2, 128, 64, 64), np.float32)
    url = serve(x=volumes, **({"chunks": chunks, "compression": 1} if chunks else {}))
    source = HDF5Source(url, "x", region={"x": np.s_[17:30, 3:40]})
    assert_same(source[:].numpy(), volumes[:, 17:30, 3:40])
    assert http.bytes_sent < volumes.nbytes / 5
    with load(Patches(HDF5Source(url, "x"), (64, 32, 64)), 3) as loader:
        boxes = [
            volumes[n, z : z + 64, y : y + 32] for n in (0, 1) for z in (0, 64) for y in (0, 32)
        ]
        assert_same(np.concatenate(list(loader)), boxes)


@pytest.mark.parametrize("layout", ["contiguous", "gzip tiles"])
def test_failing_requests_change_neither_rows_nor_order(http, serve, impatient, layout):
    url = serve(**LAYOUTS[layout])
    calm = assert_an_epoch(HDF5Source(url, ["x", "y"]), seed=1, num_workers=1)
    http.fault_share = 0.2
    assert_same(assert_an_epoch(HDF5Source(url, ["x", "y"]), seed=1, num_workers=3), calm)
    assert http.faults_made > 40


@pytest.mark.parametrize("layout", ["contiguous", "gzip rows"])
def test_four_ranks_fetch_little_more_than_the_data(http, serve, as_rank, tmp_path, layout):
    chunks = {"chunks": (1, 128, 32), "compression": 1} if layout == "gzip rows" else {}
    url, rows = serve(x=np.random.default_rng(0).random((1000, 128, 32), np.float32), **chunks), []
    for rank in range(4):
        as_rank(rank, 4)
        source = HDF5Source(url, ["x", "y"])
        source._own_reader().reads_ahead = False  # or part of the next epoch would count too
        with load(source, 50, True, shard=True, seed=0, memory_limit="8MB") as loader:
            rows += ids(y for _, y in loader)
    assert sorted(rows) == list(range(1000))
    assert http.bytes_sent < 1.1 * (tmp_path / "a.h5").stat().st_size


def test_whichever_request_fails_for_good_no_row_is_lost(http, tmp_path, monkeypatch):
    """h5py takes some failures for an object that is not there."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(6):
            file[f"g{n}/x"], file[f"g{n}/t"] = X[:20], [f"text {n}"] * 20
            file[f"g{n}"].attrs["a"] = f"name {n}"
    get, left = clients.HTTPClient.get, [0]

    async def failing(*arguments):
        left[0] -= 1
        if left[0] == 0:
            raise clients.Status(403)
        await get(*arguments)

    def everything():
        source = HDF5Source(f"{http.url}/a.h5", ["t", "@a"], group="g*")
        return source[:], load(source, 8, True, seed=0).state_dict()

    monkeypatch.setattr(clients.HTTPClient, "get", failing)
    everything()
    count = -left[0]
    assert count > 10
    for place in range(1, count + 1):
        left[0] = place
        with pytest.raises(DataError, match="denied"):
            everything()


@pytest.mark.parametrize(
    ("setting", "kind", "match"),
    [
        ({"ignores_ranges": True}, DataError, "ignores the Range header"),
        ({"query": "other"}, PermissionError, "signed URL has not expired"),
        ({"fault_share": 1, "faults": ["drop"]}, DataError, "failed each time"),
        ({"folder": None}, FileNotFoundError, "No such object"),
    ],
    ids=["no ranges", "refused", "down", "missing"],
)
def test_a_bad_server(http, serve, impatient, tmp_path, setting, kind, match):
    password, signature = "made-up-password", "made-up-signature"
    url = serve().replace("//", f"//me:{password}@") + f"?sig={signature}"
    source = HDF5Source(url, "x")
    for name, value in setting.items():
        setattr(http, name, tmp_path / "empty" if value is None else value)
    with fails_without([password, signature], kind, match):
        HDF5Source(url, "x")
    with fails_without([password, signature], DataError, r"/a\.h5"):
        next(iter(load(source, 8)))


def test_a_file_that_is_cut_short(serve, tmp_path):
    url = serve()
    os.truncate(tmp_path / "a.h5", 100_000)
    with pytest.raises(DataError, match="cut short"):
        HDF5Source(url, "x")


@pytest.mark.parametrize(
    "arguments",
    [
        {"fields": "linked"},
        {"fields": "x", "group": "group"},
        {"fields": ["#row", "@a", "/x"], "group": "gr*"},
        {"fields": ["x", "linked/@a"]},
        {"fields": "virtual"},
        {"fields": "external"},
    ],
    ids=str,
)
def test_a_remote_file_leads_to_no_other(http, tmp_path, arguments):
    """HDF5 would read the namesake in the file itself, or a file of this machine."""
    other = write(tmp_path / "other.h5", x=[5, 6])
    with h5py.File(write(tmp_path / "a.h5", x=[1, 2]), "a") as file:
        file.attrs["a"] = file["x"].attrs["a"] = 1
        file["linked"], file["group"] = (h5py.ExternalLink(other, name) for name in ("/x", "/"))
        layout = h5py.VirtualLayout(2, "i8")
        layout[:] = h5py.VirtualSource(other, "x", 2)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", 2, "u1", external=[(other, 0, 2)])
    with pytest.raises(DataError, match=r"External links of a remote|cannot lead to those"):
        HDF5Source(f"{http.url}/a.h5", **arguments)


def test_stats_tell_the_network_apart(http, serve, counted):
    source = HDF5Source(serve(), ["x", "y"])
    source._own_reader().reads_ahead = False  # so that no request is under way at the end
    with load(source, 50, True, memory_limit=LIMIT) as loader:
        loader.state_dict()
        http.delay, http.fault_share, http.faults = 0.05, 0.2, ["fail"]
        http.reset_counts()
        epoch(loader)
    stats = loader.stats()
    assert (stats.requests, stats.retries) == (http.requests, http.faults_made)
    assert X.nbytes < stats.bytes_fetched == http.bytes_sent < 1.1 * X.nbytes
    assert stats.stage_seconds["network"] > 1 and "had to be made again" in stats.advice
    assert f"{stats.requests:,} requests" in " ".join(str(stats).split())


def test_close_ends_threads_and_connections_even_in_a_stall(http, serve, monkeypatch):
    gc.collect()
    before = set(reader_threads())
    monkeypatch.setattr(store, "PATIENCE_SECONDS", (600,))
    loader = load(HDF5Source(serve(), "x"), 50, True, memory_limit=LIMIT, timeout=0.3)
    loader.state_dict()
    http.fault_share, http.faults = 1, ["stall"]
    with pytest.raises(RuntimeError, match="timed out"):
        next(iter(loader))
    loader.close()
    assert eventually(lambda: set(reader_threads()) <= before)
    process = psutil.Process()
    listed = process.net_connections if psutil.version_info >= (6,) else process.connections
    ports = (one.raddr.port for one in listed() if one.raddr)
    assert http.server_port not in ports


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_make_their_own_connections(serve):
    source = HDF5Source(serve(**LAYOUTS["through h5py"]), "x")
    assert_same(source[5].numpy(), X[5])
    workers = DataLoader(
        Subset(source, range(40)), 10, num_workers=2, multiprocessing_context="fork"
    )
    assert_same(np.concatenate(list(workers)), X[:40])
    assert_same(source[1500].numpy(), X[1500])


def test_a_program_ends_in_mid_epoch(serve):
    code = """
        import sys
        from dali_adapt import DaliLoader, HDF5Source
        source = HDF5Source(sys.argv[1], "x")
        loader = DaliLoader(source, 8, True, memory_limit="2MB", device="cpu", backend="torch")
        print(len(next(batches := iter(loader))))
    """
    assert run_python(code, serve(**LAYOUTS["through h5py"])) == "8\n"
