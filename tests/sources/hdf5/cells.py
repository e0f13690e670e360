"""Files of cells, as anndata and 10x write them."""

import contextlib
import warnings

import h5py
import numpy as np

from ...helpers import require


def counts(rows, genes, density=0.1, dtype=np.float32, seed=0):
    """A CSR matrix whose every seventh row is empty."""
    random = np.random.default_rng(seed)
    dense = random.integers(1, 100, (rows, genes)) * (random.random((rows, genes)) < density)
    dense[::7] = 0
    return require("scipy.sparse").csr_matrix(dense.astype(dtype))


@contextlib.contextmanager
def plain_strings():
    """anndata 0.12 cannot write the strings that pandas 3 makes by default."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The 'future.infer_string' option is deprecated")
        with require("pandas").option_context("future.infer_string", False):
            yield


def categorical(values, **options):
    with plain_strings():
        return require("pandas").Categorical(values, **options)


def write_h5ad(path, matrix, obs=None, genes=None, compression=None, **parts):
    anndata, pandas = require("anndata"), require("pandas")
    rows, width = matrix.shape
    with plain_strings(), anndata.settings.override(allow_write_nullable_strings=True):
        cells = pandas.DataFrame(obs or {}, [f"c{n}" for n in range(rows)])
        names = pandas.DataFrame(index=genes or [f"g{n}" for n in range(width)])
        data = anndata.AnnData(matrix, cells, names, **parts)
        data.write_h5ad(path, compression=compression)
    return path


def write_10x(path, matrix, name="matrix", chunk=500):
    """Cell Ranger's layout: genes by cells in CSC form, with 64-bit indices."""
    stored = matrix.T.tocsc()
    options = {"compression": "gzip", "shuffle": True, "chunks": (chunk,), "maxshape": (None,)}
    with h5py.File(path, "w") as file:
        group = file.create_group(name)
        group.create_dataset("data", data=stored.data, dtype=np.int32, **options)
        for part in ("indices", "indptr"):
            group.create_dataset(part, data=getattr(stored, part), dtype=np.int64, **options)
        group["shape"] = np.array(stored.shape, np.int32)
        group["barcodes"] = np.array([f"AC{n}-1" for n in range(matrix.shape[0])], "S18")
        group["features/id"] = np.array([f"ENSG{n}" for n in range(matrix.shape[1])], "S15")
    return path


def write_csr(path, data, indices, indptr, shape, form="csr_matrix", **options):
    """AnnData's layout of a matrix, from parts that anndata itself might mend or refuse."""
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"shape": shape} | ({"encoding-type": form} if form else {}))
        group.create_dataset("data", data=data, **options)
        group.create_dataset("indices", data=indices, **options)
        group["indptr"] = indptr
    return path


def write_early_h5ad(path, version, categories, codes):
    """With a categorical column 'c', as anndata 0.6 or 0.7 lays it out."""
    rows = len(codes)
    with h5py.File(path, "w") as file:
        file["X"] = np.ones((rows, 2), np.float32)
        if version == "0.6":
            cells = [(f"c{n}", code) for n, code in enumerate(codes)]
            file["obs"] = np.array(cells, [("index", "S4"), ("c", "i1")])
            file["var"] = np.array([("g0",), ("g1",)], [("index", "S4")])
            file["uns/c_categories"] = np.array(categories, "S")
            return path
        for name, length, columns in (("obs", rows, ["c"]), ("var", 2, [])):
            file[f"{name}/_index"] = [f"{name}{n}" for n in range(length)]
            file[name].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
            file[name].attrs.update({"_index": "_index", "column-order": columns})
        file["obs/__categories/c"], file["obs/c"] = categories, np.int8(codes)
        file["obs/__categories/c"].attrs["ordered"] = False
        file["obs/c"].attrs["categories"] = file["obs/__categories/c"].ref
    return path
