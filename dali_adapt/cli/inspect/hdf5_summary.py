"""What ``inspect`` knows of one dataset."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import h5py
import numpy as np

SPLIT = re.compile(r"(?<![a-z])(train|test|val|eval)", re.I)


def numbered_pattern(name: str) -> str:
    """With a wildcard for each number, as "run*" for "run12"."""
    return re.sub(r"[0-9]+", "*", name)


class DatasetSummary(NamedTuple):
    pattern: str  # of its group, which stands for ``copies`` alike
    copies: int
    group: str  # the first of them
    name: str  # "." where the pattern matches datasets, each of them a sample
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]
    layout: str
    role: str = ""  # what it is, if it is not data
    packed_by: tuple[str, ...] = ()
    dimension: Hashable = None  # of its first axis, where the file names one
    axis_names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def shown(self) -> str:
        return posixpath.join(self.pattern, self.name).removesuffix("/.")

    @property
    def split(self) -> str:
        """Such as "train", where its name has one."""
        return found[0].lower() if (found := SPLIT.search(self.name)) else ""

    @property
    def weight(self) -> int:
        """Variable-length values are larger than their references."""
        holds_arrays = self.dtype.hasobject and not h5py.check_string_dtype(self.dtype)
        return self.size * self.copies * (64 if holds_arrays else 1)
