"""The ``transform`` argument, as a program of steps for each field of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .errors import DataError, warn
from .sources.fields import Fields
from .transforms import Cast, Pad
from .transforms.base import Sample, Transform
from .values import RowType, as_array, as_tensor, numpy_type, stack_ragged, torch_type

Step = Callable[[Any], Any]

_RANDOM_TORCHVISION = ("Rand", "Augment", "AugMix", "Jitter", "GaussianBlur", "Elastic")


class Program:
    """Our own leading transforms run early, in reader threads. From the first callable on, steps
    run late, on the caller's thread."""

    def __init__(self, label: str, steps: Sequence[Step]) -> None:
        self.label = label
        self.early = _leading(steps)
        rest = list(steps[len(self.early) :])
        self.pad: Pad | None = rest.pop(0) if rest and type(rest[0]) is Pad else None  # type: ignore[assignment]
        self.after_pad = _leading(rest) if self.pad else ()
        self.late = rest[len(self.after_pad) :]

    def check(self, kind: RowType) -> None:
        """Refuse steps that cannot work on such rows."""
        if kind.is_text and (self.early or self.pad):
            raise ValueError(
                f"{(*self.early, self.pad)[0]!r} takes numbers, but {self.label} is text. "
                "Use a callable: it gets the batch's list."
            )
        if not kind.dtype.hasobject:
            samples = self.samples(self.early, Sample(torch_type(kind.dtype), kind.shape))
            if self.pad:
                with self._naming_the_field():
                    self.pad(torch.empty((1, *samples[-1].shape), dtype=samples[-1].dtype))

    def samples(self, steps: Sequence[Transform], first: Sample) -> list[Sample]:
        """A sample before the steps, and after each."""
        with self._naming_the_field():
            return list(itertools.accumulate(steps, lambda s, step: step._result(s), initial=first))

    def joined(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """One batch of rows, ragged or not, as a new array; and the lengths that Pad returns."""
        if self.pad is None:
            return stack_ragged(rows, self.label), None
        outer = rows.shape if rows.dtype.hasobject else rows.shape[:1]
        listed = rows.ravel().tolist() if rows.dtype.hasobject else list(rows)
        with self._naming_the_field():
            for step in self.early:
                listed = [as_array(step(as_tensor(row[None].copy())))[0] for row in listed]
            padded, lengths = self.pad._pad(listed)
        padded = padded.reshape(*outer, *padded.shape[1:])
        return padded, lengths.reshape(outer) if self.pad.return_lengths else None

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

    @contextmanager
    def _naming_the_field(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            kind = DataError if isinstance(error, DataError) else ValueError
            raise kind(f"The transform of {self.label} does not fit: {error}") from None


def _leading(steps: Sequence[Step]) -> tuple[Transform, ...]:
    leading = []
    for step in steps:
        if not isinstance(step, Transform) or type(step).__call__ is not Transform.__call__:
            break
        if isinstance(step, Cast) and numpy_type(step.dtype) is None:  # float8 and the like
            break
        leading.append(step)
    return tuple(leading)


def steps_by_slot(transform: Any, fields: Fields) -> list[list[Step]]:
    by_slot: list[list[Step]] = [[] for _ in fields.entries]
    if transform is None:
        return by_slot
    for key, given in (transform if isinstance(transform, Mapping) else {0: transform}).items():
        steps = list(given) if isinstance(given, (list, tuple)) else [given]
        for step in steps:
            _check_step(step, key)
        named = key if isinstance(key, tuple) and key not in fields.keys else (key,)
        for slot in dict.fromkeys(s for field in named for s in fields.slots(field, "transform")):
            by_slot[slot] += steps
    return by_slot


def _check_step(step: Any, key: Any) -> None:
    if isinstance(step, type) and issubclass(step, (Transform, Pad)):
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
