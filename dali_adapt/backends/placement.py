"""Who runs each step of a field. The runner follows this plan, and ``explain()`` prints it."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ..rows.dtypes import OBJECT, RowType
from ..runtime.formatting import counted
from ..transforms import (
    Cast,
    CodePoints,
    Dali,
    DecodeImage,
    Normalize,
    Permute,
    RandomResizedCrop,
    Resize,
)
from ..transforms.base import SampleTransform, SlabTransform
from ..transforms.chain import TransformChain, leading
from ..transforms.image import ImageTransform, RandomFlip
from ..transforms.normalize import FLOAT32_HOLDS
from .fused import fusable

DALI, TORCH, KERNEL = "DALI", "torch", "a compiled kernel"

# Smaller rows cost more to sort than to gather at random, so the host puts them in order.
ROW_BYTES_SHUFFLED_ON_DEVICE = 2048
_IMAGE_TYPES = ("uint8", "int16", "uint16", "float32")  # what DALI can resize
_VALUES_WORTH_A_SAMPLE_ON_THE_CPU = 16 << 10
_MOST_CHANNELS = 1 << 10
_CHANNELS_FIRST, _CHANNELS_LAST = (2, 0, 1), (1, 2, 0)
_A_PHOTO = RowType(np.dtype(np.uint8), (3, 512, 512))  # stands for samples that only reading tells

Work = Literal[
    "encode", "ragged", "batches", "dense", "view", "images", "graph", "fused", "function"
]


class Placement(NamedTuple):
    """Off a GPU, DALI is spared what is quicker without it: resizing, which takes it four times as
    long as torch; small images, for each of which it charges; and fusing on channel-first ones."""

    dali: bool
    gpu: bool
    kernels: bool = False  # whether they take the steps that they can fuse, at which they win
    decoder: bool = True  # False once DALI's has turned out not to work


_ONLY_TORCH = Placement(dali=False, gpu=False)


class Stage(NamedTuple):
    """Where DALI or a kernel declines the very data that has come, the ``fallback`` runs."""

    work: Work
    steps: Sequence[Any]
    executor: str = TORCH
    fallback: Sequence[Stage] = ()


class Plan(NamedTuple):
    stages: Sequence[Stage]
    frame_stages: int = 0  # so many of them run on each frame, where a row is a clip of files
    by_batch: bool = False  # whether samples may differ, so that only a batch has to be alike
    row_bytes: int | None = None  # as read and after each step, where that is known


def make_plan(
    placement: Placement, chain: TransformChain, kind: RowType, on_device: bool = False
) -> Plan:
    """For rows of this type. ``on_device``: they come from a cache there."""
    if chain.functions:
        return _plan_with_functions(placement, chain, kind)
    if chain.by_sample:
        return _sample_plan(placement, chain, kind, on_device)
    stages, steps, row_bytes = [], chain.before_pad, None
    if chain.encoder:
        stages.append(Stage("encode", [chain.encoder]))
        kind = RowType(np.dtype(np.int64), kind.shape, isinstance(chain.encoder, CodePoints))
    if chain.pad:
        stages += [Stage("ragged", steps)] if steps else []
        stages += [Stage("batches", [chain.pad], TORCH if on_device else KERNEL)]
        stages += [Stage("dense", chain.after_pad)]
    elif kind.ragged and chain.pads_later:
        stages += [Stage("ragged", steps), Stage("batches", ())]
    elif kind.ragged:  # the batches' shapes vary, so no DALI graph would fit for long
        stages += [Stage("batches", ()), Stage("dense", steps)]
    elif not kind.dtype.hasobject:
        needed = _needed_steps(steps, kind)
        stages += _dense_stages(_ONLY_TORCH if on_device else placement, needed, kind)
        row_bytes = sum(one.nbytes for one in itertools.accumulate(steps, type_after, initial=kind))
    working = [s for s in stages if s.steps or s.work == "batches" or s.executor == DALI]
    return Plan(working, row_bytes=row_bytes)


def _on_the_host(placement: Placement, needs_dali: bool) -> Placement:
    """For the steps before a per-sample function."""
    return Placement(needs_dali, False, not needs_dali) if placement.gpu else placement


def _plan_with_functions(placement: Placement, chain: TransformChain, kind: RowType) -> Plan:
    """Only for showing: each part gets its own plan, once a function has shown what it returns."""
    stages: list[Stage] = []
    graphs = any(isinstance(step, Dali) for part in chain.before for step in part.steps)
    following = [*chain.before[1:], chain.last]
    for before, step, after in zip(chain.before, chain.functions, following, strict=True):
        stages += make_plan(_on_the_host(placement, graphs), before, kind).stages
        who = counted(step.processes, "process", "processes") if step.processes else "threads"
        stages.append(Stage("function", [step], f"sample by sample, in {who}"))
        kind = assumed_type(after)
    stages += make_plan(placement, chain.last, kind).stages
    return Plan([stage for stage in stages if stage.steps])


def starts_on_the_gpu(chain: TransformChain, placement: Placement) -> bool:
    """For a sparse field, which is made dense there. DALI takes nothing from the device."""
    return placement.gpu and not (chain.by_sample or chain.pad or chain.functions)


def assumed_type(chain: TransformChain) -> RowType:
    """For a field whose type only reading tells."""
    chain = chain.before[0] if chain.functions else chain
    if chain.encoder or chain.decodes:
        return RowType(OBJECT, ())
    return _A_PHOTO if chain.by_sample else RowType(np.dtype(np.float32), ())


def executors_of(steps: Sequence[Any], stages: Sequence[Stage]) -> Iterator[str]:
    """In words, for each of a chain's steps. A needless cast goes with the step after it."""
    planned = [(step, stage) for stage in stages for step in stage.steps]
    for step in steps:
        if not planned or planned[0][0] is not step:
            yield planned[0][1].executor if planned else TORCH
            continue
        parts = [planned.pop(0)[1] for _ in _parts(step)]
        first, last = parts[0].executor, parts[-1].executor
        if first != last:
            yield f"{first} crops, and {last} resizes"
        elif isinstance(step, DecodeImage) and first == TORCH:
            yield "Pillow"
        else:
            yield "a view" if parts[0].work == "view" else first


def takes_type(dtype: torch.dtype) -> bool:
    return not dtype.is_complex and dtype != torch.bfloat16


def takes_pixels(kind: RowType, gpu: bool) -> bool:
    large = gpu or math.prod(kind.shape) >= _VALUES_WORTH_A_SAMPLE_ON_THE_CPU
    return large and kind.dtype in _IMAGE_TYPES and math.prod(kind.shape[:-2]) <= _MOST_CHANNELS


def is_wide(step: Normalize, kind: RowType) -> bool:
    """Whether it computes in 64 bits."""
    try:
        return bool(step._statistics(kind).wide)
    except ValueError:
        return False  # raised again by whoever runs the step


def by_channel(step: Normalize, kind: RowType) -> Any:
    """Mean and std for each channel, or None where that is not all there is to them."""
    try:
        statistics = step._statistics(kind)
    except ValueError:
        return None  # raised again by whoever runs the step
    if statistics.wide or statistics.mean.shape[-2:] != (1, 1):
        return None
    shape = (*kind.shape[:-2], 1, 1)
    return tuple(tuple(np.broadcast_to(s, shape).ravel().tolist()) for s in statistics)


def _dense_stages(placement: Placement, steps: Sequence[Any], kind: RowType) -> list[Stage]:
    """DALI takes the steps that it computes as torch would. Its casts round and saturate, unlike
    ours. With no step, it may still shuffle large rows."""
    if placement.kernels:
        return _kernel_stages(steps, kind)
    own = leading(steps, (Normalize, Permute))
    if placement.gpu:  # there DALI takes four passes in 64 bits, over a slab as a single tile
        kinds = itertools.accumulate(own, type_after, initial=kind)
        for place, (step, before) in enumerate(zip(own, kinds, strict=False)):
            if isinstance(step, Normalize) and is_wide(step, before):
                own = own[:place]
                break
    useful = own or kind.nbytes >= ROW_BYTES_SHUFFLED_ON_DEVICE
    if not (placement.dali and useful and kind.nbytes and takes_type(kind.tensor_dtype)):
        return [Stage("dense", steps)] if steps else []
    first = Stage("dense", own, DALI, _dense_stages(_ONLY_TORCH, own, kind))
    return [first, Stage("dense", steps[len(own) :])] if steps[len(own) :] else [first]


def _kernel_stages(steps: Sequence[Any], kind: RowType) -> list[Stage]:
    stages = []
    while steps:
        fused = fusable(steps, kind)
        plain = Stage("dense", fused or steps[:1])
        stages.append(Stage("fused", fused, KERNEL, [plain]) if fused else plain)
        kind, steps = functools.reduce(type_after, plain.steps, kind), steps[len(plain.steps) :]
    return stages


def _needed_steps(steps: Sequence[Any], kind: RowType) -> list[Any]:
    """Without the casts that change no result, so that what follows them can be fused."""
    needed = []
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if isinstance(step, Cast):
            absorbed = isinstance(following, Normalize) and kind.tensor_dtype in FLOAT32_HOLDS
            if step.dtype == kind.tensor_dtype or (step.dtype == torch.float32 and absorbed):
                continue
        needed.append(step)
        kind = type_after(kind, step)
    return needed


def _sample_plan(
    placement: Placement, chain: TransformChain, kind: RowType, on_device: bool
) -> Plan:
    steps = [part for step in chain.in_reader for part in _parts(step)]
    by_batch = kind.dtype.hasobject or any(isinstance(s, (Dali, DecodeImage)) for s in steps)
    frames = kind.shape if kind.dtype.hasobject else kind.shape[:-1] if chain.decodes else ()
    is_known = not (kind.dtype.hasobject or chain.decodes)
    guess = _A_PHOTO if kind.dtype.hasobject else kind
    planner = _SamplePlanner(placement, guess, not on_device, is_known)
    first: list[Stage] = []
    if chain.decodes and frames:
        count = 1 + len(leading(steps[1:], ImageTransform))
        first, steps = planner.stages(steps[:count]), steps[count:]
    planner.kind = planner.kind._replace(shape=(*frames, *planner.kind.shape))
    stages = [*first, *planner.stages(steps)]
    return Plan(stages, len(first), by_batch)


@dataclass
class _SamplePlanner:
    """Follows a sample through the steps: its type, where it is, and how it lies in memory."""

    placement: Placement
    kind: RowType
    on_host: bool  # DALI takes nothing from the device
    is_known: bool  # else the type is a guess, and samples may differ in size
    channels_last: bool = False

    def stages(self, steps: Sequence[Any], dali_images: bool = True) -> list[Stage]:
        stages: list[Stage] = []
        while steps:
            first, dali = steps[0], self.placement.dali and self.on_host
            decodes = isinstance(first, DecodeImage)
            taken: list[Any] = [first]
            if fused := self._steps_for_a_kernel(steps):
                taken, plain = fused, replace(self, placement=_ONLY_TORCH)
                stages.append(Stage("fused", self._needed(taken), KERNEL, plain.stages(taken)))
            elif isinstance(first, (Dali, Permute)):
                stages.append(
                    Stage("graph", taken, DALI) if isinstance(first, Dali) else Stage("view", taken)
                )
            elif isinstance(first, SlabTransform):
                taken = leading(steps, SlabTransform)
                placement = self.placement if self.on_host else _ONLY_TORCH
                stages += _dense_stages(placement, self._needed(taken), self.kind)
            elif dali and dali_images and (taken := self._images_for_dali(steps)):
                stages.append(Stage("images", taken, DALI, copy.copy(self).stages(taken, False)))
            else:
                taken = leading(steps, (DecodeImage, ImageTransform))
                flips = [isinstance(step, RandomFlip) for step in taken]
                while flips[len(taken) - 1] and not flips[1 if decodes else 0]:
                    taken.pop()  # quicker on the whole batch, and DALI fuses them with what follows
                stages.append(Stage("images", taken))
            by_pillow = decodes and stages[-1].executor == TORCH
            stays = not self.placement.gpu or by_pillow or isinstance(first, Permute)
            self.on_host = self.on_host and stays
            if fused:
                self.channels_last = False
            elif isinstance(first, Permute):
                self.channels_last = first.axes == _CHANNELS_FIRST
            elif decodes or not all(isinstance(step, ImageTransform) for step in taken):
                self.channels_last = decodes and not isinstance(taken[-1], SlabTransform)
            self.is_known = self.is_known and not isinstance(first, Dali)
            self.kind, steps = functools.reduce(type_after, taken, self.kind), steps[len(taken) :]
        return stages

    def _needed(self, steps: Sequence[Any]) -> list[Any]:
        return _needed_steps(steps, self.kind) if self.is_known else list(steps)

    def _steps_for_a_kernel(self, steps: Sequence[Any]) -> list[Any]:
        """With crops or flips among them. Before a resize, a view is all that those take."""
        if not (self.placement.kernels and self.on_host):
            return []
        fused = fusable(self._needed(steps), self.kind, crops=self.is_known)
        if not any(isinstance(step, ImageTransform) for step in fused):
            return []
        count = next(n for n in range(len(steps) + 1) if self._needed(steps[:n]) == fused)
        resizes = leading(steps[count:], (Resize, RandomResizedCrop))
        return [] if resizes and isinstance(fused[-1], ImageTransform) else list(steps[:count])

    def _images_for_dali(self, steps: Sequence[Any]) -> list[Any]:
        """Its graph for images decodes, crops, resizes, flips, and then normalizes and permutes."""
        gpu, first = self.placement.gpu, steps[0]
        decodes = isinstance(first, DecodeImage)
        if first.mode == "RGB_ALPHA" if decodes else not takes_pixels(self.kind, gpu):
            return []
        images = leading(steps, (DecodeImage, ImageTransform))
        resizes_a_mask = any(isinstance(step, Resize) and step._of_mask for step in images)
        if (gpu and resizes_a_mask) or (decodes and not self.placement.decoder):
            return []  # DALI's crops of a mask would have to be resized one by one
        taken: list[Any] = []
        for step in images:
            # Not a mask's resizing: between two pixels, DALI's rounding would choose otherwise.
            if isinstance(step, Resize) and (step._of_mask or not gpu):
                return taken
            taken.append(step)
        kind = functools.reduce(type_after, taken, self.kind)
        normalize, permute, *_ = (*steps[len(taken) :], None, None)
        fuses = isinstance(normalize, Normalize) and (gpu or decodes or self.channels_last)
        if not (fuses and by_channel(normalize, kind)):
            return taken
        permutes = isinstance(permute, Permute) and permute.axes == _CHANNELS_LAST
        return [*taken, normalize, permute] if permutes else [*taken, normalize]


def _parts(step: Any) -> tuple[Any, ...]:
    return step._parts() if isinstance(step, SampleTransform) else (step,)


def type_after(kind: RowType, step: Any) -> RowType:
    """With no check and no warning, since the type may be only a guess."""
    if isinstance(step, (Dali, DecodeImage)):
        channels = step._channels if isinstance(step, DecodeImage) else 0
        return _A_PHOTO._replace(shape=(channels or 3, *_A_PHOTO.shape[1:]))
    with contextlib.suppress(ValueError):
        if isinstance(step, SlabTransform):
            return step._result(kind)
        if len(kind.shape) >= 2 and 0 not in kind.shape:
            sizes, uniform = np.array([kind.shape[-2:]]), np.full((1, step._numbers_drawn), 0.5)
            size = step._operation(sizes, uniform).sizes[0].tolist()
            return kind._replace(shape=(*kind.shape[:-2], *size))
    return kind
