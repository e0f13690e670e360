"""Lists of groups, attributes of datasets, and wildcards that match datasets."""

import pickle

import h5py
import numpy as np
import pytest

from dali_adapt import Clips, DataError, HDF5Source, Segments
from dali_adapt import transforms as T

from ...helpers import load, write


@pytest.fixture
def demos(tmp_path):
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        for number in (1, 2, 10):
            file[f"data/demo_{number}/obs/x"] = np.full(2, number)
            file[f"data/demo_{number}/obs/x"].attrs.update({"gain": -number, "m/s": "unit"})
            file[f"data/demo_{number}/obs"].attrs["camera"] = f"c{number}"
        file["mask/train"] = np.array([b"data/demo_10", b"data/demo_1"])
        file.attrs["rate"] = 20
    return tmp_path / "demos.h5"


def test_a_list_of_groups_keeps_its_order(demos):
    with h5py.File(demos) as file:
        source = HDF5Source(demos, "obs/x", group=file["mask/train"][:])
    assert pickle.loads(pickle.dumps(source))[:].tolist() == [10, 10, 1, 1]
    assert [group for _, group in source.segment_names] == ["/data/demo_10", "/data/demo_1"]
    mixed = HDF5Source([demos] * 2, "obs/x", group=["data/demo_2", "data/demo_1*"])
    assert mixed[::2].tolist() == [2, 1, 10] * 2


@pytest.mark.parametrize(
    ("group", "error", "words"),
    [
        ([], ValueError, "empty list"),
        ({"data/demo_1"}, TypeError, "or a list of them"),
        ([1], TypeError, "or a list of them"),
        (["data/demo_1", "data/demo_3"], DataError, r"demos\.h5' has no group 'data/demo_3'"),
    ],
)
def test_bad_lists_of_groups(demos, group, error, words):
    with pytest.raises(error, match=words):
        HDF5Source(demos, "obs/x", group=group)


def test_attributes_of_datasets_groups_and_the_root_are_constants(demos):
    fields = ["obs/x", "obs/x/@gain", "obs/x/@m/s", "obs/@camera", "/@rate"]
    ((x, *constants),) = load(Clips(HDF5Source(demos, fields, group="data/*"), 2), 3)
    assert x.shape == (3, 2)
    expected = [[-1, -2, -10], ["unit"] * 3, ["c1", "c2", "c10"], [20] * 3]
    assert list(map(list, constants)) == expected
    with pytest.raises(DataError, match=r"'@gian' on 'obs/x' in .*demo_1.*demos\.h5.*'@gain'"):
        HDF5Source(demos, ["obs/x", "obs/x/@gian"], group="data/*")
    with pytest.raises(DataError, match="no field 'obs/y/@gain'"):
        HDF5Source(demos, ["obs/x", "obs/y/@gain"], group="data/*")
    with pytest.raises(ValueError, match="Every field is a constant"):
        HDF5Source(demos, "obs/x/@gain", group="data/*")


def test_a_stored_name_that_looks_like_an_attribute_wins(tmp_path):
    path = write(tmp_path / "a.h5", **{"g/@x": [1, 2], "t": np.array([(3,), (4,)], [("@x", "i2")])})
    assert [one.tolist() for one in HDF5Source(path, ["g/@x", "t/@x"])[:]] == [[1, 2], [3, 4]]


def traces(path, lengths, **options):
    with h5py.File(path, "w") as file:
        file.create_group("data/notes")
        for number, length in enumerate(lengths):
            values = np.full((3, length), number, "f4")
            file.create_dataset(f"data/t{number}", data=values, **options).attrs["p"] = number
    return path


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=str)
def test_each_dataset_is_a_sample_with_its_attributes(tmp_path, options):
    path = traces(tmp_path / "a.h5", [5] * 12, **options)
    source = HDF5Source(path, [".", "@p", "#row"], group="data/*", axis=None)
    ((x, p, row),) = load(pickle.loads(pickle.dumps(source)), 12, True)
    assert x.shape == (12, 3, 5) and (x == p[:, None, None]).all() and p.equal(row)
    assert HDF5Source(path, "@p", group="data/t*", axis=None)[:].tolist() == list(range(12))
    assert (
        HDF5Source(path, ".", group=["data/t2", "data/t1"])[:][:, 0].tolist() == [2] * 3 + [1] * 3
    )


@pytest.mark.parametrize("cache", [None, "host", "device"])
def test_traces_are_padded_along_their_last_axis(tmp_path, cache, on_device):
    source = Segments(HDF5Source(traces(tmp_path / "a.h5", [4, 2]), ".", group="data/*", axis=-1))
    transform = [T.Pad(value=9), T.Permute(1, 0)]
    (batch,) = load(source, 2, transform=transform, cache=cache)
    assert batch.tolist() == [[[0] * 4] * 3, [[1, 1, 9, 9]] * 3]


def test_members_of_matched_datasets_and_what_they_lack(tmp_path):
    tables = {f"e{n}": np.array([(n, 0.5)] * n, [("id", "i4"), ("q", "f4")]) for n in (1, 2)}
    path = write(tmp_path / "a.h5", **tables)
    assert HDF5Source(path, ["./id", "./q"], group="e*")[:][0].tolist() == [1, 2, 2]
    with pytest.raises(DataError, match=r"no group matching 'e\*'.*'\.' as the field"):
        HDF5Source(path, "id", group="e*")
    path = traces(tmp_path / "b.h5", [1])
    with pytest.raises(DataError, match=r"no field 'p' in dataset '/data/t0' .*b\.h5"):
        HDF5Source(path, [".", "p"], group="data/*")
    with pytest.raises(DataError, match="no attribute '@s' on dataset '/data/t0'"):
        HDF5Source(path, [".", "@s"], group="data/*")
    with pytest.raises(DataError, match="no dataset matching"):
        HDF5Source(path, ".", group="*")
