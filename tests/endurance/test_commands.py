"""The long commands for a moment each, so that they keep working, and the fuzzer's findings."""

import gc
import subprocess
import sys

import h5py
import numpy as np
import pytest

from dali_adapt import ArraySource, DataError, HDF5Source

from ..helpers import ROOT, ids, load, require, run_python, write


def command(name, *options):
    require("nvidia.dali")
    run = [sys.executable, "-m", f"tests.endurance.{name}", *options]
    done = subprocess.run(run, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_soak_checks_every_source(cluster):
    require("nvidia.dali")
    code = "from tests.endurance.soak import *; print(len(soak(0, 0, periods=1)))"
    assert run_python(code, cwd=ROOT).split()[-1] == "1"


def test_the_soak_notices_growth():
    require("psycopg")
    from .soak import grown

    samples = [
        {"MB": 100 + 20 * n, "threads": 9, "descriptors": n, "connections": n % 2}
        for n in range(12)
    ]
    assert grown(samples) == ["MB", "descriptors"]


def test_each_ending_on_each_backend():
    assert command("endings", "--times", "1").endswith("6 endings, 0 fault(s)\n")


def test_the_fuzzers_first_cases():
    require("hdf5plugin")
    code = "from tests.endurance.fuzz import *; print([fuzz(name, 99, 0, 110) for name in TARGETS])"
    assert run_python(code, cwd=ROOT).endswith(f"{[[]] * 12}\n")


def test_a_chunk_address_beyond_int64_is_damage(tmp_path):
    path = write(tmp_path / "a.h5", options={"chunks": (2,)}, x=np.arange(8))
    with h5py.File(path) as file:
        address = file["x"].id.get_chunk_info(1).byte_offset.to_bytes(8, "little")
    whole = path.read_bytes()
    at = whole.index(address, whole.rindex(b"TREE"))
    path.write_bytes(whole[: at + 7] + b"\x80" + whole[at + 8 :])
    with pytest.raises(DataError, match="may be damaged"):
        HDF5Source(path, "x").column("x")


def test_a_small_csv_file_does_not_reserve_the_limit(tmp_path):
    require("pyarrow")
    (tmp_path / "a.csv").write_text("a\n1\n")
    code = """
        import sys, tracemalloc
        from dali_adapt import TableSource
        tracemalloc.start()
        TableSource(sys.argv[1], "a")
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code, tmp_path / "a.csv")) < 500e6


def test_a_state_of_absurdly_many_ranks_is_refused_and_any_epoch_has_a_next():
    loader = load(ArraySource(np.arange(4)), 2)
    with pytest.raises(ValueError, match="damaged: 'deals'"):
        loader.load_state_dict({**loader.state_dict(), "deals": [[2**20, 0]] * 40})
    loader.set_epoch(2**64 - 1)
    list(loader)
    loader.load_state_dict(loader.state_dict())
    assert ids(loader) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_iterator_that_ctrl_c_left_half_made_is_collected_in_silence(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("dali_adapt.loader.iterator.BatchIterator.__init__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        iter(load(ArraySource(np.arange(4)), 2))
    gc.collect()
