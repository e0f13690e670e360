"""Ordinary Datasets. They are in a module of their own so that spawned workers can import them."""

import collections
import dataclasses
import os
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", "x y")

SHAPES = {
    "number": lambda n: n,
    "tensor": lambda n: torch.full((2, 3), float(n)),
    "tuple": lambda n: (np.full(3, n, np.float32), n, f"row {n}"),
    "dict": lambda n: {"x": torch.full((3,), n), "about": {"name": str(n), "half": n / 2}},
    "named": lambda n: Pair(torch.tensor([n, -n]), n % 2 == 0),
    "nested": lambda n: [torch.tensor([n]), [n, (n, str(n))]],
}


class Made(Dataset):
    def __init__(self, length, make="number"):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return SHAPES.get(self.make, self.make)(index)


class ByBatch(Made):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ is there to be used")

    def __getitems__(self, indices):
        return [Made.__getitem__(self, index) for index in indices]


class Stream(IterableDataset):
    def __init__(self, length, make="number"):
        self.rows = Made(length, make)

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.rows.__getitem__, range(first, len(self.rows), step))


@dataclasses.dataclass(frozen=True)
class Custom:
    x: torch.Tensor
    more: list
    note: str = "kept"


class Fussy(Exception):
    def __init__(self, row, reason):
        super().__init__(f"row {row} is {reason}")


def fussy(row):
    if row == 2:
        raise Fussy(row, "bad")
    return row


def dies(row):
    if row == 4:
        time.sleep(1)  # torch raises from a signal handler, wherever the loop has got to by then
        os._exit(1)
    return row


def noisy(row):
    worker = get_worker_info()
    return row, torch.rand(()), -1 if worker is None else worker.id


class Logged(Made):
    """Notes each row in a file, which workers share."""

    def __init__(self, length, path, make="number"):
        super().__init__(length, make)
        self.path = path
        path.touch()

    def __getitem__(self, index):
        with open(self.path, "a") as log:
            log.write(f"{index}\n")
        return super().__getitem__(index)

    @property
    def rows_read(self):
        return list(map(int, self.path.read_text().split()))


def waiting_for(path, row, index):
    while index == row and not path.exists():
        time.sleep(0.01)
    return index
