"""Links of every kind, among files that all use the same names, against h5py."""

import contextlib
import itertools
import pickle

import h5py
import numpy as np
import pytest

from dali_adapt import DataError, HDF5Source, LoaderWarning

from ...helpers import write
from .test_heap import listed

NAMES, GROUPS = ["a", "b", "c"], ["/", "/g", "/h", "/g/g"]
STORAGE = ["contiguous", "gzip", "unwritten chunk", "scaleoffset", "text", "rows", "virtual"]


def store(group, name, storage, number):
    """Each dataset has values of its own."""
    values = np.arange(4) + 10 * number
    if storage == "text":
        group[name] = list(map(str, values))
    elif storage == "rows":
        rows = group.create_dataset(name, (4,), h5py.vlen_dtype("i8"), chunks=(2,))
        rows[0], rows[1] = values, values[:1]
    elif storage == "unwritten chunk":
        group.create_dataset(name, (4,), "i8", chunks=(2,), fillvalue=number)[:2] = values[:2]
    elif storage == "virtual":
        layout = h5py.VirtualLayout((4,), "i8")
        layout[:] = h5py.VirtualSource(".", f"/stored/{number}", (4,))
        group.file[f"/stored/{number}"] = values
        group.create_virtual_dataset(name, layout)
    else:
        options = {"gzip": {"compression": 1}, "scaleoffset": {"scaleoffset": 0}}
        group.create_dataset(name, data=values, **options.get(storage, {}))


def linked_files(folder, seed):
    random, numbers = np.random.default_rng(seed), itertools.count(1)
    storage = STORAGE[seed % len(STORAGE)]

    def some(*choices):
        return choices[random.integers(len(choices))]

    def link(target):
        other = h5py.ExternalLink(f"{some(0, 1, 2)}.h5", target)
        return some(h5py.SoftLink(target), h5py.SoftLink(target.lstrip("/") or "."), other)

    for number in range(3):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            for way in GROUPS:
                file.require_group(way).attrs["tag"] = next(numbers)
            file["p"] = h5py.ExternalLink(f"{(number + 1) % 3}.h5", some(*GROUPS))
            file["q"], file["g/p"] = link(some("/p", "/p/g", "/h")), link(some("/p", "/q"))
            store(file, "first", storage, next(numbers))
            for way, name in itertools.product(GROUPS, NAMES):
                kind = some("dataset", "dataset", "hard", "link", "link", "link")
                if kind == "dataset":
                    store(file[way], name, storage, next(numbers))
                elif kind == "hard":
                    file[way][name] = file["first"]
                else:
                    file[way][name] = link(f"{some('', '/g', '/p', '/p', '/q')}/{some(*NAMES)}")
    return folder / "0.h5"


def by_h5py(path, group, name):
    """None where the links lead nowhere."""
    with h5py.File(path) as file, contextlib.suppress(KeyError, RuntimeError):
        return listed(file[group][name][...]), file[group].attrs["tag"]


def by_source(source, name):
    read = source.read(np.arange(len(source)), [name, "@tag"])
    return listed(read[name]), read["@tag"][0]


@pytest.mark.parametrize("seed", range(14))
def test_random_links_lead_where_they_do_in_h5py(tmp_path, seed):
    path, compared = linked_files(tmp_path, seed), 0
    for group, name in itertools.product(["/", "g", "p", "q", "g/p"], [*NAMES, "p/a", "q/b"]):
        if (expected := by_h5py(path, group, name)) is None:
            with pytest.raises(DataError):
                HDF5Source(path, [name, "@tag"], group=group)
            continue
        source = HDF5Source(path, [name, "@tag"], group=group)
        assert by_source(source, name) == expected
        source._reader().release()
        assert by_source(source, name) == expected
        assert by_source(pickle.loads(pickle.dumps(source)), name) == expected
        compared += 1
    assert compared >= 5


@pytest.fixture
def master(tmp_path):
    """Its group /raw is /v2 of raw.h5, whose root has namesakes. h5py reads all of them."""
    old = {"x": [-1, -1], "run0/x": [-2, -2], "run1/x": [-3, -3]}
    new = {"v2/x": [1, 2], "v2/run0/x": [3, 4], "v2/run1/x": [5, 6]}
    write(tmp_path / "raw.h5", options={"scaleoffset": 0}, **old, **new)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["raw"] = h5py.ExternalLink("raw.h5", "/v2")
        for name in ("x", "run0", "run1"):
            file[name] = h5py.SoftLink(f"/raw/{name}")
    return tmp_path / "master.h5"


def test_a_wildcard_over_linked_groups(master):
    assert HDF5Source(master, "x", group="run*")[:].tolist() == [3, 4, 5, 6]


def test_messages_name_the_dataset_that_is_read_and_the_group_that_was_asked_for(master):
    with pytest.raises(DataError, match=r"dataset '/v2/x' of .*raw\.h5"):
        HDF5Source(master, "x", axis=1)
    with pytest.raises(DataError, match=r"group '/raw' of .*master\.h5'\. Group '/raw' has"):
        HDF5Source(master, "y", group="raw")


def test_a_link_that_leaves_its_file_and_comes_back(tmp_path):
    write(tmp_path / "a.h5", options={"scaleoffset": 0}, **{"s": [0, 0], "deep/x": [1, 2]})
    with h5py.File(tmp_path / "a.h5", "a") as a, h5py.File(tmp_path / "b.h5", "w") as b:
        a["x"], b["s"] = h5py.ExternalLink("b.h5", "/s"), h5py.SoftLink("/back/x")
        b["back"] = h5py.ExternalLink("a.h5", "/deep")
    assert HDF5Source(tmp_path / "a.h5", "x")[:].tolist() == [1, 2]


def test_the_file_behind_a_linked_source_of_a_virtual_dataset_is_watched(master):
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource(str(master), "x", (2,))
    with h5py.File(master.with_name("virtual.h5"), "w") as file:
        file.create_virtual_dataset("x", layout)
    source = HDF5Source(master.with_name("virtual.h5"), "x")
    assert source[:].tolist() == [1, 2]
    write(master.with_name("new.h5"), **{"v2/x": [8, 9]}).replace(master.with_name("raw.h5"))
    with pytest.raises(DataError, match=r"raw\.h5' has been replaced"):
        source[:]


def test_a_leading_slash_beside_a_linked_group(master):
    write(master, "a", labels=[7, 8])
    assert HDF5Source(master, "/labels", group="raw")[:].tolist() == [7, 8]
    assert HDF5Source(master, "/v2/x", group="raw")[:].tolist() == [1, 2]
    with pytest.warns(LoaderWarning, match="Two files have a field '/x'"):
        assert HDF5Source(master, "/x", group="raw")[:].tolist() == [-1, -1]
    with h5py.File(master, "a") as file:
        file["second"] = h5py.SoftLink("/x")
    assert HDF5Source(master, "/second", group="raw")[:].tolist() == [1, 2]


def test_an_unpickled_source_refuses_a_namesake_in_another_working_folder(tmp_path, monkeypatch):
    for number, folder in enumerate(("here", "there")):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "raw.h5", x=[number])
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["x"] = h5py.ExternalLink("raw.h5", "/x")
    monkeypatch.chdir(tmp_path / "here")
    pickled = pickle.dumps(HDF5Source(tmp_path / "master.h5", "x"))
    monkeypatch.chdir(tmp_path / "there")
    with pytest.raises(DataError, match="same working folder"):
        pickle.loads(pickled)[0]
    monkeypatch.chdir(tmp_path / "here")
    assert pickle.loads(pickled)[0] == 0


def test_times_are_compared_under_a_name_that_is_not_utf8(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.data", "w") as file:
            file[b"\xe9poque"] = np.arange(3)
            file[b"\xe9poque"].attrs["units"] = f"days since 200{number}-01-01"
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.id.links.create_external(b"time", f"{number}.data".encode(), b"/\xe9poque")
    with pytest.warns(LoaderWarning, match="counts 'days since 2000"):
        source = HDF5Source(tmp_path / "*.h5", "time")
    assert source[:].tolist() == [0, 1, 2] * 2
