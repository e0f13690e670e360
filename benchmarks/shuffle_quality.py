"""What a block shuffle costs, on data sorted into 20 classes: batch entropy and accuracy."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np
import torch

from dali_adapt import DaliLoader, HDF5Source, LoaderWarning

CLASSES, ROWS, WIDTH, CHUNK_ROWS, BATCH_SIZE, SEEDS = 20, 80_000, 256, 16, 64, 8


def draw(centres: np.ndarray, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    labels = np.arange(rows) * CLASSES // rows
    noise = np.random.default_rng(seed).standard_normal((rows, WIDTH), np.float32)
    return centres[labels] + noise, labels


def one_epoch(loader: DaliLoader, test: list[torch.Tensor]) -> tuple[float, float]:
    """The mean entropy of a batch's labels in bits, and a model's accuracy afterwards."""
    # Batch normalization is what suffers first from batches of few classes.
    hidden = [torch.nn.Linear(WIDTH, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU()]
    model = torch.nn.Sequential(*hidden, torch.nn.Linear(64, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    entropies = []
    for x, y in loader:
        shares = y.unique(return_counts=True)[1] / len(y)
        entropies.append(-float(shares @ shares.log2()))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    model.eval()
    return float(np.mean(entropies)), float((model(test[0]).argmax(1) == test[1]).float().mean())


def main() -> None:
    warnings.simplefilter("ignore", LoaderWarning)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    centres = 0.15 * np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)
    test = list(map(torch.from_numpy, draw(centres, 20_000, 2)))
    print("| Blocks in a window | Batch entropy, bits | Of a full shuffle's | Accuracy, % |")
    print("|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(Path(folder, "sorted.h5"), "w") as file:
            x, file["y"] = draw(centres, ROWS, 1)
            file.create_dataset("x", data=x, chunks=(CHUNK_ROWS, WIDTH), compression="lzf")
        source = HDF5Source(Path(folder, "sorted.h5"), ["x", "y"])
        full = 0.0
        for blocks in (None, 1024, 256, 64, 8):
            # A window takes 45% of the limit at most, and 8 bytes a row beside the values.
            limit = int((blocks or ROWS) * CHUNK_ROWS * (4 * WIDTH + 8) / 0.45) + 1
            loaders = (
                DaliLoader(source, BATCH_SIZE, True, seed=seed, memory_limit=limit, device="cpu")
                for seed in range(SEEDS)
            )
            entropy, accuracy = np.array([one_epoch(loader, test) for loader in loaders]).T
            full = full or entropy.mean()
            print(
                f"| {blocks or 'all'} | {entropy.mean():.3f} | {entropy.mean() / full:.1%} "
                f"| {100 * accuracy.mean():.2f} ± {100 * accuracy.std(ddof=1):.2f} |"
            )


if __name__ == "__main__":
    main()
