"""What the examples share: a scratch folder, a training loop and a stopwatch."""

from __future__ import annotations

import argparse
import gc
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

Step = Callable[[Any], torch.Tensor]

_ROUNDS, _BATCHES_KEPT = 3, 8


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
) -> Step:
    """Returns the training step."""
    print(f"Training on {loader.device} through the {loader.backend} backend")
    print_who_transforms(loader)
    optimizer = torch.optim.Adam(model.to(loader.device).parameters(), learning_rate)

    def step(batch: Any) -> torch.Tensor:
        loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for epoch in range(epochs):
        print(f"  epoch {epoch}: loss {torch.stack(list(map(step, loader))).mean():.4f}")
    return step


def print_who_transforms(loader: Any) -> None:
    for line in re.findall(r"^  [A-Z]\w+\(.*", loader.explain(), re.M):
        print(line)


def race(loader: Any, others: Mapping[str, Iterable[Any]], step: Step, seconds: float) -> None:
    """Print how fast each delivers batches to the device, and how fast the model then trains."""
    contenders = {**others, "DaliLoader": loader}
    for one in contenders.values():  # an epoch to start workers and warm caches
        for _ in one:
            pass
    print("Loading alone")
    _print_rates(contenders, len(others), loader.device, lambda _: None, seconds)
    print("With the model")
    contenders["batches already in memory"] = list(itertools.islice(loader, _BATCHES_KEPT))
    _print_rates(contenders, len(others), loader.device, step, seconds)


def _print_rates(
    contenders: Mapping[str, Iterable[Any]], theirs: int, device: Any, step: Any, seconds: float
) -> None:
    """The first so many are ``theirs``. A rate is the median of interleaved runs."""
    runs = [
        [_rows_per_second(one, device, step, seconds / _ROUNDS) for one in contenders.values()]
        for _ in range(_ROUNDS)
    ]
    rates = list(map(statistics.median, zip(*runs, strict=True)))
    for place, (name, rate) in enumerate(zip(contenders, rates, strict=True)):
        gain = f", {rate / max(rates[:theirs]):.1f}x the best DataLoader" * (place >= theirs)
        print(f"  {name:<34}{rate:>12,.0f} rows/s{gain}")


def _rows_per_second(loader: Iterable[Any], device: Any, step: Any, seconds: float) -> float:
    rows, started = 0, time.perf_counter()
    while not rows or time.perf_counter() - started < seconds:
        for batch in loader:
            moved = [_moved(field, device) for field in batch]
            rows += len(moved[-1])
            step(moved)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return rows / (time.perf_counter() - started)


def _moved(field: Any, device: Any) -> Any:
    if isinstance(field, torch.Tensor):
        return field.to(device, non_blocking=True)  # or pinning would gain the DataLoader little
    if isinstance(field[0], str):
        return field
    padded, lengths = field
    return _moved(padded, device), lengths


def worker_choices(dataset: Any, **options: Any) -> dict[str, Any]:
    """The DataLoaders to beat: with no workers, and with 2 to 8 that persist, as cores allow."""
    return {
        f"DataLoader, {workers} workers": torch.utils.data.DataLoader(
            dataset,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=torch.cuda.is_available(),
            **options,
        )
        for workers in (0, max(2, min(8, torch.get_num_threads())))
    }


def leave_the_group() -> None:
    """Call it once the model is out of scope. A DDP model that outlives its gloo group can
    deadlock in torch when it is freed."""
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
