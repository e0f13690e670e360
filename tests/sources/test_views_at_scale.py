"""Clips, Subsets and ConcatDatasets do work, and take memory, in proportion to their rows."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from dali_adapt import ArraySource, Clips, HDF5Source
from dali_adapt.loader import snapshot
from dali_adapt.order.shuffle import Blocks
from dali_adapt.sources import frames, scan, wrappers
from dali_adapt.sources.readers.columns import ColumnReader
from tests.helpers import epoch, ids, load


def gzipped(path, rows, fields="x"):
    with h5py.File(path, "w") as file:
        for name in fields:
            file.create_dataset(name, data=np.arange(rows), chunks=(1000,), compression="gzip")
    return HDF5Source(path, list(fields))


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.mark.parametrize("seed", range(30))
def test_merged_frames_are_the_clips_frames(monkeypatch, seed):
    monkeypatch.setattr(frames, "FRAMES_AT_ONCE", 20)
    random = np.random.default_rng(seed)
    anchors = random.integers(0, 300, random.integers(1, 60))
    offsets = [3, tuple(range(-9, 70, seed % 7 + 1)), tuple(random.integers(-9, 9, 8))][seed % 3]
    each = [np.concatenate([*frames.merged_frames(anchors, r)]) for r in frames.even_runs(offsets)]
    assert all(len(set(rows)) == len(rows) for rows in each)
    assert set(np.concatenate(each)) == set(np.add.outer(anchors, offsets).flat)


@pytest.mark.parametrize("offsets", [range(512), range(0, 1536, 3)])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("limit", ["2GiB", "1MB"])
@pytest.mark.filterwarnings("ignore:The shuffle mixes")
def test_clips_do_not_list_each_frame_for_each_clip(tmp_path, monkeypatch, offsets, split, limit):
    clips = Clips(gzipped(tmp_path / "a.h5", 200_000), {"x": offsets})
    data = Subset(clips, np.random.default_rng(0).permutation(len(clips))) if split else clips
    calls = calls_of(monkeypatch, ColumnReader, "stored_rows")
    with load(data, 4, True, memory_limit=limit) as loader:
        (batch,) = next(iter(loader))
    assert (batch - batch[:, :1]).tolist() == [list(offsets)] * 4
    assert sum(len(rows) for _, rows, *_ in calls) < 15 * 200_000


def test_columns_are_met_in_the_order_of_the_clips_frames(tmp_path):
    """It decides which of equal columns stay decoded, and so the order of an epoch."""
    parts = [gzipped(tmp_path / f"{n}.h5", 3000) for n in range(4)]
    clips = Clips(ConcatDataset(parts), 2048)  # 64 clips are listed at once
    reader = wrappers.reader_of(Subset(clips, [3000] * 60 + [1000] * 4 + [2000, 0]))
    met = scan.columns_in_use(reader, [0])
    assert list(map(reader.columns.index, met)) == [1, 3, 0, 2]


def test_a_column_that_two_views_share_has_the_rows_of_both(tmp_path):
    source = gzipped(tmp_path / "a.h5", 4000, "xy")
    together = Clips(Subset(source, range(2000)), {"x": 0, "y": 0})
    apart = Clips(Subset(source, range(3000, 3010)), {"x": 0, "y": 5})
    reader = wrappers.reader_of(ConcatDataset([together, apart]))
    used = scan.rows_in_use(reader, range(reader.length), None, reader.columns)
    x, y = (rows.at(np.arange(len(rows))).tolist() for rows in used.values())
    assert (x, y) == ([*range(2000), *range(3000, 3005)], [*range(2000), *range(3005, 3010)])


class Numbers(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, row):
        return row % 100


@pytest.mark.parametrize("data", [ArraySource(np.arange(100)), Numbers()])
def test_len_and_states_within_an_epoch_leave_the_indices_alone(monkeypatch, data):
    loader = load(Subset(data, np.arange(50)), 5)
    next(batches := iter(loader))
    loader.state_dict()
    checks = calls_of(monkeypatch, wrappers._SubsetReader, "is_current")
    digests = calls_of(monkeypatch, snapshot, "digest")
    for _ in range(5):
        next(batches)
        assert (len(loader), loader.state_dict()["rows"]) == (10, 50)
    assert not checks and not digests


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("data", [ArraySource(np.arange(100)), Numbers()])
@pytest.mark.parametrize("copied", [0, 1000])
def test_changed_indices_show_in_the_next_epoch_and_its_states(monkeypatch, form, data, copied):
    monkeypatch.setattr(wrappers, "_MOST_COPIED", copied)
    loader = load(subset := Subset(data, form([1, 2, 3, 4])), 2)
    next(iter(loader))
    before = loader.state_dict()["data"]
    subset.indices[3] = 9
    assert next(batches := iter(loader)).tolist() == [1, 2]
    assert loader.state_dict()["data"] != before
    assert ids(batches) == [3, 9]
    for indices in ([1, 2], [1, 2, 3, 9, -1]):
        subset.indices = form(indices)
        assert len(loader) == (len(indices) + 1) // 2
        assert ids(loader) == [row % 100 for row in indices]


@pytest.mark.filterwarnings("ignore:Clips leave out")
def test_clips_do_not_convert_a_long_list_of_indices_again(monkeypatch):
    monkeypatch.setattr(wrappers, "_MOST_COPIED", 0)
    clips = Clips(ConcatDataset([subset := Subset(ArraySource(np.arange(9)), [1, 2, 3, 4])]), 2)
    conversions = calls_of(monkeypatch, wrappers, "checked_pieces")
    assert len(clips) == 3 and not conversions
    subset.indices[3] = 7
    assert len(clips) == 2


def test_blocks_from_keys_are_a_stable_sort():
    keys = np.random.default_rng(0).integers(0, 900, 200_000) * 7
    blocks = Blocks.from_keys(keys)
    assert np.array_equal(blocks.members, np.argsort(keys, kind="stable"))
    assert np.array_equal(blocks.sizes, np.unique(keys, return_counts=True)[1])


@pytest.mark.filterwarnings("ignore:The shuffle mixes")
def test_a_random_split_of_several_gzip_fields_takes_16_bytes_a_row(tmp_path):
    source = gzipped(tmp_path / "a.h5", 2_000_000, "xyz")
    split = Subset(source, np.random.default_rng(0).permutation(len(source))[:1_800_000].tolist())
    tracemalloc.start()
    try:
        with load(split, 64, True, memory_limit="2MB") as loader:
            next(iter(loader))
        assert tracemalloc.get_traced_memory()[1] < 16 * len(split) + 2e6
    finally:
        tracemalloc.stop()


def part_of(kind, values):
    if kind == "tensors":
        return TensorDataset(torch.tensor(values).T.contiguous().T, torch.tensor(values[:, 0]))
    source = ArraySource([values, values[:, 0]])
    return Subset(Subset(source, [2, 0, 1]), [-1, 0]) if kind == "subsets" else source


@pytest.mark.parametrize("kind", ["tensors", "arrays", "subsets"])
def test_parts_in_memory_are_not_asked_one_by_one(monkeypatch, kind):
    data = ConcatDataset([part_of(kind, v) for v in np.arange(1800).reshape(300, 3, 2)])
    order = np.random.default_rng(0).integers(0, len(data), 640).tolist()
    wanted = epoch(DataLoader(data, 64, sampler=order))
    calls = calls_of(monkeypatch, ColumnReader, "fetch")
    assert all(map(np.array_equal, epoch(load(data, 64, sampler=order)), wanted))
    assert not calls


def test_many_parts_with_text_other_byte_orders_and_keys_in_other_orders():
    def part(n):
        arrays = {"a": np.array([n], "<>"[n % 2] + "i4"), "b": np.array([-n]), "c": [str(n)]}
        return ArraySource(dict(sorted(arrays.items(), reverse=n % 3 == 1)))

    (batch,) = load(ConcatDataset(list(map(part, range(40)))), 40, True)
    assert sorted(numbers := batch["a"].tolist()) == list(range(40))
    assert (-batch["b"]).tolist() == numbers == list(map(int, batch["c"]))


def test_a_tensor_that_moves_to_shared_memory_is_followed():
    loader = load(TensorDataset(values := torch.zeros(8, dtype=int)), 8)
    list(loader)
    values.share_memory_().add_(1)
    assert epoch(loader)[0].tolist() == [1] * 8
