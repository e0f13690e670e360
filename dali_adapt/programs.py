"""The ``transform`` argument, as a program of steps for each field of a batch."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .errors import DataError, SampleError, warn
from .packed import Packed
from .rows import edges_of, range_of
from .sources.fields import Fields
from .transforms import Cast, CodePoints, Labels, OneHot, Pad
from .transforms.base import Sample, Transform
from .values import RowType, as_array, as_tensor, numpy_type, torch_type

Step = Callable[[Any], Any]

_RANDOM_TORCHVISION = ("Rand", "Augment", "AugMix", "Jitter", "GaussianBlur", "Elastic")


class Program:
    """Our own leading transforms run ahead of the loop, in reader threads: ``encoder``, ``early``,
    ``pad``, ``after_pad``. From the first callable on, steps run ``late``, on the caller's thread.
    """

    def __init__(self, label: str, steps: Sequence[Step]) -> None:
        self.label = label
        self.steps = steps
        rest: list[Any] = list(steps)
        first = rest[0] if rest else None
        encodes = type(first) is CodePoints or (type(first) is Labels and first._of_text)
        self.encoder: CodePoints | Labels | None = rest.pop(0) if encodes else None
        self.early = _take_leading(rest)
        self.pad: Pad | None = rest.pop(0) if rest and type(rest[0]) is Pad else None
        self.after_pad = _take_leading(rest) if self.pad else ()
        self.late: list[Step] = rest

    @property
    def runs_ahead(self) -> bool:
        return len(self.late) < len(self.steps)

    def check(self, kind: RowType) -> None:
        """Refuse steps that cannot work on such rows."""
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
        with self.naming_the_field():
            return list(itertools.accumulate(steps, lambda s, step: step._result(s), initial=first))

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

    def run_late(self, value: Any, place: Step) -> Any:
        """``place`` moves what a callable made to the loader's device."""
        lengths = None
        if self.pad and self.pad.return_lengths:
            value, lengths = value
        for step in self.late:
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

    def bad_row(self, error: SampleError, rows: np.ndarray | None) -> DataError:
        where = f"Sample {error.place} of a batch" if rows is None else f"Row {rows[error.place]}"
        return DataError(f"{where} of {self.label} does not fit its transform: {error}")

    def _early(self, batch: np.ndarray) -> np.ndarray:
        for step in self.early:
            batch = as_array(step(as_tensor(batch)))
        return batch


def _take_leading(steps: list[Any]) -> tuple[Transform, ...]:
    leading = []
    while steps and isinstance(step := steps[0], Transform):
        if type(step).__call__ is not Transform.__call__:
            break
        if isinstance(step, Cast) and numpy_type(step.dtype) is None:  # float8 and the like
            break
        leading.append(steps.pop(0))
    return tuple(leading)


def steps_by_key(transform: Any) -> dict[Any, list[Step]]:
    """The ``transform`` argument, checked and in one form."""
    if transform is None:
        return {}
    by_key = {}
    for key, given in (transform if isinstance(transform, Mapping) else {0: transform}).items():
        by_key[key] = list(given) if isinstance(given, (list, tuple)) else [given]
        for step in by_key[key]:
            _check_step(step, key)
    return by_key


def programs_for(
    by_key: Mapping[Any, list[Step]], fields: Fields, label: Callable[[int], str]
) -> list[Program]:
    by_slot: list[list[Step]] = [[] for _ in fields.entries]
    for key, steps in by_key.items():
        named = key if isinstance(key, tuple) and key not in fields.keys else (key,)
        for slot in dict.fromkeys(s for field in named for s in fields.slots(field, "transform")):
            by_slot[slot] += steps
    return [Program(label(slot), steps) for slot, steps in enumerate(by_slot)]


def _check_step(step: Any, key: Any) -> None:
    if isinstance(step, type) and issubclass(step, (Transform, Pad, CodePoints)):
        raise TypeError(f"transform[{key!r}] is the class {step.__name__}; call it to make one")
    if not callable(step):
        raise TypeError(f"transform[{key!r}] must be a callable or a list of them, not {step!r}")
    if name := _random_torchvision_name(step):
        warn(
            f"transform[{key!r}] holds torchvision's {name}. A callable gets a whole batch, so all "
            "samples of a batch will share one random draw."
        )


def _random_torchvision_name(step: Any) -> str | None:
    kind = type(step)
    if kind.__module__.startswith("torchvision") and any(
        word in kind.__name__ for word in _RANDOM_TORCHVISION
    ):
        return kind.__name__
    inner = step if isinstance(step, torch.nn.Sequential) else getattr(step, "transforms", ())
    if not isinstance(inner, (list, tuple, torch.nn.Sequential)):
        return None
    return next(filter(None, map(_random_torchvision_name, inner)), None)
