"""Running a plan for a GPU in two parts, so that rows can wait in pinned memory for room there."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..order.augmentation import SampleNumbers
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType, objects
from ..rows.ragged import RaggedRows, sizes_of
from ..rows.slab import Rows
from ..rows.sparse import SparseRows
from ..runtime.allowance import reserve
from ..transforms.base import SlabTransform
from ..transforms.chain import TransformChain
from ..transforms.image import RandomFlip, kinds_of
from .base import Backend
from .footprint import INDEX_BYTES, Footprint, footprint, together
from .images import Decoding, as_samples, opened_files, places_from
from .padding import UnevenBatches
from .placement import TORCH, Plan, Stage, make_plan, starts_on_the_gpu
from .run import Run, field_batches, is_left_as_text

_PADDING_BYTES = 2 * INDEX_BYTES + 1  # for each position: two indices and a mask


class StagedField(NamedTuple):
    """Nothing in it lies in a mapped file, or in a buffer that its source may reuse."""

    upload: Callable[[], list[Any]]  # the rest of the work, which gives the value in each batch
    footprint: Footprint
    host_bytes: int


def staged_field(
    rows: Rows, chain: TransformChain, sizes: list[int], backend: Backend, numbers: SampleNumbers
) -> StagedField:
    """Does the part of ``field_batches`` that needs no memory on the device."""
    if is_left_as_text(rows, chain):
        texts, size = field_batches(rows, chain, sizes, backend, numbers)
        return StagedField(lambda: texts, Footprint(), size)
    if chain.by_sample and not rows.length:
        empty = partial(field_batches, rows, chain, sizes, backend, numbers)
        return StagedField(lambda: empty()[0], Footprint(), 0)
    there = isinstance(rows, SparseRows) and starts_on_the_gpu(chain, backend.placement)
    plan = backend.plan(chain, rows.row_type, rows.on_device or there)
    if chain.decodes and backend.dali is not None and not backend.dali.can_decode():
        plan = make_plan(backend.placement._replace(decoder=False), chain, rows.row_type)
    chain.check_range(rows)
    whole = Run(backend, chain, sizes, numbers)
    if not whole.goes_by_batch(plan):
        return _staged(whole, rows, plan)
    parts = []
    for places, run in whole.each_batch():
        with places_from(places.start):
            parts.append((places.start, _staged(run, rows.take(places), plan)))
        reserve(parts[-1][1].host_bytes // 2)

    def upload() -> list[Any]:
        batches = []
        for start, part in parts:
            with places_from(start):
                batches += part.upload()
        return batches

    host_bytes = sum(part.host_bytes for _, part in parts)
    return StagedField(upload, together(part.footprint for _, part in parts), host_bytes)


def _staged(run: Run, rows: Rows, plan: Plan) -> StagedField:
    backend, chain, stages = run.backend, run.chain, list(plan.stages)
    if chain.by_sample and not rows.length:
        return StagedField(partial(run.batches, rows, plan), Footprint(), 0)
    if rows.on_device:
        size = _footprint(rows, stages, run)
        return StagedField(partial(run.batches, rows, plan), size, INDEX_BYTES * rows.length)
    randomness = run.randomness()
    if chain.by_sample and (chain.decodes or isinstance(rows, RaggedRows)):
        rows = _own(rows)
    value: Any = rows
    if chain.decodes:
        with chain.naming_the_field():
            files = opened_files(rows, chain)
            if not _decodes_on_the_host(stages):
                kind = _typical(files.encoded.kinds)
                frames = math.ceil(len(files.encoded.kinds) / rows.length)
                kind = kind._replace(shape=(frames, *kind.shape)) if files.lengths else kind
                upload = partial(run.decoded, files, plan, randomness)
                return StagedField(upload, footprint(kind, rows.length, stages), 2 * rows.nbytes)
            first = Plan(stages[:1], min(1, plan.frame_stages))
            value = Decoding(run.through, first, chain).samples(files, randomness)
        del stages[0]
    while stages and _runs_on_the_host(stages[0], value):
        value = run.through(value, [stages.pop(0)], randomness)
    if isinstance(value, DenseRows) and not value.row_type.dtype.hasobject:
        # Only steps for slabs take rows in storage order, and put them in order on the device.
        for_slabs = not stages or stages[0].work == "dense"
        value = backend.staged(value) if for_slabs else DenseRows(value.gather(backend.allocate))
    # torch pins a power of two, and so up to twice as much.
    host_bytes = 2 * max(rows.nbytes, _footprint(value, (), run).kept)
    upload = partial(run.uploaded, value, stages, randomness)
    return StagedField(upload, _footprint(value, stages, run), host_bytes)


def _own(rows: Rows) -> Rows:
    """A copy, for stages that would work on views of the rows."""
    if isinstance(rows, DenseRows):
        return DenseRows(rows.gather())
    if rows.shapes is not None:
        return rows.compacted()
    arrays = objects(list(map(copy.copy, rows.gather().flat)))
    return RaggedRows.of(arrays.reshape(rows.starts.shape))


def _decodes_on_the_host(stages: Sequence[Stage]) -> bool:
    """Not where a later step makes the images smaller, since whole ones would pile up."""
    later = [step for stage in stages[1:] for step in stage.steps]
    keep_sizes = all(isinstance(step, (SlabTransform, RandomFlip)) for step in later)
    return stages[0].executor == TORCH and keep_sizes


def _runs_on_the_host(stage: Stage, value: Any) -> bool:
    if stage.work == "images":  # samples that may differ are not uploaded one by one
        return stage.executor == TORCH and isinstance(value, (list, RaggedRows))
    return stage.work in ("encode", "ragged", "batches", "view")


def _footprint(value: Any, stages: Sequence[Stage], run: Run) -> Footprint:
    cut = len(run.sizes) > 1
    if isinstance(value, UnevenBatches):
        pieces = map(DenseRows, value.pieces)
        parts = [footprint(piece.row_type, piece.length, stages) for piece in pieces]
        parts += [Footprint(mask.nbytes, mask.nbytes) for mask in value.masks]
        return Footprint(sum(part.peak for part in parts), sum(part.kept for part in parts))
    if isinstance(value, RaggedRows) and value.on_device:
        return _padded_footprint(value, stages, run)
    if isinstance(value, SparseRows):
        size = footprint(value.row_type, value.length, stages, cut=cut)
        return size._replace(peak=size.peak + value.device_scratch_bytes)
    if isinstance(value, DenseRows) and not value.row_type.dtype.hasobject:
        shuffled = value.indices is not None and not value.on_device
        return footprint(value.row_type, value.length, stages, shuffled, cut)
    if isinstance(value, DenseRows):  # bytes, for a user's graph
        kind = RowType(np.dtype(np.uint8), (value.nbytes // value.length + 1,))
        return footprint(kind, value.length, stages)
    samples = value if isinstance(value, (list, torch.Tensor)) else as_samples(value)
    return footprint(_typical(kinds_of(samples)), len(samples), stages, cut=cut)


def _padded_footprint(rows: RaggedRows, stages: Sequence[Stage], run: Run) -> Footprint:
    """Of a cache's variable-length rows, which are padded to the longest of the slab."""
    lengths, pad = rows.shapes[..., 0], run.chain.pad
    width = int(np.minimum(lengths, (pad and pad.max_length) or math.inf).max(initial=0))
    width = max(width, (pad and pad.length) or 0)
    step = int((sizes_of(rows.shapes) // np.maximum(1, lengths)).max(initial=1))
    kind = RowType(rows.dtype, (*lengths.shape[1:], width, *([step] if step > 1 else [])))
    size = footprint(kind, rows.length, stages[1:], cut=True)
    positions = lengths.size * width
    scratch = positions * _PADDING_BYTES
    if pad and pad.side == "left":  # the rows are padded on the right, and then rotated
        scratch += positions * (3 * INDEX_BYTES + step * rows.dtype.itemsize)
    masks = positions if pad and pad.return_mask else 0
    return Footprint(size.peak + scratch + masks, size.kept + masks)


def _typical(kinds: list[RowType]) -> RowType:
    """A sample that takes as much as these do on average."""
    largest = max(kinds, key=lambda kind: kind.nbytes)
    if len(largest.shape) < 1 or not largest.nbytes:
        return largest
    share = sum(kind.nbytes for kind in kinds) / (len(kinds) * largest.nbytes)
    axes = min(2, len(largest.shape))
    scaled = (math.ceil(size * share ** (1 / axes)) for size in largest.shape[-axes:])
    return largest._replace(shape=(*largest.shape[:-axes], *scaled))
