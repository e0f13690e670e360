"""What a release is pinned by: loaders whose states are saved, and objects that are pickled.

It uses public names only, so that any release can run it. Add cases, but change none.
"""

import functools
import itertools
import sqlite3

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    TensorDataset,
)

from dali_adapt import (
    ArraySource,
    Clips,
    DaliLoader,
    DataError,
    HDF5Source,
    LoaderWarning,
    Source,
    SQLSource,
    TableSource,
    compare,
)
from dali_adapt import transforms as T

ROWS = 60
TOKENS = [np.arange(row, row + row * 5 % 7, dtype="i4") for row in range(ROWS)]
WORDS = ["aé€"[row % 3] * (row % 4) + str(row) for row in range(ROWS)]
PIXELS = (np.arange(ROWS * 3 * 6 * 7) * 37 % 251).astype("u1").reshape(ROWS, 3, 6, 7)
POSTGRES_TABLE = """
    CREATE TABLE pinned AS SELECT n * 3 AS id, n / 20 AS series, (n / 8.0)::float4 AS x,
      CASE WHEN n % 5 > 0 THEN n END AS gappy, 'w' || n AS word, int4send(n) AS blob,
      ARRAY(SELECT generate_series(n, n + n % 4)) AS tokens, (n / 4.0)::numeric AS price,
      timestamp '2024-01-01' + n * interval '1 hour' AS moment, n::text::char(3) AS code
    FROM generate_series(0, 59) n;
    ALTER TABLE pinned ADD PRIMARY KEY (id)"""


class Squares(Source):
    def __init__(self, length):
        super().__init__({"square": "x", "pair": ["x", "n"]})
        self.length = length

    def __len__(self):
        return self.length

    def read(self, rows, names):
        return {"x": rows**2, "n": rows}


class Slotted(Squares):
    __slots__ = ("length",)


class Doubled(HDF5Source):
    """It restores its own attributes, as a class that holds an open file would."""

    factor = 2

    def read(self, rows, names):
        return {name: self.factor * values for name, values in super().read(rows, names).items()}

    def __setstate__(self, state):
        self.__dict__.update(state)


class Shifted(T.Normalize):
    def __init__(self, shift):
        super().__init__(0, 2)
        self.shift = shift

    def __call__(self, batch):
        return super().__call__(batch) + self.shift


class Named(DaliLoader):
    def __init__(self, name, dataset):
        super().__init__(dataset, 4, True, seed=1, device="cpu", backend="torch")
        self.name = name


def load(dataset, batch_size=4, **options):
    options.setdefault("shuffle", "sampler" not in options)
    return DaliLoader(dataset, batch_size, seed=7, device="cpu", backend="torch", **options)


def ids(samples):
    return [sample[-1] for sample in samples]


def sources(data, url):
    """A way to make each source, with the transform that makes batches of it."""
    h5, parts, db = data / "part0.h5", str(data / "part*.h5"), data / "data.db"
    pad, fill = T.Pad(value=-1, return_lengths=True), {"gappy": -1}
    wide = ["id", "x", "gappy", "word", "blob"]
    typed = [*wide, "price", "moment", "code", "tokens"]
    query = "SELECT * FROM pinned WHERE id > {} ORDER BY id"
    connect = functools.partial(sqlite3.connect, str(db), check_same_thread=False)
    return {
        "arrays": (lambda: ArraySource({"tokens": TOKENS, "word": WORDS}), pad),
        "one array": (lambda: ArraySource(torch.arange(ROWS)), None),
        "memmap": (lambda: ArraySource([np.load(data / "x.npy", mmap_mode="r"), WORDS]), None),
        "subclass": (lambda: Squares(ROWS), None),
        "subclass with slots": (lambda: Slotted(ROWS), None),
        "hdf5 subclass": (lambda: Doubled(h5, "n"), None),
        "hdf5 files": (lambda: HDF5Source(parts, ["x", "y", "n", "@part"]), None),
        "hdf5 ragged": (lambda: HDF5Source(parts, ["tokens", "word"]), pad),
        "hdf5 records": (lambda: HDF5Source(parts, ["table/tokens", "table/n"]), pad),
        "hdf5 groups": (lambda: HDF5Source(h5, ["x", "@n"], group="g*", axis=None), pad),
        "hdf5 constants": (lambda: HDF5Source(h5, ["x", "c"], group="g*", constants="c"), None),
        "clips": (lambda: Clips(HDF5Source(parts, ["x", "n"]), {"x": [0, 2], "n": 1}), None),
        "ragged clips": (lambda: Clips(HDF5Source(parts, "tokens"), 2, per_segment=9), pad),
        "concat": (
            lambda: ConcatDataset(
                [
                    Subset(HDF5Source(parts, ["tokens", "n"]), range(100, 3, -3)),
                    ArraySource([TOKENS, np.arange(ROWS)]),
                    TableSource(data / "data.parquet", ["tokens", "id"]),
                ]
            ),
            pad,
        ),
        "csv": (
            lambda: TableSource(
                data / "data.csv", [["x", "id"], "word", "gappy"], fill=fill, segment_by="series"
            ),
            None,
        ),
        "csv by position": (lambda: TableSource(data / "data.csv", [0, 2]), None),
        "parquet": (lambda: TableSource(data / "data.parquet", ["tokens", "grid", "word"]), pad),
        "sqlite": (lambda: SQLSource(db, "pinned", wide, fill=fill, segment_by="series"), None),
        "sqlite by rowid": (lambda: SQLSource(db, "plain", ["x", "word"]), None),
        "sqlite by two keys": (lambda: SQLSource(db, "pinned", "x", key=("word", "id")), None),
        "sqlite keyless": (lambda: SQLSource(db, query.format("?"), wide[:2], params=[9]), None),
        "dbapi": (lambda: SQLSource(connect, "pinned", wide, fill=fill), None),
        "postgres": (lambda: SQLSource(url, "pinned", typed[::-1], fill=fill), pad),
        "postgres query": (
            lambda: SQLSource(url, query.format("%s"), "x", key="word", params=[9]),
            None,
        ),
        "postgres keyless": (lambda: SQLSource(url, query.format(9), ["tokens", "id"]), pad),
    }


def loaders(data, url):
    """A way to make each loader. The small limits bring windows and the block shuffle."""
    parts = str(data / "part*.h5")
    made = {
        name: lambda make=make, steps=steps: load(make(), transform=steps)
        for name, (make, steps) in sources(data, url).items()
    }
    limits = {"hdf5 files": 1500, "hdf5 ragged": 9000, "hdf5 records": 6000, "concat": 4000}
    for name, limit in {**limits, "clips": 800, "ragged clips": 4000}.items():
        make, steps = sources(data, url)[name]
        made[f"{name}, in windows"] = lambda make=make, steps=steps, limit=limit: load(
            make(), transform=steps, memory_limit=limit
        )
    random = [T.RandomCrop(5, padding=1), T.RandomHorizontalFlip(), T.RandomVerticalFlip(0.3)]
    region = T.RandomResizedCrop(3, masks=1)
    numbers = TensorDataset(torch.arange(ROWS))
    return made | {
        "ranks": lambda: load(HDF5Source(parts, ["x", "n"]), shard=(1, 3), memory_limit=800),
        "augmented": lambda: load(
            ArraySource([PIXELS, PIXELS[:, 0]]), 2, transform={(0, 1): random}
        ),
        "regions": lambda: load(ArraySource([PIXELS, PIXELS[:, 0]]), transform={(0, 1): region}),
        "files": lambda: load(
            HDF5Source(data / "part0.h5", "png"),
            2,
            transform=[T.DecodeImage(), *random, T.Normalize([1, 2, 3], 4)],
        ),
        "late draws": lambda: load(ArraySource(PIXELS), 2, transform=[torch.clone, *random]),
        "text": lambda: load(ArraySource([WORDS]), transform=[T.CodePoints(), T.Pad()]),
        "cached": lambda: load(HDF5Source(parts, "tokens"), transform=T.Pad(), cache="host"),
        "ordinary": lambda: load(list(zip(PIXELS, WORDS, strict=True)), 2, transform=random),
        "collated": lambda: load(Squares(ROWS), collate_fn=list, drop_last=True),
        "sampler": lambda: load(numbers, sampler=DistributedSampler(numbers, 2, 1, seed=3)),
        "split sampler": lambda: load(numbers, sampler=RandomSampler(numbers), shard=(0, 2)),
        "loader subclass": lambda: Named("mine", numbers),
    }


def transforms():
    """Each transform, with a batch for it. The random ones draw from torch's generator."""
    pixels, classes = torch.tensor(PIXELS[:3]), torch.tensor([5, 9, 5])
    return {
        "Cast": (T.Cast(torch.float16), classes),
        "CenterCrop": (T.CenterCrop((2, 3)), pixels),
        "CodePoints": (T.CodePoints(), WORDS[:3]),
        "Dali": (T.Dali(functools.partial(max)), None),
        "DecodeImage": (T.DecodeImage("GRAY"), None),
        "Labels": (T.Labels([9, 5]), classes),
        "Labels of text": (T.Labels(["b", None, "a"]), ["a", None]),
        "Normalize": (T.Normalize([1, 2, 3], 4, axis=0), pixels[..., :2, :2]),
        "Normalize subclass": (Shifted(3), classes),
        "OneHot": (T.OneHot(10), classes),
        "Pad": (T.Pad(7, value=-1, return_lengths=True), TOKENS[:3]),
        "Permute": (T.Permute(2, 0, 1), pixels[..., :2, :2]),
        "RandomCrop": (T.RandomCrop(3, padding=(1, 2), fill=9), pixels),
        "RandomHorizontalFlip": (T.RandomHorizontalFlip(0.6), pixels[..., :2, :2]),
        "RandomResizedCrop": (T.RandomResizedCrop(2, (0.2, 0.5), masks="m"), pixels),
        "RandomVerticalFlip": (T.RandomVerticalFlip(0.6), pixels[..., :2, :2]),
        "Resize": (T.Resize((3, 2)), pixels),
    }


def others():
    """What the package raises and returns, beside batches."""
    loader = load(Squares(ROWS))
    list(loader)
    return {
        "DataError": DataError("wrong"),
        "LoaderWarning": LoaderWarning("slow"),
        "stats": loader.stats(),
        "comparison": compare(loader, loader, seconds=0.01),
        "own sampler": loader.sampler,
        "batch sampler": loader.batch_sampler,
    }


def plain(value):
    """A batch as JSON data."""
    if isinstance(value, torch.Tensor):
        values = " ".join(map(repr, value.flatten().tolist()))
        return f"{value.dtype} {list(value.shape)}: {values}"
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return repr(value)


def first_batches(loader, count=2):
    return plain(list(itertools.islice(loader, count)))


def rest(loader):
    """The next two batches, the epoch's last and their count, and the next epoch's first."""
    batches = list(loader)
    return [plain(batches[:2] + batches[-1:]), len(batches), first_batches(loader, 1)]


def of_source(source, steps):
    segments = [[one.start, one.stop] for one in getattr(source, "segments", ())]
    loader = load(source, transform=steps)
    return [segments, loader.state_dict(), first_batches(loader)]


def of_transform(step, batch):
    torch.manual_seed(0)
    return [repr(step), None if batch is None else plain(step(batch))]


def of_loader(loader):
    return [loader.state_dict(), getattr(loader, "name", None), first_batches(loader)]


def of_other(value):
    if hasattr(value, "__len__"):
        return [len(value), list(getattr(value, "sampler", value))]
    names = ("args", "rows", "stage_seconds", "advice", "speedup", "round_speedups")
    return [type(value).__name__, *(repr(getattr(value, name, None)) for name in names)]
