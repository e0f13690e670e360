"""Every kind of source, each holding the same rows. A new one joins the contract suite here."""

import h5py
import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from dali_adapt import ArraySource, Clips, HDF5Source, Source

from .helpers import write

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


def nested(folder):
    backwards = ArraySource([X[::-1], Y[::-1]])
    tail = Subset(backwards, range(ROWS - 21, -1, -1))
    return ConcatDataset([Subset(hdf5(folder, compression="gzip"), list(range(20))), tail])


SOURCES = {
    "arrays": lambda folder: ArraySource([X.copy(), Y.copy()]),
    "memmap": memmap,
    "sliceable": lambda folder: ArraySource([Sliceable(), Y]),
    "subclass": lambda folder: Custom(),
    "tensors": lambda folder: TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "nested wrappers": nested,
    "clips": clips,
    "hdf5": hdf5,
    "hdf5 big-endian": lambda folder: hdf5(folder, dtype=">f4"),
    "hdf5 chunks": lambda folder: hdf5(folder, chunks=(4, 600)),
    "hdf5 gzip rows": lambda folder: hdf5(folder, chunks=(1, 600), compression="gzip"),
    "hdf5 gzip tiles": lambda folder: hdf5(folder, chunks=(7, 90), compression=1, shuffle=True),
    "hdf5 through h5py": lambda folder: hdf5(folder, chunks=(7, 90), maxshape=(ROWS, None)),
    "hdf5 files": many_files,
    "hdf5 groups": group_per_sample,
    "hdf5 transposed": transposed,
    "hdf5 compound": compound,
}
