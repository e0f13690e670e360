"""Damaged input for the parsers that are our own, for a bounded time and under a memory cap.

A case passes if it is read, or refused with the promised kind of error. Each runs from its own
seed, which a finding names: ``TARGET --replay SEED`` runs it again.
"""

import argparse
import contextlib
import copy
import multiprocessing
import random
import resource
import tempfile
import time
import traceback
import warnings
from functools import cache
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import psutil

from dali_adapt import ArraySource, DataError, HDF5Source, TableSource
from dali_adapt import transforms as T
from dali_adapt.kernels.library import wait_for_kernels
from dali_adapt.loader.arguments import byte_count
from dali_adapt.sources.hdf5.codecs import Decoder
from dali_adapt.sources.hdf5.layout import _filters

from ..helpers import ids, load, write
from ..internals import without_kernels
from ..transforms.images.pictures import encoded, noise
from .damage import mutated, reshaped
from .fuzz_sources import cache_entries, parquet, sparse, videos

MEMORY_CAP, SECONDS_FOR_A_CASE = 2 << 30, 20
X = (np.arange(24 * 10) % 37).astype("i4").reshape(24, 10)
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf"},
    *map(dict, (hdf5plugin.LZ4(), hdf5plugin.Zstd(), hdf5plugin.Blosc())),
    *(dict(hdf5plugin.Bitshuffle(cname=name)) for name in ("none", "lz4", "zstd")),
]
CSV_PIECES = [
    *",;\t|\"'\n\r\0 .-+eE:/%#",
    *(
        "\r\n",
        '""',
        "\ufeff",
        "sep=;\n",
        "# ",
        '"a"',
        ",0,1\n",
        "1",
        "0",
        "007",
        "1,5",
        "1.000,5",
        "1e999",
        "9" * 30,
        "NA",
    ),
    *("true", "a", "b", "é", "2024-02-30", "2024-01-02T03:04:05+25:00", "01/02/03", "x" * 300),
]
STATE_VALUES = [None, True, -1, 0, 1, 3, 2**24, 2**61, 2**64 - 1, 2**64, 1.5, "", "x", [], {}, [[]]]


@cache
def hdf5_file(folder, number, newest):
    options = {"chunks": (5, 4), **FILTERS[number]}
    library = {"libver": "latest" if newest else "earliest"}
    path = write(folder / f"{number}{newest}.h5", options=options, file_options=library, x=X)
    with h5py.File(path) as file:
        return path.read_bytes(), _filters(file["x"]), file["x"].id.read_direct_chunk((0, 0))[1]


def chunk_index(chance, folder):
    """No wrong value, unless the damage is of a kind that misleads h5py too."""
    whole, _, _ = hdf5_file(folder, chance.randrange(3), chance.random() < 0.2)
    tree = whole.rfind(b"TREE")
    region = (tree, tree + 650) if tree > 0 and chance.random() < 0.8 else (0, None)
    (path := folder / "damaged.h5").unlink(missing_ok=True)
    path.write_bytes(mutated(whole, chance, *region))
    expected = None
    with blaming("libhdf5"), contextlib.suppress(Exception), h5py.File(path) as file:
        if file["x"].size > 10**6:
            return
        expected = file["x"][...]
    with contextlib.suppress(DataError), blaming("libhdf5" if expected is None else "us"):
        got = np.asarray(HDF5Source(path, "x").column("x"))
        assert np.array_equal(got, X) or (expected is not None and not np.array_equal(expected, X))


def filters(chance, folder):
    _, listed, chunk = hdf5_file(folder, chance.randrange(1, len(FILTERS)), False)
    try:
        decoded = Decoder(listed, 80).decode(
            memoryview(reshaped(chunk, chance)), chance.choice([0, 0, 1, 2, 7])
        )
    except MemoryError:
        raise
    except Exception:  # the reader words any of them as a DataError
        return
    assert len(decoded) == 80


def chunks(chance, folder):
    """The kernel delivers what the NumPy path delivers, and refuses what that refuses."""
    whole, _, chunk = hdf5_file(folder, chance.randrange(1, len(FILTERS)), False)
    (path := folder / "damaged.h5").unlink(missing_ok=True)
    start = whole.index(chunk)
    path.write_bytes(mutated(whole, chance, start, start + len(chunk)))
    outcomes = []
    for way in (contextlib.nullcontext, without_kernels):
        try:
            with way():
                outcomes.append(HDF5Source(path, "x")[:5].tolist())
        except DataError as error:
            outcomes.append("rows 0 to 4" in str(error) or error)
    assert outcomes[0] == outcomes[1]


@cache
def heap_file(folder):
    """Rows of distinct lengths, so that no reference can pass for another's. Returns the file, and
    where its references and its headers lie."""
    rows = np.fromiter((np.full(n, n, "i2") for n in range(1, 80)), h5py.vlen_dtype("i2"))
    with h5py.File(write(folder / "heap.h5", x=rows)) as file:
        start = file["x"].id.get_offset()
    whole = (folder / "heap.h5").read_bytes()
    signs = [b"GCOL", *((2 * len(row)).to_bytes(8, "little") + row.tobytes() for row in rows)]
    headers = [(whole.index(sign) - 8 * (sign != b"GCOL"), 16) for sign in signs]
    return whole, [(start, 16 * len(rows))] * 40 + headers + headers[:1] * 20


def heap(chance, folder):
    whole, places = heap_file(folder)
    start, size = chance.choice(places)
    (path := folder / "damaged.h5").unlink(missing_ok=True)
    path.write_bytes(mutated(whole, chance, start, start + size))
    source = HDF5Source(path, "x")
    for row in chance.sample(range(len(source)), len(source)):
        with (
            contextlib.suppress(DataError),
            chance.choice([contextlib.nullcontext, without_kernels])(),
        ):
            assert source[row].tolist() in ([row + 1] * (row + 1), [])  # a length may now be 0


def csv(chance, folder):
    pieces = ["a", ",", "b", "\n", *["1", ",", "2.5", "\n"] * chance.randrange(4)]
    for _ in range(chance.randrange(12)):
        pieces.insert(chance.randrange(len(pieces) + 1), chance.choice(CSV_PIECES))
    text = "".join(pieces).replace(",", chance.choice(",,;\t| "))
    data = text.encode(chance.choice(["utf-8", "utf-8", "utf-16", "utf-32"]))
    (folder / "a.csv").write_bytes(reshaped(data, chance) if chance.random() < 0.3 else data)
    (folder / "b.csv").write_text(chance.choice(["b;a\n1,5;x\n", "1,2\n", "a,b,\n"]))
    table = folder / chance.choice(["a.csv", "a.csv", "[ab].csv"])
    fields = chance.choice([["a", "b"], [0], [0, 1], ["b"], [-1], ["0"]])
    with contextlib.suppress(DataError):
        source = TableSource(table, fields)
        assert all(len(field) == len(source) for field in source[:])


def sizes(chance, _):
    text = "".join(
        chance.choices("0123456789..  kKmMgGtTiIbBe-+_,\u0661\u212a\n", k=chance.randrange(9))
    )
    with contextlib.suppress(ValueError):
        assert byte_count("size", text) >= 1


def states(chance, _):
    options = {"shard": chance.choice([False, (1, 2)]), "seed": 0}
    loader = load(ArraySource(np.arange(12)), 2, True, **options)
    batches = iter(loader)
    next(batches), next(batches)
    state = loader.state_dict()
    for _ in range(chance.randrange(1, 3)):
        name, value = (
            chance.choice([*state, "deals", "deals"]),
            copy.copy(chance.choice(STATE_VALUES)),
        )
        if name == "deals" and chance.random() < 0.8:
            value = [
                chance.choices([0, 1, 2, 5, 2**15, 2**24, 2**61], k=2)
                for _ in range(chance.choice([1, 2, 40]))
            ]
        state[name] = value
    with loader:
        try:
            loader.load_state_dict(state)
        except ValueError:
            return
        rows = ids(loader)
        assert len(set(rows)) == len(rows) and set(rows) <= set(range(12))
        loader.load_state_dict(loader.state_dict())


@cache
def image_file(kind, convert):
    return encoded(noise(3, 9, 11), kind, convert)


def images(chance, _):
    file = image_file(*chance.choice([("JPEG", None), ("JPEG", "L"), ("PNG", None), ("PNG", "P")]))
    with contextlib.suppress(DataError):
        step = T.DecodeImage(chance.choice(["RGB", "UNCHANGED"]))
        assert step([reshaped(file, chance)]).ndim == 4


TARGETS = {f.__name__: f for f in (chunk_index, filters, chunks, heap, csv, sizes, states, images)}
TARGETS |= {f.__name__: f for f in (sparse, videos, parquet, cache_entries)}
_seed, _started, _in_libhdf5 = (multiprocessing.RawValue(kind) for kind in "qdb")


@contextlib.contextmanager
def blaming(whom):
    _in_libhdf5.value = whom == "libhdf5"
    try:
        yield
    finally:
        _in_libhdf5.value = False


def run_cases(name, deadline, last_seed):
    warnings.simplefilter("ignore")
    assert wait_for_kernels()
    cap = psutil.Process().memory_info().data + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline and _seed.value <= last_seed:
            _started.value = time.monotonic()
            try:
                TARGETS[name](random.Random(_seed.value), Path(folder))
            except Exception:
                traceback.print_exc(limit=-4)
                raise SystemExit(1) from None
            _seed.value += 1


def fuzz(name, seconds, first_seed=0, last_seed=2**62):
    """The seeds that failed. A child runs the cases, so that a crash or a hang is a finding too."""
    deadline, findings, _seed.value = time.monotonic() + seconds, [], first_seed
    while time.monotonic() < deadline and _seed.value <= last_seed and len(findings) < 5:
        _started.value, _in_libhdf5.value = time.monotonic(), False
        child = multiprocessing.get_context("fork").Process(
            target=run_cases, args=(name, deadline, last_seed)
        )
        child.start()
        while child.exitcode is None:
            child.join(0.2)
            if time.monotonic() - _started.value > SECONDS_FOR_A_CASE:
                child.kill()
        if child.exitcode:
            whose = (
                "within libhdf5, on a file that h5py cannot read"
                if _in_libhdf5.value
                else "FINDING"
            )
            print(f"{name} {_seed.value}: status {child.exitcode}, {whose}", flush=True)
            findings += [] if _in_libhdf5.value else [_seed.value]
            _seed.value += 1
    print(f"{name}: {_seed.value - first_seed:,} cases, {len(findings)} finding(s)", flush=True)
    return findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    seeds = () if options.replay is None else (options.replay, options.replay)
    failed = [name for name in options.targets or TARGETS if fuzz(name, options.seconds, *seeds)]
    raise SystemExit(bool(failed))
