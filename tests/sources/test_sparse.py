"""SciPy's matrices in an ArraySource, against what SciPy makes of them."""

import contextlib
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from dali_adapt import ArraySource, Clips, DaliLoader, DataError
from dali_adapt import transforms as T
from dali_adapt.kernels import library
from dali_adapt.rows.fields import Fields
from dali_adapt.sources.regions import parse_regions, resolve
from dali_adapt.sources.sparse import SciPyMatrix, SparseColumn

from ..helpers import assert_same, epoch, joined, load, require
from .hdf5.cells import counts

TYPES = [
    "bool",
    "int8",
    "uint16",
    "int32",
    "int64",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


@st.composite
def untidy_matrices(draw):
    """With indices in any order, repeated ones, stored zeros, and sums that overflow."""
    width, dtype = draw(st.integers(1, 9)), draw(st.sampled_from(TYPES))
    columns = st.lists(st.integers(0, width - 1), max_size=12, unique=draw(st.booleans()))
    rows = draw(st.lists(columns, min_size=1, max_size=6))
    indices = np.array([at for row in rows for at in row], int)
    random = np.random.default_rng(draw(st.integers(0, 9)))
    values = (random.integers(0, 4, len(indices)) * random.uniform(1, 42, len(indices))).astype(
        dtype
    )
    indptr = np.cumsum([0, *map(len, rows)])
    matrix = require("scipy.sparse").csr_array((values, indices, indptr), (len(rows), width))
    matrix.indices, matrix.indptr = (
        part.astype(kind)
        for part, kind in zip((indices, indptr), [draw(st.sampled_from("il"))] * 2, strict=True)
    )
    return matrix


@given(untidy_matrices(), st.data())
def test_every_way_of_reading_means_what_scipy_does(matrix, data):
    length, width = matrix.shape
    rows = np.array(data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=8)))
    genes = st.integers(-width, width - 1)
    listed = st.lists(genes.filter(lambda gene: gene != -1), min_size=1)
    index = data.draw(st.none() | genes | listed | st.just(np.s_[::-2]))
    region = None
    if index is not None:
        region = resolve(parse_regions({"x": index}, Fields.parse("x"))["x"], (width,), "matrix")
    column = SparseColumn([SciPyMatrix(matrix, "matrix")], region=region)
    expected = matrix.toarray()[rows][:, np.s_[:] if index is None else index]
    for kernels in (contextlib.nullcontext(), mock.patch.object(library._Loading, "library", None)):
        with kernels:
            picked = column.pick(rows, np.empty)
            assert_same(picked.gather(), expected)
            staged = picked.staged(np.empty)
            assert_same(staged.gather(), expected)
            assert_same(staged.dense_on(torch.device("cpu")).numpy(), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "complex128"])
def test_large_batches_hold_nothing_of_earlier_ones(dtype):
    """They are written past the cache into reused buffers, from rows of an odd width."""
    matrix = counts(1200, 7001, 0.01, dtype)
    for cache in (None, "host"):
        loader = load(ArraySource([matrix, np.arange(1200)]), 300, True, cache=cache)
        for x, y in loader:
            assert np.array_equal(x.numpy(), matrix[y.numpy()].toarray())
            x.fill_(1)


def test_the_matrix_is_left_as_it_was():
    parts = [1.0, 2, 4], [2, 0, 2], [0, 3]
    matrix = require("scipy.sparse").csr_matrix(parts, (1, 3))
    source = ArraySource(matrix)
    assert source[0].tolist() == pickle.loads(pickle.dumps(source))[0].tolist() == [2, 0, 5]
    assert (matrix.data.tolist(), matrix.indices.tolist(), matrix.indptr.tolist()) == parts


def test_transforms_get_dense_rows(way):
    matrix = counts(90, 700, dtype=np.int32)
    source, dense = ArraySource([matrix, np.arange(90)]), matrix.toarray()
    normalize = T.Normalize.fit(source, 0)
    for steps, expected in (
        (T.Cast(torch.float32), dense.astype(np.float32)),
        (T.Normalize(1, 2), (dense - 1) / 2),
        (T.PerSample(lambda row: row.astype(np.float32)), dense),
        (normalize, (dense - normalize.mean) / normalize.std),
        ([T.Cast(torch.float32), torch.log1p], np.log1p(dense)),
    ):
        x, y = epoch(load(source, 16, True, backend=way, transform={0: steps}))
        assert x.dtype == np.float32
        np.testing.assert_allclose(x, expected[y], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(normalize.mean, dense.mean(0), rtol=1e-5)


@pytest.mark.parametrize("cache", [None, "host", "disk", "device"])
def test_with_clips_and_dense_parts(cache, way):
    matrix = counts(40, 30)
    dense, source = matrix.toarray(), ArraySource(matrix)
    options = {"cache": cache, "backend": way}
    clips = joined(load(Clips(source, 3, step=3), 4, **options))
    assert_same(clips, dense[:39].reshape(13, 3, 30))
    for other in (matrix[:9], dense[:9]):
        both = ConcatDataset([Subset(source, range(39, 8, -1)), ArraySource(other)])
        assert_same(joined(load(both, 7, **options)), dense[[*range(39, 8, -1), *range(9)]])


def test_a_cache_keeps_only_what_is_not_zero(tmp_path):
    matrix = counts(300, 5000, 0.01)
    options = {"cache": "disk", "cache_dir": tmp_path, "cache_key": "cells"}
    for _ in range(2):
        with load(ArraySource(matrix), 64, **options) as loader:
            assert_same(joined(loader), matrix.toarray())
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 8 * matrix.nnz <= size < 2 * 8 * matrix.nnz


def test_a_cache_is_not_refused_for_the_size_of_dense_rows(monkeypatch):
    monkeypatch.setattr("dali_adapt.cache.media.free_memory", lambda: 2e6)
    matrix = counts(300, 5000, 0.01)
    assert_same(joined(load(ArraySource(matrix), 64, cache="host")), matrix.toarray())


def test_only_what_is_not_zero_crosses_the_bus(card, backend, monkeypatch):
    matrix, crossed, move = counts(256, 5000, 0.01), [], torch.Tensor.to

    def counting(tensor, *arguments, **options):
        moved = move(tensor, *arguments, **options)
        crossed.append(tensor.nbytes * (moved.is_cuda and not tensor.is_cuda))
        return moved

    monkeypatch.setattr(torch.Tensor, "to", counting)
    options = {"device": "cuda", "backend": backend, "transform": T.Normalize(0, 2)}
    with DaliLoader(ArraySource(matrix), 64, sampler=range(256), **options) as loader:
        assert re.search(r"Normalize\(.*\): torch", loader.explain())
        assert_same(joined(loader), matrix.toarray() / 2)
    assert 8 * matrix.nnz <= sum(crossed) <= 8 * matrix.nnz + 16 * 256


@pytest.mark.parametrize("form", ["csc", "coo", "lil", "dok", "bsr"])
def test_another_form_is_told_its_conversion(form):
    matrix = counts(9, 5).asformat(form)
    with pytest.raises(DataError, match=rf"'x' is a sparse {form.upper()} .*matrix\.tocsr\(\)"):
        ArraySource({"x": matrix})
    assert_same(ArraySource(matrix.tocsr())[:].numpy(), matrix.toarray())


def test_a_matrix_that_is_spoiled_later_is_an_error():
    matrix = counts(20, 50)
    source = ArraySource(matrix)
    matrix.indices[matrix.indptr[3]] = 50
    with pytest.raises(DataError, match="Row 3 of the sparse array '0' has the index 50"):
        source[3]
    matrix.indptr[5] = 10**6
    for row in (4, 5):
        with pytest.raises(DataError, match="indptr of the sparse array '0' is broken"):
            source[row]
