"""Every kind of source, each holding the same rows. A new one joins the contract suite here."""

import contextlib
import inspect
import sqlite3
import uuid

import h5py
import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from dali_adapt import (
    ArraySource,
    Clips,
    HDF5Source,
    Patches,
    Segments,
    Source,
    SQLSource,
    TableSource,
)

from ..helpers import require, write
from ..sources.hdf5.cells import categorical, write_h5ad

ROWS = 53
# Wide enough for the device to do the shuffling.
X = np.random.default_rng(0).standard_normal((ROWS, 600)).astype(np.float32)
Y = np.arange(ROWS)
FIELDS = ["x", "y"]


class Custom(Source):
    def __init__(self):
        super().__init__(FIELDS)

    def __len__(self):
        return ROWS

    def read(self, rows, names):
        return {"x": X[rows], "y": rows.tolist()}


class Sliceable:
    shape, dtype, chunks = X.shape, X.dtype, (8, 600)

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        return X[rows]


def hdf5(folder, **options):
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("x", data=X, **options)
        file["y"] = Y
    return HDF5Source(folder / "data.h5", FIELDS)


def many_files(folder):
    for number, rows in enumerate(np.array_split(Y, 11)):
        write(folder / f"part{number}.h5", x=X[rows], y=rows)
    return HDF5Source(folder / "part*.h5", FIELDS)


def over_http(folder, http):
    many_files(folder)
    return HDF5Source(f"{http.url}/part*.h5", FIELDS)


def group_per_sample(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for row in Y:
            file[f"sample{row}/x"], file[f"sample{row}/y"] = X[row], row
    return HDF5Source(folder / "data.h5", FIELDS, group="sample*", axis=None)


def transposed(folder):
    return HDF5Source(write(folder / "data.h5", x=X.T, y=Y), FIELDS, axis=-1)


def compound(folder):
    table = np.zeros(ROWS, [("y", ">i8"), ("x", "f4", 600)])
    table["x"], table["y"] = X, Y
    return HDF5Source(write(folder / "data.h5", table=table), ["table/x", "table/y"])


def memmap(folder):
    np.save(folder / "x.npy", X)
    return ArraySource([np.load(folder / "x.npy", mmap_mode="r"), Y])


def clips(folder):
    frames = ArraySource([X.ravel(), Y.repeat(600)])
    return Clips(frames, {0: range(600), 1: 0}, step=600)


def clips_across_files(folder):
    for number, part in enumerate(np.array_split(np.arange(X.size), 7)):
        write(folder / f"part{number}.h5", x=X.ravel()[part], y=part // 600)
    frames = HDF5Source(folder / "part*.h5", FIELDS)
    return Clips(frames, {"x": range(600), "y": 0}, step=600, across_segments=True)


def clips_with_repeated_edges(folder):
    """Each segment's only clip looks before its start for the label, and past its end for x."""
    with h5py.File(folder / "data.h5", "w") as file:
        for row in Y:
            file[f"s{row}/x"], file[f"s{row}/y"] = X[row], np.full(600, row)
    frames = HDF5Source(folder / "data.h5", FIELDS, group="s*")
    return Clips(frames, {"x": [*range(599), 700], "y": -5}, step=600, edges="repeat")


def dataset_per_sample(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for row in Y:
            file.create_dataset(f"data/t{row}", data=X[row]).attrs["y"] = row
    names = [f"data/t{row}" for row in Y]
    return HDF5Source(folder / "data.h5", [".", "@y"], group=names, axis=None)


def packed(folder):
    """Scales that are powers of two give back the very bits."""
    for number, rows in enumerate(np.array_split(Y, 3)):
        with h5py.File(folder / f"part{number}.nc", "w") as file:
            file["x"], file["y"] = X[rows] * 2**number, rows
            file["x"].attrs.update(scale_factor=0.5**number, _FillValue=np.float32(1e20))
    return HDF5Source(folder / "part*.nc", FIELDS, decode=True)


def patches(folder, **options):
    """One box for each row, from a row that a region has made as large as the box."""
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("x", data=np.pad(X, [(0, 0), (7, 3)]), **options)
        file["y"] = Y
    return Patches(HDF5Source(folder / "data.h5", FIELDS, region={"x": np.s_[7:607]}), 600)


def zarr(folder):
    stored = require("zarr").open(
        folder / "x.zarr", mode="w", shape=X.shape, dtype=X.dtype, chunks=(8, 600)
    )
    stored[:] = X
    return ArraySource([stored, Y])


def nested(folder):
    backwards = ArraySource([X[::-1], Y[::-1]])
    tail = Subset(backwards, range(ROWS - 21, -1, -1))
    return ConcatDataset([Subset(hdf5(folder, compression="gzip"), list(range(20))), tail])


def stacked(folder):
    x = write(folder / "x.h5", x=X, options={"chunks": (4, 600), "compression": "gzip"})
    return StackDataset(HDF5Source(x, "x"), HDF5Source(write(folder / "y.h5", y=Y), "y"))


def sqlite(folder, **options):
    columns = [f"x{number}" for number in range(600)]
    with contextlib.closing(sqlite3.connect(folder / "data.db")) as database, database:
        database.execute(f"CREATE TABLE t (y INTEGER PRIMARY KEY, {', '.join(columns)})")
        rows = [(y, *x) for y, x in enumerate(X.tolist())]
        database.executemany(f"INSERT INTO t VALUES (?{', ?' * 600})", rows)
    return SQLSource(folder / "data.db", fields=[columns, "y"], **options)


def postgres(url, **options):
    table = f"contract_{uuid.uuid4().hex}"
    with require("psycopg").connect(url) as database:
        database.execute(f"CREATE TABLE {table} (y int PRIMARY KEY, x real[])")
        rows = list(enumerate(X.tolist()))[::-1]
        database.cursor().executemany(f"INSERT INTO {table} VALUES (%s, %s)", rows)
    return SQLSource(url, f"SELECT * FROM {table}", FIELDS, **options)


def csv(folder):
    np.savetxt(folder / "data.csv", np.column_stack([X, Y]), "%.9g", ",")
    types = dict.fromkeys(range(600), np.float32)
    return TableSource(folder / "data.csv", [range(600), 600], dtypes=types)


def parquet(folder, **options):
    table = require("pyarrow").table({"x": list(X), "y": Y})
    require("pyarrow.parquet").write_table(table, folder / "data.parquet", row_group_size=10)
    return TableSource(folder / "data.parquet", FIELDS, **options)


def filtered_stream(folder):
    """Stacked columns in several files, with rows between that the filter leaves out."""
    columns = [f"x{number}" for number in range(600)]
    for number, rows in enumerate(np.array_split(np.insert(Y, Y[::5], -1), 2)):
        table = require("pyarrow").table([*X[rows].T, rows], [*columns, "y"])
        require("pyarrow.parquet").write_table(table, folder / f"{number}.parquet", 16)
    kept = require("pyarrow.compute").field("y") >= 0
    return TableSource(folder / "*.parquet", [columns, "y"], filter=kept, stream=True)


def csr(rows=Y):
    return require("scipy.sparse").csr_matrix(X[rows])


def h5ad(folder, parts=1, **options):
    for number, rows in enumerate(np.array_split(Y, parts)):
        write_h5ad(folder / f"part{number}.h5ad", csr(rows), {"y": categorical(rows)}, **options)
    return HDF5Source(folder / "part*.h5ad", ["X", "obs/y"])


def make_source(name, request):
    """A maker's arguments after the folder are fixtures."""
    make, folder = (SOURCES | RAGGED_SOURCES)[name], request.getfixturevalue("tmp_path")
    return make(folder, *map(request.getfixturevalue, list(inspect.signature(make).parameters)[1:]))


SOURCES = {
    "arrays": lambda folder: ArraySource([X.copy(), Y.copy()]),
    "memmap": memmap,
    "sliceable": lambda folder: ArraySource([Sliceable(), Y]),
    "subclass": lambda folder: Custom(),
    "tensors": lambda folder: TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "nested wrappers": nested,
    "stacked": stacked,
    "clips": clips,
    "clips across files": clips_across_files,
    "clips with repeated edges": clips_with_repeated_edges,
    "hdf5": lambda folder: hdf5(folder),
    "hdf5 big-endian": lambda folder: hdf5(folder, dtype=">f4"),
    "hdf5 chunks": lambda folder: hdf5(folder, chunks=(4, 600)),
    "hdf5 gzip rows": lambda folder: hdf5(folder, chunks=(1, 600), compression="gzip"),
    "hdf5 gzip tiles": lambda folder: hdf5(folder, chunks=(7, 90), compression=1, shuffle=True),
    "hdf5 through h5py": lambda folder: hdf5(folder, chunks=(7, 90), maxshape=(ROWS, None)),
    "hdf5 files": many_files,
    "hdf5 over http": over_http,
    "hdf5 groups": group_per_sample,
    "hdf5 datasets": dataset_per_sample,
    "hdf5 packed": packed,
    "hdf5 transposed": transposed,
    "hdf5 compound": compound,
    "sparse matrix": lambda folder: ArraySource([csr(), Y]),
    "sparse h5ad": lambda folder: h5ad(folder),
    "sparse h5ad gzip files": lambda folder: h5ad(folder, 3, compression="gzip"),
    "zarr": zarr,
    "patches": lambda folder: patches(folder),
    "patches gzip": lambda folder: patches(folder, chunks=(7, 90), compression=1),
    "sqlite": lambda folder: sqlite(folder, query="t"),
    "postgres": lambda folder, cluster: postgres(cluster.url, key="y"),
    "postgres without a key": lambda folder, cluster: postgres(cluster.url),
    "csv": csv,
    "parquet": lambda folder: parquet(folder),
    "parquet streamed": lambda folder: parquet(folder, stream=True),
    "parquet streamed and filtered": filtered_stream,
}

# Text and variable-length rows. Some rows are empty, and the first eight agree in length.
TOKENS = [np.arange(row, row + (3 if row < 8 else row * 5 % 7)) for row in Y]
WORDS = ["aé€😀"[row % 4] * (row % 5) + str(row) for row in Y]
RAGGED_FIELDS = ["tokens", "word", "y"]


class RaggedCustom(Source):
    def __init__(self):
        super().__init__(RAGGED_FIELDS)

    def __len__(self):
        return ROWS

    def read(self, rows, names):
        return {"tokens": [TOKENS[r] for r in rows], "word": [WORDS[r] for r in rows], "y": rows}


def ragged_arrays(rows=Y):
    return ArraySource([[TOKENS[r].copy() for r in rows], [WORDS[r] for r in rows], rows.copy()])


def ragged_hdf5(folder, parts=1, **options):
    tokens, words = np.fromiter(TOKENS, object), np.array(WORDS, object)
    for number, rows in enumerate(np.array_split(Y, parts)):
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            file.create_dataset("tokens", data=tokens[rows], dtype=h5py.vlen_dtype(int), **options)
            file.create_dataset("word", data=words[rows], dtype=h5py.string_dtype(), **options)
            file["y"] = rows
    return HDF5Source(folder / "part*.h5", RAGGED_FIELDS)


def ragged_groups(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for row in Y:
            file[f"s{row}/tokens"], file[f"s{row}/y"] = TOKENS[row], row
            file[f"s{row}"].attrs["word"] = WORDS[row]
    return HDF5Source(folder / "data.h5", ["tokens", "@word", "y"], group="s*", axis=None)


def ragged_segments(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for row in Y:
            file[f"s{row}/tokens"] = np.append(
                np.full(2 * (len(TOKENS[row]) == 6), -9), TOKENS[row]
            )
            file[f"s{row}"].attrs.update(word=WORDS[row], y=row)
    return Segments(HDF5Source(folder / "data.h5", ["tokens", "@word", "@y"], group="s*"), last=6)


def ragged_compound(folder):
    layout = [("tokens", h5py.vlen_dtype(int)), ("word", h5py.string_dtype()), ("y", "i8")]
    table = np.array(list(zip(TOKENS, WORDS, Y, strict=True)), layout)
    return HDF5Source(write(folder / "data.h5", t=table), [f"t/{name}" for name in RAGGED_FIELDS])


def ragged_postgres(url, **options):
    table = f"contract_{uuid.uuid4().hex}"
    with require("psycopg").connect(url) as database:
        database.execute(f"CREATE TABLE {table} (y int PRIMARY KEY, tokens int8[], word text)")
        rows = [(row, TOKENS[row].tolist(), WORDS[row]) for row in range(ROWS)][::-1]
        database.cursor().executemany(f"INSERT INTO {table} VALUES (%s, %s, %s)", rows)
    return SQLSource(url, f"SELECT * FROM {table}", RAGGED_FIELDS, **options)


def ragged_parquet(folder, **options):
    table = require("pyarrow").table({"tokens": TOKENS, "word": WORDS, "y": Y})
    require("pyarrow.parquet").write_table(table, folder / "data.parquet", row_group_size=10)
    return TableSource(folder / "data.parquet", RAGGED_FIELDS, **options)


def ragged_nested(folder):
    middle = Subset(ragged_parquet(folder), range(20, 40))
    return ConcatDataset([Subset(ragged_hdf5(folder), range(20)), middle, ragged_arrays(Y[40:])])


RAGGED_SOURCES = {
    "ragged arrays": lambda folder: ragged_arrays(),
    "ragged subclass": lambda folder: RaggedCustom(),
    "ragged nested wrappers": ragged_nested,
    "ragged clips": lambda folder: Clips(ragged_parquet(folder), {0: 0, 1: 0, 2: 0}),
    "ragged segments": ragged_segments,
    "ragged hdf5": lambda folder: ragged_hdf5(folder),
    "ragged hdf5 gzip files": lambda folder: ragged_hdf5(folder, 3, chunks=(4,), compression=1),
    "ragged hdf5 groups": ragged_groups,
    "ragged hdf5 compound": ragged_compound,
    "ragged postgres": lambda folder, cluster: ragged_postgres(cluster.url, key="y"),
    "ragged postgres without a key": lambda folder, cluster: ragged_postgres(cluster.url),
    "ragged parquet": lambda folder: ragged_parquet(folder),
    "ragged parquet streamed": lambda folder: ragged_parquet(folder, stream=True),
}
