"""Feeding a batch's images and their parameters to DALI."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...errors import warn
from ...order.augmentation import SampleRandomness
from ...rows.dtypes import RowType
from ...transforms import Normalize, Permute
from ...transforms.decode import Encoded
from ...transforms.geometry import Samples
from ...transforms.image import ImageTransform, draw_operations, kinds_of
from ..cuda import is_out_of_memory
from ..placement import by_channel, takes_pixels
from .image_graph import (
    ImageSpec,
    OperationKind,
    build_image_graph,
    gpu_decodes_regions,
    parameters,
)
from .pipelines import Pipelines, cause_of, run

_MOST_SAMPLES = 1 << 14  # several of DALI's kernels put samples on a grid axis of 65,535
_FEW_SAMPLES = 1 << 10
_MOST_FAILURES_IN_A_ROW = 3


class DecoderHealth:
    """Whether a GPU's decoder is still worth trying. Threads may report at once."""

    def __init__(self) -> None:
        self.failures = 0  # in a row, on files that Pillow decodes
        self._verdicts: dict[str, object] = {}

    def is_usable(self) -> bool:
        return not self._verdicts

    def give_up(self, what: str, error: RuntimeError) -> None:
        if self._verdicts.setdefault("first", mine := object()) is mine:
            warn(
                f"DALI's GPU decoder {what}, so Pillow decodes this loader's images on the CPU. "
                f'Run dali-adapt doctor, or pass backend="torch". The cause: {cause_of(error)}'
            )


def run_images(
    pipelines: Pipelines,
    decoder: DecoderHealth,
    samples: Samples | Encoded,
    steps: Sequence[Any],
    randomness: SampleRandomness,
) -> Samples | None:
    encoded = isinstance(samples, Encoded)
    if encoded and not decoder.is_usable():
        return None
    kinds = samples.kinds if isinstance(samples, Encoded) else kinds_of(samples)
    count = len(kinds) if encoded else len(samples)
    images = [step for step in steps if isinstance(step, ImageTransform)]
    operations = draw_operations(images, kinds, randomness)
    if count > _MOST_SAMPLES or not _can_feed(samples, kinds, pipelines.on_gpu):
        return None
    dtype, leading = kinds[0].dtype, kinds[0].shape[:-2]
    layout = "HWC" if isinstance(samples, Encoded) or _has_channels_last(samples) else "CHW"
    sizes = np.broadcast_to([kind.shape[-2:] for kind in kinds], (count, 2))
    statistics, permutes = None, isinstance(steps[-1], Permute)
    if normalize := next((step for step in steps if isinstance(step, Normalize)), None):
        size = (operations[-1].sizes if operations else sizes)[0].tolist()
        statistics = by_channel(normalize, RowType(dtype, (*leading, *size)))
        if not statistics or (permutes and len(leading) != 1):
            return None
    spec = ImageSpec(
        decoded_channels=leading[0] if encoded else 0,
        layout=layout,
        dtype=str(dtype),
        operations=tuple(map(OperationKind.of, operations)),
        statistics=statistics,
        result_layout=("HWC" if permutes else "CHW") if statistics else layout,
        most_samples=_FEW_SAMPLES if count <= _FEW_SAMPLES else _MOST_SAMPLES,
        on_gpu=pipelines.on_gpu,
        decodes_regions=not pipelines.on_gpu or gpu_decodes_regions(),
    )
    if not pipelines.has_room_for(spec):
        return None
    inputs = {"images": _images(pipelines, samples, layout), **parameters(spec, operations, sizes)}
    running = False
    try:
        with pipelines.lent(spec, partial(build_image_graph, spec)) as graph:
            running = True
            result = run(graph.pipeline, inputs, pipelines.gpu)
    except RuntimeError as error:
        on_gpu = pipelines.on_gpu
        if not isinstance(samples, Encoded) or (is_out_of_memory(error) if on_gpu else not running):
            raise
        if not running:
            decoder.give_up("cannot be built", error)
            return None
        for _ in samples.decoded():  # DALI does not say whose file is damaged; this raises for it
            pass
        if on_gpu:
            decoder.failures += 1
        if decoder.failures >= _MOST_FAILURES_IN_A_ROW:
            decoder.give_up("keeps failing", error)
        else:
            warn(f"DALI failed on a batch of images, so Pillow decodes it: {cause_of(error)}")
        return None
    if encoded:
        decoder.failures = 0
    if not permutes:
        seen = partial(_channels_first, spec.result_layout, leading)
        result = seen(result) if isinstance(result, torch.Tensor) else list(map(seen, result))
    return result


def _can_feed(samples: Samples | Encoded, kinds: list[RowType], on_gpu: bool) -> bool:
    first = kinds[0]
    if any((kind.dtype, kind.shape[:-2]) != (first.dtype, first.shape[:-2]) for kind in kinds):
        return False
    if isinstance(samples, Encoded):  # decoders differ on how colour becomes grey
        plain = all(h.plain and h.channels <= first.shape[0] for h in samples.headers)
        return plain and first.shape[0] in (1, 3)
    return takes_pixels(first, on_gpu) and samples[0].device.type == "cpu"


def _has_channels_last(samples: Samples) -> bool:
    first = samples[0]
    return first.ndim == 3 and not first.is_contiguous() and first.stride(0) == 1


def _images(pipelines: Pipelines, samples: Samples | Encoded, layout: str) -> Any:
    def laid_out(images: torch.Tensor, batch: tuple[int, ...] = ()) -> np.ndarray:
        array = images.numpy().reshape(*batch, -1, *images.shape[-2:])
        return np.ascontiguousarray(np.moveaxis(array, -3, -1) if layout == "HWC" else array)

    if isinstance(samples, Encoded):
        return [np.frombuffer(file, np.uint8) for file in samples.files]
    if isinstance(samples, list):
        return list(map(laid_out, samples))
    return pipelines.fed(laid_out(samples, (len(samples),)), layout)


def _channels_first(layout: str, leading: tuple[int, ...], images: torch.Tensor) -> torch.Tensor:
    images = images.movedim(-1, -3) if layout == "HWC" else images
    return images.view(*images.shape[:-3], *leading, *images.shape[-2:])
