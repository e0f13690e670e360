"""The fuzzer's targets that run a loader over a whole damaged file."""

import contextlib
import shutil
from functools import cache

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

from dali_adapt import ArraySource, DataError, HDF5Source, TableSource, VideoSource

from ..helpers import epoch, load
from ..internals import without_kernels
from ..sources.video.films import film, pictures
from .damage import mutated, reshaped

ROWS = 12
MATRIX = scipy.sparse.random(ROWS, 9, 0.4, "csr", np.float32, random_state=0)
ODD_NUMBERS = [-(2**31), -1, 0, 1, 8, 9, MATRIX.nnz, MATRIX.nnz + 1, 2**31 - 1]


def replaced(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def shuffled(source, chance):
    """A loader may reserve its limit as address space, which the fuzzer's cap counts."""
    limit = chance.choice(["20kB", "100MB"])
    return load(source, 5, True, seed=0, backend="torch", memory_limit=limit)


def sparse(chance, folder):
    """A matrix that is read equals SciPy's reading of the same arrays."""
    arrays = {name: getattr(MATRIX, name).copy() for name in ("data", "indices", "indptr")}
    for _ in range(chance.randrange(1, 3)):
        array = arrays[chance.choice(["indices", "indptr"])]
        array[chance.randrange(len(array))] = chance.choice([*ODD_NUMBERS, chance.randrange(40)])
    options = chance.choice([{}, {"chunks": (5,), "compression": "gzip"}])
    with h5py.File(replaced(folder / "a.h5ad", b""), "w") as file:
        for name, array in arrays.items():
            file.create_dataset(f"X/{name}", data=array, **options)
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": MATRIX.shape})
    genes = chance.choice([slice(None), slice(2, 7), [5, 0, 3]])
    way = chance.choice([contextlib.nullcontext, without_kernels])
    with contextlib.suppress(DataError), way():
        source = HDF5Source(folder / "a.h5ad", ["X", "#row"], region={"X": genes})
        with shuffled(source, chance) as loader:
            x, rows = epoch(loader)
        expected = scipy.sparse.csr_matrix(tuple(arrays.values()), MATRIX.shape)
        expected.check_format(full_check=True)
        np.testing.assert_allclose(x, expected.toarray()[rows][:, genes], rtol=1e-6)


@cache
def video_file(folder, ending):
    path = film(folder / f"whole.{ending}", pictures(ROWS, 32, 16), g="5")
    return path.read_bytes()


def videos(chance, folder):
    """Pixels have no checksum, so only the frames' numbers can be checked."""
    ending = chance.choice(["mp4", "mkv"])
    path = replaced(folder / f"a.{ending}", reshaped(video_file(folder, ending), chance))
    with contextlib.suppress(DataError):
        source = VideoSource(path, ["frames", "#row"])
        with shuffled(source, chance) as loader:
            frames, rows = epoch(loader)
        assert sorted(rows.tolist()) == list(range(len(source))) and len(frames) == len(rows)


@cache
def parquet_file(folder):
    table = pa.table({"y": range(ROWS), "x": [[row, -row] for row in range(ROWS)]})
    pq.write_table(table, folder / "whole.parquet", row_group_size=5)
    return (folder / "whole.parquet").read_bytes()


def parquet(chance, folder):
    """A table that is read has the values that pyarrow reads."""
    path = replaced(folder / "a.parquet", mutated(parquet_file(folder), chance))
    with contextlib.suppress(DataError):
        source = TableSource(path, ["y", "#row"], stream=chance.random() < 0.7)
        with shuffled(source, chance) as loader:
            y, rows = epoch(loader)
        expected = pq.ParquetFile(path).read(["y"])["y"].to_numpy()
        assert len(rows) == len(expected)
        np.testing.assert_array_equal(y, expected[rows])


def cached(folder):
    source = ArraySource([np.arange(ROWS), [f"row {row}" for row in range(ROWS)], MATRIX])
    return load(source, ROWS, cache="disk", cache_dir=folder, cache_key="a", backend="torch")


def cache_entries(chance, folder):
    """An entry with a damaged manifest or a truncated file gives the right rows, or none."""
    shutil.rmtree(folder / "a.dali-cache", ignore_errors=True)
    with cached(folder) as loader:
        list(loader)
    manifest = folder / "a.dali-cache/rows/manifest.json"
    path = chance.choice([manifest, chance.choice(sorted(manifest.parent.iterdir()))])
    data = path.read_bytes()
    replaced(path, mutated(data, chance) if path == manifest else data[: len(data) // 2])
    with contextlib.suppress(DataError), cached(folder) as loader:
        ((numbers, texts, matrix),) = loader
        assert numbers.tolist() == list(range(ROWS))
        assert texts == [f"row {row}" for row in range(ROWS)]
        np.testing.assert_array_equal(matrix, MATRIX.toarray())
