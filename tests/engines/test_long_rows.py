"""memory_limit holds where a sample of the rows says little about the others."""

import time

import h5py
import numpy as np
import pytest
import torch

from dali_adapt import ArraySource, HDF5Source, Source
from dali_adapt import transforms as T
from dali_adapt.runtime import buffers

from ..helpers import assert_same, joined, load, traced_memory, write
from ..internals import watch_decoding, without_kernels

SHORT, LONG, LONG_BYTES = 20_000, 2400, 40_000  # 96 MB of long rows, in batches of 160 kB
LIMIT = 8_000_000


def text(row, long):
    return f"{row:08}".ljust(LONG_BYTES if long else 8, "x")


@pytest.fixture(scope="module")
def texts():
    """The first and the last row are short, as is every row that an even sample meets."""
    sampled = set(np.linspace(0, SHORT + LONG - 1, 16, dtype=int).tolist())
    return [text(row, row >= SHORT and row not in sampled) for row in range(SHORT + LONG)]


@pytest.fixture(scope="module")
def path(tmp_path_factory, texts):
    rows = np.fromiter((np.frombuffer(one.encode(), "u1") for one in texts), h5py.vlen_dtype("u1"))
    with h5py.File(path := tmp_path_factory.mktemp("long") / "a.h5", "w") as file:
        file["text"], file["bytes"] = texts, rows
        file.create_dataset("chunked", data=rows, chunks=(64,), compression=1)
    return path


@pytest.fixture
def traced(monkeypatch):
    """Makes tracemalloc see the pages that the loader maps, as if all of them were touched."""
    monkeypatch.setattr(buffers.mmap, "mmap", lambda _, size, flags: bytearray(size))
    monkeypatch.setattr(buffers, "_HUGE_PAGE_BYTES", 2**62)


def peak_of_an_epoch(source, **options):
    """It checks that each row comes once, in its order."""
    numbers = []
    with (
        load(source, 4, num_workers=2, memory_limit=LIMIT, **options) as loader,
        traced_memory(loader) as peak_so_far,
    ):
        for batch in loader:
            rows = batch if isinstance(batch, list) else map(bytes, batch[:, :8].tolist())
            numbers += [int(row[:8]) for row in rows]
            if len(numbers) == SHORT:
                time.sleep(0.2)  # lets the threads read as far ahead as they will
        peak = peak_so_far()
    assert numbers == list(range(len(source)))
    return peak


@pytest.mark.parametrize("field", ["text", "bytes", "chunked"])
def test_hdf5(path, field, traced):
    transform = None if field == "text" else T.Pad()
    assert peak_of_an_epoch(HDF5Source(path, field), transform=transform) < 2.5 * LIMIT
    with without_kernels():
        assert peak_of_an_epoch(HDF5Source(path, field), transform=transform) < 2.5 * LIMIT


def test_text_in_memory_that_becomes_numbers(texts, traced):
    source = ArraySource(np.array(texts, object))
    assert peak_of_an_epoch(source, transform=[T.CodePoints(), T.Pad()]) < 2.5 * LIMIT


def test_a_source_of_the_users_is_asked_for_a_bounded_number_of_rows_at_once():
    class Texts(Source):
        most = 0

        def __len__(self):
            return 50_000

        def read(self, rows, names):
            self.most = max(self.most, len(rows))
            return {"x": list(map(str, rows))}

    source = Texts("x")
    assert joined(load(source, 100)) == list(map(str, range(50_000))) and source.most == 1024


def test_random_parameters_stay_with_their_samples_when_a_slab_is_cut():
    sides = [6] * 600 + [300] * 60
    images = np.fromiter((np.arange(n * n, dtype="f4").reshape(n, n) for n in sides), object)
    options = {"transform": T.RandomHorizontalFlip(), "seed": 0}
    tight, ample = (load(ArraySource(images), 1, memory_limit=m, **options) for m in ("4MB", "1GB"))
    assert all(torch.equal(one, other) for one, other in zip(tight, ample, strict=True))


def test_a_first_batch_decodes_few_of_many_tiny_chunks(tmp_path, monkeypatch):
    options = {"chunks": (1,), "compression": 1}
    source = HDF5Source(write(tmp_path / "a.h5", y=np.arange(20_000), options=options), "y")
    decoded = []
    watch_decoding(monkeypatch, lambda *_: decoded.append(1))
    monkeypatch.setattr("dali_adapt.sources.windows.Window.fill_when_idle", lambda *_: None)
    with load(source, 8, sampler=range(0, 20_000, 2500)) as loader:
        assert_same(joined(loader), np.arange(0, 20_000, 2500))
    assert len(decoded) <= 8 * 32


def test_slabs_stay_large_where_the_kept_rows_only_just_fit(tmp_path, monkeypatch):
    from dali_adapt.engines.assemble import Assembler

    x = np.ones((100_000, 64), "f4")
    source = HDF5Source(write(tmp_path / "a.h5", x=x, options={"compression": 1}), "x")
    slabs, assemble = [], Assembler.assemble
    monkeypatch.setattr(Assembler, "assemble", lambda *given: slabs.append(1) or assemble(*given))
    with load(source, 16, True, num_workers=2, memory_limit=x.nbytes + 1000) as loader:
        assert sum(map(len, loader)) == len(x) and "kept in memory" in loader.explain()
    assert len(slabs) < len(loader) / 20


def test_a_failed_allocation_names_its_size_and_the_ways_out():
    with pytest.raises(MemoryError, match=r"TiB of memory.*batch_size or memory_limit"):
        buffers.fresh_pages(1 << 60)


def test_a_source_that_pads_each_call_itself_is_read_whole():
    class Tokenized(Source):
        def __len__(self):
            return 20_000

        def read(self, rows, names):
            return {"text": list(map(str, rows)), "ids": np.ones((len(rows), 1 + rows[-1] // 999))}

    texts = [text for batch, _ in load(Tokenized(["text", "ids"]), 100, True) for text in batch]
    assert sorted(map(int, texts)) == list(range(20_000))  # and with no warning of a second try
