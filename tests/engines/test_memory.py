"""What is held is counted here; benchmarks/ measures what the process takes."""

import gc
import time
import weakref

import numpy as np
import psutil
import torch

from dali_adapt import ArraySource, Clips, HDF5Source, Source
from dali_adapt import transforms as T
from dali_adapt.runtime.buffers import BufferPool
from dali_adapt.sources.windows import WindowBuffers

from ..helpers import load, traced_memory, write

BYTE = np.dtype(np.uint8)


def test_a_window_takes_over_the_memory_of_one_that_has_gone():
    buffers, shape = WindowBuffers(), (1 << 20,)
    first, second = (buffers.allocate("column", shape, BYTE) for _ in range(2))
    first[:], second[:] = 1, 2
    del first
    assert buffers.allocate("column", shape, BYTE)[0] == 1
    buffers.release()
    assert buffers.allocate("column", shape, BYTE)[0] == 0


def test_a_buffer_is_reused_only_once_nothing_refers_to_it():
    pool = BufferPool(1 << 30)
    array = pool.allocate((1 << 20,), BYTE)
    address = array.ctypes.data
    view = torch.from_numpy(array[5:])[3:]
    del array
    other = pool.allocate((1 << 20,), BYTE)
    assert other.ctypes.data != address
    del view
    assert pool.allocate((1 << 20,), BYTE).ctypes.data == address


def test_kept_batches_survive_the_reuse_of_large_buffers(backend):
    x = np.arange(64, dtype=np.uint8).repeat(1 << 17).reshape(64, -1)
    source = ArraySource([x, x, np.arange(64)])
    loader = load(source, 4, shuffle=True, transform=T.Normalize(0, 1), backend=backend)
    kept = []
    for _ in range(6):
        kept += [(a[2], b[2], y[2]) for n, (a, b, y) in enumerate(loader) if n % 7 == 0]
    assert all((a == y).all() and (b == y).all() for a, b, y in kept)


class Megabytes(Source):
    rows_read = 0

    def __len__(self):
        return 10_000

    def read(self, rows, names):
        self.rows_read += len(rows)
        return {"x": np.zeros((len(rows), 10**6), np.uint8)}


def test_reading_ahead_stops_at_the_memory_limit():
    source = Megabytes("x")
    batches = iter(load(source, 2, num_workers=8, memory_limit="12MB"))
    for taken in range(1, 30):
        next(batches)
        time.sleep(0.005)
        assert source.rows_read - 2 * (taken - 1) <= 12


def test_an_order_takes_at_most_16_bytes_a_row():
    rows = 4_000_000
    loader = load(ArraySource(np.zeros(rows, np.uint8)), 4096, shuffle=True, memory_limit="4MB")
    with traced_memory(loader) as peak:
        for _ in range(3):
            assert sum(map(len, loader)) == rows
        assert peak() <= 16 * rows + 4e6


def test_memory_threads_and_descriptors_level_off(tmp_path, backend):
    for number in range(10):
        write(tmp_path / f"{number}.h5", x=np.zeros((8, 700), "f4"), name=[b"a"] * 8)
    source = HDF5Source(tmp_path / "*.h5", ["x", "name"])
    loader = load(source, 8, True, num_workers=1, transform=T.Normalize(0, 1), backend=backend)

    def use_after(epochs):
        for _ in range(epochs):
            list(loader)
        gc.collect()
        process = psutil.Process()
        return np.array([len(gc.get_objects()), process.num_threads(), process.num_fds()])

    warm = use_after(30)
    assert (use_after(200) - warm <= [300, 0, 1]).all()


def test_long_clips_of_small_rows_keep_to_the_limit(tmp_path):
    x = np.arange(40_000, dtype="f4")
    path = write(tmp_path / "a.h5", x=x, options={"chunks": (4096,), "compression": 1})
    loader = load(Clips(HDF5Source(path, "x"), 2048), 100, shuffle=True, memory_limit="16MB")
    with traced_memory(loader) as peak:
        assert all(torch.equal(b[:, ::89], b[:, :1] + torch.arange(0, 2048, 89)) for b in loader)
        assert peak() < 16e6


def test_padding_counts_against_the_limit():
    class Short(Megabytes):
        def read(self, rows, names):
            self.rows_read += len(rows)
            return {"x": [np.ones(1 + row % 2, np.uint8) for row in rows]}

    source = Short("x")
    batches = iter(load(source, 2, num_workers=8, transform=T.Pad(10**6), memory_limit="12MB"))
    for taken in range(1, 30):
        next(batches)
        time.sleep(0.005)
        assert source.rows_read - 2 * (taken - 1) <= 12


def test_the_pool_holds_no_more_than_its_limit_of_what_a_caller_has_dropped():
    made = []

    def make(size):
        memory = np.empty(size, np.uint8)
        made.append(weakref.ref(memory))
        return memory

    pool = BufferPool(3 << 20, make)
    kept = [pool.allocate((1 << 20,), BYTE) for _ in range(10)]
    del kept
    assert sum(memory() is not None for memory in made) == 3
    pool.close()
    assert not any(memory() is not None for memory in made)
