"""Putting together what produces a loader's batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..backends.base import Backend
from ..backends.choice import BackendChoice
from ..cache.entry import Entry
from ..cache.media import Device, Disk, Host, Medium
from ..cache.reader import CachedReader, stored_part
from ..cache.stand_ins import RowNumbers
from ..engines.assemble import Assembler
from ..engines.base import Engine
from ..engines.budget import Budget, all_for_slabs
from ..engines.collated import CollatedBatchStage
from ..engines.dataset.caching import CollatedPieces, KeptSamples
from ..engines.dataset.collate import choose_collate
from ..engines.dataset.workers import DatasetEngine
from ..engines.per_sample.stage import FunctionStage
from ..engines.prefetch import Prefetcher
from ..engines.settings import Settings
from ..rows.fields import Fields
from ..runtime.machine import ranks_on_this_machine, usable_cores
from ..sources.readers.base import Reader
from ..sources.scan import scan_rows
from ..transforms.binding import chains_for, per_sample_steps
from ..transforms.chain import TransformChain

_MOST_CHOSEN_THREADS = 8  # beyond this they mostly wait for the GIL
_BATCH_BYTES_WORTH_THREADS = 32 << 10  # making smaller ones from memory is all Python
_CPU = torch.device("cpu")


def checked_chains(reader: Reader, settings: Settings) -> list[TransformChain]:
    steps = {} if settings.collate_fn else settings.transform  # those wait for the collated batch
    chains = chains_for(steps, reader.fields, reader.labels.__getitem__)
    for chain, kind in zip(chains, reader.types, strict=True):
        if kind is not None:
            chain.check(kind)
    return chains


def source_engine(
    reader: Reader, budget: Budget, settings: Settings, choice: BackendChoice
) -> Engine:
    threads = settings.num_workers or chosen_threads(reader, settings)
    chains, collate = checked_chains(reader, settings), settings.collate_fn
    if collate:
        backend = BackendChoice("torch", _CPU).make_backend(settings.memory_limit, pin=False)
    else:
        backend = choice.make_backend(settings.memory_limit, settings.pin_memory)
    if settings.cache and (stored := stored_part(reader)).length:
        pieces = scan_rows(stored, stored.all_fields, threads, settings.timeout, settings.step_size)
        cached, threads = _cached(reader, pieces, chains, settings, choice, threads)
        reader, chains = cached, cached.chains
    engine = _prefetcher(reader, chains, backend, budget, settings, threads, collate)
    return _with_stage(engine, settings, choice, reader.fields) if collate else engine


def dataset_engine(dataset: Any, settings: Settings, choice: BackendChoice) -> Engine:
    collate = choose_collate(settings.collate_fn, settings.transform if settings.collates else {})
    if settings.cache and len(dataset):
        stacks = settings.collate_fn is None and settings.step_size > 1
        if stacks or settings.cache == "device":
            collated = CollatedPieces(dataset, settings, collate)
            rows = RowNumbers(collated.fields, len(dataset), identify=collated.identify)
            chains, threads = checked_chains(rows, settings), chosen_threads(rows, settings)
            reader, threads = _cached(rows, collated.pieces(), chains, settings, choice, threads)
            backend = choice.make_backend(settings.memory_limit, settings.pin_memory)
            budget = all_for_slabs(reader, settings.memory_limit, settings.shuffle)
            return _prefetcher(reader, reader.chains, backend, budget, settings, threads)
        dataset = KeptSamples(dataset, settings, medium_for(settings, choice))
        settings = replace(settings, num_workers=0, timeout=0, persistent_workers=False)
    pin = settings.pin_memory and choice.device == _CPU
    return _with_stage(DatasetEngine(dataset, settings, collate, pin), settings, choice, None)


def caches_on_device(settings: Settings, choice: BackendChoice) -> bool:
    return settings.cache == "device" and choice.device != _CPU


def medium_for(settings: Settings, choice: BackendChoice) -> Medium:
    if settings.cache_key:
        return Entry(settings.cache_dir, settings.cache_key)
    if settings.cache == "disk":
        return Disk(settings.cache_dir)
    return Device(choice.device) if caches_on_device(settings, choice) else Host()


def chosen_threads(reader: Reader, settings: Settings) -> int:
    scratch = max([1, *(column.scratch_bytes for column in reader.columns)])
    # A thread waits while processes work on its slab, which may be one small batch.
    processes = sum(step.processes for step in per_sample_steps(settings.transform))
    wanted = max(_cores_for_threads(settings), -(-processes // settings.step_size))
    return max(1, min(wanted, settings.memory_limit // 4 // scratch))


def _cores_for_threads(settings: Settings) -> int:
    ranks = ranks_on_this_machine(settings.current_shard().world_size)
    return max(1, min(max(2, usable_cores()) // ranks, _MOST_CHOSEN_THREADS))


def _prefetcher(
    reader: Reader,
    chains: list[TransformChain],
    backend: Backend,
    budget: Budget,
    settings: Settings,
    threads: int,
    collate: Callable[[Any], Any] | None = None,
) -> Prefetcher:
    functions = None if collate else FunctionStage.if_needed(settings, backend)
    assembler = Assembler(reader, chains, backend, collate, settings.device_memory_limit, functions)
    return Prefetcher(assembler, budget, settings, threads)


def _cached(
    reader: Reader,
    pieces: Any,
    chains: list[TransformChain],
    settings: Settings,
    choice: BackendChoice,
    threads: int,
) -> tuple[CachedReader, int]:
    """Fills the cache. Returns it, and how many threads are worth reading it."""
    try:
        cached = CachedReader(reader, pieces, chains, medium_for(settings, choice))
    finally:
        pieces.close()  # stops its threads, whoever holds the traceback
        reader.release()
    small = cached.row_bytes * settings.step_size < _BATCH_BYTES_WORTH_THREADS
    heavy = cached.has_clips or any(chain.by_sample or chain.functions for chain in chains)
    if small and not heavy and settings.cache != "disk":
        # Freeing a tensor gives up the GIL, and passing that to a thread costs more than the batch.
        threads = 0 if choice.device == _CPU or settings.collate_fn else 1
    return cached, threads


def _with_stage(
    engine: Engine, settings: Settings, choice: BackendChoice, named: Fields | None
) -> Engine:
    if choice.device == _CPU and not settings.transform:
        return engine
    ahead = isinstance(engine, DatasetEngine) and settings.num_workers > 0
    backend = choice.make_backend(settings.memory_limit, settings.pin_memory)
    threads = settings.num_workers or _cores_for_threads(settings)
    functions = FunctionStage.if_needed(settings, backend, threads)
    return CollatedBatchStage(engine, backend, settings, named, ahead, functions)
