"""Class labels: from values to positions, and from positions to vectors."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Set
from typing import Any

import numpy as np
import torch

from ..errors import SampleError, nearest_first, whole_number
from ..rows.dtypes import RowType, objects
from .base import SlabTransform

_FEWEST_TO_SIFT = 1024
_SLOTS = 4093  # a prime, since addresses are evenly spaced


class Labels(SlabTransform):
    """Map texts or numbers to their int64 positions in ``classes``. Any other value is an error."""

    def __init__(self, classes: Iterable[Any]) -> None:
        if isinstance(classes, (str, bytes, Set)) and not hasattr(classes, "mapping"):
            raise TypeError(
                f"Labels takes a list of classes, whose order counts, not {classes!r:.80}. "
                "Use sorted() or list()."
            )
        self.classes = tuple(c.item() if hasattr(c, "item") else c for c in classes)
        self._of_text = all(c is None or isinstance(c, (str, bytes)) for c in self.classes)
        numeric = all(isinstance(c, (int, float)) and c == c for c in self.classes)
        if not self.classes or not (self._of_text or numeric):
            raise ValueError(f"Labels takes some texts or some numbers, not {self.classes!r:.200}")
        self._positions = {name: position for position, name in enumerate(self.classes)}
        if len(self._positions) < len(self.classes):
            ((repeated, _),) = Counter(self.classes).most_common(1)
            raise ValueError(f"Labels lists the class {repeated!r} more than once")
        self._tables: dict[tuple[torch.device, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}

    def __repr__(self) -> str:
        few = len(self.classes) <= 4
        return f"Labels({list(self.classes) if few else f'<{len(self.classes):,} classes>'})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": {}}

    def _of_list(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(self._encode(objects(values)))

    def _encode(self, values: np.ndarray) -> np.ndarray:
        few, places = _without_repeats(values.ravel())
        found = map(self._positions.get, few.tolist(), itertools.repeat(-1))
        positions = np.fromiter(found, np.int64, len(few))[places].reshape(values.shape)
        if (unknown := positions < 0).any():
            raise self._unknown(values[unknown][0], unknown)
        return positions

    def _result(self, sample: RowType) -> RowType:
        if self._of_text or sample.tensor_dtype.is_complex:
            raise ValueError(
                f"{self!r} cannot match its classes with {sample.tensor_dtype} values."
            )
        return sample.cast(torch.int64)

    def _apply(self, batch: torch.Tensor) -> torch.Tensor:
        ordered, positions = self._table(batch)
        values = batch.to(ordered.dtype).contiguous()
        places = torch.searchsorted(ordered, values).clamp_(max=len(ordered) - 1)
        if (unknown := ordered[places] != values).any():
            raise self._unknown(values[unknown][0].item(), unknown.cpu().numpy())
        return positions[places]

    def _table(self, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        key = (batch.device, batch.dtype)
        if key not in self._tables:
            whole = not batch.is_floating_point() and float not in map(type, self.classes)
            classes = torch.tensor(self.classes, dtype=torch.int64 if whole else torch.float64)
            if batch.is_floating_point():  # 0.1 means the nearest number that the data can hold
                classes = classes.where(classes.frac() == 0, classes.to(batch.dtype).double())
            ordered, positions = classes.sort()
            self._tables[key] = ordered.to(batch.device), positions.to(batch.device)
        return self._tables[key]

    def _unknown(self, value: Any, where: np.ndarray) -> SampleError:
        listed = nearest_first(str(value), map(str, self.classes[:1000]), most=10)
        return SampleError(
            f"Labels got {value!r:.80}, which is not among its classes: {listed}. Add it to them, "
            "or leave such rows out.",
            where,
        )


def _without_repeats(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Fewer objects, and each value's place among them. A table's equal texts are one object, so
    their addresses tell them apart with no Python for each."""
    if len(values) < _FEWEST_TO_SIFT or values.dtype != object:
        return values, slice(None)
    addresses = np.frombuffer(values.tobytes(), np.uintp)
    slots = (addresses % _SLOTS).view(np.intp)
    holders = np.full(_SLOTS, -1)
    holders[slots] = np.arange(len(values))
    used = holders >= 0
    places = (used.cumsum() - 1)[slots]
    others = np.flatnonzero(addresses[holders][slots] != addresses)  # their slot was taken
    kept = np.concatenate([holders[used], others])
    places[others] = np.arange(len(kept) - len(others), len(kept))
    return values[kept], places


class OneHot(SlabTransform):
    """Integers from 0 to ``count - 1`` as float32 vectors, along a new last axis."""

    def __init__(self, count: int) -> None:
        self.count = whole_number("count", count, least=1)

    def __repr__(self) -> str:
        return f"OneHot({self.count})"

    def _result(self, sample: RowType) -> RowType:
        if sample.tensor_dtype.is_floating_point or sample.tensor_dtype.is_complex:
            raise ValueError(
                f"{self!r} takes integers, not {sample.tensor_dtype}. Put Labels before it."
            )
        return RowType(np.dtype(np.float32), (*sample.shape, self.count))

    def _apply(self, batch: torch.Tensor) -> torch.Tensor:
        classes = batch.long()
        if (outside := (classes < 0) | (classes >= self.count)).any():
            raise SampleError(
                f"{self!r} takes classes from 0 to {self.count - 1}, but got "
                f"{classes[outside][0].item()}. Raise count, or put Labels before it.",
                outside.cpu().numpy(),
            )
        vectors = torch.zeros(*batch.shape, self.count, dtype=torch.float32, device=batch.device)
        return vectors.scatter_(-1, classes[..., None], 1.0)
