"""Class labels: from values to positions, and from positions to vectors."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Set
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..errors import DataError, SampleError, nearest_first, whole_number
from ..rows.dtypes import RowType, objects
from ..rows.ragged import RaggedRows
from ..rows.slab import Rows
from ..sources.scan import scan_rows
from ..sources.wrappers import require_reader
from .base import SlabTransform, as_numbers

ClassValue = str | bytes | float | np.generic | torch.Tensor | None

_FEWEST_TO_SIFT = 1024
_SLOTS = 4093  # a prime, since addresses are evenly spaced


class Labels(SlabTransform):
    """Turn strings or numbers into class numbers: their int64 positions in `classes`.

    `Labels.fit` finds the classes in a source.

    Args:
        classes: The distinct values, in the order of their class numbers. They are either all
            strings or bytes, or all numbers.
        unknown: The class number for any other value. With None, such a value raises a
            `DataError` that names its row.

    Attributes:
        classes: The values as a tuple, so that `classes[number]` turns a prediction back.

    Raises:
        TypeError: If `classes` is a single string, or a set, which has no order.
        ValueError: If `classes` is empty, repeats a value, or mixes strings and numbers.

    Examples:
        >>> from dali_adapt import transforms as T
        >>> T.Labels(["cat", "dog"], unknown=-100)(["dog", "eel"]).tolist()
        [1, -100]
    """

    unknown: int | None = None  # older pickles lack it

    def __init__(self, classes: Iterable[ClassValue], *, unknown: int | None = None) -> None:
        self.unknown = _checked_unknown(unknown)
        is_dict_view = hasattr(classes, "mapping")  # a Set too, but one that has an order
        if isinstance(classes, (str, bytes, Set)) and not is_dict_view:
            raise TypeError(
                f"Labels takes a list of classes, whose order counts, not {classes!r:.80}. "
                "Use sorted() or list()."
            )
        self.classes: tuple[Any, ...] = tuple(map(_as_python, classes))
        self._of_text = all(c is None or isinstance(c, (str, bytes)) for c in self.classes)
        numeric = all(isinstance(c, (int, float)) and not _is_missing(c) for c in self.classes)
        if not self.classes or not (self._of_text or numeric):
            raise ValueError(f"Labels takes some texts or some numbers, not {self.classes!r:.200}")
        self._positions = {name: position for position, name in enumerate(self.classes)}
        if len(self._positions) < len(self.classes):
            ((repeated, _),) = Counter(self.classes).most_common(1)
            raise ValueError(f"Labels lists the class {repeated!r} more than once")
        self._tables: dict[tuple[torch.device, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}

    @classmethod
    def fit(cls, source: Dataset[Any], field: str | int, *, unknown: int | None = None) -> Labels:
        """Make a `Labels` whose classes are the sorted distinct values of a field.

        The field is read once. Missing values (None and NaN) do not become a class.

        Args:
            source: A source or a `TensorDataset`, or a `Subset`, `ConcatDataset` or `StackDataset`
                of those.
            field: The field's name or position.
            unknown: The class number for missing values, and for values that `source` does not
                have. With None, such values raise `DataError`.

        Returns:
            The transform. Its attribute `classes` holds the values that were found.

        Raises:
            TypeError: If `source` is an ordinary Dataset.
            ValueError: If `source` has no such field.
            DataError: If the field has no values, or has a missing value while `unknown` is None.

        Examples:
            >>> from dali_adapt import ArraySource
            >>> from dali_adapt import transforms as T
            >>> T.Labels.fit(ArraySource({"pet": ["dog", "cat", "dog"]}), "pet").classes
            ('cat', 'dog')
        """
        reader, unknown = require_reader(source, "Labels.fit"), _checked_unknown(unknown)
        index = reader.fields.indices_of(field, "Labels.fit")[0]
        label, found = reader.labels[index], set[Any]()
        for rows, (read,) in scan_rows(reader, [index]):
            distinct = _distinct(read, label)
            present = {value for value in distinct if not _is_missing(value)}
            if len(present) < len(distinct) and unknown is None:
                raise DataError(
                    f"Row {rows[_first_missing(read)]} of {label} has a missing value, which is no "
                    "class. Pass unknown= to give it a number. A table or SQL source can also "
                    "replace it, with fill=."
                )
            found |= present
        if not found:
            raise DataError(f"Labels.fit needs data, but {label} has no values.")
        return cls(sorted(found, key=lambda one: (isinstance(one, bytes), one)), unknown=unknown)

    def __repr__(self) -> str:
        few = len(self.classes) <= 4
        classes = list(self.classes) if few else f"<{len(self.classes):,} classes>"
        return f"Labels({classes}{'' if self.unknown is None else f', unknown={self.unknown}'})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": {}}

    def _of_list(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(self._encode(objects(values)))

    def _encode(self, values: np.ndarray) -> np.ndarray:
        few, places = _without_repeats(values.ravel())
        other = -1 if self.unknown is None else self.unknown
        found = map(self._positions.get, few.tolist(), itertools.repeat(other))
        positions = np.fromiter(found, np.int64, len(few))[places].reshape(values.shape)
        if self.unknown is None and (unknown := positions < 0).any():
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
        unknown = ordered[places] != values
        if self.unknown is not None:
            return positions[places].masked_fill_(unknown, self.unknown)
        if unknown.any():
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
            "or leave such rows out, or pass unknown= to give other values a number.",
            where,
        )


def _as_python(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _checked_unknown(unknown: Any) -> int | None:
    number = None if unknown is None else whole_number("unknown", unknown)
    if number is not None and not -(2**63) <= number < 2**63:
        raise ValueError(f"unknown must fit in int64, and {number} does not")
    return number


def _distinct(rows: Rows, label: str) -> list[Any]:
    values = rows.compacted().values if isinstance(rows, RaggedRows) else rows.gather().ravel()
    while values.size and isinstance(values[0], list):  # the texts of whole segments
        values = objects(list(itertools.chain.from_iterable(values)))
    if values.dtype == object:
        return list(set(_without_repeats(values)[0].tolist()))
    if values.dtype.kind == "c":
        raise DataError(f"Labels.fit takes text or real numbers, but {label} is {values.dtype}.")
    return list(np.unique(as_numbers(values)).tolist())


def _is_missing(value: Any) -> bool:
    return value is None or value != value


def _first_missing(rows: Rows) -> int:
    def has_one(value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return any(map(has_one, as_numbers(value).flat))
        return any(map(has_one, value)) if isinstance(value, list) else _is_missing(value)

    return next(place for place, row in enumerate(as_numbers(rows.gather())) if has_one(row))


def _without_repeats(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Return fewer objects, and each value's place among them.

    A table's equal texts are one object, so their addresses tell them apart with no Python for
    each.
    """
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
    """Turn class numbers into float32 one-hot vectors, along a new last axis.

    The field must hold integers from 0 to `count - 1`. Any other integer raises a `DataError` that
    names its row. For other values, put `Labels` first.

    Args:
        count: The number of classes, which is the length of the vectors.

    Raises:
        TypeError: If `count` is not an integer.
        ValueError: If `count` is less than 1.

    Examples:
        >>> import torch
        >>> from dali_adapt import transforms as T
        >>> T.OneHot(3)(torch.tensor([2, 0])).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """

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
