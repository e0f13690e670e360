"""AnnData and 10x files get a loader whose samples are cells."""

import h5py
import numpy as np
import pytest

from dali_adapt import DataError

from ..helpers import assert_same
from ..sources.hdf5.cells import categorical, counts, write_10x, write_early_h5ad, write_h5ad
from .command import inspected, run_its_code


@pytest.mark.parametrize("dense", [False, True])
def test_an_h5ad_file(tmp_path, capsys, dense):
    matrix, kinds = counts(70, 200), ["B", "T"] * 35
    obs = {"kind": categorical(kinds), "reads": np.arange(70)}
    parts = {"obsp": {"near": counts(70, 70, 0.9)}, "varm": {"loadings": np.ones((200, 500))}}
    path = write_h5ad(tmp_path / "a.h5ad", matrix.toarray() if dense else matrix, obs, **parts)
    printed = inspected(capsys, path)
    x, labels = run_its_code(printed)["source"][:]
    assert_same(x.numpy(), matrix.toarray())
    assert labels == kinds and "A sample is a cell" in printed
    chosen = run_its_code(inspected(capsys, path, "--fields", "X,obs/reads"))["source"][:]
    assert_same(chosen[0].numpy(), matrix.toarray())


def test_a_10x_file(tmp_path, capsys):
    matrix = counts(70, 2000, 0.001, np.int32)
    x, barcodes = run_its_code(inspected(capsys, write_10x(tmp_path / "a.h5", matrix)))["source"][:]
    assert_same(x.numpy(), matrix.toarray())
    assert barcodes[3] == "AC3-1"


def test_a_csc_matrix_gets_its_conversion_and_no_loader(tmp_path, capsys):
    obs = {"kind": categorical(["B", "T"] * 35)}
    path = write_h5ad(tmp_path / "a.h5ad", counts(70, 200).tocsc(), obs)
    with pytest.raises(DataError, match=r"CSC form.*tocsr\(\)"):
        inspected(capsys, path)
    assert "HDF5Source(" not in capsys.readouterr().out


@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_a_file_of_an_early_anndata(tmp_path, capsys, version):
    path = write_early_h5ad(tmp_path / "a.h5ad", version, ["B", "T"], [1, 0, 1])
    x, labels = run_its_code(inspected(capsys, path))["source"][:]
    assert x.shape == (3, 2) and labels == ["T", "B", "T"]


def test_a_mudata_file_gets_its_largest_modality(tmp_path, capsys):
    matrix, kinds = counts(70, 200), ["B", "T"] * 35
    with h5py.File(tmp_path / "a.h5mu", "w") as file:
        for name, x in (("adt", np.ones((70, 9))), ("rna", matrix)):
            path = write_h5ad(tmp_path / f"{name}.h5ad", x, {"kind": categorical(kinds)})
            with h5py.File(path) as modality:
                file.copy(modality, f"mod/{name}")
    x, labels = run_its_code(inspected(capsys, tmp_path / "a.h5mu"))["source"][:]
    assert_same(x.numpy(), matrix.toarray())
    assert labels == kinds
