"""Putting together what produces a loader's batches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from ..backends.base import Backend
from ..backends.choice import BackendChoice, make_backend
from ..cache.filling import known_bytes, place_for
from ..cache.reader import Cache, Pieces, stored_part
from ..cache.serving import CacheAssembler
from ..engines.assemble import Assembler
from ..engines.base import Engine
from ..engines.budget import Budget, all_for_slabs
from ..engines.collated import Delivery
from ..engines.dataset.caching import CollatedReader, KeptSamples
from ..engines.dataset.collate import SampleAssembler, choose_collate
from ..engines.dataset.workers import DatasetEngine
from ..engines.prefetch import Prefetcher
from ..engines.settings import Settings
from ..errors import describe_bytes
from ..order.sharding import current_share, ranks_on_this_machine
from ..rows.fields import Fields
from ..runtime.machine import usable_cores
from ..sources.readers.base import Reader
from ..sources.scan import sweep
from ..transforms.binding import programs_for
from ..transforms.chain import Program

_MOST_CHOSEN_THREADS = 8  # beyond this they mostly wait for the GIL
_BATCH_BYTES_WORTH_THREADS = 32 << 10  # making smaller ones from memory is all Python
_NO_WORKERS: dict[str, Any] = {
    "num_workers": 0,
    "timeout": 0,
    "persistent_workers": False,
}
_CPU = torch.device("cpu")


def checked_programs(reader: Reader, settings: Settings) -> list[Program]:
    steps = {} if settings.collate_fn else settings.transform  # those wait for the collated batch
    programs = programs_for(steps, reader.fields, reader.label)
    for program, kind in zip(programs, reader.types, strict=True):
        if kind is not None:
            program.check(kind)
    return programs


def check_batch_fits(reader: Reader, settings: Settings) -> None:
    sampler = settings.sampler
    listed = (
        len(sampler) if isinstance(sampler, (list, tuple, range, np.ndarray)) else reader.length
    )
    rows = min(settings.step_size, listed)
    size = known_bytes(reader) // max(1, reader.length) * rows
    if size > psutil.virtual_memory().total:
        raise ValueError(
            f"A batch of {rows:,} rows takes {describe_bytes(size)}, which is more than all of "
            "this machine's memory. Lower batch_size, or read fewer fields."
        )


def source_engine(
    reader: Reader, budget: Budget, settings: Settings, choice: BackendChoice
) -> Engine:
    threads = settings.num_workers or chosen_threads(reader, settings)
    programs = checked_programs(reader, settings)
    if settings.collate_fn:
        backend = make_backend("torch", _CPU, settings.memory_limit, pin=False)
    else:
        backend = _backend(settings, choice)
    assembler = Assembler(reader, programs, backend)
    if settings.cache:
        stored = stored_part(reader)
        pieces = sweep(stored, stored.slots, threads)
        assembler, threads = _cached(assembler, pieces, settings, threads)
    if not settings.collate_fn:
        return Prefetcher(assembler, budget, settings, threads)
    samples = SampleAssembler(assembler, settings.collate_fn)
    return _delivered(
        Prefetcher(samples, budget, settings, threads), settings, choice, reader.fields
    )


def dataset_engine(dataset: Any, settings: Settings, choice: BackendChoice) -> Engine:
    collate = choose_collate(settings.collate_fn, settings.transform if settings.collates else {})
    if settings.cache and len(dataset):
        stacks = settings.collate_fn is None and settings.step_size > 1
        if stacks or settings.cache == "device":
            reader = CollatedReader(dataset, settings, collate)
            plain = Assembler(
                reader, checked_programs(reader, settings), _backend(settings, choice)
            )
            threads = chosen_threads(reader, settings)
            assembler, threads = _cached(plain, reader.pieces(), settings, threads)
            budget = all_for_slabs(reader, settings.memory_limit, settings.shuffle)
            return Prefetcher(assembler, budget, settings, threads)
        dataset = KeptSamples(dataset, settings, place_for(settings, _CPU))
        settings = replace(settings, **_NO_WORKERS)
    pin = settings.pin_memory and choice.device == _CPU
    return _delivered(DatasetEngine(dataset, settings, collate, pin), settings, choice, None)


def _cached(
    plain: Assembler, pieces: Pieces, settings: Settings, threads: int
) -> tuple[Assembler, int]:
    """Fills the cache. Returns its assembler, and how many threads are worth running it."""
    reader, programs, backend = plain.reader, plain.programs, plain.backend
    try:
        cache = Cache(reader, pieces, programs, place_for(settings, backend.device))
    finally:
        getattr(pieces, "close", lambda: None)()  # stops its threads, whoever holds the traceback
        reader.release()
    small = cache.row_bytes * settings.step_size < _BATCH_BYTES_WORTH_THREADS
    heavy = cache.has_clips or any(program.by_sample for program in programs)
    if small and not heavy and settings.cache != "disk":
        # Freeing a tensor gives up the GIL, and passing that to a thread costs more than the batch.
        threads = 0 if backend.device == _CPU else 1
    return CacheAssembler(reader, programs, backend, cache) if cache.shelves else plain, threads


def _delivered(
    engine: Engine, settings: Settings, choice: BackendChoice, named: Fields | None
) -> Engine:
    if choice.device == _CPU and not settings.transform:
        return engine
    ahead = isinstance(engine, DatasetEngine) and settings.num_workers > 0
    return Delivery(engine, _backend(settings, choice), settings, named, ahead)


def _backend(settings: Settings, choice: BackendChoice) -> Backend:
    return make_backend(choice.name, choice.device, settings.memory_limit, settings.pin_memory)


def chosen_threads(reader: Reader, settings: Settings) -> int:
    ranks = ranks_on_this_machine(current_share(settings.shard, settings.remainder))
    cores = max(2, usable_cores()) // ranks
    scratch = max([1, *(column.scratch_bytes for column in reader.columns())])
    return max(1, min(cores, _MOST_CHOSEN_THREADS, settings.memory_limit // 4 // scratch))
