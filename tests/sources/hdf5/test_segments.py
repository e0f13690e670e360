"""Many files and groups, constants, attributes and variable-length rows."""

import gc
import pickle
import resource

import h5py
import numpy as np
import psutil
import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

from dali_adapt import DataError, HDF5Source, LoaderWarning
from dali_adapt import transforms as T

from ...helpers import assert_same, epoch, ids, load, run_python, write


@pytest.fixture
def runs(tmp_path):
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        for number, length in ((10, 3), (2, 2), (5, 0)):
            group = file.create_group(f"data/run{number}")
            group["x"] = np.arange(length) + 100 * number
            group["half"] = group["x"][...] / 2
            group["gain"] = [number, -number]
            group.attrs.update(name=f"rün {number}", ok=number > 5)
        file["data/run_notes"] = "a dataset, so no segment"
    return tmp_path / "runs.h5"


def test_groups_join_in_natural_order_with_their_constants(runs):
    fields = ["x", "gain", "@name", "@ok", ["x", "half"]]
    source = HDF5Source(runs, fields, group="data/run*", constants=["gain"])
    x, gain, name, ok, stacked = epoch(load(source, 2))
    assert x.tolist() == [200, 201, 1000, 1001, 1002]
    assert gain.tolist() == [[2, -2]] * 2 + [[10, -10]] * 3
    assert name == source.column("@name") == ["rün 2"] * 2 + ["rün 10"] * 3
    assert_same(ok, x > 500)
    assert_same(stacked, np.stack([x, x / 2], -1))
    assert_same(source.column("half").numpy(), x / 2)
    assert source.segments == [range(2), range(2, 2), range(2, 5)]


def test_one_sample_for_each_group_may_be_ragged(runs):
    source = HDF5Source(runs, ["x", "@name"], group="data/run*", axis=None)
    x, name = next(iter(load(source, 3, transform=T.Pad())))
    assert x.tolist() == [[200, 201, 0], [0, 0, 0], [1000, 1001, 1002]]
    assert name == ["rün 2", "rün 5", "rün 10"]


def test_variable_length_rows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (3,), h5py.vlen_dtype("i2"))
        dataset[0], dataset[2] = [1, 2], [3]
    source = HDF5Source(tmp_path / "a.h5", "x")
    assert [row.tolist() for row in source.column("x")] == [[1, 2], [], [3]]
    assert_same(
        next(iter(load(source, 3, transform=T.Pad()))).numpy(), np.int16([[1, 2], [0, 0], [3, 0]])
    )
    with pytest.raises(DataError, match=r"'x'.*a\.h5.*T\.Pad"):
        list(load(source, 3))


def test_a_list_keeps_its_order_and_a_name_may_look_like_a_pattern(tmp_path):
    paths = [write(tmp_path / name, x=[n]) for n, name in enumerate(["z[1].h5", "a.h5"])]
    assert ids(load(HDF5Source(paths, "x"))) == [0, 1]


def test_thousands_of_files_within_a_low_descriptor_limit(tmp_path):
    for number in range(1200):
        options = {"compression": "gzip"} if number % 2 else {}
        write(tmp_path / f"{number}.h5", x=[number], name=[str(number)], options=options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 80, limits[1]))
    try:
        source = HDF5Source(tmp_path / "*.h5", ["x", "name"])
        x, name = epoch(load(source, 64, shuffle=True))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(x) == list(range(1200)) and name == list(map(str, x))


def test_refresh_takes_in_new_files_but_a_pickle_does_not(tmp_path):
    write(tmp_path / "1.h5", x=[1])
    source = HDF5Source(tmp_path / "*.h5", "x")
    loader = load(source, 2)
    assert ids(loader) == [1]
    write(tmp_path / "0.h5", x=[0])
    assert ids(loader) == ids(pickle.loads(pickle.dumps(loader))) == [1]
    source.refresh()
    assert ids(loader) == [0, 1]


def test_a_source_travels_to_spawned_and_forked_workers(tmp_path):
    write(tmp_path / "a.h5", x=np.arange(9), name=list("abcdefghi"))
    code = """
        import os
        from torch.utils.data import DataLoader
        from dali_adapt import HDF5Source
        source = HDF5Source("a.h5", ["x", "name"])
        source[0]
        os.chdir("/")
        for how in ("fork", "spawn"):
            loader = DataLoader(source, 5, num_workers=2, multiprocessing_context=how)
            print(*(f"{x.sum()}{''.join(name)}" for x, name in loader))
    """
    assert run_python(code, cwd=tmp_path).split() == ["10abcde", "26fghi"] * 2


def test_a_group_past_an_external_link_is_the_other_files(tmp_path):
    write(tmp_path / "b.h5", **{"data/run1/x": [1, 2]})
    with h5py.File(write(tmp_path / "a.h5", **{"data/run1/x": [8, 9]}), "a") as file:
        file["linked"] = h5py.ExternalLink("b.h5", "/data")
    for group in ("linked/run1", "linked/run*"):
        assert ids(load(HDF5Source(tmp_path / "a.h5", "x", group=group))) == [1, 2]


def test_a_pickle_notices_a_replaced_file(tmp_path):
    pickled = pickle.dumps(HDF5Source(write(tmp_path / "a.h5", x=[1, 2]), "x"))
    write(tmp_path / "b.h5", x=[3, 4]).replace(tmp_path / "a.h5")
    source = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    with pytest.raises(DataError, match="has been replaced"):
        source[0]
    source.refresh()
    assert source[0] == 3


def test_a_concat_dataset_keeps_its_numbering_after_refresh(tmp_path):
    write(tmp_path / "1.h5", x=[1, 2])
    growing = HDF5Source(tmp_path / "?.h5", "x")
    both = ConcatDataset([growing, HDF5Source(write(tmp_path / "other.h5", x=[7, 8]), "x")])
    loader = load(Subset(both, [1, 2, 3]))
    write(tmp_path / "2.h5", x=[3])
    growing.refresh()
    with pytest.warns(LoaderWarning, match="has 3 rows, but had 2"):
        assert ids(loader) == ids(DataLoader(loader.dataset)) == [2, 7, 8]
    (tmp_path / "1.h5").unlink()
    growing.refresh()
    with pytest.raises(DataError, match="has 1 rows, but had 2"):
        list(loader)


def test_a_collected_loader_lets_go_of_its_file(tmp_path):
    source = HDF5Source(write(tmp_path / "a.h5", name=["a", "b"]), "name")
    assert list(load(source, 2)) == [["a", "b"]]
    gc.collect()
    h5py.File(tmp_path / "a.h5", "r+").close()  # raises while the file is open for reading
