"""One field's steps: which of them run ahead of the loop, and which rows they fit."""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch

from ..errors import DataError, SampleError
from ..order.augmentation import SampleNumbers
from ..rows.dense import DenseRows
from ..rows.dtypes import RowType, as_tensor, numpy_type
from ..rows.ragged import RaggedRows
from ..rows.slab import Rows
from ..runtime.allowance import bytes_left, reserve
from . import Cast, CodePoints, Dali, DecodeImage, Labels, Normalize, Pad, Permute, PerSample
from .base import SampleTransform, SlabTransform
from .draws import DrawWatch
from .image import ImageTransform
from .lists import encoded_texts

Step = Callable[[Any], Any]

_CODE_POINT_BYTES = 8
_BYTES_LOOKED_AT, _MOST_ROWS_LOOKED_AT = 1 << 20, 256


class TransformChain:
    """Our own leading transforms run ``in_reader`` threads, ahead of the loop. From the first
    callable on, steps run ``in_caller``, on the loop's thread.

    Those in the reader are either ``by_sample``, where some treat each sample in its own way, or
    else steps for whole slabs, among which may be an ``encoder`` of text and then a ``pad``.

    A chain with per-sample ``functions`` only says how it is cut: each of those has a chain
    ``before`` it, which runs on the host, and the ``last`` chain makes batches of what they return.
    """

    def __init__(self, label: str, steps: Sequence[Step]) -> None:
        self.label = label
        self.steps = steps
        cuts = [place for place, step in enumerate(steps) if is_per_sample(step)]
        self.functions = [cast(PerSample, steps[place]) for place in cuts]
        edges = itertools.pairwise([-1, *cuts, len(steps)]) if cuts else ()
        self._parts = [TransformChain(label, steps[start + 1 : stop]) for start, stop in edges]
        rest: list[Any] = [] if cuts else list(steps)
        first = rest[0] if rest else None
        encodes = type(first) is CodePoints or (type(first) is Labels and first._of_text)
        self.encoder: CodePoints | Labels | None = rest.pop(0) if encodes else None
        self.by_sample = not encodes and _take_by_sample(rest)
        self.before_pad = _take_leading(rest)  # all steps for slabs, where there is no pad
        pads = rest and type(rest[0]) is Pad and not self.by_sample
        self.pad: Pad | None = rest.pop(0) if pads else None
        self.after_pad = _take_leading(rest)
        self.in_caller: list[Step] = self.last.in_caller if cuts else rest
        self.pads_later = any(isinstance(step, Pad) for step in self.in_caller)
        self.watches: dict[int, DrawWatch] = {}  # by id, for steps that several fields share
        self.unchecked_normalize = _normalize_of_fractions(self.in_reader)

    @property
    def before(self) -> list[TransformChain]:
        return self._parts[:-1]

    @property
    def last(self) -> TransformChain:
        return self._parts[-1] if self._parts else self

    @property
    def needs_host_rows(self) -> bool:
        """Whether rows that a cache keeps on the device would be of no use to it."""
        encodes_rows = isinstance(self.encoder, CodePoints) and not self.pad
        return bool(self.functions) or (self.pads_later and encodes_rows)

    @property
    def in_reader(self) -> Sequence[Any]:
        return self.steps[: len(self.steps) - len(self.in_caller)]

    @property
    def decodes(self) -> bool:
        return self.by_sample and isinstance(self.steps[0], DecodeImage)

    @property
    def pads_in_caller(self) -> bool:
        return bool(self.in_caller) and isinstance(self.in_caller[0], Pad)

    @property
    def is_random_in_caller(self) -> bool:
        return any(isinstance(step, SampleTransform) for step in self.in_caller)

    def check(self, kind: RowType) -> None:
        """Refuse steps that cannot work on such rows."""
        if self.functions:
            self.before[0].check(kind)
            return
        if self.by_sample:
            self._check_by_sample(kind)
            return
        if kind.is_text != bool(self.encoder) and self.in_reader:
            raise ValueError(
                f"{self.steps[0]!r} takes text, but {self.label} is {kind}."
                if self.encoder
                else f"{self.steps[0]!r} takes numbers, but {self.label} is text. Put "
                "T.CodePoints or T.Labels before it, or use a callable: it gets the batch's list."
            )
        if not kind.dtype.hasobject:
            with self.naming_the_field():
                kind = types_through(self.before_pad, kind)[-1]
                if self.pad:
                    self.pad(torch.empty((1, *kind.shape), dtype=kind.tensor_dtype))

    def check_range(self, rows: Rows) -> None:
        """Show the first rows to a Normalize whose statistics are for values from 0 to 1."""
        if (normalize := self.unchecked_normalize) is None or not rows.length:
            return
        if self.decodes:
            normalize._check_mean(math.inf, f"the decoded pixels of {self.label}")
        elif not rows.row_type.is_text:
            normalize._check_mean(_sampled_mean(rows), f"values of {self.label}")
        self.unchecked_normalize = None

    def encode(self, rows: Rows) -> Rows:
        if self.encoder is None:
            return rows
        texts = rows.gather()
        if isinstance(self.encoder, CodePoints) and bytes_left() < math.inf:
            reserve(_CODE_POINT_BYTES * sum(map(operator.length_hint, texts.flat)))
        with self.naming_the_field():
            encoded = encoded_texts(self.encoder, texts)
        return encoded if isinstance(encoded, RaggedRows) else DenseRows(encoded)

    def after_encoding(self) -> TransformChain:
        rest = copy.copy(self)
        if self.encoder is not None:
            rest.encoder, rest.steps = None, self.steps[1:]
        return rest

    def run_in_caller(self, value: Any, place: Step, sample_numbers: SampleNumbers | None) -> Any:
        """``place`` moves what a callable made to the loader's device."""

        def call(step: Step, value: Any) -> Any:
            if sample_numbers is None or not _treats_each_sample(step):
                watch = self.watches.get(id(step))
                return step(value) if watch is None else watch.call(step, value)
            try:
                randomness = sample_numbers.randomness(len(value))
                return cast(SampleTransform, step)._with_randomness(value, randomness)
            except SampleError as error:
                raise self.bad_row(error, sample_numbers.rows) from None

        if self.last.by_sample and type(value) is list and not self.pads_in_caller:
            value = place(value)  # samples that differ, for a callable before Pad
        return self.call_steps(slice(len(self.in_reader), None), value, call, place)

    def call_steps(
        self, some: slice, value: Any, call: Callable[[Step, Any], Any], place: Step
    ) -> Any:
        """On a whole batch. The lengths or mask of a Pad go past the steps that follow it."""
        beside, steps = None, self.steps[some]
        if some.start and any(map(_gives_a_pair, self.steps[: some.start])):
            value, beside = value
        for step, following in itertools.zip_longest(steps, steps[1:]):
            value = call(step, value)
            if _gives_a_pair(step):
                value, beside = value
                beside = beside if gives_lengths(step) else place(beside)
            if not isinstance(following, Pad):  # one upload is quicker than one for each row
                value = place(value)
        return value if beside is None else (value, beside)

    def all_in_caller(self) -> TransformChain:
        """For values that only torch can work on."""
        chain = TransformChain(self.label, ())
        chain.steps = chain.in_caller = list(self.steps)
        chain.watches, chain.pads_later = self.watches, self.pads_later
        return chain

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
        return misfit(self.name_row(error.place, rows, stored_at), error)

    def name_row(self, place: int, rows: Any, stored_at: str = "") -> str:
        """As the subject of a sentence."""
        known = isinstance(rows, (np.ndarray, list, tuple, range)) and place < len(rows)
        where = f"Row {rows[place]}" if known else f"Sample {place} of a batch"
        return f"{where} of {self.label}" + (f", which is {stored_at}," if stored_at else "")

    def _check_by_sample(self, kind: RowType) -> None:
        first = self.steps[0]
        if kind.is_text and not isinstance(first, (DecodeImage, Dali)):
            raise ValueError(
                f"{first!r} takes numbers, but {self.label} is text or bytes. If those are JPEG or "
                "PNG files, put T.DecodeImage() first."
            )
        if kind.dtype.hasobject:
            return
        if self.decodes and not (kind.dtype.itemsize == 1 and kind.shape):
            raise ValueError(f"{first!r} takes a file's bytes, but {self.label} is {kind}.")
        try:
            with self.naming_the_field():  # of the other steps, only running them tells
                types_through(leading(self.in_reader, (ImageTransform, SlabTransform)), kind)
        except SampleError as error:
            raise DataError(f"The transform of {self.label} does not fit: {error}") from None


def misfit(row: str, error: BaseException) -> DataError:
    return DataError(f"{row} does not fit its transform: {error}")


def types_through(steps: Sequence[Any], first: RowType) -> list[RowType]:
    """A row's type before the steps, and after each. Raises ValueError where one does not fit."""
    return list(itertools.accumulate(steps, lambda kind, step: step._result(kind), initial=first))


def leading(steps: Sequence[Any], kind: Any) -> list[Any]:
    return list(itertools.takewhile(lambda step: isinstance(step, kind), steps))


def gives_lengths(step: Step) -> bool:
    return isinstance(step, Pad) and step.return_lengths


def is_per_sample(step: Any) -> bool:
    return isinstance(step, PerSample) and _treats_each_sample(step)


def _gives_a_pair(step: Step) -> bool:
    return isinstance(step, Pad) and (step.return_lengths or step.return_mask)


def _normalize_of_fractions(steps: Sequence[Any]) -> Normalize | None:
    """One that gets the stored values, or a file's pixels, and expects them to be from 0 to 1."""
    for step in steps:
        if isinstance(step, Normalize):
            return step if step._expects_fractions else None
        is_photo = isinstance(step, DecodeImage) and step.mode != "UNCHANGED"  # else maybe a mask
        is_number = isinstance(step, Cast) and step.dtype != torch.bool
        if not (is_photo or is_number or isinstance(step, (Permute, ImageTransform, Pad))):
            return None
    return None


def _sampled_mean(rows: Rows) -> float:
    count = min(_MOST_ROWS_LOOKED_AT, _BYTES_LOOKED_AT * rows.length // max(1, rows.nbytes) + 1)
    some = rows.take(slice(None, None, -(-rows.length // count)))
    if isinstance(some, RaggedRows):
        values = some.values[:_BYTES_LOOKED_AT] if some.on_device else some.compacted().values
    else:
        values = some.lent().gather()
    tensor = values if isinstance(values, torch.Tensor) else as_tensor(values)
    return math.nan if tensor.is_complex() else float(tensor.float().nanmean())


def _runs_on_slabs(step: Any) -> bool:
    if not isinstance(step, SlabTransform) or type(step).__call__ is not SlabTransform.__call__:
        return False
    return not isinstance(step, Cast) or numpy_type(step.dtype) is not None  # float8 and the like


def _treats_each_sample(step: Any) -> bool:
    """A subclass with a ``__call__`` of its own is a callable like any other."""
    return isinstance(step, SampleTransform) and type(step).__call__ is SampleTransform.__call__


def _take_leading(steps: list[Any]) -> tuple[SlabTransform, ...]:
    taken = tuple(itertools.takewhile(_runs_on_slabs, steps))
    del steps[: len(taken)]
    return taken


def _take_by_sample(steps: list[Any]) -> bool:
    count = 0
    for step in steps:
        ours = _runs_on_slabs(step) or _treats_each_sample(step)
        if not ours or (count and isinstance(step, DecodeImage)):
            break
        count += 1
    if found := any(map(_treats_each_sample, steps[:count])):
        del steps[:count]
    return found
