"""What the examples share: a scratch folder, a training loop and a stopwatch."""

from __future__ import annotations

import argparse
import gc
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch


def run(main: Callable[[Path, argparse.Namespace], None], rows: int, **more: str) -> None:
    """Call ``main`` with a folder that is removed afterwards. ``more`` are further options."""
    parser = argparse.ArgumentParser(description=main.__globals__["__doc__"])
    parser.add_argument("--rows", type=int, default=rows, help="how much data to make")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each loader")
    for name, meaning in more.items():
        parser.add_argument(f"--{name}", help=meaning)
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), options)


def train(
    model: torch.nn.Module,
    loader: Any,
    loss_of: Callable[[Any], torch.Tensor],
    *,
    epochs: int = 5,
    learning_rate: float = 3e-3,
) -> None:
    print(f"Training on {loader.device} through the {loader.backend} backend")
    optimizer = torch.optim.Adam(model.to(loader.device).parameters(), learning_rate)
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"  epoch {epoch}: loss {torch.stack(losses).mean():.4f}")


def race(loader: Any, others: Mapping[str, Iterable[Any]], seconds: float) -> None:
    """Print how fast each delivers batches to the device, with no model in the way."""
    print("Loading alone")
    rates = {
        name: _rows_per_second(other, loader.device, seconds) for name, other in others.items()
    }
    for name, rate in rates.items():
        print(f"  {name:<34}{rate:>12,.0f} rows/s")
    ours = _rows_per_second(loader, loader.device, seconds)
    print(f"  {'DaliLoader':<34}{ours:>12,.0f} rows/s, {ours / max(rates.values()):.1f}x the best")


def _rows_per_second(loader: Iterable[Any], device: torch.device, seconds: float) -> float:
    for _ in loader:  # one epoch to start workers and warm caches
        pass
    rows, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        for batch in loader:
            moved = [field.to(device) for field in batch if isinstance(field, torch.Tensor)]
            rows += len(moved[0])
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return rows / (time.perf_counter() - started)


def worker_choices(dataset: Any, **options: Any) -> dict[str, Any]:
    """The DataLoaders to beat: with no workers, and with two that persist."""
    return {
        f"DataLoader, {workers} workers": torch.utils.data.DataLoader(
            dataset,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=torch.cuda.is_available(),
            **options,
        )
        for workers in (0, 2)
    }


def leave_the_group() -> None:
    """Call it once the model is out of scope. A DDP model that outlives its gloo group can
    deadlock in torch when it is freed."""
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
