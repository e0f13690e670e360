import re

import numpy as np
import pytest

from dali_adapt import ArraySource, HDF5Source

from ..contract.cases import SOURCES, make_source
from ..helpers import Numbers, load, write


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_says_how_each_field_is_read(name, request):
    loader = load(make_source(name, request), 4, True)
    text = loader.explain()
    assert len(re.findall(r"\n  rows: .*\n  \w", text)) == 2
    assert "Order: a uniform shuffle" in text and "Backend: torch\nDevice: cpu\nMemory: " in text
    assert loader.state_dict() == load(loader.dataset, 4, True, seed=loader._seed).state_dict()


@pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")
def test_layouts_paths_and_the_block_shuffle(tmp_path):
    x = np.zeros((1000, 256), "f4")
    path = write(tmp_path / "a.h5", options={"chunks": (10, 256), "compression": "gzip"}, x=x)
    write(path, "a", y=np.arange(1000), text=np.array(["a"] * 1000, object))
    text = load(HDF5Source(path, ["x", "y", "text"]), 8, True, memory_limit=240_000).explain()
    x, y, words = text.split("Field ")[1:]
    assert re.search(r"chunks of \(10, 256\) with gzip; path: .*directly.*window at a time", x)
    assert "contiguous; path: mapped, since" in y
    assert "path: the heap, read directly" in words
    assert re.search(
        r"block shuffle. 100 blocks of up to 10 rows .* about 10 blocks are mixed", text
    )


def test_it_reads_nothing_fills_no_cache_and_keeps_names_as_text():
    source = Numbers(10)
    text = load(source, 2, sampler=[1], cache="host", shard=(1, 2), transform=abs).explain()
    assert not source.reads
    for words in (
        "Numbers.read",
        "followed exactly",
        "cache on the host",
        "rank 1 of 2",
        "abs: on",
    ):
        assert words in text
    assert "\x1b" not in load(ArraySource({"\x1b[2J": np.ones(3)})).explain()
    assert (
        "sample by sample, as a DataLoader would, in 2 worker" in load([1], num_workers=2).explain()
    )
