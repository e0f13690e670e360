"""Files that other software wrote. They lie beside the checkout, where there are any."""

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source

from ...helpers import corpus_files, load, require
from .oracle import assert_rows


def members(name, values):
    if not values.dtype.names:
        yield name, values
    for member in values.dtype.names or ():
        yield from members(f"{name}/{member}", values[member])


def has_a_batch_form(dtype):
    if dtype.kind == "O":
        element = h5py.check_vlen_dtype(dtype)
        return element in (str, bytes) or (element is not None and element.kind in "biuf")
    return dtype.kind in "SV" or dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def readings(path):
    """Each field with what h5py reads, or None where h5py cannot read it."""
    require("hdf5plugin")
    with h5py.File(path, "r") as file:
        names = []
        file.visit_links(names.append)
        for name in names:
            try:
                if isinstance(file[name], h5py.Dataset):
                    len(file[name].shape)  # a dataset may not even have one
                    yield from members(name, file[name][...])
            except (OSError, TypeError, ValueError, KeyError):
                yield name, None


@pytest.mark.corpus
@pytest.mark.parametrize("path", corpus_files("hdf5"), ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
def test_every_dataset_equals_h5pys_reading(path):
    for name, stored in list(readings(path)):
        if stored is None or not has_a_batch_form(stored.dtype):
            with pytest.raises(DataError):
                list(load(HDF5Source(path, name)))
            continue
        with h5py.File(path, "r") as file:
            whole = name
            while whole not in file:
                whole = whole.rpartition("/")[0]
            axis = 0 if file[whole].shape else None
        stored = stored if axis == 0 else stored[None]
        source = HDF5Source(path, name, axis=axis)
        if stored.dtype == object and not h5py.check_string_dtype(stored.dtype):
            if stored.ndim > 1:
                assert_rows(source.column(name), stored)
                continue
            size = 1
        else:
            size = max(1, len(stored) // 3)
        for options in (
            {},
            {"shuffle": True},
            {"shuffle": True, "memory_limit": 1 + stored.nbytes // 2},
        ):
            with load(source, size, **options) as loader:
                rows = np.array(list(loader.sampler), int)
                assert np.array_equal(np.sort(rows), np.arange(len(stored)))
                for start, batch in zip(range(0, len(rows), size), loader, strict=True):
                    assert_rows(batch, stored[rows[start : start + size]])
