"""Entries of ``cache_key`` that earlier code wrote are found, and hold the rows that they held.

``python -m tests.released.test_cache_entries`` pins those of a new format version.
"""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from dali_adapt import ArraySource, HDF5Source, SQLSource
from dali_adapt import transforms as T
from dali_adapt.cache.entry import VERSION

from ..helpers import load
from . import cases
from .record import DATA, HERE

PINNED = HERE / "cache_entries"
WRITTEN_AT = 1_700_000_000  # git keeps no times


class Samples:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, 3]), cases.WORDS[index], np.float32(index / 4)


def in_memory(_):
    halves = torch.arange(cases.ROWS, dtype=torch.bfloat16)
    return ArraySource([cases.TOKENS, cases.WORDS, cases.WORDS, halves])


# Each key's dataset, and the loader's options. Add some, but change none.
CASES = {
    "hdf5": (lambda data: Subset(HDF5Source(data / "part*.h5", "x"), [40, 3, 59, 3, 17]), {}),
    "sqlite": (lambda data: SQLSource(data / "data.db", "pinned", ["x", "word"]), {}),
    "memory": (in_memory, {"transform": {0: T.Pad(), 1: T.Labels(cases.WORDS)}}),
    "squares": (lambda _: cases.Squares(40), {}),
    "stacked samples": (lambda _: Samples(), {}),
    "whole samples": (lambda _: Samples(), {"batch_size": 1}),
}


def as_lists(value):
    if isinstance(value, torch.Tensor):
        return [value.dtype, value.tolist()]
    if isinstance(value, (list, tuple, dict)):
        return list(map(as_lists, value.items() if isinstance(value, dict) else value))
    return value


def loaders(key, folder):
    """With the cache and without."""
    data = shutil.copytree(DATA, folder / "data", dirs_exist_ok=True)
    for path in data.iterdir():
        os.utime(path, (WRITTEN_AT, WRITTEN_AT))
    make, options = CASES[key][0], {"batch_size": 4, **CASES[key][1]}
    cached = load(make(data), cache="disk", cache_dir=folder, cache_key=key, **options)
    return cached, load(make(data), **options)


@pytest.mark.parametrize("key", CASES)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_pinned_entry_opens(version, key, tmp_path):
    with zipfile.ZipFile(PINNED / f"version_{version}.zip") as archive:
        archive.extractall(tmp_path)
    cached, plain = loaders(key, tmp_path)
    assert as_lists(list(cached)) == as_lists(list(plain))
    assert [path.name for path in (tmp_path / f"{key}.dali-cache").iterdir()] == ["rows"]


if __name__ == "__main__":
    PINNED.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(PINNED / f"version_{VERSION}.zip", "x", zipfile.ZIP_DEFLATED) as pinned,
    ):
        for name in CASES:
            list(loaders(name, Path(scratch))[0])
        for file in sorted(Path(scratch).glob("*.dali-cache/rows/*")):
            pinned.write(file, file.relative_to(scratch))
