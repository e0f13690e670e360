"""The stages that treat each sample in a way of its own, where torch or Pillow runs them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import SampleError
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType, as_signed, as_tensor
from ..rows.ragged import RaggedRows
from ..rows.ranges import run_edges
from ..rows.slab import Rows
from ..runtime.buffers import Allocate
from ..transforms.base import SlabTransform
from ..transforms.chain import TransformChain, leading
from ..transforms.decode import Encoded
from ..transforms.geometry import Samples, stacked, through_operations
from ..transforms.image import ImageTransform, draw_operations, kinds_of
from .base import Backend
from .placement import Plan, Stage

_MOST_SAMPLES_AT_ONCE = 1024
_DECODED_BYTES_AT_ONCE = 256 << 20


@contextmanager
def places_from(start: int, per_sample: int = 1) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        error.place = start + error.place // per_sample
        raise


class Decoding(NamedTuple):
    """Takes image files through a plan, in pieces and by frames."""

    through: Callable[[Any, Sequence[Stage], Any], Any]  # the runner's loop
    plan: Plan
    chain: TransformChain

    def samples(self, rows: Rows, randomness: Any) -> Any:
        files, (stages, count, *_), decode = rows.gather(), self.plan, self.chain.in_reader[0]
        if not count or files.dtype not in (object, np.uint8, np.int8):
            return self._in_pieces(decode._opened(files), stages, randomness)
        # The frames of a clip are samples that share their random parameters.
        frames = files.shape[1:] if files.dtype.hasobject else files.shape[1:-1]
        length = math.prod(frames)
        with places_from(0, length):
            encoded = decode._opened(files.reshape(-1, *files.shape[1 + len(frames) :]))
            for start in range(0, len(encoded.kinds), length):
                if len(set(clip := encoded.kinds[start : start + length])) > 1:
                    with places_from(start):
                        cure = "Store a clip's frames at one size."
                        raise unequal_error(clip, clip, "clip", cure)
            by_frame = randomness.at(np.arange(len(files)).repeat(length))
            images = as_samples(self._in_pieces(encoded, stages[:count], by_frame))
        if isinstance(images, torch.Tensor):
            clips: Any = images.unflatten(0, (len(files), *frames))  # type: ignore[no-untyped-call]
        else:
            each = [stacked(images[at : at + length]) for at in range(0, len(images), length)]
            clips = [clip.unflatten(0, frames) for clip in each]  # type: ignore[union-attr]
        return self.through(clips, stages[count:], randomness)

    def _in_pieces(self, encoded: Encoded, stages: Sequence[Stage], randomness: Any) -> Any:
        """Bounds the memory of whole images, which may be far larger than what is kept of them."""
        decoded = np.cumsum([math.prod(kind.shape) for kind in encoded.kinds])
        pieces = (
            decoded // _DECODED_BYTES_AT_ONCE + np.arange(len(decoded)) // _MOST_SAMPLES_AT_ONCE
        )
        if not pieces[-1]:
            return self.through(encoded, stages, randomness)
        if not (self.chain.pads_in_caller or self.plan.frame_stages):
            steps = [step for stage in stages for step in stage.steps]
            _refuse_unequal_early(encoded.kinds, steps[1:], randomness)
        results = []
        for some in itertools.starmap(slice, pairwise(run_edges(pieces).tolist())):
            with places_from(some.start):
                results.append(
                    as_samples(self.through(encoded.at(some), stages, randomness.at(some)))
                )
        return _joined(results)


def through_images(
    samples: Any, steps: Sequence[Any], randomness: Any, backend: Backend
) -> Samples:
    if isinstance(samples, Encoded):
        kinds, samples, steps = samples.kinds, samples.decoded(), steps[1:]
    else:
        kinds = kinds_of(samples)
    operations = draw_operations(steps, kinds, randomness)
    if isinstance(samples, torch.Tensor):
        samples = samples.to(backend.device)  # blocking, so its buffer may be reused
    as_on_a_gpu = backend.placement.gpu and backend.device.type == "cpu"
    results = through_operations(samples, operations, as_on_a_gpu)
    reads_any_layout = backend.placement.dali or backend.placement.kernels
    return stacked(results, backend.allocate, keep_layout=reads_any_layout)


def one_by_one(samples: list[torch.Tensor], steps: Sequence[SlabTransform]) -> list[torch.Tensor]:
    results = []
    for place, sample in enumerate(samples):
        try:
            for step in steps:
                sample = step(sample[None])[0]
        except ValueError as error:
            kinds = kinds_of(samples)
            channels = [kind._replace(shape=kind.shape[-3:-2]) for kind in kinds]
            if len(set(channels)) > 1:
                raise unequal_error(kinds, channels) from None
            raise SampleError(str(error), place=place) from None
        results.append(sample)
    return results


def as_samples(value: Any, allocate: Allocate = np.empty, takes_bytes: bool = False) -> Any:
    """Rows as a tensor, or as a list where they may differ. Samples stay as they are."""
    if not isinstance(value, (DenseRows, RaggedRows)):
        return value
    rows = value.gather(allocate)
    if value.on_device or not rows.dtype.hasobject:
        return rows if value.on_device else as_tensor(rows)
    if takes_bytes and isinstance(value, DenseRows):
        return rows.tolist()
    arrays = [row if rows.ndim == 1 else np.stack(row.tolist()) for row in rows]
    native = (array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays)
    return [as_tensor(np.require(array, requirements=["C", "A", "W"])) for array in native]


def unequal_error(
    kinds: list[RowType],
    compared: list[RowType],
    whole: str = "batch",
    cure: str = "",
    sure_cure: str = "",
) -> SampleError:
    """``cure`` is for differing heights and widths, and ``sure_cure`` for any difference."""
    first = kinds[0]
    differs = np.array([kind != compared[0] for kind in compared])
    other = kinds[differs.argmax()]
    if (other.dtype, other.shape[-3:-2]) != (first.dtype, first.shape[-3:-2]):
        cure = (
            "Grey and colour, or 8 and 16 bits, cannot share a tensor: decode files with "
            "DecodeImage('RGB') or 'GRAY', and store pixels with the same channels."
        )
    elif other.shape[:-2] != first.shape[:-2]:
        cure = "End with T.Pad() for clips of differing lengths."
    return SampleError(
        f"it comes to {other.tensor_dtype} of shape {other.shape}, but the first of its "
        f"{whole} to {first.tensor_dtype} of shape {first.shape}. "
        + (sure_cure or cure or "Add a crop or a Resize((height, width)), or use batch_size=1."),
        differs,
    )


def _refuse_unequal_early(kinds: list[RowType], steps: list[Any], randomness: Any) -> None:
    images = leading(steps, ImageTransform)
    if not all(isinstance(step, SlabTransform) for step in steps[len(images) :]):
        return
    if operations := draw_operations(images, kinds, randomness):
        sizes = zip(kinds, operations[-1].sizes.tolist(), strict=True)
        kinds = [kind._replace(shape=(kind.shape[0], *size)) for kind, size in sizes]
    if len(set(kinds)) > 1:
        raise unequal_error(kinds, kinds)


def _joined(pieces: list[Samples]) -> Samples:
    """On the device, if any of them has got there."""
    device = max((piece[0].device for piece in pieces), key=lambda one: one.type != "cpu")
    tensors = [piece.to(device) for piece in pieces if isinstance(piece, torch.Tensor)]
    if len(tensors) == len(pieces) and len(set(map(RowType.of, tensors))) == 1:
        return torch.cat(list(map(as_signed, tensors))).view(tensors[0].dtype)
    return [sample.to(device) for piece in pieces for sample in piece]
