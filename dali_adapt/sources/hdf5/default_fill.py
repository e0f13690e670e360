"""netCDF's default fill values, which mark what was never written and which no attribute names."""

from __future__ import annotations

import contextlib
from typing import Any

import h5py

from ...errors import warn
from .dataset import DatasetInfo
from .links import opened

# netCDF takes none for granted in bytes, where every value may be data.
_DEFAULT_FILLS = {
    "int16": -(2**15) + 1,
    "int32": -(2**31) + 1,
    "int64": -(2**63) + 2,
    "uint16": 2**16 - 1,
    "uint32": 2**32 - 1,
    "uint64": 2**64 - 2,
    **dict.fromkeys(["float32", "float64"], 1.875 * 2.0**122),
}
_MOST_VALUES = 1 << 20


def warn_of_default_fill(infos: list[DatasetInfo]) -> None:
    """Like xarray, we leave such values as they are. A mask shows in every row and an unwritten
    end in the last, so the last rows of a field's first and last dataset are looked at."""
    for info in infos[:1] + infos[1:][-1:]:
        # A fault is raised again with the batch that holds its row.
        with contextlib.suppress(OSError, KeyError, RuntimeError, TypeError, ValueError):
            fill = _DEFAULT_FILLS[info.dtype.name]
            if _ends_with(opened(info.file.handle(), info.name), info.axis or 0, fill):
                break
    else:
        return
    warn(
        f"The {info.label} holds {fill}, which netCDF stores where nothing was written. No "
        "attribute calls it missing, so it comes as a number, as in xarray. For NaN, give the "
        "variable that missing_value and pass decode=True. To keep it, pass decode=False."
    )


def _ends_with(dataset: h5py.Dataset, axis: int, fill: float) -> bool:
    if "DIMENSION_LIST" not in dataset.attrs or not dataset.size or dataset.fillvalue != fill:
        return False
    if any(fill in _listed(dataset.attrs.get(name)) for name in ("_FillValue", "missing_value")):
        return False
    end, room = [slice(-1, None)] * dataset.ndim, _MOST_VALUES
    for other in reversed(range(dataset.ndim)):
        if other != axis:
            # Within a bounded number of chunks too: each may be tall, and is decoded whole.
            taken = min(dataset.shape[other], max(1, room // _height(dataset, axis)))
            end[other], room = slice(-taken, None), room // taken
    return bool((dataset[tuple(end)] == fill).any())


def _height(dataset: h5py.Dataset, axis: int) -> int:
    return int(dataset.chunks[axis]) if dataset.chunks else 1


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value.flat) if hasattr(value, "flat") else [value]
