import pickle
import warnings

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, LoaderWarning

from ..helpers import epoch, ids, load


def series(lengths):
    """Row i of segment s holds 1000 s + i."""
    return ConcatDataset([ArraySource(np.arange(n) + 1000 * s) for s, n in enumerate(lengths)])


@pytest.mark.filterwarnings("ignore:Clips leave out")
@given(st.lists(st.integers(0, 12), max_size=4), st.integers(1, 6), st.integers(1, 4))
def test_clips_are_the_windows_within_each_segment(lengths, window, step):
    lengths = [*lengths, window]
    expected = [
        [1000 * segment + start + offset for offset in range(window)]
        for segment, length in enumerate(lengths)
        for start in range(0, length - window + 1, step)
    ]
    clips = Clips(series(lengths), window, step=step)
    assert ids(load(clips, 3)) == [clip.tolist() for clip in clips] == expected
    assert sorted(ids(load(clips, 3, shuffle=True))) == expected


def test_each_field_has_its_own_offsets_and_constants_have_none(tmp_path, backend):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(2):
            steps = np.arange(6) + 10 * number
            file.create_dataset(f"{number}/seen", data=steps, chunks=(4,), compression="gzip")
            file[f"{number}/done"] = -steps
            file[str(number)].attrs["task"] = f"task {number}"
    source = HDF5Source(tmp_path / "a.h5", ["seen", "done", "@task"], group="*")
    clips = Clips(source, {"seen": [-2, 0], "done": 2})
    seen, done, task = epoch(load(clips, 3, backend=backend))
    assert seen.tolist() == [[0, 2], [1, 3], [10, 12], [11, 13]]
    assert done.tolist() == [-4, -5, -14, -15]
    assert task == ["task 0", "task 0", "task 1", "task 1"]
    assert clips.segments == [range(2), range(2, 4)]


@pytest.mark.filterwarnings("ignore:Clips leave out")
def test_a_gap_in_a_subset_ends_a_segment():
    subset = Subset(series([4, 3]), [0, 1, 3, 4, 5, 6])
    assert ids(load(Clips(subset, 2))) == [[0, 1], [1000, 1001], [1001, 1002]]


def test_per_segment_draws_fresh_distinct_clips_evenly():
    with pytest.warns(LoaderWarning, match="leave out 1 of the 3"):
        clips = Clips(series([12, 2, 300]), 3, per_segment=4)
    loader = load(clips, 8, seed=0)
    starts = np.array([ids(loader) for _ in range(300)])[:, :, 0]
    assert (starts[:, :4] < 10).all() and (starts[:, 4:] // 1000 == 2).all()
    assert all(len(set(one)) == 8 for one in starts)
    assert np.bincount(starts[:, :4].ravel(), minlength=10).min() > 90
    again = load(clips, 3, seed=0, num_workers=3)
    again.set_epoch(17)
    assert [clip[0] for clip in ids(again)] == starts[17].tolist()


@pytest.mark.parametrize(
    ("window", "error", "words"),
    [
        (6, DataError, "spans 6 rows.*longest segment.* has 5"),
        (0, ValueError, "at least 1"),
        ({"x": range(2)}, ValueError, "no offsets for field 'y'"),
        ({"x": [], "y": 0}, ValueError, "empty"),
        ({"z": 0}, ValueError, "'z'"),
    ],
)
def test_a_window_that_cannot_work_is_refused_at_once(window, error, words):
    with pytest.raises(error, match=words):
        Clips(ArraySource({"x": np.ones(5), "y": np.ones(5)}), window)


def test_short_segments_are_counted_once_and_both_cures_work():
    source = series([9, 2, 0, 3])
    with pytest.warns(LoaderWarning, match=r"2 of the 4 segments.*5 of 14 rows.*most 2") as caught:
        clips = Clips(source, 5)
    assert len(ids(load(pickle.loads(pickle.dumps(clips)), 2))) == 5
    assert Clips(source, 2)[:].unique().numel() == 14
    with warnings.catch_warnings():
        exec(str(caught[0].message).partition("call ")[2].rstrip("."))
        assert len(Clips(source, 5)) == 5


def test_a_segment_that_becomes_too_short_is_counted_then():
    subset = Subset(ArraySource(np.arange(9)), [0, 1, 2, 3])
    clips = Clips(subset, 2)
    subset.indices.append(7)
    with pytest.warns(LoaderWarning, match="leave out 1 of the 2"):
        assert len(clips) == 3
