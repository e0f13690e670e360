"""Running a field's steps where some of them treat each sample in a way of its own.

The backend's front takes as many steps as it can, and torch the next.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import SampleError
from ..order.augmentation import Draws, Numbering
from ..rows.dtypes import as_array, as_signed, as_tensor, holds_arrays
from ..rows.ranges import Picked, bounds_of, run_edges
from ..runtime.meter import DECODE, TRANSFORM, stage
from ..transforms import Dali, DecodeImage, Permute
from ..transforms.base import Sample, Transform
from ..transforms.chain import Program
from ..transforms.decode import Encoded
from ..transforms.geometry import Flip, Samples, Stage, stacked, through_stages
from ..transforms.image import ImageTransform, kinds_of, plan
from .base import Backend
from .device import own_batches

_MOST_SAMPLES_AT_ONCE = 1024
_DECODED_BYTES_AT_ONCE = 256 << 20


def sample_batches(
    rows: np.ndarray | torch.Tensor,
    program: Program,
    sizes: list[int],
    backend: Backend,
    numbering: Numbering,
) -> list[Any]:
    """``rows`` are in planned order. An array of numbers must be the slab's own."""
    if all(sizes) and _come_out_alike(rows, program):
        with program.naming_the_field(), backend.working():
            return _Run(backend, numbering.draws(*sizes)).batches(rows, program, sizes)
    batches = []
    for step, (start, stop) in enumerate(bounds_of(sizes)):
        run = _Run(backend, numbering.later(step).draws(stop - start))
        with _places_from(start), program.naming_the_field(), backend.working():
            batches += run.batches(rows[start:stop], program, [stop - start])
    return batches


def _come_out_alike(rows: np.ndarray | torch.Tensor, program: Program) -> bool:
    """Otherwise they go batch by batch, since only the rows of one batch have to be alike."""
    known = not any(isinstance(step, (Dali, DecodeImage)) for step in program.by_sample)
    return known and (isinstance(rows, torch.Tensor) or not rows.dtype.hasobject)


@contextmanager
def _places_from(start: int, per_sample: int = 1) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        error.place = start + error.place // per_sample
        raise


class _Run:
    def __init__(self, backend: Backend, draws: Draws) -> None:
        self._backend = backend
        self._draws = draws
        self._must_be_alike = False

    def batches(self, rows: Any, program: Program, sizes: list[int]) -> list[Any]:
        steps, first = list(program.by_sample), program.by_sample[0]
        self._must_be_alike = not program.pads_late
        if not len(rows):
            return [torch.empty(0, device=self._backend.device)]
        if isinstance(first, DecodeImage):
            samples = self._decoded(rows, first, steps[1:])
        else:
            samples = self._through(_as_samples(rows, isinstance(first, Dali)), steps)
        samples = stacked(samples, self._backend.allocate)
        if isinstance(samples, torch.Tensor):
            return self._finished(samples, [], sizes)
        if self._must_be_alike:
            raise _unequal_error(kinds := kinds_of(samples), kinds)
        return [samples]

    def _decoded(self, rows: Any, decode: DecodeImage, steps: list[Any]) -> Samples:
        frames = rows.shape[1:] if rows.dtype.hasobject else rows.shape[1:-1]
        if not frames or rows.dtype not in (object, np.uint8, np.int8):
            return self._in_pieces(decode._opened(rows), steps)
        # The frames of a clip are samples that share their draws.
        count = math.prod(frames)
        own = _leading(steps, ImageTransform)
        with _places_from(0, count):
            encoded = decode._opened(rows.reshape(-1, *rows.shape[1 + len(frames) :]))
            for start in range(0, len(encoded.kinds), count):
                if len(set(clip := encoded.kinds[start : start + count])) > 1:
                    with _places_from(start):
                        raise _unequal_error(
                            clip, clip, "clip", "Store a clip's frames at one size."
                        )
            by_frame = _Run(self._backend, self._draws.at(np.arange(len(rows)).repeat(count)))
            images = by_frame._in_pieces(encoded, own)
        clips: Samples
        if isinstance(images, torch.Tensor):
            clips = images.unflatten(0, (len(rows), *frames))  # type: ignore[no-untyped-call]
        else:
            each = [stacked(images[at : at + count]) for at in range(0, len(images), count)]
            clips = [clip.unflatten(0, frames) for clip in each]  # type: ignore[union-attr]
        return self._through(clips, steps[len(own) :])

    def _in_pieces(self, encoded: Encoded, steps: list[Any]) -> Samples:
        """Bounds the memory of whole images, which may be far larger than what is kept of them."""
        decoded = np.cumsum([math.prod(kind.shape) for kind in encoded.kinds])
        pieces = (
            decoded // _DECODED_BYTES_AT_ONCE + np.arange(len(decoded)) // _MOST_SAMPLES_AT_ONCE
        )
        if pieces[-1] and self._must_be_alike:
            self._refuse_unequal_early(encoded, steps)
        results = []
        for start, stop in itertools.pairwise(run_edges(pieces).tolist()):
            with _places_from(start):
                run = _Run(self._backend, self._draws.at(slice(start, stop)))
                results.append(run._through(encoded.at(slice(start, stop)), steps))
        return _joined(results, self._backend)

    def _refuse_unequal_early(self, encoded: Encoded, steps: list[Any]) -> None:
        images = _leading(steps, ImageTransform)
        if len(_leading(steps[len(images) :], Transform)) + len(images) < len(steps):
            return
        kinds = encoded.kinds
        if stages := plan(images, kinds, self._draws):
            sizes = zip(kinds, stages[-1].sizes.tolist(), strict=True)
            kinds = [Sample(kind.dtype, (kind.shape[0], *size)) for kind, size in sizes]
        if len(set(kinds)) > 1:
            raise _unequal_error(kinds, kinds)

    def _through(self, samples: Any, steps: Sequence[Any]) -> Samples:
        pending = list(steps)
        front = self._backend.front
        while pending or isinstance(samples, Encoded):
            if images := _leading(pending, ImageTransform):
                kinds = samples.kinds if isinstance(samples, Encoded) else kinds_of(samples)
                pending[: len(images)] = plan(images, kinds, self._draws)
            if isinstance(samples, Encoded) or isinstance(pending[0], Stage):
                with stage(DECODE if isinstance(samples, Encoded) else TRANSFORM):
                    done = front.run_images(samples, pending) if front else None
                    samples, used = done or self._stages_in_torch(samples, _leading(pending, Stage))
            elif isinstance(pending[0], Dali):
                assert front is not None  # checked when the backend was chosen
                samples, used = front.run_graph(samples, pending[0], self._draws), 1
            else:
                samples, used = self._plain_steps(samples, _leading(pending, Transform))
            del pending[:used]
        return samples  # type: ignore[no-any-return]

    def _stages_in_torch(self, samples: Any, stages: list[Stage]) -> tuple[Samples, int]:
        backend = self._backend
        while isinstance(stages[-1] if stages else None, Flip) and not _leading(stages, Flip):
            stages.pop()  # quicker on the whole batch, and DALI fuses them with what follows
        if isinstance(samples, Encoded):
            samples = samples.decoded()
        elif isinstance(samples, torch.Tensor):
            samples = samples.to(backend.device)  # blocking, so its buffer may be reused
        results = through_stages(samples, stages)
        return stacked(results, backend.allocate, backend.front is not None), len(stages)

    def _plain_steps(self, samples: Samples, steps: list[Transform]) -> tuple[Samples, int]:
        samples = stacked(samples, self._backend.allocate)
        if isinstance(samples, list):
            return _one_by_one(steps[0], samples), 1
        kind = Sample.of(samples)
        for step in steps:
            kind = step._result(kind)
        if isinstance(steps[0], Permute):  # a view, which the next step reads as it lies
            return steps[0]._apply(samples), 1
        return self._finished(samples, steps, [len(samples)])[0], len(steps)

    def _finished(
        self, slab: torch.Tensor, steps: list[Transform], sizes: list[int]
    ) -> list[torch.Tensor]:
        """Contiguous, on the device, and each with a storage of its own size."""
        if slab.device.type == "cpu":
            picked = Picked(as_array(slab), borrowed=not slab.is_contiguous())
            return self._backend.batches(picked, steps, sizes)
        for step in steps:
            slab = step._apply(slab)
        batches = own_batches(slab, sizes)
        return [b if b.untyped_storage().nbytes() == b.nbytes else b.clone() for b in batches]


def _one_by_one(step: Transform, samples: list[torch.Tensor]) -> list[torch.Tensor]:
    results = []
    for place, sample in enumerate(samples):
        try:
            results.append(step(sample[None])[0])
        except ValueError as error:
            channels = [Sample(one.dtype, tuple(one.shape[-3:-2])) for one in samples]
            if len(set(channels)) > 1:
                raise _unequal_error(kinds_of(samples), channels) from None
            raise SampleError(str(error), place=place) from None
    return results


def _leading(steps: Sequence[Any], kind: Any) -> list[Any]:
    return list(itertools.takewhile(lambda step: isinstance(step, kind), steps))


def _as_samples(rows: Any, takes_bytes: bool) -> Any:
    if isinstance(rows, torch.Tensor):
        return rows
    if not rows.dtype.hasobject:
        return as_tensor(rows)
    if takes_bytes and not holds_arrays(rows):
        return rows.tolist()
    arrays = [row if rows.ndim == 1 else np.stack(row.tolist()) for row in rows]
    native = (array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays)
    return [as_tensor(np.require(array, requirements=["C", "A", "W"])) for array in native]


def _joined(pieces: list[Samples], backend: Backend) -> Samples:
    if len(pieces) == 1:
        return pieces[0]
    tensors = [piece.to(backend.device) for piece in pieces if isinstance(piece, torch.Tensor)]
    if len(tensors) == len(pieces) and len(set(map(Sample.of, tensors))) == 1:
        return torch.cat(list(map(as_signed, tensors))).view(tensors[0].dtype)
    return [sample.to(backend.device) for piece in pieces for sample in piece]


def _unequal_error(
    kinds: list[Sample], compared: list[Sample], whole: str = "batch", cure: str = ""
) -> SampleError:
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
        f"it comes to {other.dtype} of shape {other.shape}, but the first of its {whole} to "
        f"{first.dtype} of shape {first.shape}. "
        + (cure or "Add a crop or a Resize((height, width)), or use batch_size=1."),
        differs,
    )
