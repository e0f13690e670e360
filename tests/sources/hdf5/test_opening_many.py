"""Opening many groups, files and members."""

import io
import pickle
import sys

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source
from dali_adapt.sources.hdf5 import find, opening, progress


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.fixture
def groups(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        for n in range(20):
            file[f"g{n}/x"] = np.full((n + 1, 2), n, "<i4")
    return tmp_path / "a.h5"


def test_a_compound_dataset_is_opened_once_for_all_members(tmp_path, monkeypatch):
    names = [f"m/{n}" for n in range(200)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t"] = np.arange(400).view([(name, int) for name in names])
    opened = calls_of(monkeypatch, find, "_follow")
    types = calls_of(monkeypatch, find._Dataset.dtype, "func")
    source = HDF5Source(tmp_path / "a.h5", [[f"t/{name}" for name in names]])
    assert source[1][0].tolist() == list(range(200, 400))
    assert len(opened) == len(types) == 1


def test_a_way_to_read_is_chosen_once_for_datasets_that_are_alike(groups, monkeypatch):
    chosen = calls_of(monkeypatch, opening, "stored_rows")
    source = HDF5Source(groups, "x", group="*")
    assert source[:][:, 1].tolist() == [n for n in range(20) for _ in range(n + 1)]
    assert len(chosen) == 1


@pytest.mark.parametrize("odd", ["swapped", "gzip", "unwritten", "empty", "linked", "external"])
def test_a_dataset_that_differs_from_the_others_gets_its_own_look(groups, odd):
    values, other = np.arange(6, dtype="<i4").reshape(3, 2), groups.with_name("b.h5")
    with h5py.File(other, "w") as file:
        file["x"] = values
    options = {
        "swapped": {"data": values.astype(">i4")},
        "gzip": {"data": values, "compression": "gzip"},
        "unwritten": {"shape": (3, 2), "dtype": "<i4", "fillvalue": 7},
        "empty": {"data": values[:0]},
        "external": {"data": values, "external": str(groups.with_name("raw"))},
    }
    with h5py.File(groups, "a") as file:
        del file["g7/x"]
        if odd == "linked":
            file["g7/x"] = h5py.ExternalLink(str(other), "x")
        else:
            file.create_dataset("g7/x", **options[odd])
        wanted = np.concatenate([file[f"g{n}/x"][:] for n in range(20)])
    assert np.array_equal(HDF5Source(groups, "x", group="*")[:], wanted)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (np.zeros((3, 2), "<f4"), "disagree"),
        (np.zeros((3, 2, 1), "<i4"), "disagree"),
        (np.int32(1), "scalar"),
        (h5py.SoftLink("/nowhere"), "cannot be opened"),
        (h5py.SoftLink("/g1"), "is a group"),
        (None, "no field 'x' in group '/g7'"),
    ],
)
def test_a_later_group_that_does_not_fit_is_named(groups, odd, words):
    with h5py.File(groups, "a") as file:
        del file["g7/x"]
        if odd is not None:
            file["g7/x"] = odd
    with pytest.raises(DataError, match=words):
        HDF5Source(groups, "x", group="*")


@pytest.mark.parametrize(("terminal", "delay"), [(True, 0), (False, 0), (True, 1e6)])
def test_a_bar_shows_on_a_terminal_after_a_delay(groups, monkeypatch, terminal, delay):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_SECONDS_WITHOUT_A_BAR", delay)
    source = HDF5Source([groups, groups], "x", group="*")
    assert len(pickle.loads(pickle.dumps(source))) == len(source)
    shown = screen.getvalue()
    assert shown.count("Opening HDF5: 100%") >= 2 if terminal and not delay else not shown
