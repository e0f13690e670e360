"""Plain h5py, and comparing a source with it."""

import os
from unittest import mock

import h5py
import numpy as np
import torch

from dali_adapt import HDF5Source

from ...helpers import assert_same, joined, load, require
from ...internals import Route, routes, without_kernels

DIRECT, MAPPED, H5PY = Route.DIRECT, Route.MAPPED, Route.H5PY


def netcdf4():
    """Importing it sets HDF5_PLUGIN_PATH, which the processes of later tests must not inherit."""
    with mock.patch.dict(os.environ):
        return require("netCDF4")


def as_text(stored):
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored.decode("latin-1")


def assert_rows(got, stored):
    """``got`` is a batch or a sample, and ``stored`` is what h5py gives for it."""
    if isinstance(got, torch.Tensor) and stored.dtype != object:
        assert_same(got.numpy(), np.asarray(stored, stored.dtype.name))
    elif isinstance(got, str):
        assert got == as_text(stored)
    elif isinstance(got, bytes):
        assert got == stored.tobytes()
    else:
        for one, other in zip(got, stored, strict=True):
            assert_rows(one, other)


def route_if_equal(path, name="x", because="", **options):
    """Checks the dataset against h5py, in order and shuffled, and says how it was read.

    ``because`` are words that ``explain()`` must have for it.
    """
    source = HDF5Source(path, name, **options)
    with h5py.File(path, "r") as file:
        stored = np.moveaxis(file[name][...], options.get("axis", 0), 0)
    for shuffle in (False, True):
        with load(source, 3, shuffle=shuffle) as loader:
            rows = list(loader.sampler)
            got = joined(loader)
        assert_rows(got if isinstance(got, list) else torch.from_numpy(got), stored[rows])
    with without_kernels():
        assert_rows(source.column(name), stored)
    assert because in loader.explain()
    (route,) = routes(source)
    return route
