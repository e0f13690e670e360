"""Loaders of every kind, made, used and dropped for a long time. Every row is checked, and memory,
threads, descriptors and connections have to level off."""

import argparse
import ctypes
import gc
import inspect
import itertools
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import psycopg
import pyarrow as pa
from torch.utils.data import StackDataset

from benchmarks.cluster import throwaway_cluster
from benchmarks.range_server import served_apart
from dali_adapt import ArraySource, LoaderWarning, Segments, TableSource, VideoSource
from dali_adapt import transforms as T

from ..contract.cases import ROWS, SOURCES, X
from ..helpers import epoch, load
from ..sources.video.films import decoded, film, pictures
from ..transforms.images.pictures import Listed, encoded, noise

IMAGES = np.stack([noise(3, 80, 80, seed=row) for row in range(ROWS)])
MOST_GROWTH = {"MB": 30, "threads": 0, "descriptors": 0, "connections": 0}


def every_dataset(folder, cluster, server):
    for number, (name, make) in enumerate(SOURCES.items()):
        (own := folder / str(number)).mkdir()
        servers = {"cluster": cluster, "http": SimpleNamespace(url=f"{server}/{number}")}
        yield name, make(own, *map(servers.get, list(inspect.signature(make).parameters)[1:]))
    yield "ordinary", list(zip(X, range(ROWS), strict=True))
    yield "video", VideoSource(film(folder / "a.mp4", pictures(ROWS, 32, 16)), ["frames", "#row"])
    table = {"x": X.ravel(), "y": np.arange(ROWS).repeat(X[0].size)}
    rows = Segments(TableSource(pa.table(table), "x", segment_by="y"))
    yield "segments", StackDataset(rows, ArraySource(np.arange(ROWS)))
    yield "images", Listed(x=list(map(encoded, IMAGES)), y=list(range(ROWS)))


class Subject:
    """A loader with random arguments, and what it has to deliver."""

    def __init__(self, name, dataset, chance):
        steps, stored = [T.Normalize(1, 2)], X
        if name == "images":
            steps, stored = [T.DecodeImage(), T.RandomVerticalFlip(1), *steps], IMAGES[:, :, ::-1]
        elif name == "video":
            stored = decoded(*dataset.segment_names)[0]
        elif name == "segments":
            steps = [T.Pad(), *steps]
        if chance.random() < 0.1 and name != "ordinary":
            steps.insert(name == "images", T.PerSample(np.copy, processes=chance.choice([0, 0, 1])))
        self.expected = (stored.astype("f4") - 1) / 2
        self.options = {
            "batch_size": chance.choice([1, 4, 16, 64]),
            "backend": chance.choice(["dali", "torch"]),
            "cache": chance.choice([None, None, None, "host", "disk"]),
            "memory_limit": chance.choice([40_000, "2GiB"]),
            "num_workers": chance.choice([0, 1, 3])
            if name != "ordinary"
            else chance.choice([0, 1]),
        }
        self.name, self.loader = name, load(dataset, shuffle=True, transform=steps, **self.options)

    def exercise(self, chance):
        batches = iter(self.loader)
        first = list(itertools.islice(batches, chance.randrange(3)))
        if first and chance.random() < 0.3:  # before a step, a state is an earlier iterator's
            self.loader.load_state_dict(self.loader.state_dict())
            batches = self.loader if len(first) < len(self.loader) else ()
        x, y = epoch([*first, *batches])
        assert sorted(y.tolist()) == list(range(ROWS)), (self.name, self.options)
        assert np.allclose(x, self.expected[y], rtol=1e-5, atol=1e-5), (self.name, self.options)
        if chance.random() < 0.2:
            next(iter(self.loader))
        return ROWS


def usage(cluster):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    time.sleep(0.3)  # for threads and sessions that are on their way out
    with psycopg.connect(cluster.url) as connection:
        sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'dali_adapt'"
        (connections,) = connection.execute(sql).fetchone()
    process = psutil.Process()
    memory = process.memory_info()
    return {
        "MB": (memory.rss - memory.shared) // 10**6,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "connections": connections,
    }


def soak(seconds, seed, periods=12):
    chance, samples, rows = random.Random(seed), [], 0
    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_cluster() as cluster,
        served_apart(Path(folder), 0) as server,
    ):
        datasets = dict(every_dataset(Path(folder), cluster, server))
        lasting = [Subject(name, dataset, chance) for name, dataset in datasets.items()]
        for _ in range(periods):
            deadline = time.monotonic() + seconds / periods
            while time.monotonic() < deadline:
                rows += chance.choice(lasting).exercise(chance)
                passing = Subject(*chance.choice(list(datasets.items())), chance)
                rows += passing.exercise(chance)
                if chance.random() < 0.5:
                    passing.loader.close()
                del passing
            rows += sum(subject.exercise(chance) for subject in lasting)
            samples.append(usage(cluster))
            print(f"{rows:,} rows checked; {samples[-1]}", flush=True)
        for subject in lasting:
            subject.loader.close()
        closed = usage(cluster)
    print(f"after closing: {closed}")
    assert closed["connections"] == 0
    return samples


def grown(samples):
    """What is higher in the last third than it ever was in the middle one."""
    third = len(samples) // 3
    middle, last = samples[third : 2 * third], samples[2 * third :]
    return [
        name
        for name, allowed in MOST_GROWTH.items()
        if statistics.median(one[name] for one in last) > max(one[name] for one in middle) + allowed
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", LoaderWarning)  # tiny memory limits mix few blocks
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if names := grown(soak(60 * options.minutes, options.seed)):
        raise SystemExit(f"Still growing: {', '.join(names)}")
    print("Every row was right, and everything has levelled off.")
