"""Source, ArraySource and torch's wrappers around them."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, random_split

from dali_adapt import ArraySource, DataError, Source

from ..helpers import Numbers, assert_same, epoch, ids, joined, load, write

COLUMNS = {"a": np.arange(4, dtype="i2"), "b": np.arange(4, dtype="f4") / 2, "t": list("wxyz")}


class Columns(Source):
    def __len__(self):
        return 4

    def read(self, rows, names):
        assert (np.diff(rows) > 0).all()
        return {name: np.asarray(COLUMNS[name])[rows] for name in names}


def test_fields_give_the_batch_its_form():
    def batch(fields):
        return next(iter(load(Columns(fields), 2, sampler=[3, 1])))

    assert batch("a").tolist() == [3, 1]
    stacked, text = batch([["a", "b"], "t"])
    assert_same(stacked.numpy(), np.array([[3, 1.5], [1, 0.5]], "f4"))
    assert text == ["z", "x"]
    twice = batch({"one": "a", "two": "a"})
    twice["one"].zero_()
    assert twice["two"].tolist() == [3, 1]


def test_a_source_is_a_dataset():
    source = Columns({"number": "a", "text": "t"})
    assert source[-1] == {"number": 3, "text": "z"}
    assert source[[2, 0, 2]]["text"] == ["y", "w", "y"]
    assert source[1:3]["number"].tolist() == [1, 2]
    assert [sample["text"] for sample in source] == source.column("t") == COLUMNS["t"]
    assert source.segments == [range(4)]
    assert "4 rows" in repr(source)


@pytest.mark.parametrize(
    ("result", "error", "words"),
    [
        ([1, 2], TypeError, "must return a dict"),
        ({"m": [1, 2]}, DataError, "must return field 'n'"),
        ({"n": [1]}, DataError, "for 2 rows"),
        ({"n": [1, None]}, DataError, "Use NaN"),
        ({"n": np.ma.array([1, 2], mask=[0, 1])}, DataError, "masked"),
    ],
)
def test_what_a_subclass_returns_is_checked(result, error, words):
    source = Numbers(2)
    source.read = lambda rows, names: result
    with pytest.raises(error, match=words):
        list(load(source, 2))


def test_a_subclass_may_reuse_its_buffer():
    source, buffer = Numbers(300), np.empty(300, int)
    source.read = lambda rows, names: {"n": np.add(rows, 0, out=buffer[: len(rows)])}
    assert ids(list(load(source, 2, num_workers=1))) == list(range(300))


def test_wrappers_stay_on_the_batch_path():
    source = Numbers(100)
    train, rest = random_split(ConcatDataset([source, source]), [150, 50])
    assert ids(load(Subset(train, range(100)), 50)) == [row % 100 for row in train.indices[:100]]
    assert len(source.reads) < 20
    loader = load(rest, 50)
    list(loader)
    rest.indices[0] = 199
    assert ids(loader)[0] == 99


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">u2").reshape(6, 4),
        np.asfortranarray(np.arange(24.0).reshape(6, 4)),
        np.arange(48).reshape(6, 8)[::-1, ::2],
        np.broadcast_to(np.float16(3), (6, 2)),
        np.arange(6) * 1j,
        np.zeros((6, 0)),
    ],
)
def test_arrays_of_any_layout(array, backend):
    rows = [5, 0, 2, 2]
    assert_same(joined(load(ArraySource(array), 3, sampler=rows, backend=backend)), array[rows])


def test_text_bytes_times_and_bfloat16():
    times = np.array(["1970-01-02", "1969-12-31"], "M8[D]")
    half = torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True)
    fields = [["é", None], np.array([b"a", b"\xe9"]), [b"\0", b""], times, half]
    batch = next(iter(load(ArraySource(fields), 2)))
    assert batch[:3] == [["é", None], ["a", "é"], [b"\0", b""]]
    assert batch[3].tolist() == [86_400_000_000, -86_400_000_000]
    assert torch.equal(batch[4], half)


@pytest.mark.parametrize(
    ("arrays", "error", "words"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, DataError, "'x' has 3, 'y' has 4"),
        (np.array(1), DataError, "scalar"),
        (np.zeros(2, [("a", "f4")]), DataError, "no tensor"),
        (["a", "b"], TypeError, "goes inside"),
        ([], ValueError, "at least one"),
    ],
)
def test_unusable_arrays_are_refused_at_once(arrays, error, words):
    with pytest.raises(error, match=words):
        ArraySource(arrays)


def test_a_concatenation_of_unlike_parts_is_refused():
    with pytest.raises(DataError, match=r"float64.*int64"):
        load(ConcatDataset([ArraySource(np.ones(2)), ArraySource(np.arange(2))]))
    with pytest.raises(ValueError, match="different forms"):
        load(ConcatDataset([ArraySource(np.ones(2)), ArraySource([np.ones(2)])]))


def test_a_memmap_pickles_by_name_and_is_watched(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100_000))
    source = ArraySource([np.load(tmp_path / "x.npy", mmap_mode="r")])
    pickled = pickle.dumps(source)
    assert len(pickled) < 2000
    assert_same(epoch(load(pickle.loads(pickled), 9999))[0], np.arange(100_000))
    (tmp_path / "x.npy").write_bytes(b"")
    with pytest.raises(DataError, match="shrunk"):
        list(load(source, 9999))


def test_text_in_numpys_string_type_and_in_an_h5py_dataset(tmp_path):
    words = ["é", "", "b"]
    with h5py.File(write(tmp_path / "a.h5", x=words)) as file:
        source = ArraySource([np.array(words, np.dtypes.StringDType()), file["x"]])
        assert next(iter(load(source, 3))) == [words, words]
