"""``loader.explain()``: how each field is read and transformed, and in what order. It reads no rows
beyond the few that sizes are judged from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..backends.choice import BackendChoice
from ..backends.device import ROW_BYTES_SHUFFLED_ON_DEVICE
from ..backends.placement import sample_runners, slab_runners
from ..cache.filling import known_bytes
from ..cache.reader import stored_part
from ..engines.budget import Budget
from ..engines.settings import Settings
from ..errors import describe_bytes
from ..order.sharding import current_share
from ..rows.dtypes import RowType, torch_type
from ..runtime.formatting import counted, printable
from ..sources.readers.base import Reader
from ..transforms import Dali, DecodeImage
from ..transforms.base import Sample
from ..transforms.chain import Program
from .build import checked_programs, chosen_threads
from .snapshot import DataView

_MOST_ROUTES = 4
_MOST_FIELDS = 40
_WITHOUT_DALI: dict[type, str] = {DecodeImage: "Pillow", Dali: "DALI"}


def explanation(dataset: Any, view: DataView, settings: Settings, choice: BackendChoice) -> str:
    lines = [
        *(
            _ordinary(dataset, settings, choice)
            if view.reader is None
            else _fields(view, settings, choice)
        ),
        f"Order: {_order(view, settings)}",
        f"Backend: {_backend(choice)}",
        f"Device: {choice.device}",
        f"Memory: {_memory(view, settings)}",
    ]
    if (share := current_share(settings.shard, settings.remainder)).world_size > 1:
        ranks = f"rank {share.rank} of {share.world_size}, with remainder={share.remainder!r}"
        lines.append(f"Shard: {ranks}")
    return "\n".join(map(printable, lines))


def _ordinary(dataset: Any, settings: Settings, choice: BackendChoice) -> Iterator[str]:
    where = counted(settings.num_workers, "worker process", "worker processes")
    yield (
        f"{type(dataset).__name__} is read sample by sample, as a DataLoader would, in "
        f"{where if settings.num_workers else 'this process'}. Only its own code knows its layout."
    )
    for key, steps in settings.transform.items():
        yield f"Transform of {key!r}"
        yield from _steps(Program("", steps), None, _dali_device(settings, choice))


def _fields(view: DataView, settings: Settings, choice: BackendChoice) -> Iterator[str]:
    reader = view.reader
    assert reader is not None
    threads = counted(settings.num_workers or chosen_threads(reader, settings), "thread")
    yield f"{counted(reader.length, 'row')}, read by the batch in up to {threads}"
    for slot, program in enumerate(checked_programs(reader, settings)[:_MOST_FIELDS]):
        kind, label = reader.types[slot], reader.label(slot)
        yield label[0].upper() + label[1:]
        yield f"  rows: {kind or 'of a type that only reading tells'}"
        routes = list(dict.fromkeys(_routes(reader, slot, view.budget)))
        yield from (f"  {route}" for route in routes[:_MOST_ROUTES])
        if len(routes) > _MOST_ROUTES:
            yield f"  and in {len(routes) - _MOST_ROUTES:,} more ways"
        yield from _steps(program, kind, _dali_device(settings, choice))
    if len(reader.fields) > _MOST_FIELDS:
        yield f"and {len(reader.fields) - _MOST_FIELDS:,} more fields"
    if settings.collate_fn:
        yield "collate_fn gets the samples on the loop's thread, and any transforms follow it."


def _routes(reader: Reader, slot: int, budget: Budget) -> Iterator[str]:
    for route, column in reader.routes(slot):
        if column in budget.resident:
            route += "; kept in memory once read, since it fits"
        elif column in budget.windowed:
            route += "; decoded a window at a time, since it does not fit in memory_limit"
        yield route


def _dali_device(settings: Settings, choice: BackendChoice) -> torch.device | None:
    """None where DALI gets no rows of its own accord."""
    cached_there = settings.cache == "device" and choice.device.type != "cpu"
    return choice.device if choice.name == "dali" and not cached_there else None


def _steps(program: Program, kind: RowType | None, dali: torch.device | None) -> Iterator[str]:
    ahead = program.steps[: len(program.steps) - len(program.late)]
    runners = [_WITHOUT_DALI.get(type(step), "torch") for step in ahead]
    sample = None
    if kind is not None and not kind.dtype.hasobject:
        sample = Sample(torch_type(kind.dtype), kind.shape)
    if dali and program.by_sample:
        runners = sample_runners(program.by_sample, sample, dali.type == "cuda")
    elif dali and not (program.encoder or program.pad or (kind and kind.ragged)):
        runners = slab_runners(program.early, sample.dtype if sample else torch.float32)
    for step, runner in zip(program.steps, runners, strict=False):
        yield f"  {step!r}: {runner}"
    for step in program.late:
        yield f"  {getattr(step, '__name__', None) or repr(step)[:80]}: on the loop's thread"


def _order(view: DataView, settings: Settings) -> str:
    if view.is_stream:
        return "the IterableDataset's own"
    if settings.user_sampler is not None:
        return f"that of the {type(settings.user_sampler).__name__}, followed exactly"
    order = view.order
    if not order.shuffle:
        return "as stored, with no shuffle"
    if order.blocks is None:
        return "a uniform shuffle of all rows"
    blocks = len(order.blocks)
    return (
        f"a block shuffle. {counted(blocks, 'block')} of up to {order.blocks.sizes.max():,} rows "
        f"are dealt into {counted(order.window_count, 'window')}, so about "
        f"{counted(blocks // order.window_count, 'block is', 'blocks are')} mixed at a time"
    )


def _backend(choice: BackendChoice) -> str:
    if choice.name == "torch":
        return "torch"
    if choice.device.type == "cpu":
        return "dali, in its CPU mode. A field that leaves it nothing to do bypasses it"
    large = describe_bytes(ROW_BYTES_SHUFFLED_ON_DEVICE)
    return f"dali. It uploads and shuffles rows of {large} or more, and torch uploads smaller ones"


def _memory(view: DataView, settings: Settings) -> str:
    text = f"memory_limit is {describe_bytes(settings.memory_limit)}"
    if view.reader is not None:
        slabs = max(0, view.budget.slab_bytes)
        if decoded := settings.memory_limit - slabs:
            text += f", of which decoded rows take {describe_bytes(decoded)}"
    if settings.cache:
        known = known_bytes(stored_part(view.reader)) if view.reader else 0
        size = f", at least {describe_bytes(known)}" if known else ""
        text += f". Rows are read once into a cache on the {settings.cache}{size}"
    return text
