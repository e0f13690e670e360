"""The categorical and nullable columns of AnnData, against anndata and against a table of them."""

import pickle
import warnings

import h5py
import numpy as np
import pytest
from torch.utils.data import StackDataset

from dali_adapt import DataError, HDF5Source, LoaderWarning, TableSource
from dali_adapt import transforms as T

from ...helpers import assert_same, epoch, load, require
from .cells import categorical, counts, write_early_h5ad, write_h5ad


def nullable(values, dtype):
    return require("pandas").array(values, dtype)


def files_with(folder, *columns):
    return [
        write_h5ad(folder / f"{number}.h5ad", counts(len(column), 3), {"c": column})
        for number, column in enumerate(columns)
    ]


def test_each_kind_of_column_is_what_a_table_makes_of_it(tmp_path):
    obs = {
        "kind": categorical(["T", None, "Bé", "T", ""], categories=["T", "unused", "Bé", ""]),
        "ordered": categorical([*"abcab"], ordered=True),
        "donor": categorical([30, 10, 30, 2**60, 10]),
        "dose": categorical([0.5, None, 0.5, 2, 2]),
        "treated": categorical([True, False, True, True, False]),
        "reads": nullable([1, 2, 3, 4, 5], "Int32"),
        "doublet": nullable([True, False, False, True, True], "boolean"),
        "note": nullable(["a", None, "", "d", "e"], "string[python]"),
    }
    path = write_h5ad(tmp_path / "a.h5ad", counts(5, 3), obs, compression="gzip")
    table = TableSource(require("anndata").read_h5ad(path).obs, list(obs))
    source = pickle.loads(pickle.dumps(HDF5Source(path, list(obs), group="obs")))
    got, expected = (epoch(load(one, 2, True, seed=0)) for one in (source, table))
    for name, ours, theirs in zip(obs, got, expected, strict=True):
        if isinstance(theirs, list):
            assert ours == theirs, name
        else:
            assert_same(ours, theirs)
    assert source[1][:3] == [None, "b", 10]


def test_categories_that_differ_between_files(tmp_path):
    many = [f"type {n}" for n in range(127)]
    columns = [["B", "T", "B"], ["T", "NK", "T", None], many * 2, ["B", "plain text"]]
    paths = files_with(tmp_path, *map(categorical, columns[:3]), np.array(columns[3], object))
    with h5py.File(paths[3]) as file:
        assert "codes" not in getattr(file["obs/c"], "keys", tuple)()
    expected = [value for column in columns for value in column]
    for order in (1, -1):
        assert HDF5Source(paths[::order], "obs/c")[:] == [v for c in columns[::order] for v in c]
    source = HDF5Source([paths[0], *paths[2:]], ["obs/c", "#row"])
    labels = T.Labels.fit(source, "obs/c")
    numbers, rows = epoch(load(source, 16, True, transform={"obs/c": labels}))
    del expected[3:7]
    assert [labels.classes[number] for number in numbers] == [expected[row] for row in rows]


def test_numbers_of_several_files_get_a_type_that_holds_them(tmp_path):
    columns = nullable([1, 2], "Int8"), np.array([300, 4], "i4"), categorical([2**40, 2**40])
    got = HDF5Source(files_with(tmp_path, *columns), "obs/c")[:]
    assert_same(got.numpy(), [1, 2, 300, 4, 2**40, 2**40])


def test_a_column_with_no_values_takes_the_type_of_the_others(tmp_path):
    paths = files_with(tmp_path, categorical([np.nan] * 2), categorical(["a", "a"]))
    assert HDF5Source(paths, "obs/c")[:] == [None, None, "a", "a"]


def test_text_in_one_file_and_numbers_in_another(tmp_path):
    paths = files_with(tmp_path, categorical(["1", "1"]), categorical([1, 1]))
    with pytest.raises(DataError, match=r"0\.h5ad' holds text, but .*1\.h5ad' holds int64"):
        HDF5Source(paths, "obs/c")


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "category"])
def test_a_missing_integer_is_an_error_whose_cure_works(tmp_path, dtype):
    (path,) = files_with(tmp_path, nullable([1, 1, None], "Int64").astype(dtype))
    with pytest.raises(DataError, match=r"'/obs/c' of .*0\.h5ad' has no value in row 2.*fill="):
        HDF5Source(path, "obs/c")
    filled = TableSource(require("anndata").read_h5ad(path).obs, "c", fill={"c": 0})
    x, column = epoch(load(StackDataset(HDF5Source(path, "X"), filled), 2))
    assert x.shape == (3, 3) and column.tolist() == [1, 1, 0]


def test_the_codes_can_still_be_named(tmp_path):
    (path,) = files_with(tmp_path, categorical(["b", None, "a"]))
    assert HDF5Source(path, "obs/c/codes")[:].tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("dtype", "name", "values", "words"),
    [
        ("category", "codes", [0, 2, 0], "row 1 has the code 2, and there are 2 categories"),
        ("category", "codes", [0, 0, -2], "row 2 has the code -2"),
        ("category", "codes", [0.0, 1, 0], "its codes are float64"),
        ("category", "categories", None, "it has no dataset 'categories'"),
        ("Int64", "mask", [False], "it has 3 values, and 1 bool as its mask"),
    ],
)
def test_a_broken_column(tmp_path, dtype, name, values, words):
    (path,) = files_with(tmp_path, nullable([5, 6, 5], dtype))
    with h5py.File(path, "a") as file:
        del file["obs/c"][name]
        if values:
            file["obs/c"][name] = values
    with pytest.raises(DataError, match=rf"'/obs/c' of .*0\.h5ad' is broken: {words}"):
        HDF5Source(path, "obs/c")


@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_the_categories_of_an_early_anndata(tmp_path, version):
    paths = [
        write_early_h5ad(tmp_path / "a.h5ad", version, ["B", "T"], [1, 0, 1]),
        write_early_h5ad(tmp_path / "b.h5ad", version, ["NK", "B"], [1, -1, 0]),
        *files_with(tmp_path, categorical(["T", "T"])),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the old format
        columns = [require("anndata").read_h5ad(path).obs["c"] for path in paths]
    expected = [one if isinstance(one, str) else None for column in columns for one in column]
    assert pickle.loads(pickle.dumps(HDF5Source(paths, "obs/c", decode=True)))[:] == expected
    with pytest.warns(LoaderWarning, match=r"'/obs/c' of .*a\.h5ad'.*codes.*decode=True"):
        released = HDF5Source(paths[:2], "obs/c")
    for source in (released, HDF5Source(paths[:2], "obs/c", decode=False)):
        assert source[:].tolist() == [1, 0, 1, 1, -1, 0]


def test_early_codes_are_not_mixed_with_categories_that_are_numbers(tmp_path):
    early = write_early_h5ad(tmp_path / "a.h5ad", "0.7", [30, 10], [1, 0])
    paths = [early, *files_with(tmp_path, categorical([10, 30]))]
    for order in (1, -1):
        with pytest.raises(DataError, match=r"a\.h5ad'.*decode=True"):
            HDF5Source(paths[::order], "obs/c")
    assert HDF5Source(paths, "obs/c", decode=True)[:].tolist() == [10, 30, 10, 30]
