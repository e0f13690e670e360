"""From the paths and patterns that a user typed to files."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator

from ..errors import missing_file

WILDCARD = re.compile(r"[*?\[]")
CLASSIC_NETCDF = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
CLASSIC_NETCDF_CURE = (
    "Convert it with nccopy -k nc4, or give the variables of a netCDF4.Dataset to ArraySource."
)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def find_files(patterns: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each pattern comes with the folder that it is relative to, which is never a pattern."""
    for folder, pattern in patterns:
        literal = os.path.join(folder, pattern)
        if os.path.exists(literal) or not WILDCARD.search(pattern):
            yield literal
            continue
        matches = glob.glob(pattern, root_dir=folder, recursive=True)
        if not matches:
            raise missing_file(literal, "No file matches the pattern")
        yield from (os.path.join(folder, match) for match in sorted(matches, key=natural_key))
