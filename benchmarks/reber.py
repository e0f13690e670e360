"""25,000 short strings and a boolean from a CSV file, as padded character codes."""

from __future__ import annotations

import csv
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from dali_adapt import DaliLoader, TableSource
from dali_adapt import transforms as T

from .baselines import OnDevice
from .workload import BACKENDS, WORKER_COUNTS, Contender, Workload, worker_options, written_whole

ROWS, BATCH_SIZE = 25_000, 64


class Reber(Workload):
    name = "reber"

    def make(self, folder: Path) -> None:
        self.path = folder / "reber.csv"
        random = np.random.default_rng(0)
        lengths = 14 + random.geometric(1 / 8, ROWS)  # about 700 kB
        strings = ["".join(random.choice(list("BTSXPVE"), length)) for length in lengths]
        with written_whole(self.path) as partial:
            partial.write_text("string,valid\n" + "".join(f"{s},{s[0] < 'S'}\n" for s in strings))

    def contenders(self) -> list[Contender]:
        base = "Padded beforehand"
        return [
            *(Contender(base, f"{n} workers", partial(self._base, n), base) for n in WORKER_COUNTS),
            *(
                Contender(f"DaliLoader, {b}", "", partial(self._ours, b), base, 15)
                for b in BACKENDS
            ),
        ]

    def check(self, contender: Contender, batch: Any) -> None:
        strings = ["".join(map(chr, filter(None, codes))) for codes in batch[0].tolist()]
        got = zip(strings, map(str, batch[1].tolist()), strict=True)
        assert len(strings) == BATCH_SIZE and set(got) <= set(self._rows())

    def _rows(self) -> list[tuple[str, ...]]:
        with open(self.path) as file:
            return list(map(tuple, csv.reader(file)))[1:]

    def _base(self, workers: int, device: str) -> OnDevice:
        strings, valid = zip(*self._rows(), strict=True)
        codes = pad_sequence([torch.tensor(list(map(ord, text))) for text in strings], True)
        rows = TensorDataset(codes, torch.tensor([word == "True" for word in valid]))
        options = {"pin_memory": device != "cpu", **worker_options(workers)}
        return OnDevice(DataLoader(rows, BATCH_SIZE, True, **options), device)

    def _ours(self, backend: Any, device: str) -> DaliLoader:
        source, steps = TableSource(self.path, ["string", "valid"]), [T.CodePoints(), T.Pad()]
        options = {"cache": "device", "backend": backend, "device": device}
        return DaliLoader(source, BATCH_SIZE, True, transform=steps, **options)
