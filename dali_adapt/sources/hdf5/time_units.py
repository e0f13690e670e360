"""Times in netCDF, which count from a date that xarray chooses anew for each file."""

from __future__ import annotations

import contextlib

from ...errors import warn
from .dataset import DatasetInfo
from .links import opened
from .packing import text_of


def warn_of_time_units(infos: list[DatasetInfo]) -> None:
    """Only a field's first and last dataset are compared, since each look opens a file."""
    if len(infos) < 2 or len(infos[0].shape) > 1:
        return
    first, last = infos[0], infos[-1]
    # A fault is raised again with the batch that holds its row.
    with contextlib.suppress(OSError, KeyError, RuntimeError, TypeError):
        if " since " in (units := _units(first)) and (others := _units(last)) != units:
            warn(
                f"The {first.label} counts {units!r}, but the {last.label} counts {others!r}. "
                "Times come as the stored numbers, so these cannot be compared. Read the field "
                '"#row" and look the dates up by it, or pass decode=False to keep the numbers.'
            )


def _units(info: DatasetInfo) -> str:
    return text_of(opened(info.file.handle(), info.name).attrs.get("units", ""))
