"""Sparse matrices in files that anndata wrote, against anndata, and in the layout of 10x."""

import os
import pickle
import warnings
from unittest import mock

import h5py
import numpy as np
import pytest
from torch.utils.data import ConcatDataset

from benchmarks.range_server import RangeServer
from dali_adapt import DataError, HDF5Source, LoaderWarning
from dali_adapt.sources.hdf5.chunked import ChunkedRows
from dali_adapt.sources.hdf5.file import HDF5File
from dali_adapt.sources.patches.source import Patches
from dali_adapt.sources.segments import Segments

from ...helpers import (
    CORPUS,
    assert_same,
    epoch,
    joined,
    load,
    require,
    run_python,
    traced_memory,
    write,
)
from .cells import categorical, counts, plain_strings, write_10x, write_csr, write_h5ad

FIELDS = ["X", "#row"]


def parts_of(matrix):
    return {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}


@pytest.fixture(params=["cold", "warm", "not mapped"])
def storage(request, monkeypatch):
    """Each has its own way to the values of a plain file."""
    cold = request.param == "cold"
    for module in ("sparse.column", "hdf5.sparse"):
        monkeypatch.setattr(f"dali_adapt.sources.{module}.storage_is_cold", lambda: cold)
    if request.param == "not mapped":
        return lambda: monkeypatch.setattr(HDF5File, "mapped", lambda *_: None)
    return lambda: None


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_every_matrix_of_a_file_is_what_anndata_reads(tmp_path, compression, storage):
    parts = {"layers": {"counts": counts(300, 400, 0.4, np.int32, 1)}}
    parts["obsm"] = {"pca": np.ones((300, 4)), "peaks": counts(300, 9, 0.5, bool, 2)}
    parts["raw"] = {"X": counts(300, 500, 0, np.float64)}
    path = write_h5ad(tmp_path / "a.h5ad", counts(300, 400), compression=compression, **parts)
    data = require("anndata").read_h5ad(path)
    matrices = {"X": data.X, "layers/counts": data.layers["counts"], "raw/X": data.raw.X}
    matrices["obsm/peaks"] = data.obsm["peaks"]
    source = HDF5Source(path, [*matrices, "obsm/pca", "#row"])
    storage()
    *fields, _, rows = epoch(load(source, 32, True))
    for got, matrix in zip(fields, matrices.values(), strict=True):
        assert_same(got, matrix[rows].toarray())
    assert_same(source[-2][1].numpy(), data.layers["counts"][298].toarray()[0])


def test_a_file_whose_filter_is_a_plug_in(tmp_path):
    zstd, obs = require("hdf5plugin").Zstd.filter_id, {"kind": categorical([*"abababab"])}
    path = write_h5ad(tmp_path / "a.h5ad", matrix := counts(8, 4000), obs, compression=zstd)
    code = """
        import sys, dali_adapt, h5py
        for field in ("obs/kind", "X"):
            assert not h5py.h5z.filter_avail(32015)
            value = dali_adapt.HDF5Source(sys.argv[1], field)[1]
            print(value if field != "X" else int(value.sum()))
            h5py.h5z.unregister_filter(32015)
            for name in [name for name in sys.modules if name.startswith("hdf5plugin")]:
                del sys.modules[name]
    """
    assert run_python(code, path).split() == ["b", str(int(matrix[1].sum()))]


def test_matrices_stack_and_may_give_no_rows(tmp_path):
    spliced, unspliced = counts(20, 30), counts(20, 30, dtype=np.int16, seed=1)
    path = write_h5ad(tmp_path / "a.h5ad", spliced, layers={"unspliced": unspliced})
    source = HDF5Source(path, [["X", "layers/unspliced"], "X"])
    stacked, alone = epoch(load(source, 8))
    assert_same(stacked, np.stack([spliced.toarray(), unspliced.toarray()], -1))
    assert_same(alone, spliced.toarray())
    assert [field.shape for field in source[5:5]] == [(0, 30, 2), (0, 30)]


def test_chunks_that_lie_anywhere_in_the_file(tmp_path, storage):
    matrix = counts(200, 300, 0.3)
    path = write_csr(tmp_path / "a.h5", **parts_of(matrix))
    with h5py.File(path, "a") as file:
        for name, chunk in (("data", 37), ("indices", 50)):
            values = file["X"].pop(name)[:]
            stored = file["X"].create_dataset(name, values.shape, values.dtype, chunks=(chunk,))
            for start in np.random.default_rng(0).permutation(np.arange(0, len(values), chunk)):
                stored[start : start + chunk] = values[start : start + chunk]
                file.flush()
    loader = load(HDF5Source(path, FIELDS), 32, True)
    assert "path: mapped" in loader.explain()
    storage()
    x, rows = epoch(loader)
    assert_same(x, matrix[rows].toarray())


@pytest.mark.parametrize("options", [{}, {"compression": 1}, {"scaleoffset": 0}], ids=str)
@pytest.mark.parametrize(("values", "indices"), [(">i4", ">i8"), ("u2", "u2"), ("i8", "u4")])
def test_untidy_matrices_of_any_type(tmp_path, values, indices, options):
    data, columns = (
        np.array([1, 2, 4, 0, 8, 16, 99], values),
        np.array([3, 0, 3, 1, 2, 1, 0], indices),
    )
    path = write_csr(tmp_path / "a.h5", data, columns, [0, 3, 3, 6], (3, 4), **options)
    expected = np.array([[2, 0, 0, 5], [0, 0, 0, 0], [0, 16, 8, 0]], values)
    assert_same(HDF5Source(path, "X")[:].numpy(), expected)
    assert_same(HDF5Source(path, "X")[2].numpy(), expected[2])


@pytest.mark.parametrize("name", ["matrix", "GRCh38"])
@pytest.mark.parametrize("genes", [60, 80], ids=["square", "wide"])
def test_a_row_of_10x_is_a_cell(tmp_path, name, genes):
    matrix = counts(60, genes, 0.3, np.int32)
    source = HDF5Source(write_10x(tmp_path / "a.h5", matrix, name), [name, f"{name}/barcodes"])
    x, barcodes = epoch(load(source, 16, True))
    assert_same(x, matrix[[int(code[2:-2]) for code in barcodes]].toarray())


@pytest.mark.corpus
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", ["0.5.0", "0.7.8"])
def test_files_of_early_anndata(version):
    path = CORPUS / "hdf5" / f"anndata_v{version}_adata.h5ad"
    expected = require("anndata").read_h5ad(path).X
    expected = expected.toarray() if hasattr(expected, "toarray") else expected
    assert_same(HDF5Source(path, "X")[:].numpy(), expected)


@pytest.mark.parametrize(
    "genes", [np.s_[5:40:3], [7, 2, -2], [4, 9, 4], np.arange(50) % 3 == 0, 6], ids=str
)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_subset_of_genes_from_several_files(tmp_path, genes, compression):
    matrices = [counts(rows, 50, 0.3, seed=rows) for rows in (30, 0, 45)]
    matrices[2].indices = matrices[2].indices.astype(np.int64)
    for number, matrix in enumerate(matrices):
        write_h5ad(tmp_path / f"{number}.h5ad", matrix, compression=compression)
    source = HDF5Source(tmp_path / "*.h5ad", FIELDS, region={"X": genes})
    expected = np.concatenate([matrix.toarray() for matrix in matrices])[:, genes]
    for one in (source, pickle.loads(pickle.dumps(source))):
        x, rows = epoch(load(one, 16, True))
        assert_same(x, expected[rows])


def test_plain_files_need_no_copy_of_their_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_adapt.sources.sparse.column.storage_is_cold", lambda: False)
    matrices = [counts(rows, 9001, 0.02, seed=rows) for rows in (70, 1, 90)]
    for number, (matrix, kind) in enumerate(zip(matrices, ("i4", "i8", "u4"), strict=True)):
        parts = parts_of(matrix) | {"indices": matrix.indices.astype(kind)}
        write_csr(tmp_path / f"{number}.h5", **parts)
    loader = load(HDF5Source(tmp_path / "*.h5", FIELDS), 64, True)
    monkeypatch.setattr("dali_adapt.sources.hdf5.sparse.HDF5Matrix.entries", None)
    x, rows = epoch(loader)
    assert_same(x, np.concatenate([matrix.toarray() for matrix in matrices])[rows])


def test_a_region_beyond_the_genes_is_refused(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", counts(9, 50))
    with pytest.raises(DataError, match=r"region does not fit the sparse matrix '/X' .*index 50"):
        HDF5Source(path, "X", region={"X": [1, 50]})


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """4.8 MB of entries, and 48 MB once they are dense."""
    matrix, folder = counts(12_000, 1000, 0.058, np.int32), tmp_path_factory.mktemp("cells")
    return matrix, write_10x(folder / "a.h5", matrix, chunk=250)


def test_a_compressed_matrix_beyond_the_limit_is_shuffled_by_blocks(large, as_rank):
    matrix, path = large
    source, decoded, read = HDF5Source(path, ["matrix", "#row"]), [], ChunkedRows.read_boxes

    def counting(part, boxes, out):
        decoded.append(len(np.unique(boxes.split([250])[1])))
        read(part, boxes, out)

    options = {"memory_limit": "2MB", "seed": 1}
    loader = load(source, 64, True, **options)
    assert "a block shuffle" in loader.explain()
    with mock.patch.object(ChunkedRows, "read_boxes", counting):
        x, rows = epoch(loader)
    assert_same(x, matrix[rows].toarray())
    assert sorted(rows) == list(range(12_000)) and len(set(rows[:64] // 100)) > 30
    assert 1 <= sum(decoded) / (2 * matrix.nnz / 250) < 1.7  # the next epoch has begun

    first, resumed = (load(source, 64, True, **options) for _ in range(2))
    for _ in zip(range(100), first, strict=False):
        pass
    resumed.load_state_dict(first.state_dict())
    assert_same(epoch(resumed)[0], x[6400:])

    shards = []
    for rank in range(2):
        as_rank(rank, 2)
        x, rows = epoch(load(source, 64, True, shard=True, **options))
        assert_same(x, matrix[rows].toarray())
        shards += rows.tolist()
    assert sorted(shards) == list(range(12_000))


def test_the_limit_counts_only_what_is_not_zero(large):
    matrix, path = large
    loader = load(HDF5Source(path, ["matrix", "#row"]), 64, True, memory_limit="8MB")
    assert "a uniform shuffle" in loader.explain()
    x, rows = epoch(loader)
    assert_same(x, matrix[rows].toarray())


def test_a_small_region_does_not_hold_all_that_it_reads(large, monkeypatch):
    matrix, path = large
    monkeypatch.setattr("dali_adapt.sources.sparse.Matrix.entries_at_once", 10_000)
    source = HDF5Source(path, "matrix", region={"matrix": [3, 1]})
    with traced_memory(loader := load(source, 4096, num_workers=1)) as peak:
        x = joined(loader)
        assert peak() < 4 * matrix.nnz
    assert_same(x, matrix[:, [3, 1]].toarray())


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_file_on_a_server(tmp_path, compression):
    require("aiohttp")
    matrix, kinds = counts(3000, 400), np.array(["B", "T", "NK"] * 1000)
    write_h5ad(tmp_path / "a.h5ad", matrix, {"kind": categorical(kinds)}, compression=compression)
    with RangeServer(tmp_path) as server:
        source = HDF5Source(f"{server.url}/a.h5ad", [*FIELDS, "obs/kind"])
        for limit in ("2GiB", "500kB"):
            with warnings.catch_warnings(), load(source, 64, True, memory_limit=limit) as loader:
                warnings.filterwarnings("ignore", "The shuffle mixes only")
                x, rows, labels = epoch(loader)
            assert_same(x, matrix[rows].toarray())
            assert labels == kinds[rows].tolist() and sorted(rows) == list(range(3000))


def test_patches_and_whole_segments_of_a_matrix(tmp_path):
    matrix = counts(12, 40, 0.5)
    source = HDF5Source([write_h5ad(tmp_path / "a.h5ad", matrix)] * 2, "X")
    assert_same(joined(load(Patches(source, [10]), 5))[:48], matrix.toarray().reshape(48, 10))
    assert_same(joined(load(Segments(source), 1))[1], matrix.toarray())


def test_a_csc_matrix_is_told_its_conversion(tmp_path):
    path = write_h5ad(tmp_path / "a.h5ad", counts(9, 9).tocsc())
    with pytest.raises(DataError, match=r"'/X' of .*a\.h5ad' is in CSC form.*X\.tocsr\(\)"):
        HDF5Source(path, "X")
    with plain_strings():
        data = require("anndata").read_h5ad(path)
        data.X = data.X.tocsr()
        data.write_h5ad(path)
    assert_same(HDF5Source(path, "X")[:].numpy(), counts(9, 9).toarray())


def test_a_matrix_that_does_not_name_its_form(tmp_path):
    def source(matrix):
        return HDF5Source(write_csr(tmp_path / "a.h5", **parts_of(matrix), form=None), "X")

    assert_same(source(counts(9, 20))[:].numpy(), counts(9, 20).toarray())
    with pytest.raises(DataError, match="is in CSC form"):
        source(counts(9, 20).tocsc())
    with pytest.raises(DataError, match="is square, and does not say"):
        source(counts(9, 9))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"indptr": [0, 2, 3]}, "indptr .* 3 rows need 4 integers"),
        ({"indptr": [0.0, 1, 2, 3]}, "indptr .* type float64"),
        ({"indptr": [1, 1, 2, 3]}, "indptr .* starts at 1"),
        ({"indptr": np.array([0, 2, 1, 3], "u8")}, "indptr .* row 1 starts at 2 and ends at 1"),
        ({"indptr": [0, 1, 2, 4]}, "indptr .* counts 4 entries"),
        ({"indices": [0, 1]}, "2 indices and 3 values"),
        ({"indices": [0.0, 1, 2]}, "indices are integers"),
        ({"data": np.ones((3, 1))}, "Both need one axis"),
        ({"data": [b"a", b"b", b"c"]}, "must hold numbers"),
        ({"shape": (3,)}, "does not say how many rows and columns"),
        ({"shape": (3, 2**31)}, "at most 2,147,483,647 columns"),
    ],
)
def test_a_broken_matrix_is_refused_when_it_is_opened(tmp_path, change, words):
    parts = {"data": [1, 2, 3], "indices": [0, 1, 2], "indptr": [0, 1, 2, 3], "shape": (3, 5)}
    with pytest.raises(DataError, match=words) as raised:
        HDF5Source(write_csr(tmp_path / "a.h5", **parts | change), "X")
    assert "'/X' of" in str(raised.value) and "a.h5" in str(raised.value)


@pytest.mark.parametrize(("index", "dtype"), [(50, "i4"), (-1, "i4"), (2**32 + 1, "i8")])
@pytest.mark.parametrize("options", [{}, {"compression": 1}], ids=["plain", "gzip"])
@pytest.mark.parametrize("genes", [np.s_[:], [1, 2]], ids=str)
def test_an_index_out_of_range_fails_only_its_batch(
    tmp_path, monkeypatch, index, dtype, options, genes
):
    monkeypatch.setattr("dali_adapt.sources.sparse.column.storage_is_cold", lambda: False)
    good = counts(40, 50, 0.3)
    indices = good.indices.astype(dtype)
    indices[good.indptr[17] + 1] = index
    path = write_csr(tmp_path / "a.h5", **parts_of(good) | {"indices": indices}, **options)
    batches = iter(load(HDF5Source(path, "X", region={"X": genes}), 10))
    assert_same(next(batches).numpy(), good[:10, genes].toarray())
    with pytest.raises(DataError, match=rf"Row 17 of .*'/X' of .*a\.h5' has the index {index}, "):
        next(batches)
    assert_same(joined(batches), good[20:, genes].toarray())


def test_files_that_disagree(tmp_path):
    first, matrix = write_h5ad(tmp_path / "a.h5ad", counts(9, 3, 0.9)), counts(9, 3, 0.9, seed=1)
    for other, words in (
        (counts(9, 4), "has 3 columns, but .*b.h5ad' has 4"),
        (matrix.toarray(), "both the sparse matrix '/X' .* and the dataset '/X' of .*b.h5ad"),
    ):
        with pytest.raises(DataError, match=words):
            HDF5Source([first, write_h5ad(tmp_path / "b.h5ad", other)], "X")
    other = write_h5ad(tmp_path / "b.h5ad", matrix, genes=["g2", "g0", "g1"])
    with pytest.warns(LoaderWarning, match="b.h5ad' name different genes"):
        HDF5Source([first, other], "X")
    cured = ConcatDataset([HDF5Source(first, "X"), HDF5Source(other, "X", region={"X": [1, 2, 0]})])
    anndata = require("anndata")
    expected = anndata.concat(list(map(anndata.read_h5ad, (first, other))), index_unique="-")
    assert_same(joined(load(cured, 4)), expected[:, ["g0", "g1", "g2"]].X.toarray())


def test_dense_files_that_name_different_genes(tmp_path):
    dense = counts(9, 2).toarray()
    names = {"a": ["g0", "g1"], "b": ["g0", "g1"], "c": ["g1", "g0"]}
    paths = [write_h5ad(tmp_path / f"{n}.h5ad", dense, genes=genes) for n, genes in names.items()]
    with pytest.warns(LoaderWarning, match=r"a\.h5ad' and .*c\.h5ad' name different genes"):
        HDF5Source(paths, "X")


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("types", [("i4", "f4"), ("f4", "f8"), ("f4", "u2"), ("i8", "f4")], ids=str)
def test_files_that_differ_in_type(tmp_path, types, compression):
    matrices = [counts(20, 9, 0.5, dtype, seed) for seed, dtype in enumerate(types)]
    paths = [
        write_h5ad(tmp_path / f"{number}.h5ad", matrix, compression=compression)
        for number, matrix in enumerate(matrices)
    ]
    expected = np.concatenate([matrix.toarray() for matrix in matrices])
    source = HDF5Source(paths, ["X", "#row"])
    for x, rows in [*load(source, 8), *load(source, 8, True)]:
        assert_same(x.numpy(), expected[rows])


def test_an_integer_that_the_common_type_would_round(tmp_path):
    large = counts(9, 3, 0.9, np.int64)
    large.data[0] = 2**53 + 1
    paths = [write_h5ad(tmp_path / "a.h5ad", large), write_h5ad(tmp_path / "b.h5ad", counts(9, 3))]
    with pytest.raises(DataError, match=r"'/X' of .*a\.h5ad'.*cannot hold the integer"):
        HDF5Source(paths, "X")[:]


@pytest.mark.parametrize("options", [{"axis": 1}, {"axis": None}, {"constants": ["X"]}], ids=str)
def test_a_matrix_is_read_only_by_rows(tmp_path, options):
    path = write_csr(tmp_path / "a.h5", **parts_of(counts(9, 9)))
    with pytest.raises(DataError, match="only row by row"):
        HDF5Source(write(path, "a", y=np.ones((9, 9))), ["X", "y"], **options)


def test_a_file_that_shrinks_is_an_error(tmp_path, storage):
    path = write_csr(tmp_path / "a.h5", **parts_of(counts(300, 400)))
    source = HDF5Source(path, "X")
    storage()
    assert source[299].any()
    os.truncate(path, 4096)
    with pytest.raises(DataError, match=r"a\.h5"):
        source[299]
