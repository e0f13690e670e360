"""Loaders over a StackDataset, which ``ceceec7`` read sample by sample, in a uniform shuffle.

``python -m tests.released.stacks NAME`` pins them, with that release's package installed.
"""

import json
import pickle
import platform
import sys
import zipfile
from pathlib import Path

import torch
from torch.utils.data import ConcatDataset, DistributedSampler, StackDataset, Subset

from dali_adapt import ArraySource, Clips, HDF5Source, TableSource
from dali_adapt import transforms as T

from . import cases
from .cases import PIXELS, load
from .record import DATA, HERE, STORED_DATA, STORED_FOLDER, with_texts_replaced


def first_of(part):
    return part[0]


def loaders():
    def x(fields="x"):
        return HDF5Source(DATA / "part0.h5", fields)

    def ids():
        return TableSource(DATA / "data.csv", "id")

    def drawn():
        return StackDataset(*(Clips(part, 3, per_segment=20) for part in (x(), ids())))

    def nested():
        inner = StackDataset(Subset(x(["x", "y"]), range(59, 9, -1)), Subset(ids(), range(50)))
        return Subset(ConcatDataset([inner, inner]), range(3, 90, 2))

    return {
        "in memory": lambda: load(StackDataset(x(), ids())),
        "in windows": lambda: load(StackDataset(x=x(), y=ids()), memory_limit=400),
        "in order": lambda: load(StackDataset(x(), ids()), shuffle=False, memory_limit=400),
        "ranks": lambda: load(StackDataset(x(), ids()), shard=(1, 3), memory_limit=400),
        "nested": lambda: load(nested(), memory_limit=400),
        "cached": lambda: load(StackDataset(x(), torch.arange(60)), cache="host"),
        "sampler": lambda: load(
            StackDataset(x(), ids()), sampler=DistributedSampler(range(60), 2, 1)
        ),
        "augmented": lambda: load(
            StackDataset(ArraySource(PIXELS), ids()), 2, transform=T.RandomCrop(3)
        ),
        "drawn clips": lambda: load(drawn()),
        "a callable on a part": lambda: load(
            StackDataset(x(["y", "x"]), ids()), transform={0: first_of}
        ),
    }


def record(folder):
    expected, places = {}, {DATA: STORED_DATA, Path.cwd(): STORED_FOLDER}
    with zipfile.ZipFile(folder / "stacks.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, make in loaders().items():
            loader, resumed = make(), make()
            loader.set_epoch(3)
            next(batches := iter(loader)), next(batches)
            resumed.load_state_dict(state := loader.state_dict())
            for when, one in (("within an epoch", loader), ("resumed", resumed)):
                pickled = with_texts_replaced(pickle.dumps(one, 2), places)
                archive.writestr(f"{name}, {when}.pickle", pickled)
            expected[name] = {"state": state, "rest": cases.rest(resumed)}
        archive.writestr("expected.json", json.dumps(expected))


if __name__ == "__main__":
    from . import stacks  # so that pickles name this module, and not __main__

    platform.node = lambda: "another machine"  # where files are known by their lengths
    stacks.record(HERE / sys.argv[1])
