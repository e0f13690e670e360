"""Fields with one value for each segment, which are read when a source is made."""

from __future__ import annotations

from collections.abc import Sequence

import h5py
import numpy as np

from ...errors import DataError, nearest_first
from ...rows.conversion import (
    array_from_list,
    convert,
    decode_texts,
    delivered_type,
    exact_common_type,
)
from ...rows.dtypes import OBJECT, objects
from ..column import MemoryColumn
from .byte_order import foreign_item_type, h5py_mislabels_them


def attribute_of(segment: h5py.HLObject, field: str, place: str) -> np.ndarray | None:
    """The value of "@name" or "way/@name". None for any other field, and for a dataset or a member
    whose own name starts with "@". ``place`` names the segment's group."""
    if isinstance(segment, h5py.Dataset):
        place = "dataset" + place.removeprefix("group")
        field = field.removeprefix("./") if field.startswith("./@") else field
    if field.startswith("@"):
        return read_attribute(segment, field, place)
    way, mark, name = field.partition("/@")
    if not mark:
        return None
    start = segment.file if field.startswith("/") else segment
    if not isinstance(start, h5py.Group) or (owner := start.get(way or "/")) is None:
        return None
    members = owner if isinstance(owner, h5py.Group) else owner.dtype.base.names or ()
    if f"@{name.partition('/')[0]}" in members:
        return None
    return read_attribute(owner, f"@{name}", f"{way or '/'!r} in {place}")


def read_attribute(group: h5py.HLObject, field: str, place: str) -> np.ndarray:
    """Its value in the delivered type. ``place`` names the group or dataset."""
    name, label = field.removeprefix("@"), f"attribute {field!r} of {place}"
    try:
        array = np.asarray(group.attrs[name])
    except KeyError:
        if name in group.attrs:
            raise
        listed = nearest_first(field, [f"@{other}" for other in group.attrs])
        raise DataError(f"There is no attribute {field!r} on {place}. It has {listed}.") from None
    if array.dtype.kind in "OU":
        items = array.ravel().tolist()
        if not all(isinstance(item, (str, bytes)) for item in items):
            raise DataError(f"The {label} holds neither numbers nor text. Leave it out.")
        # h5py keeps bytes that are not UTF-8 as surrogates.
        raw = [i.encode(errors="surrogateescape") if isinstance(i, str) else i for i in items]
        return decode_texts(objects(raw)).reshape(array.shape)
    is_foreign = array.ndim == 1 and foreign_item_type(group.attrs.get_id(name).dtype) is not None
    if is_foreign and h5py_mislabels_them():
        array = array.byteswap()
    out = np.empty((1, *array.shape), delivered_type(array.dtype, f"The {label}"))
    convert(array[None], out, label, np.zeros(1, int))
    return out.reshape(array.shape)


def segment_column(values: Sequence[np.ndarray], labels: Sequence[str]) -> MemoryColumn:
    """A row for each value. Numbers of several types get one that holds them all exactly."""
    first = values[0]
    is_text = first.dtype == OBJECT
    for array, label in zip(values, labels, strict=True):
        same_shape = array.shape == first.shape or (array.ndim == first.ndim and not is_text)
        if (array.dtype == OBJECT) != is_text or not same_shape:
            raise DataError(
                f"The segments disagree: {labels[0]} is {_words(first)}, but {label} is "
                f"{_words(array)}. Narrow path= or group=."
            )
    if is_text:
        return MemoryColumn(np.stack(values), labels[0])
    if (dtype := exact_common_type(values)) is None:
        sizes = [abs(a.astype(float)).max(initial=0) if a.dtype.kind in "iu" else 0 for a in values]
        largest = int(np.argmax(sizes))
        other = next(n for n, array in enumerate(values) if array.dtype != values[largest].dtype)
        raise DataError(
            f"The segments disagree: {labels[largest]} is the {values[largest].dtype} "
            f"{values[largest]}, but {labels[other]} is the {values[other].dtype} {values[other]}, "
            "and no type is sure to hold all of the values exactly. Narrow path= or group=."
        )
    alike = [array.astype(dtype, copy=False) for array in values]
    return MemoryColumn(array_from_list(alike, labels[0]), labels[0])


def _words(array: np.ndarray) -> str:
    return f"{'text' if array.dtype == OBJECT else array.dtype} of shape {array.shape}"
