"""Segments, and the clips that reach past a segment's ends."""

import contextlib
import pickle
import sqlite3

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from dali_adapt import (
    ArraySource,
    Clips,
    DataError,
    HDF5Source,
    Patches,
    Segments,
    SQLSource,
    TableSource,
)
from dali_adapt import transforms as T

from ..helpers import ids, load, write
from .test_clips import series

PAD = T.Pad(value=-1, return_lengths=True)
LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)


def unpadded(batches):
    return [
        row[:n].tolist() for rows, lengths in batches for row, n in zip(rows, lengths, strict=True)
    ]


def numbers(lengths):
    return [[1000 * segment + n for n in range(length)] for segment, length in enumerate(lengths)]


@given(LENGTHS, st.none() | st.integers(1, 6))
def test_a_sample_is_a_segment_or_its_last_rows(lengths, last):
    expected = [rows[-(last or 99) :] for rows in numbers(lengths)]
    segments = Segments(series(lengths), last=last)
    assert unpadded(load(segments, 2, transform=PAD)) == expected
    assert [sample.tolist() for sample in pickle.loads(pickle.dumps(segments))] == expected


def events(path, lengths, **options):
    with h5py.File(path, "w") as file:
        for number, rows in enumerate(numbers(lengths)):
            pulses = np.repeat(rows, 3).reshape(-1, 3).astype("i4")
            file.create_dataset(f"e{number}/pulses", data=pulses, **(options if rows else {}))
            file[f"e{number}/energy"] = number / 2
    fields = ["pulses", "energy", "#segment"]
    return HDF5Source(path, fields, group="e*", constants=fields[1:])


@pytest.mark.parametrize("cache", [None, "host", "device"])
def test_an_event_with_no_pulses_keeps_its_own_constants(tmp_path, cache, backend, on_device):
    lengths = [0, 3, 0, 0, 1, 0]
    source = events(tmp_path / "a.h5", lengths)
    both = Segments(ConcatDataset([source, Subset(source, [1, 2]), source]))
    (((pulses, counts), energy, number),) = load(
        both, 99, transform=PAD, cache=cache, backend=backend
    )
    assert counts.tolist() == [*lengths, 2, *lengths] and pulses.shape == (13, 3, 3)
    assert number.tolist() == (2 * energy).tolist() == [*range(6), 1, *range(6)]
    assert pulses[6, :, 0].tolist() == [1001, 1002, -1]


@pytest.mark.filterwarnings("ignore:The shuffle mixes")
@pytest.mark.parametrize("limit", ["20kB", "1GB"])
def test_compressed_events_within_and_beyond_memory(tmp_path, limit):
    lengths = np.random.default_rng(0).integers(0, 200, 60)
    source = events(tmp_path / "a.h5", lengths, compression="gzip")
    loader = load(Segments(source), 4, True, transform=PAD, memory_limit=limit)
    seen = {}
    for (pulses, counts), _, number in loader:
        seen.update(zip(number.tolist(), unpadded([(pulses[..., 0], counts)]), strict=True))
    assert [seen[number] for number in range(60)] == numbers(lengths)


def test_an_empty_event_is_no_slow_road(tmp_path):
    assert "h5py" not in load(Segments(events(tmp_path / "a.h5", [2, 0, 1])), 1).explain()


def test_the_rows_of_an_event_in_a_database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as database, database:
        database.execute("CREATE TABLE p (id INTEGER PRIMARY KEY, event INT, t REAL, q REAL)")
        rows = [(n, event, n, -n) for n, event in enumerate([5, 5, 5, 7, 8, 8])]
        database.executemany("INSERT INTO p VALUES (?, ?, ?, ?)", rows)
    source = SQLSource(tmp_path / "a.db", "p", [["t", "q"]], segment_by="event")
    ((batch,),) = load(Segments(source, last=2), 3, transform=PAD)
    assert unpadded([batch]) == [[[1, -1], [2, -2]], [[3, -3]], [[4, -4], [5, -5]]]


@pytest.mark.parametrize("cache", [None, "host", "disk"])
def test_text_comes_as_lists_or_as_labels(cache):
    frame = pd.DataFrame({"user": [1, 1, 1, 2], "item": ["b", "a", "b", "c"]})
    histories = Segments(TableSource(frame, "item", segment_by="user"))
    assert list(load(histories, 2, cache=cache)) == [[["b", "a", "b"], ["c"]]]
    assert histories[1] == ["c"]
    labelled = load(histories, 2, transform=[T.Labels(list("abc")), PAD], cache=cache)
    assert unpadded(labelled) == [[1, 0, 1], [2]]
    with pytest.raises(DataError, match=r"Row 1 .*'c'"):
        list(load(histories, 2, transform=[T.Labels(list("ab")), PAD], cache=cache))


def test_rows_may_differ_between_segments_but_not_within_one(tmp_path):
    path = write(tmp_path / "a.h5", **{"a/x": np.ones((2, 3)), "b/x": np.zeros((1, 4))})
    first, second = Segments(HDF5Source(path, "x", group="*"))
    assert first.tolist() == [[1] * 3] * 2 and second.tolist() == [[0] * 4]
    with pytest.raises(DataError, match=r"Segment 0 .* \(1,\) and \(2,\).*Clips"):
        Segments(ArraySource({"x": [np.ones(1), np.ones(2)]}))[0]


def test_the_clips_of_a_segment_are_drawn_afresh_from_a_cache_too():
    views = Segments(Clips(series([40, 50]), 2, per_segment=3))
    plain, cached = (load(views, 2, seed=1, cache=cache) for cache in (None, "host"))
    epochs = [ids(plain), ids(plain)]
    assert epochs == [ids(cached), ids(cached)] and epochs[0] != epochs[1]
    assert np.shape(epochs[0]) == (2, 3, 2)


@given(
    LENGTHS, st.lists(st.integers(-5, 5), min_size=1, max_size=4), st.integers(1, 3), st.booleans()
)
def test_repeated_edges_are_those_of_numpys_pad(lengths, offsets, step, across):
    runs = [rows for rows in numbers(lengths) if rows]
    expected = [
        np.pad(rows, 5, "edge")[np.add(offsets, anchor + 5)].tolist()
        for rows in ([np.concatenate(runs)] if across else runs)
        for anchor in range(0, len(rows), step)
    ]
    clips = Clips(series(lengths), {0: offsets}, step=step, edges="repeat", across_segments=across)
    assert ids(load(pickle.loads(pickle.dumps(clips)), 4)) == expected
    assert sorted(ids(load(clips, 4, True, cache="host"))) == sorted(expected)


@pytest.mark.filterwarnings("ignore:The shuffle mixes")
@pytest.mark.parametrize("limit", ["3kB", "1GB"])
@pytest.mark.parametrize("options", [{"edges": "repeat"}, {"across_segments": True}], ids=str)
def test_clips_of_compressed_files_and_their_row_numbers(tmp_path, options, limit):
    for number in range(3):
        values = np.arange(100) + 100 * number
        write(tmp_path / f"{number}.h5", x=values, options={"chunks": (8,), "compression": 1})
    clips = Clips(HDF5Source(tmp_path / "*.h5", ["x", "#row"]), 4, **options)
    batches = list(load(clips, 16, True, memory_limit=limit))
    assert all(x.equal(rows) for x, rows in batches)
    expected = np.arange(300)[:, None] + np.arange(4)
    repeated = np.minimum(expected, expected[:, :1] // 100 * 100 + 99)
    wanted = repeated if "edges" in options else expected[:-3]
    assert sorted(ids(x for x, _ in batches)) == wanted.tolist()


def test_across_segments_a_constant_is_the_anchors_unless_it_has_offsets(tmp_path):
    source = events(tmp_path / "a.h5", [1, 2])
    assert Clips(source, 3, across_segments=True)[0][1].tolist() == 0
    clips = Clips(source, {"pulses": 0, "energy": range(3)}, across_segments=True)
    assert clips[0][1].tolist() == [0, 0.5, 0.5] and clips.segments == [range(1)]


def test_states_tell_the_options_apart():
    source = series([3, 3])
    pairs = [
        (Clips(source, 3, step=3), Clips(source, 3, step=3, edges="repeat")),
        (Clips(source, 3, step=3), Clips(source, 3, step=3, across_segments=True)),
        (Segments(source), Segments(source, last=2)),
    ]
    for one, other in pairs:
        with pytest.raises(ValueError, match="data"):
            load(other, 1, True).load_state_dict(load(one, 1, True).state_dict())


def test_bad_arguments():
    with pytest.raises(ValueError, match='"drop" or "repeat"'):
        Clips(series([3]), 2, edges="pad")
    with pytest.raises(TypeError, match="across_segments"):
        Clips(series([3]), 2, across_segments="no")
    with pytest.raises(ValueError, match="last"):
        Segments(series([3]), last=0)
    with pytest.raises(TypeError, match="Segments takes a Source"):
        Segments([1, 2])


@pytest.mark.parametrize("cache", ["host", "device", "disk"])
@pytest.mark.parametrize("kind", ["patches", "clips"])
def test_unequal_segments_of_fresh_draws_stay_fresh_under_a_cache(tmp_path, kind, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, count in enumerate([9, 30, 20]):
            file[f"g{number}/x"] = 1000 * number + np.arange(count * 30).reshape(count, 30)
            file[f"g{number}/word"] = ["ab"[row % 2] for row in range(count)]
            file[f"g{number}"].attrs["label"] = number
    rows = HDF5Source(tmp_path / "a.h5", ["x", "word", "@label"], group="g*")
    if kind == "patches":
        bags = Segments(Patches(rows, 4, per_row=2))
    else:
        bags = Segments(ConcatDataset([Clips(rows, 2, per_segment=k) for k in (2, 3)]))

    def two_epochs(**options):
        transform = {"x": T.Pad(), "word": [T.Labels.fit(bags, "word"), T.Pad(value=-1)]}
        loader = load(bags, 3, transform=transform, seed=0, **options)
        return [[[field.tolist() for field in batch] for batch in loader] for _ in range(2)]

    first, second = two_epochs(cache=cache, **({"cache_dir": tmp_path} if cache == "disk" else {}))
    assert first != second and [first, second] == two_epochs()
