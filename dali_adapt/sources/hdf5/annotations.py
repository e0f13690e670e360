"""AnnData's categorical and nullable columns, which are kept in memory as a table's are."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...errors import DataError
from ...rows.conversion import decode_texts, delivered_type, exact_common_type
from ...rows.dtypes import OBJECT, RowType
from ...rows.ranges import edges_of
from ...storage.base import Watched
from ..column import Column
from ..column_parts import and_more, row_in_words
from .sparse import OpenDataset, text_attribute

_NULLABLE = ("nullable-integer", "nullable-boolean", "nullable-string-array")


class Annotation(NamedTuple):
    """One segment's column. Row ``r`` is ``values[codes[r]]``, and a code of -1 is missing."""

    label: str
    values: np.ndarray
    codes: np.ndarray
    files: tuple[Watched, ...]

    @property
    def length(self) -> int:
        return len(self.codes)


class EarlyCategorical(NamedTuple):
    """Before 0.8, anndata wrote the codes as a plain column, and the categories elsewhere."""

    codes: h5py.Dataset
    member: str | None  # before 0.7, all of obs was one compound dataset
    categories: h5py.Dataset

    @classmethod
    def at(cls, parent: h5py.Group, name: str, found: Any) -> EarlyCategorical | None:
        """``found`` is the identifier of what has that name, if anything has."""
        if isinstance(found, h5py.h5d.DatasetID) and h5py.h5a.exists(found, b"categories"):
            codes, member = h5py.Dataset(found), None
            link = codes.attrs["categories"]
            categories = codes.file[link] if isinstance(link, h5py.Reference) and link else None
        elif found is None and posixpath.dirname(name) in ("obs", "/obs"):
            table, member = posixpath.split(name)
            codes, categories = parent.get(table), parent.file.get(f"uns/{member}_categories")
            if not isinstance(codes, h5py.Dataset) or member not in (codes.dtype.names or ()):
                return None
        else:
            return None
        kind = (codes.dtype[member] if member else codes.dtype).kind
        fits = isinstance(categories, h5py.Dataset) and codes.ndim == 1 and kind in "iu"
        return cls(codes, member, categories) if fits else None

    def read(self, label: str, open_dataset: OpenDataset) -> Annotation:
        files = _files([self.codes, self.categories], open_dataset)
        codes = self.codes[self.member or ()]
        return _categorical(label, _values(self.categories, "categories", label), codes, files)


def is_annotation(group: h5py.Group) -> bool:
    return text_attribute(group, "encoding-type") in ("categorical", *_NULLABLE)


def read_annotation(group: h5py.Group, label: str, open_dataset: OpenDataset) -> Annotation:
    files = _files(group.values(), open_dataset)
    if text_attribute(group, "encoding-type") in _NULLABLE:
        values, mask = (_values(group.get(name), name, label) for name in ("values", "mask"))
        if mask.shape != values.shape or mask.dtype.kind not in "biu":
            raise _broken(
                label, f"it has {len(values):,} values, and {len(mask):,} {mask.dtype} as its mask"
            )
        return coded(label, values, files, mask != 0)
    categories, codes = group.get("categories"), _values(group.get("codes"), "codes", label)
    # With pandas' own type of strings, the categories are a nullable column themselves.
    categories = categories.get("values") if isinstance(categories, h5py.Group) else categories
    return _categorical(label, _values(categories, "categories", label), codes, files)


def _files(members: Iterable[Any], open_dataset: OpenDataset) -> tuple[Watched, ...]:
    """Opening also loads the plug-ins that filters need."""
    datasets = [one for one in members if isinstance(one, h5py.Dataset) and one.shape]
    return tuple(dict.fromkeys(file for one in datasets for file in open_dataset(one).files))


def _categorical(
    label: str, values: np.ndarray, codes: np.ndarray, files: tuple[Watched, ...]
) -> Annotation:
    if codes.dtype.kind not in "iu":
        raise _broken(label, f"its codes are {codes.dtype}, not integers")
    if (outside := (codes < -1) | (codes >= len(values))).any():
        row = int(outside.argmax())
        raise _broken(
            label, f"row {row} has the code {codes[row]}, and there are {len(values):,} categories"
        )
    return Annotation(label, values, codes.astype(_code_type(len(values))), files)


def coded(
    label: str, values: np.ndarray, files: tuple[Watched, ...], missing: np.ndarray | None = None
) -> Annotation:
    """From a value for each row."""
    codes = np.arange(len(values), dtype=_code_type(len(values)))
    return Annotation(
        label, values, codes if missing is None else np.where(missing, -1, codes), files
    )


class AnnotationColumn(Column):
    """Each segment has categories of its own. A missing value is None, or NaN among floats."""

    takes_any_order = True

    def __init__(self, field: str, parts: Sequence[Annotation], lengths: Sequence[int]) -> None:
        parts = [p._replace(codes=p.codes[:n]) for p, n in zip(parts, lengths, strict=True)]
        dtype = _common_type(parts)
        super().__init__(and_more(parts[0].label, len(parts)), RowType(dtype, ()), sum(lengths))
        self._labels, self._edges = [part.label for part in parts], edges_of(lengths)
        self._files = list(dict.fromkeys(file for part in parts for file in part.files))
        missing = np.array([None if dtype == OBJECT else np.nan] * (dtype.kind in "fcO"), dtype)
        used = [part.values if (part.codes >= 0).any() else missing[:0] for part in parts]
        self._values = np.concatenate([*(one.astype(dtype) for one in used), missing])
        self._codes = np.empty(self.length, _code_type(len(self._values)))
        firsts = edges_of(list(map(len, used)))
        for part, first, start in zip(parts, firsts, self._edges, strict=False):
            if not len(missing) and (part.codes < 0).any():
                raise _missing_error(field, part, dtype)
            own = np.where(part.codes < 0, -1, part.codes.astype(np.int64) + first)
            self._codes[start : start + part.length] = own

    def described(self) -> list[str]:
        return ["a column of AnnData, kept in memory"]

    def stored_at(self, row: int) -> str:
        return row_in_words(self._edges, row, lambda number: self._labels[number])

    def files(self, rows: np.ndarray | None = None) -> Iterable[Watched]:
        """Reading needs none, but a source that is unpickled does."""
        return self._files if rows is None else ()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._values[self._codes[rows]]


def _values(dataset: Any, name: str, label: str) -> np.ndarray:
    if not isinstance(dataset, h5py.Dataset) or dataset.ndim != 1:
        raise _broken(label, f"it has no dataset {name!r} with one axis")
    if h5py.check_string_dtype(dataset.dtype):
        return decode_texts(dataset[()])
    if dataset.dtype.kind not in "biufc":
        raise _broken(label, f"its {name} are neither numbers nor text")
    return np.asarray(dataset[()], delivered_type(dataset.dtype, f"The {label}"))


def _code_type(count: int) -> np.dtype[Any]:
    return np.min_scalar_type(-count - 1)


def _common_type(parts: Sequence[Annotation]) -> np.dtype[Any]:
    """A column whose values are all missing does not tell its type."""
    first, *others = filled = [part for part in parts if (part.codes >= 0).any()] or list(parts[:1])
    texts = [part.values.dtype == OBJECT for part in filled]
    if all(texts):
        return OBJECT
    if not any(texts) and (dtype := exact_common_type([p.values for p in filled])) is not None:
        return dtype
    other = next(part for part in others if part.values.dtype != first.values.dtype)
    own, others_own = (
        "text" if p.values.dtype == OBJECT else p.values.dtype for p in (first, other)
    )
    raise DataError(
        f"The segments disagree: the {first.label} holds {own}, but the {other.label} holds "
        f"{others_own}, and no type holds all of the values. Narrow path= or group=."
    )


def _broken(label: str, cause: str) -> DataError:
    return DataError(f"The {label} is broken: {cause}. Write it again, or leave it out.")


def _missing_error(field: str, part: Annotation, dtype: np.dtype[Any]) -> DataError:
    name = field.rpartition("/")[2]
    return DataError(
        f"The {part.label} has no value in row {(part.codes < 0).argmax()}, which a tensor of "
        f"{dtype} cannot show. Say what it becomes with TableSource(adata.obs, {name!r}, "
        f"fill={{{name!r}: 0}}), and join that to the other fields in a StackDataset."
    )
