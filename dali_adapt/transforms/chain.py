"""One field's steps, sorted by where they run."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import DataError, SampleError
from ..order.augmentation import Numbering
from ..rows.dtypes import RowType, as_array, as_tensor, numpy_type, torch_type
from ..rows.ragged import Packed
from ..rows.ranges import edges_of, range_of
from . import Cast, CodePoints, Dali, DecodeImage, Labels, OneHot, Pad
from .base import Sample, SampleTransform, Transform
from .image import ImageTransform

Step = Callable[[Any], Any]


class Program:
    """Our own leading transforms run ahead of the loop, in reader threads: ``encoder``, ``early``,
    ``pad``, ``after_pad``; or ``by_sample``, where some of them treat each sample in its own way.
    From the first callable on, steps run ``late``, on the caller's thread.
    """

    def __init__(self, label: str, steps: Sequence[Step]) -> None:
        self.label = label
        self.steps = steps
        rest: list[Any] = list(steps)
        first = rest[0] if rest else None
        encodes = type(first) is CodePoints or (type(first) is Labels and first._of_text)
        self.encoder: CodePoints | Labels | None = rest.pop(0) if encodes else None
        self.by_sample = () if encodes else _take_by_sample(rest)
        self.early = _take_leading(rest)
        pads = rest and type(rest[0]) is Pad and not self.by_sample
        self.pad: Pad | None = rest.pop(0) if pads else None
        self.after_pad = _take_leading(rest) if self.pad else ()
        self.late: list[Step] = rest
        self._samples: dict[tuple[Any, ...], list[Sample]] = {}

    @property
    def runs_ahead(self) -> bool:
        return len(self.late) < len(self.steps)

    @property
    def pads_late(self) -> bool:
        return bool(self.late) and isinstance(self.late[0], Pad)

    @property
    def draws_late(self) -> bool:
        return any(isinstance(step, SampleTransform) for step in self.late)

    def check(self, kind: RowType) -> None:
        """Refuse steps that cannot work on such rows."""
        if self.by_sample:
            self._check_by_sample(kind)
            return
        if kind.is_text != bool(self.encoder) and self.runs_ahead:
            raise ValueError(
                f"{self.steps[0]!r} takes text, but {self.label} is {kind}."
                if self.encoder
                else f"{self.steps[0]!r} takes numbers, but {self.label} is text. Put "
                "T.CodePoints or T.Labels before it, or use a callable: it gets the batch's list."
            )
        if not kind.dtype.hasobject:
            samples = self.samples(self.early, Sample(torch_type(kind.dtype), kind.shape))
            if self.pad:
                with self.naming_the_field():
                    self.pad(torch.empty((1, *samples[-1].shape), dtype=samples[-1].dtype))

    def samples(self, steps: Sequence[Transform], first: Sample) -> list[Sample]:
        """A sample before the steps, and after each."""
        known = self._samples.get(key := (*steps, first))
        if known is None:
            with self.naming_the_field():
                known = list(
                    itertools.accumulate(steps, lambda s, one: one._result(s), initial=first)
                )
            self._samples = {key: known}  # only the last, since shapes may keep changing
        return known

    def encode(self, texts: np.ndarray) -> np.ndarray | Packed:
        with self.naming_the_field():
            return texts if self.encoder is None else self.encoder._encode(texts)

    def after_encoding(self) -> Program:
        rest = copy.copy(self)
        rest.encoder, rest.steps = None, self.steps[bool(self.encoder) :]
        return rest

    @property
    def early_is_elementwise(self) -> bool:
        return all(isinstance(step, (Cast, Labels, OneHot)) for step in self.early)

    def run_early(self, packed: Packed) -> Packed:
        """On variable-length rows: on all at once where that means the same."""
        if not self.early:
            return packed
        packed = packed.compacted()
        edges = edges_of(packed.lengths.ravel())
        rows = np.empty(packed.lengths.shape, object)
        with self.naming_the_field():
            if self.early_is_elementwise:
                try:
                    return Packed(self._early(packed.values), packed.starts, packed.lengths)
                except SampleError as error:
                    holder = range_of(edges, np.array(error.place))
                    error.place = int(np.unravel_index(holder, rows.shape)[0])
                    raise
            for place, row in zip(
                np.ndindex(rows.shape), np.split(packed.values, edges[1:-1]), strict=True
            ):
                rows[place] = self._early(row[None])[0]
            return Packed.of(rows)

    def run_late(self, value: Any, place: Step, numbering: Numbering | None) -> Any:
        """``place`` moves what a callable made to the loader's device."""
        lengths = None
        if self.pad and self.pad.return_lengths:
            value, lengths = value
        for step in self.late:
            if numbering is not None and isinstance(step, SampleTransform) and _is_ours(step):
                try:
                    value = step._with_draws(value, numbering.draws(len(value)))
                except SampleError as error:
                    raise self.bad_row(error, numbering.rows) from None
            else:
                value = step(value)
            if isinstance(step, Pad) and step.return_lengths:
                value, lengths = value
            value = place(value)
        return value if lengths is None else (value, lengths)

    def all_late(self) -> Program:
        """For values that only torch can work on."""
        late = Program(self.label, ())
        late.steps = late.late = list(self.steps)
        return late

    @contextmanager
    def naming_the_field(self) -> Iterator[None]:
        try:
            yield
        except SampleError:
            raise  # named by whoever knows its row
        except ValueError as error:
            kind = DataError if isinstance(error, DataError) else ValueError
            raise kind(f"The transform of {self.label} does not fit: {error}") from None

    def bad_row(self, error: SampleError, rows: Any, stored_at: str = "") -> DataError:
        known = isinstance(rows, (np.ndarray, list, tuple, range)) and error.place < len(rows)
        where = f"Row {rows[error.place]}" if known else f"Sample {error.place} of a batch"
        aside = f", which is {stored_at}," if stored_at else ""
        return DataError(f"{where} of {self.label}{aside} does not fit its transform: {error}")

    def _check_by_sample(self, kind: RowType) -> None:
        first = self.by_sample[0]
        if kind.is_text and not isinstance(first, (DecodeImage, Dali)):
            raise ValueError(
                f"{first!r} takes numbers, but {self.label} is text or bytes. If those are JPEG or "
                "PNG files, put T.DecodeImage() first."
            )
        if kind.dtype.hasobject:
            return
        if isinstance(first, DecodeImage) and not (kind.dtype.itemsize == 1 and kind.shape):
            raise ValueError(f"{first!r} takes a file's bytes, but {self.label} is {kind}.")
        sample = Sample(torch_type(kind.dtype), kind.shape)
        try:
            for step in self.by_sample:
                if isinstance(step, ImageTransform):
                    sample = step._result(sample)
                elif isinstance(step, Transform):
                    sample = self.samples([step], sample)[-1]
                else:
                    return  # only running it tells
        except SampleError as error:
            raise DataError(f"The transform of {self.label} does not fit: {error}") from None

    def _early(self, batch: np.ndarray) -> np.ndarray:
        for step in self.early:
            batch = as_array(step(as_tensor(batch)))
        return batch


def _runs_on_slabs(step: Any) -> bool:
    if not isinstance(step, Transform) or type(step).__call__ is not Transform.__call__:
        return False
    return not isinstance(step, Cast) or numpy_type(step.dtype) is not None  # float8 and the like


def _treats_each_sample(step: Any) -> bool:
    return isinstance(step, SampleTransform) and _is_ours(step)


def _is_ours(step: SampleTransform) -> bool:
    """A subclass with a ``__call__`` of its own is a callable like any other."""
    return type(step).__call__ is SampleTransform.__call__


def _take_leading(steps: list[Any]) -> tuple[Transform, ...]:
    leading = tuple(itertools.takewhile(_runs_on_slabs, steps))
    del steps[: len(leading)]
    return leading


def _take_by_sample(steps: list[Any]) -> tuple[Any, ...]:
    leading: list[Any] = []
    for step in steps:
        ours = _runs_on_slabs(step) or _treats_each_sample(step)
        if not ours or (leading and isinstance(step, DecodeImage)):
            break
        leading.append(step)
    if not any(map(_treats_each_sample, leading)):
        return ()
    del steps[: len(leading)]
    return tuple(leading)
