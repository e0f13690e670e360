"""Which steps DALI runs. The backend goes by these rules, and ``explain()`` reports them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..transforms import (
    Cast,
    Dali,
    DecodeImage,
    Labels,
    Normalize,
    OneHot,
    Permute,
    RandomResizedCrop,
    Resize,
)
from ..transforms.base import Sample, Transform
from ..transforms.image import ImageTransform
from ..transforms.normalize import FLOAT32_HOLDS

_IMAGE_TYPES = (torch.uint8, torch.int16, torch.uint16, torch.float32)  # what DALI can resize
_VALUES_WORTH_A_SAMPLE_ON_THE_CPU = 16 << 10
_MOST_CHANNELS = 1 << 10
_A_PHOTO = Sample(torch.uint8, (3, 512, 512))  # stands for samples that only reading tells


def runs_as_on_a_gpu(on_gpu: bool) -> bool:
    """CPU mode leaves out what is quicker without DALI: resizing, which takes it four times as long
    as torch; small images, for each of which it charges; and fusing on channel-first images."""
    return on_gpu


def takes_type(dtype: torch.dtype) -> bool:
    return not dtype.is_complex and dtype != torch.bfloat16


def takes_pixels(sample: Sample, fully: bool) -> bool:
    large = fully or math.prod(sample.shape) >= _VALUES_WORTH_A_SAMPLE_ON_THE_CPU
    return large and sample.dtype in _IMAGE_TYPES and math.prod(sample.shape[:-2]) <= _MOST_CHANNELS


def takes_resizing(nearest: bool, fully: bool) -> bool:
    """Not a mask's: between two pixels, DALI's rounding would choose otherwise."""
    return fully and not nearest


def leading_steps(steps: Sequence[Transform]) -> tuple[Transform, ...]:
    """The steps that DALI computes as torch would. Its casts round and saturate, unlike ours."""
    count = next((n for n, s in enumerate(steps) if not isinstance(s, (Normalize, Permute))), None)
    return tuple(steps[:count])


def needed_steps(steps: Sequence[Transform], dtype: torch.dtype) -> list[Transform]:
    """Without the casts that change no result, so that what follows them can be fused."""
    needed = []
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if isinstance(step, Cast):
            absorbed = isinstance(following, Normalize) and dtype in FLOAT32_HOLDS
            if step.dtype == dtype or (step.dtype == torch.float32 and absorbed):
                continue
            dtype = step.dtype
        elif isinstance(step, (Labels, Normalize, OneHot)):
            dtype = torch.int64 if isinstance(step, Labels) else torch.float32
        needed.append(step)
    return needed


def slab_runners(steps: Sequence[Transform], dtype: torch.dtype) -> list[str]:
    """Who runs each step on the DALI backend. A needless cast goes with the step after it."""
    own = leading_steps(needed_steps(steps, dtype)) if takes_type(dtype) else ()
    left, runners = len(own), []
    for step in steps:
        runners.append("DALI" if left else "torch")
        left -= bool(left) and not isinstance(step, Cast)
    return runners


def sample_runners(steps: Sequence[Any], sample: Sample | None, on_gpu: bool) -> list[str]:
    """Likewise, where some steps treat each sample in its own way."""
    fully, sample = runs_as_on_a_gpu(on_gpu), sample or _A_PHOTO
    runners: list[str] = []
    in_reach = True  # of DALI: on the host, or within its graph for images
    for is_plain, group in itertools.groupby(steps, lambda step: isinstance(step, Transform)):
        run = list(group)
        while is_plain and run and isinstance(run[0], Permute):
            runners.append("a view")
            sample = _after(run.pop(0), sample)
        if is_plain and run:
            runners += slab_runners(run, sample.dtype) if in_reach else ["torch"] * len(run)
            sample, in_reach = (
                functools.reduce(lambda s, step: _after(step, s), run, sample),
                not on_gpu,
            )
        for step in () if is_plain else run:
            runners.append(_image_runner(step, in_reach and takes_pixels(sample, fully), fully))
            sample = _after(step, sample) if isinstance(step, ImageTransform) else _A_PHOTO
            on_device = "torch" in runners[-1] or isinstance(step, Dali)
            in_reach = in_reach and not (on_gpu and on_device)
    return runners


def _image_runner(step: Any, takes: bool, fully: bool) -> str:
    if isinstance(step, DecodeImage):
        return "Pillow" if step.mode == "RGB_ALPHA" else "DALI"
    if not takes and not isinstance(step, Dali):
        return "torch"
    if isinstance(step, (Resize, RandomResizedCrop)) and not takes_resizing(step._of_mask, fully):
        return "torch" if isinstance(step, Resize) else "DALI crops, and torch resizes"
    return "DALI"


def _after(step: Any, sample: Sample) -> Sample:
    try:
        return step._result(sample)  # type: ignore[no-any-return]
    except ValueError:  # it was only a guess
        return sample
