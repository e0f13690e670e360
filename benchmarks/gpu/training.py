"""A model trained from a tuned DataLoader, from DaliLoader, and on a batch that is there."""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from dali_adapt import DaliLoader, LoaderWarning
from dali_adapt.cli.doctor_gpu import bytes_outside_torch
from dali_adapt.runtime.torch_private import shut_down_workers, take_persistent_iterator

from .. import datasets, images
from ..baselines import BatchDataset, OnDevice, RawRowDataset
from ..hdf5 import HDF5Workload
from ..measure import compile_kernels, endless
from ..workload import WORKER_COUNTS, Contender, is_installed, worker_options
from .model import Training
from .parts import Records
from .summary import BASELINE, MODEL_ALONE

_ROUNDS = 2
_PASSES = 10_000  # in the DataLoader's one epoch, so that its workers never start anew
# The side of an image, the batch size and the batches in a file. The CPU only tries the code.
_SIZES = {"pixels": (224, 128, 12), "augment": (32, 1024, 32), "jpeg": (224, 128, 4)}
_WIDTH, _CPU_WIDTH, _CPU_BATCH_SIZE = 64, 4, 4


def _workload(name: str, side: int, batch_size: int, rows: int) -> Any:
    if name == "pixels":
        return HDF5Workload(
            name, datasets.Data(name, rows, (3, side, side), "uint8"), batch_size, 1
        )
    workload = images.Photos() if name == "jpeg" else images.AugmentedThumbnails()
    workload.rows, workload.batch_size = rows, batch_size
    return workload


def _data_loader(dataset: Any, batch_size: int, workers: int, device: str) -> OnDevice:
    """Bytes cross the bus, pinned and without blocking, and are normalized on the device."""
    rows = RandomSampler(dataset, num_samples=_PASSES * len(dataset))
    options = {"pin_memory": device != "cpu", **worker_options(workers)}
    if isinstance(dataset, BatchDataset):
        loader = DataLoader(dataset, None, sampler=BatchSampler(rows, batch_size, True), **options)
    else:
        loader = DataLoader(dataset, batch_size, sampler=rows, **options)
    return OnDevice(loader, device, dataset.data)


def _data_loaders(workload: Any) -> Iterator[Contender]:
    """Each way of reading with the most workers, and then with fewer."""
    for workers in reversed(WORKER_COUNTS[1:]):
        if isinstance(workload, HDF5Workload):
            given = workload.path, workload.data
            ways = {"by row": RawRowDataset(*given), "by batch": BatchDataset(*given)}
        else:
            ways = {"by row": images.Augmenting(workload.path, workload, normalize=False)}
        for way, dataset in ways.items():
            build = partial(_data_loader, dataset, workload.batch_size, workers)
            yield Contender(BASELINE, f"{way}, {workers} workers", build)


def _one_batch(workload: Any, device: str) -> Iterator[Any]:
    with workload.ours("torch", "cpu") as loader:
        return itertools.repeat([field.to(device) for field in next(iter(loader))])


def _memory_meter(device: str) -> Callable[[], dict[str, int | None]]:
    if device == "cpu":
        return lambda: {"peak_bytes": None, "bytes_outside_torch": None}
    torch.cuda.reset_peak_memory_stats()
    outside = bytes_outside_torch(device)
    return lambda: {
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "bytes_outside_torch": max(0, bytes_outside_torch(device) - outside),
    }


def _run(
    workload: Any, contender: Contender, training: Training, device: str, seconds: float
) -> dict[str, Any]:
    """Only one loader is open at a time, so none takes another's cores or memory."""
    gc.collect()
    memory, burst = _memory_meter(device), 1
    with contextlib.ExitStack() as stack:
        loader = contender.build(device)
        if isinstance(loader, DaliLoader):
            stack.enter_context(loader)
        elif isinstance(loader, OnDevice):
            stack.callback(lambda: shut_down_workers(take_persistent_iterator(loader.loader)))
            burst = loader.loader.num_workers
        batches = (batch for batch, _ in endless(loader))
        first = [field.cpu() for field in next(batches)]
        training.timed(batches, seconds / 3, 2 * burst)  # at least what workers have queued
        rate, idle = training.timed(batches, seconds, burst)
        figures = {"rows_per_second": rate, "idle_share": idle, **memory()}
    workload.check(contender, first)  # last, or the loader would work ahead in the meantime
    return {"contender": contender.name, "variant": contender.variant, **figures}


def race(name: str, device: str, seconds: float, folder: Path, records: Records) -> None:
    if name == "jpeg" and not is_installed("PIL"):
        records.check(name, "skipped", "Pillow is not installed")
        return
    warnings.simplefilter("error", LoaderWarning)  # a fallback must not be timed under DALI's name
    compile_kernels()
    side, batch_size, batches = _SIZES[name]
    batch_size, width = (_CPU_BATCH_SIZE, _CPU_WIDTH) if device == "cpu" else (batch_size, _WIDTH)
    workload = _workload(name, side, batch_size, batches * batch_size)
    workload.make(folder)
    training = Training(side, width, device)
    run = partial(_run, workload, training=training, device=device)

    alone = Contender(MODEL_ALONE, "", partial(_one_batch, workload))
    run(alone, seconds=seconds / 3)  # the model's first steps load and choose kernels
    rates = {}
    for contender in _data_loaders(workload):
        records.add(kind="trial", **(trial := run(contender, seconds=seconds / 2)))
        rates[contender] = trial["rows_per_second"]
    contenders = [max(rates, key=rates.__getitem__), alone]
    for backend in ("torch", "dali"):
        ours = Contender(f"DaliLoader, {backend}", "", partial(workload.ours, backend))
        if backend == "dali" and not is_installed("nvidia.dali"):
            records.check(ours.name, "skipped", "DALI is not installed")
        else:
            contenders.insert(-1, ours)
    for _ in range(_ROUNDS):
        for contender in list(contenders):
            try:
                records.add(kind="run", batch_size=batch_size, **run(contender, seconds=seconds))
            except Exception as error:
                records.failure(contender.name, error)
                contenders.remove(contender)
        contenders.reverse()
    for contender in contenders:
        records.check(f"{contender.name} trains on the right rows", "passed")
