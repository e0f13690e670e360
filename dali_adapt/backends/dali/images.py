"""Which of a batch's image stages DALI takes, and feeding them to it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...errors import warn
from ...transforms import Normalize, Permute
from ...transforms.base import Sample
from ...transforms.decode import Encoded
from ...transforms.geometry import Resample, Samples, Stage, are_alike
from ...transforms.image import kinds_of
from .. import placement as division
from .image_graph import ImageSpec, Operation, build_image_graph, gpu_decodes_regions, parameters
from .pipelines import Pipelines, cause_of, run

_MOST_SAMPLES = 1 << 14  # several of DALI's kernels put samples on a grid axis of 65,535
_FEW_SAMPLES = 1 << 10
_CHANNELS_LAST = (1, 2, 0)


def run_images(
    pipelines: Pipelines, samples: Samples | Encoded, pending: Sequence[Any]
) -> tuple[Samples, int] | None:
    """The samples after as many of ``pending`` as DALI takes, and how many those are."""
    encoded = isinstance(samples, Encoded)
    kinds = samples.kinds if isinstance(samples, Encoded) else kinds_of(samples)
    count = len(kinds) if encoded else len(samples)
    dtype, leading = kinds[0].dtype, kinds[0].shape[:-2]
    fully = division.runs_as_on_a_gpu(pipelines.on_gpu)
    stages = list(itertools.takewhile(partial(_takes, fully), pending))
    if not (stages or encoded) or count > _MOST_SAMPLES or not _can_feed(samples, kinds, fully):
        return None
    layout = "HWC" if isinstance(samples, Encoded) or _has_channels_last(samples) else "CHW"
    sizes = np.broadcast_to([kind.shape[-2:] for kind in kinds], (count, 2))
    last_sizes = stages[-1].sizes if stages else sizes
    statistics, following = None, [*pending[len(stages) :], None, None]
    if isinstance(following[0], Normalize) and are_alike(last_sizes) and (fully or layout == "HWC"):
        statistics = _by_channel(following[0], Sample(dtype, (*leading, *last_sizes[0].tolist())))
    permutes = isinstance(following[1], Permute) and following[1].axes == _CHANNELS_LAST
    permutes = permutes and bool(statistics) and len(leading) == 1
    spec = ImageSpec(
        decoded_channels=leading[0] if encoded else 0,
        layout=layout,
        dtype=str(dtype),
        operations=tuple(map(Operation.of, stages)),
        statistics=statistics,
        result_layout=("HWC" if permutes else "CHW") if statistics else layout,
        most_samples=_FEW_SAMPLES if count <= _FEW_SAMPLES else _MOST_SAMPLES,
        on_gpu=pipelines.on_gpu,
        decodes_regions=not pipelines.on_gpu or gpu_decodes_regions(),
    )
    if not pipelines.has_room_for(spec):
        return None
    inputs = {"images": _images(pipelines, samples, layout), **parameters(spec, stages, sizes)}
    running = False
    try:
        with pipelines.lent(spec, partial(build_image_graph, spec, pipelines.device_id)) as graph:
            running = True
            result = run(graph.pipeline, inputs)
    except RuntimeError as error:
        if not (running and isinstance(samples, Encoded)):
            raise
        for _ in samples.decoded():  # DALI does not say whose file is damaged; this raises for it
            pass
        warn(f"DALI failed on a batch of images, so Pillow decodes it: {cause_of(error)}")
        return None
    if not permutes:
        seen = partial(_channels_first, spec.result_layout, leading)
        result = seen(result) if isinstance(result, torch.Tensor) else list(map(seen, result))
    return result, len(stages) + bool(statistics) + permutes


def _takes(fully: bool, stage: Any) -> bool:
    if isinstance(stage, Resample):
        return division.takes_resizing(stage.nearest, fully)
    return isinstance(stage, Stage)


def _can_feed(samples: Samples | Encoded, kinds: list[Sample], fully: bool) -> bool:
    first = kinds[0]
    if any((kind.dtype, kind.shape[:-2]) != (first.dtype, first.shape[:-2]) for kind in kinds):
        return False
    if isinstance(samples, Encoded):  # decoders differ on how colour becomes grey
        plain = all(h.plain and h.channels <= first.shape[0] for h in samples.headers)
        return plain and first.shape[0] in (1, 3)
    return division.takes_pixels(first, fully) and samples[0].device.type == "cpu"


def _has_channels_last(samples: Samples) -> bool:
    first = samples[0]
    return first.ndim == 3 and not first.is_contiguous() and first.stride(0) == 1


def _by_channel(step: Normalize, sample: Sample) -> Any:
    """Mean and std for each channel, or None where that is not all there is to them."""
    statistics = step._statistics(sample)
    if statistics.wide or statistics.mean.shape[-2:] != (1, 1):
        return None
    shape = (*sample.shape[:-2], 1, 1)
    return tuple(tuple(np.broadcast_to(s, shape).ravel().tolist()) for s in statistics)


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
