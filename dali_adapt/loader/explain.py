"""The text of ``loader.explain()``: how each field is read and transformed, and in what order.

It reads no rows beyond the few that sizes are judged from.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..backends.choice import BackendChoice
from ..backends.footprint import footprint, together
from ..backends.placement import (
    ROW_BYTES_SHUFFLED_ON_DEVICE,
    Stage,
    assumed_type,
    executors_of,
    make_plan,
    starts_on_the_gpu,
)
from ..cache.entry import entry_path
from ..cache.filling import known_bytes, suits_the_device
from ..cache.reader import stored_part
from ..engines.budget import Budget
from ..engines.settings import Settings
from ..engines.uploads import FEWEST_BATCHES
from ..errors import describe_bytes
from ..kernels.library import loading_problem
from ..rows.dtypes import RowType
from ..runtime.formatting import counted, printable
from ..sources.readers.base import Reader
from ..sources.sparse import is_sparse_field
from ..transforms import Dali
from ..transforms.chain import TransformChain
from .batch_size import most_rows
from .build import caches_on_device, checked_chains, chosen_threads
from .slow_roads import cures
from .snapshot import DatasetSnapshot

_MOST_ROUTES = 4
_MOST_FIELDS = 40


def explanation(
    dataset: Any, snapshot: DatasetSnapshot, settings: Settings, choice: BackendChoice
) -> str:
    lines = [
        *(
            _ordinary(dataset, snapshot, settings, choice)
            if snapshot.reader is None
            else _fields(snapshot, settings, choice)
        ),
        f"Order: {_order(snapshot, settings)}",
        f"Backend: {_backend(choice)}",
        f"Device: {choice.device}",
        f"Memory: {_memory(snapshot, settings)}",
    ]
    if (last := settings.batch_transform) is not None:
        name = getattr(last, "__name__", type(last).__name__)
        lines.append(f"Last step: batch_transform {name}, on the loop's thread")
    if choice.device.type == "cuda":
        lines.append(f"GPU memory: {_device_memory(snapshot, settings, choice)}")
    if problem := loading_problem():
        lines.append(f"Kernels: NumPy does their work, since they cannot be loaded ({problem})")
    if (shard := settings.current_shard()).world_size > 1:
        ranks = f"rank {shard.rank} of {shard.world_size}, with remainder={shard.remainder!r}"
        lines.append(f"Shard: {ranks}")
    return "\n".join(map(printable, lines))


def executors(snapshot: DatasetSnapshot, settings: Settings, choice: BackendChoice) -> list[str]:
    """Who runs the transforms of a source's fields ahead of the loop."""
    found: list[str] = []
    if (reader := snapshot.reader) is not None:
        for index, chain in enumerate(checked_chains(reader, settings)):
            kind, sparse = reader.types[index], is_sparse_field(reader, index)
            stages = _stages(chain, kind, reader.has_clips, settings, choice, sparse)
            found += executors_of(chain.in_reader, stages)
    return list(dict.fromkeys(found))


def _ordinary(
    dataset: Any, snapshot: DatasetSnapshot, settings: Settings, choice: BackendChoice
) -> Iterator[str]:
    where = counted(settings.num_workers, "worker process", "worker processes")
    yield (
        f"{type(dataset).__name__} is read sample by sample, as a DataLoader would, in "
        f"{where if settings.num_workers else 'this process'}. Only its own code knows its layout."
    )
    yield from [snapshot.obstacle] if snapshot.obstacle else cures(dataset)
    for key, steps in settings.transform.items():
        yield f"Transform of {key!r}"
        yield from _steps(TransformChain("", steps), None, False, settings, choice)


def _fields(snapshot: DatasetSnapshot, settings: Settings, choice: BackendChoice) -> Iterator[str]:
    reader = snapshot.reader
    assert reader is not None
    threads = counted(settings.num_workers or chosen_threads(reader, settings), "thread")
    yield f"{counted(reader.length, 'row')}, read by the batch in up to {threads}"
    for index, chain in enumerate(checked_chains(reader, settings)[:_MOST_FIELDS]):
        kind, label = reader.types[index], reader.labels[index]
        yield label[0].upper() + label[1:]
        yield f"  rows: {kind or 'of a type that only reading tells'}"
        routes = list(dict.fromkeys(_routes(reader, index, snapshot.budget)))
        yield from (f"  {route}" for route in routes[:_MOST_ROUTES])
        if len(routes) > _MOST_ROUTES:
            yield f"  and in {len(routes) - _MOST_ROUTES:,} more ways"
        yield from _steps(
            chain, kind, reader.has_clips, settings, choice, is_sparse_field(reader, index)
        )
    if len(reader.fields) > _MOST_FIELDS:
        yield f"and {len(reader.fields) - _MOST_FIELDS:,} more fields"
    if settings.collate_fn:
        yield "collate_fn gets the samples on the loop's thread, and any transforms follow it."


def _routes(reader: Reader, index: int, budget: Budget) -> Iterator[str]:
    for route, column in reader.describe(index):
        if column in budget.resident:
            route += "; kept in memory once read, since it fits"
        elif column in budget.windowed:
            route += "; decoded a window at a time, since it does not fit in memory_limit"
        yield route


def _steps(
    chain: TransformChain,
    kind: RowType | None,
    clips: bool,
    settings: Settings,
    choice: BackendChoice,
    sparse: bool = False,
) -> Iterator[str]:
    stages = _stages(chain, kind, clips, settings, choice, sparse)
    for step, executor in zip(chain.in_reader, executors_of(chain.in_reader, stages), strict=True):
        yield f"  {step!r}: {executor}"
    if any(stage.work == "images" and stage.fallback for stage in stages):
        others = "Pillow and torch take" if chain.decodes else "torch takes"
        yield f"  {others} any images that do not suit DALI"
    for step in chain.in_caller:
        yield f"  {getattr(step, '__name__', None) or repr(step)[:80]}: on the loop's thread"


def _stages(
    chain: TransformChain,
    kind: RowType | None,
    clips: bool,
    settings: Settings,
    choice: BackendChoice,
    sparse: bool = False,
) -> Sequence[Stage]:
    """The plan that the backend will make for such rows."""
    kind = kind or assumed_type(chain)
    if sparse:
        on_device = starts_on_the_gpu(chain, choice.placement)
    else:
        on_device = caches_on_device(settings, choice) and suits_the_device(chain, kind, clips)
    return make_plan(choice.placement, chain, kind, on_device).stages


def _order(snapshot: DatasetSnapshot, settings: Settings) -> str:
    if snapshot.is_stream:
        return "the IterableDataset's own"
    if settings.user_sampler is not None:
        return f"that of the {type(settings.user_sampler).__name__}, followed exactly"
    order = snapshot.order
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
    if choice.placement.kernels:
        return "dali, in its CPU mode, for the steps at which it is quicker than a compiled kernel"
    if choice.device.type == "cpu":
        return "dali, in its CPU mode. A field that leaves it nothing to do bypasses it"
    large = describe_bytes(ROW_BYTES_SHUFFLED_ON_DEVICE)
    return f"dali. It also shuffles rows of {large} or more, and torch does plain uploads"


def _device_memory(snapshot: DatasetSnapshot, settings: Settings, choice: BackendChoice) -> str:
    limit, reader = settings.device_memory_limit, snapshot.reader
    given = f"device_memory_limit is {describe_bytes(limit)}"
    if (reader is None and not settings.cache) or settings.collate_fn:
        return f"{given}, and at most one batch is uploaded ahead of the loop"
    unknown = f"{given}. It rises to three batches where it must; only reading tells their size"
    if reader is None:
        return unknown
    rows, parts = most_rows(settings, reader.length), []
    for chain, kind in zip(checked_chains(reader, settings), reader.types, strict=True):
        if kind is not None and kind.is_text and not chain.in_reader:
            continue
        varies = chain.pad or chain.decodes or any(isinstance(s, Dali) for s in chain.in_reader)
        if kind is None or kind.dtype.hasobject or varies or chain.functions:
            return unknown
        stages = _stages(chain, kind, reader.has_clips, settings, choice)
        in_order = not settings.shuffle and settings.user_sampler is None
        gathered = chain.by_sample or caches_on_device(settings, choice)
        shuffled = kind.nbytes >= ROW_BYTES_SHUFFLED_ON_DEVICE and not (in_order or gathered)
        parts.append(footprint(kind, rows, stages, shuffled))
    peak, batch = together(parts)
    most = describe_bytes(max(limit, FEWEST_BATCHES * batch, peak))
    return (
        f"{given}, and work done ahead takes at most {most}. A batch takes "
        f"{describe_bytes(batch)}, and up to {describe_bytes(peak)} while it is made"
    )


def _memory(snapshot: DatasetSnapshot, settings: Settings) -> str:
    text = f"memory_limit is {describe_bytes(settings.memory_limit)}"
    if snapshot.reader is not None:
        slabs = max(0, snapshot.budget.slab_bytes)
        if decoded := settings.memory_limit - slabs:
            text += f", of which decoded rows take {describe_bytes(decoded)}"
    if settings.cache:
        known = known_bytes(stored_part(snapshot.reader)) if snapshot.reader else 0
        size = f", at least {describe_bytes(known)}" if known else ""
        text += f". Rows are read once into a cache on the {settings.cache}{size}"
    if settings.cache_key:
        text += f". It lasts, in {str(entry_path(settings.cache_dir, settings.cache_key))!r}"
    return text
