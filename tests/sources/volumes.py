"""One array in each way that HDF5 stores it."""

import h5py
import numpy as np
import pytest

from dali_adapt import HDF5Source
from dali_adapt.kernels import library
from dali_adapt.storage.files import LocalFile

from ..helpers import write

_CHUNKS = (3, 2, 8, 7)
_OPTIONS = {
    "contiguous": {},
    "big-endian": {"dtype": ">i2"},
    "plain chunks": {"chunks": _CHUNKS},
    "gzip": {"chunks": _CHUNKS, "compression": "gzip", "shuffle": True},
    "through h5py": {"chunks": _CHUNKS, "compression": "gzip", "maxshape": (99, None, 99, 99)},
}
LAYOUTS = [*_OPTIONS, "scattered rows", "transposed", "transposed gzip", "virtual", "groups"]


def stored_as(layout, folder, values):
    """The path, and the options with which "x" has ``values`` as its rows."""
    path = folder / "data.h5"
    if layout in _OPTIONS:
        return write(path, x=values, options=_OPTIONS[layout]), {}
    if layout.startswith("transposed"):
        options = {"chunks": (2, 8, 3, 7), "compression": 1} if "gzip" in layout else {}
        return write(path, x=np.moveaxis(values, 0, 2), options=options), {"axis": 2}
    with h5py.File(path, "w") as file:
        if layout == "scattered rows":
            x = file.create_dataset("x", values.shape, values.dtype, chunks=(2, *values.shape[1:]))
            for row in reversed(range(len(values))):
                x[row] = values[row]
                file.flush()
        elif layout == "groups":
            for row, value in enumerate(values):
                file[f"g{row}/x"] = value
            return path, {"group": "g*", "axis": None}
        else:
            virtual = h5py.VirtualLayout(values.shape, values.dtype)
            for name, rows in {"a.h5": np.s_[:2], "b.h5": np.s_[2:]}.items():
                write(folder / name, x=values[rows], options={"compression": "gzip"})
                virtual[rows] = h5py.VirtualSource(name, "x", values[rows].shape)
            file.create_virtual_dataset("x", virtual)
    return path, {}


def damage_chunks_outside(path, wanted):
    """So that reading one is an error. Returns their number."""
    with h5py.File(path) as file:
        x, chunks = file["x"], []
        for chunk in x.iter_chunks():
            if not wanted[chunk].any():
                chunks.append(x.id.get_chunk_info_by_coord(tuple(part.start for part in chunk)))
    with open(path, "r+b") as file:
        for chunk in chunks:
            file.seek(chunk.byte_offset)
            file.write(bytes(chunk.size))
    return len(chunks)


@pytest.fixture(params=["kernels", "no kernels", "no mapping"])
def kernels(request, monkeypatch):
    def refuse(*_):
        raise OSError("cannot be mapped")

    if request.param == "no kernels":
        monkeypatch.setattr(library._Loading, "library", None)
    elif request.param == "no mapping":
        # Once the source has chosen how to read, as when a process runs out of mappings.
        original = HDF5Source.refresh

        def refresh(source):
            with monkeypatch.context() as patch:
                patch.setattr(LocalFile, "map", mapped)
                original(source)

        mapped = LocalFile.map
        monkeypatch.setattr(LocalFile, "map", refuse)
        monkeypatch.setattr(HDF5Source, "refresh", refresh)
