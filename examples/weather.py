"""Forecast the temperature over a region, from monthly netCDF files that are packed as int16."""

from __future__ import annotations

import argparse
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import mse_loss

from dali_adapt import Clips, DaliLoader, HDF5Source
from dali_adapt import transforms as T

MONTHS, HELD_OUT, LATITUDES, LONGITUDES, SEEN = 12, 2, 91, 180, 3
REGION = np.s_[10:74, 100:164]


def make_data(paths: list[Path], steps: int) -> None:
    """Waves that drift east. As in a download of ERA5, each file is packed for its own range."""
    north, east = np.ogrid[:LATITUDES, :LONGITUDES]
    for month, path in enumerate(paths):
        time = np.arange(month * steps, (month + 1) * steps)[:, None, None]
        waves = np.sin((east - time) / 4) * np.cos(north / 7 + time / 30)
        kelvin = 285 + 10 * np.sin(time / steps / 2) + 8 * waves
        offset, scale = (kelvin.max() + kelvin.min()) / 2, np.ptp(kelvin) / 65_000
        with h5py.File(path, "w") as file:
            file["t2m"] = np.round((kelvin - offset) / scale).astype("i2")
            file["t2m"].attrs.update(
                scale_factor=scale, add_offset=offset, _FillValue=np.int16(-32767)
            )


class ForecastDataset(torch.utils.data.Dataset[Any]):
    """The code that DaliLoader replaces."""

    def __init__(self, paths: list[Path], steps: int, normalize: T.Normalize) -> None:
        self.paths, self.steps = paths, steps
        self.mean, self.std = float(normalize.mean), float(normalize.std)

    @cached_property
    def months(self) -> list[tuple[h5py.Dataset, dict[str, Any]]]:
        datasets = (h5py.File(path)["t2m"] for path in self.paths)
        return [(dataset, dict(dataset.attrs)) for dataset in datasets]

    def __len__(self) -> int:
        return len(self.paths) * self.steps - SEEN

    def __getitem__(self, first: int) -> list[np.ndarray]:
        clip = self.read(first, SEEN + 1)
        if len(clip) <= SEEN:  # it runs on into the next file
            clip = np.concatenate([clip, self.read(first + len(clip), SEEN + 1 - len(clip))])
        return [clip]

    def read(self, first: int, count: int) -> np.ndarray:
        month, step = divmod(first, self.steps)
        dataset, packing = self.months[month]
        stored = dataset[(slice(step, step + count), *REGION)]
        values = stored * np.float32(packing["scale_factor"] / self.std)
        values += np.float32((packing["add_offset"] - self.mean) / self.std)
        values[stored == packing["_FillValue"]] = np.nan
        return values


def main(folder: Path, options: argparse.Namespace) -> None:
    paths = [folder / f"2024-{month + 1:02}.nc" for month in range(MONTHS)]
    make_data(paths, steps := max(SEEN + 1, options.rows // MONTHS))
    # Split by time: neighbouring steps are alike, so a random split would leak.
    training, held_out = (
        HDF5Source(months, ["t2m"], decode=True, region={"t2m": REGION})
        for months in (paths[:-HELD_OUT], paths[-HELD_OUT:])
    )
    normalize = T.Normalize.fit(training, "t2m", axis=None)

    def forecasts(source: HDF5Source, shuffle: bool) -> DaliLoader:
        clips = Clips(source, SEEN + 1, across_segments=True)
        return DaliLoader(clips, 32, shuffle, transform=normalize)

    model = nn.Conv2d(SEEN, 1, 3, padding=1)

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        (clips,) = batch
        return mse_loss(model(clips[:, :SEEN]), clips[:, SEEN:])

    with forecasts(training, shuffle=True) as loader:
        step = train(model, loader, loss_of, learning_rate=1e-2)
        with forecasts(held_out, shuffle=False) as unseen, torch.no_grad():
            print(f"  on the last months: {sum(map(loss_of, unseen)) / len(unseen):.4f}")
        before = ForecastDataset(paths[:-HELD_OUT], steps, normalize)
        race(loader, worker_choices(before, batch_size=32, shuffle=True), step, options.seconds)


if __name__ == "__main__":
    run(main, rows=1460)
