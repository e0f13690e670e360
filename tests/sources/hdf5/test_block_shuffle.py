import itertools
import weakref
from collections import Counter

import h5py
import numpy as np
import pytest
from torch.utils.data import Subset

from dali_adapt import Clips, HDF5Source, LoaderWarning
from dali_adapt import transforms as T
from dali_adapt.sources import windows as keeping
from dali_adapt.sources.readers.base import Reader

from ...helpers import assert_same, epoch, load
from ...internals import watch_decoding

ROWS, WIDTH = 8000, 64
X = np.arange(ROWS, dtype="i4").repeat(WIDTH).reshape(ROWS, WIDTH)


def source_of(folder, heights=(8,), x=X):
    with h5py.File(folder / "a.h5", "w") as file:
        for number, height in enumerate(heights):
            file.create_dataset(f"x{number}", data=x, chunks=(height, WIDTH), compression=1)
    return HDF5Source(folder / "a.h5", [f"x{number}" for number in range(len(heights))])


@pytest.fixture
def decodes(monkeypatch):
    """How often each chunk has been decoded."""
    seen = []
    watch_decoding(monkeypatch, lambda decoder, data: seen.append((id(decoder), bytes(data))))
    return lambda: Counter(seen)


def rows_of(batches):
    fields = epoch(batches)
    for field in fields:
        assert_same(field, X[fields[0][:, 0]])
    return fields[0][:, 0]


@pytest.mark.parametrize("heights", [(8,), (4, 6)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_chunk_is_decoded_once_an_epoch(tmp_path, decodes, backend, heights, shuffle):
    source = source_of(tmp_path, heights)
    limit = X.nbytes * len(heights) // 3
    with load(source, 50, shuffle, memory_limit=limit, backend=backend) as loader:
        orders = [rows_of(loader) for _ in range(3)]
    assert all(np.array_equal(np.sort(order), np.arange(ROWS)) for order in orders)
    assert shuffle != np.array_equal(orders[0], orders[1])
    counts = Counter(decodes().values())
    assert set(counts) <= {3, 4} and counts[3] > counts[4]  # the fourth epoch was begun ahead


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_decode_next_to_nothing_twice(tmp_path, decodes, shuffle, monkeypatch):
    monkeypatch.setattr(Reader, "reads_ahead", False)  # so that one epoch can be counted
    source, rows = source_of(tmp_path), []
    for rank in range(3):
        options = {"memory_limit": X.nbytes // 4, "shard": (rank, 3), "remainder": "keep"}
        loader = load(source, 50, shuffle, **options)
        rows += rows_of(loader).tolist()
        loader.close()
    assert sorted(rows) == list(range(ROWS))
    assert decodes().total() <= ROWS // 8 + 2


def test_data_that_fits_is_decoded_once_and_shuffled_uniformly(tmp_path, decodes):
    loader = load(source_of(tmp_path), 50, shuffle=True, seed=1, memory_limit=X.nbytes)
    uniform = load(HDF5Source(tmp_path / "a.h5", ["x0"]), 50, shuffle=True, seed=1)
    for _ in range(2):
        assert rows_of(loader).tolist() == list(uniform.sampler)
        uniform.set_epoch(1)
    assert set(decodes().values()) == {1}


def test_the_order_does_not_depend_on_threads_backend_or_batch_size(tmp_path, backend):
    source = source_of(tmp_path)
    options = {"shuffle": True, "seed": 2, "memory_limit": X.nbytes // 3}
    one = rows_of(load(source, 7, num_workers=1, prefetch_factor=1, **options))
    many = load(source, 300, num_workers=6, backend=backend, **options)
    assert_same(rows_of(many), one)


@pytest.mark.parametrize("sampled", [False, True])
def test_decoded_rows_stay_within_the_limit_at_ten_times_the_file(tmp_path, monkeypatch, sampled):
    held, peaks = weakref.WeakValueDictionary(), []

    def allocate(buffers, column, shape, dtype):
        held[object()] = array = np.empty(shape, dtype)
        peaks.append(sum(one.nbytes for one in list(held.values())))
        return array

    monkeypatch.setattr(keeping.WindowBuffers, "allocate", allocate)
    limit = X.nbytes // 3
    for x in (X, np.tile(X, (10, 1))):
        order = {"sampler": range(len(x) - 1, -1, -1)} if sampled else {"shuffle": True}
        with load(source_of(tmp_path, x=x), 100, memory_limit=limit, **order) as loader:
            assert sum(len(batch) for (batch,) in loader) == len(x)
        assert limit / 2 < max(peaks) <= limit
        peaks.clear()


def test_a_sampler_shares_decoded_chunks_between_batches(tmp_path, decodes):
    wanted = np.random.default_rng(0).integers(0, ROWS, 2000)
    source = source_of(tmp_path, (1000,))
    assert_same(rows_of(load(source, 10, sampler=wanted, memory_limit=10**6)), wanted.astype("i4"))
    assert max(decodes().values()) <= 2


def test_a_scattered_subset_is_still_decoded_once(tmp_path, decodes):
    chosen = np.random.default_rng(0).permutation(ROWS)[:6000]
    with load(Subset(source_of(tmp_path), chosen), 50, True, memory_limit=10**6) as loader:
        assert sorted(rows_of(loader)) == sorted(chosen)
    assert set(decodes().values()) <= {1, 2} and sum(decodes().values()) < 2000


def test_overlapping_clips_of_data_that_does_not_fit(tmp_path):
    clips = Clips(source_of(tmp_path, (2,)), 3)
    (x,) = epoch(load(clips, 50, shuffle=True, memory_limit=10**6, transform=T.Permute(1, 0)))
    assert sorted(x[:, 0, 0]) == list(range(ROWS - 2))
    assert_same(x.swapaxes(1, 2), X[x[:, 0, :1] + np.arange(3)])


def test_too_few_blocks_bring_a_warning_whose_advice_works(tmp_path):
    source = source_of(tmp_path, (500,))
    with pytest.warns(LoaderWarning, match="chunks of 500 rows.*Raise memory_limit") as caught:
        assert len(set(rows_of(load(source, 50, True, memory_limit=10**6)))) == ROWS
    advised = str(caught[0].message).split('"')[-2]
    assert len(set(rows_of(load(source, 50, True, memory_limit=advised)))) == ROWS


def test_256_blocks_come_within_2_percent_of_a_full_shuffles_entropy(tmp_path):
    def entropy(limit):
        loader = load(source, 64, shuffle=True, drop_last=True, seed=0, memory_limit=limit)
        batches = itertools.chain.from_iterable([loader] * 5)
        counts = [np.bincount(x[:, 0] * 20 // ROWS) for (x,) in batches]
        return np.mean([-(c[c > 0] / 64) @ np.log(c[c > 0] / 64) for c in counts])

    source = source_of(tmp_path, (4,))
    assert entropy(256 * 4 * WIDTH * 4 * 3) > 0.98 * entropy("1GB")
