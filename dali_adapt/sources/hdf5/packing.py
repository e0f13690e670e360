"""Numbers that are stored packed or with a fill value, by the conventions of netCDF and CF."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import h5py
import numpy as np

from ...errors import DataError
from ...kernels.library import compiled
from ...kernels.one_pass import Packed, gather_compiled
from ..tabular import changed_by

_SCALING, _FILLS = ("scale_factor", "add_offset"), ("_FillValue", "missing_value")
_FILLS_IN_A_KERNEL = 2
_KERNEL_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")


class Packing(NamedTuple):
    """What the attributes of one dataset say of its numbers."""

    scale: float = 1.0
    offset: float = 0.0
    kind: str | None = None  # "u" or "i", where the integers are stored as the other kind
    fills: tuple[float, ...] = ()

    def meant_type(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(f"{stored.byteorder}{self.kind}{stored.itemsize}") if self.kind else stored

    def for_a_kernel(self, stored: np.dtype[Any]) -> tuple[float, ...] | None:
        """Its line of ``Packed``, or None where only NumPy can unpack it."""
        if stored.name not in _KERNEL_TYPES or len(self.fills) > _FILLS_IN_A_KERNEL:
            return None
        # Only adding a negative zero leaves the sign of every zero as it is.
        offset = -0.0 if (self.scale, self.offset) == (1, 0) else self.offset
        return self.scale, offset, *(*self.fills, np.nan, np.nan)[:_FILLS_IN_A_KERNEL]

    def unpack(self, stored: np.ndarray, out: np.ndarray, label: str) -> None:
        """``stored`` is contiguous. The kernel takes all of it for one row."""
        stored = stored.view(self.meant_type(stored.dtype))
        if compiled() and out.flags.c_contiguous and (line := self.for_a_kernel(stored.dtype)):
            packed = Packed(np.array([stored.ctypes.data]), np.array([line]), out.dtype)
            if gather_compiled(stored.reshape(1, -1), None, out.reshape(1, -1), packed=packed):
                return
        out[...] = self._by_numpy(stored, out.dtype, label)

    @np.errstate(all="ignore")  # as silent as the kernel
    def _by_numpy(self, stored: np.ndarray, dtype: np.dtype[Any], label: str) -> np.ndarray:
        if (self.scale, self.offset) == (1, 0):
            values = stored.astype(dtype)
            if stored.dtype.kind in "iu" and stored.itemsize == dtype.itemsize:
                self._require_exact(stored, dtype, label)
        else:
            values = stored.astype(np.float64)  # so that a large offset costs no digits
            values *= self.scale
            values += self.offset
        for fill in self.fills:
            values[stored == fill] = np.nan
        return values.astype(dtype, copy=False)

    def _require_exact(self, stored: np.ndarray, dtype: np.dtype[Any], label: str) -> None:
        for value in np.unique(stored[changed_by(stored, dtype)]).tolist():
            if value not in self.fills:
                raise DataError(
                    f"The {label} holds {value}, which decode=True would round to {dtype}. Read "
                    "that field with decode=False."
                )


def packing_attributes(dataset: h5py.h5d.DatasetID, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Those that it has. It is called for every dataset, of which most have no attributes."""
    if dtype.kind not in "iuf" or not h5py.h5a.get_num_attrs(dataset):
        return {}
    names = [n for n in (*_SCALING, "_Unsigned", *_FILLS) if h5py.h5a.exists(dataset, n.encode())]
    return {name: h5py.Dataset(dataset, readonly=True).attrs[name] for name in names}


def misleading_attributes(attributes: dict[str, Any], dtype: np.dtype[Any]) -> list[str]:
    """The names of those without which the stored numbers pass for values that they are not."""
    neutral = dict(zip(_SCALING, ([1], [0]), strict=True))
    names = [n for n in _SCALING if n in attributes and _numbers(attributes[n]) != neutral[n]]
    if _other_kind(attributes, dtype):
        names.append("_Unsigned")
    return names + [name for name in _FILLS if name in attributes and dtype.kind != "f"]


def packing_of(attributes: dict[str, Any], dtype: np.dtype[Any], label: str) -> Packing | None:
    if not attributes:
        return None
    scaling = []
    for name, default in zip(_SCALING, (1, 0), strict=True):
        numbers = _numbers(attributes.get(name, default))
        if numbers is None or len(numbers) != 1 or not np.isfinite(numbers[0]):
            raise _unusable(label, name, attributes[name], "one finite number")
        scaling.append(float(numbers[0]))
    kind, fills = _other_kind(attributes, dtype), []
    for name in _FILLS:
        if (numbers := _numbers(attributes.get(name, ()))) is None:
            raise _unusable(label, name, attributes[name], "a number")
        fills += numbers
    if dtype.kind == "f":  # a wider 1e20 means the nearest number that the data can hold
        with np.errstate(over="ignore"):
            fills = np.array(fills, float).astype(dtype).tolist()
    elif kind:  # given either as stored or as meant
        span, lowest = 256**dtype.itemsize, np.iinfo(f"{kind}{dtype.itemsize}").min
        fills = [(n - lowest) % span + lowest for n in fills if -span // 2 <= n < span]
    return Packing(scaling[0], scaling[1], kind, tuple(dict.fromkeys(n for n in fills if n == n)))


def _unusable(label: str, name: str, value: Any, wanted: str) -> DataError:
    return DataError(
        f"The {label} cannot be decoded: its {name} is {value!r:.80}, not {wanted}. Correct that "
        "attribute, or pass decode=False and convert the stored values with a transform."
    )


def unpacked_type(stored: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """float32, unless that cannot hold one of the stored types."""
    narrow = all(np.can_cast(dtype, np.float32) for dtype in set(stored))
    return np.dtype(np.float32 if narrow else np.float64)


def _other_kind(attributes: dict[str, Any], dtype: np.dtype[Any]) -> str | None:
    said = [text_of(word).lower() for word in np.ravel(attributes.get("_Unsigned", ())).tolist()]
    return {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, "".join(said)))


def _numbers(value: Any) -> list[Any] | None:
    """Some writers give a number as text. None if it holds anything else."""
    items = [] if isinstance(value, h5py.Empty) else np.ravel(value).tolist()
    try:
        return [item if isinstance(item, (int, float)) else float(text_of(item)) for item in items]
    except ValueError:
        return None


def text_of(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
