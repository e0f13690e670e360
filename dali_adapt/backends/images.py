"""The stages that treat each sample in a way of its own, where torch or Pillow runs them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import SampleError
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType, as_signed, as_tensor
from ..rows.ragged import RaggedRows
from ..rows.ranges import bounds_of, edges_of, range_of, runs_of
from ..rows.slab import Rows
from ..runtime.buffers import Allocate
from ..runtime.streams import uploaded
from ..transforms.base import SlabTransform
from ..transforms.chain import TransformChain, leading
from ..transforms.decode import NO_FRAME, Encoded
from ..transforms.geometry import Samples, stacked, through_operations
from ..transforms.image import ImageTransform, draw_operations, kinds_of
from .base import Backend
from .placement import Plan, Stage

_MOST_SAMPLES_AT_ONCE = 1024
_DECODED_BYTES_AT_ONCE = 256 << 20


@contextmanager
def places_from(start: int) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        error.place = start + error.place
        raise


class Files(NamedTuple):
    """A batch's image files, end to end."""

    encoded: Encoded
    lengths: Sequence[int] = ()  # of the clips, where a row is one
    frames: tuple[int, ...] = ()  # the axes of a clip's frames


def opened_files(rows: Rows, chain: TransformChain) -> Files:
    files, decode = rows.gather(), chain.in_reader[0]
    frames = files.shape[1:] if files.dtype.hasobject else files.shape[1:-1]
    if not frames or files.dtype not in (object, np.uint8, np.int8):
        return Files(decode._opened(files))
    flat = files.reshape(-1, *files.shape[1 + len(frames) :])
    lengths = [math.prod(frames)] * len(files)
    if files.dtype.hasobject and any(last is NO_FRAME for last in files[..., -1].flat):
        present = np.array([file is not NO_FRAME for file in flat])
        flat, lengths, frames = flat[present], present.reshape(files.shape).sum(1).tolist(), (-1,)
    with _clips_of(lengths):
        encoded = decode._opened(flat)
        for start, stop in bounds_of(lengths):
            if len(set(clip := encoded.kinds[start:stop])) > 1:
                with places_from(start):
                    raise unequal_error(clip, clip, "clip", "Store a clip's frames at one size.")
    return Files(encoded, lengths, frames)


@contextmanager
def _clips_of(lengths: Sequence[int]) -> Iterator[None]:
    """An error at a frame is one at its clip."""
    try:
        yield
    except SampleError as error:
        error.place = int(range_of(edges_of(lengths), np.array(error.place)))
        raise


class Decoding(NamedTuple):
    """Takes image files through a plan, in pieces and by frames."""

    through: Callable[[Any, Sequence[Stage], Any], Any]  # the runner's loop
    plan: Plan
    chain: TransformChain

    def samples(self, files: Files, randomness: Any) -> Any:
        (encoded, lengths, frames), (stages, count, *_) = files, self.plan
        if not lengths:
            return self._in_pieces(encoded, stages, randomness)
        # The frames of a clip are samples that share their random parameters.
        with _clips_of(lengths):
            by_frame = randomness.at(np.arange(len(lengths)).repeat(lengths))
            images = as_samples(self._in_pieces(encoded, stages[:count], by_frame))
        if isinstance(images, torch.Tensor) and len(set(lengths)) == 1:
            clips: Any = images.unflatten(0, (len(lengths), *frames))  # type: ignore[no-untyped-call]
        else:
            each = [stacked(images[start:stop]) for start, stop in bounds_of(lengths)]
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
        if not (self.chain.pads_later or self.plan.frame_stages):
            steps = [step for stage in stages for step in stage.steps]
            _refuse_unequal_early(encoded.kinds, steps[1:], randomness)
        results = []
        for some in itertools.starmap(slice, runs_of(pieces)):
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
        samples = backend.upload(samples)
    results = through_operations(samples, operations)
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
    arrays = rows if rows.ndim == 1 else itertools.starmap(_one_clip, enumerate(rows))
    native = (array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays)
    return [as_tensor(np.require(array, requirements=["C", "A", "W"])) for array in native]


def _one_clip(place: int, frames: np.ndarray) -> np.ndarray:
    try:
        return np.stack(frames.tolist())
    except ValueError:
        shapes = sorted({frame.shape for frame in frames.flat})
        raise SampleError(
            f"its frames have the shapes {shapes[0]} and {shapes[-1]}. Store a clip's frames at "
            "one size.",
            place=place,
        ) from None


def unequal_error(
    kinds: list[RowType], compared: list[RowType], whole: str = "batch", cure: str = ""
) -> SampleError:
    """``cure`` is for differing heights and widths."""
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
        + (cure or "Add a crop or a Resize((height, width)), or use batch_size=1."),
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
    tensors = [uploaded(piece, device) for piece in pieces if isinstance(piece, torch.Tensor)]
    if len(tensors) == len(pieces) and len(set(map(RowType.of, tensors))) == 1:
        return torch.cat(list(map(as_signed, tensors))).view(tensors[0].dtype)
    return [uploaded(sample, device) for piece in pieces for sample in piece]
