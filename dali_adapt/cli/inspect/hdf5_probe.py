"""How the groups and files that a loader would join differ, judged by some of them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...sources.hdf5.file import OpenFiles
from ...sources.hdf5.find import ITSELF, find_segments

UNREADABLE = (OSError, KeyError, RuntimeError, TypeError, ValueError)

_FILES_COMPARED, _GROUPS_COMPARED, _GROUPS_LABELLED = 32, 256, 32

Shapes = dict[str, set[tuple[int, ...]]]  # those that each field has somewhere


class Probe:
    """Whatever it cannot read is reported when the loader is tried."""

    def __init__(self, files: OpenFiles, paths: list[str]) -> None:
        self._files = files
        self.file_count = len(paths)
        self._paths = _spread(paths, _FILES_COMPARED)

    def shapes(self, pattern: str, names: Sequence[str]) -> Shapes:
        shapes: Shapes = defaultdict(set)
        with contextlib.suppress(*UNREADABLE):
            for segment in self._segments(pattern, names, _GROUPS_COMPARED):
                for name in names:
                    if (dataset := segment if name == ITSELF else segment[name]).size:
                        shapes[name].add(dataset.shape)
        return shapes

    def labels(self, pattern: str, names: Sequence[str]) -> list[str]:
        """As fields, the attributes that are one value in each segment, and vary."""
        values = defaultdict(list)
        count = 0
        with contextlib.suppress(*UNREADABLE):
            for segment in self._segments(pattern, names, _GROUPS_LABELLED):
                count += 1
                for name, value in segment.attrs.items():
                    if np.isscalar(value):
                        values[f"@{name}"].append(str(value))
        return [name for name, seen in values.items() if len(seen) == count and len(set(seen)) > 1]

    def _segments(self, pattern: str, names: Sequence[str], most: int) -> Iterator[Any]:
        try:
            for path in self._paths:
                root = self._files[path].handle()
                matches = find_segments(root, pattern, names, path)
                yield from (root[name] for name in _spread(matches, most // len(self._paths)))
        finally:
            self._files.drop_handles()


def _spread(names: list[str], most: int) -> list[str]:
    return [names[at] for at in np.linspace(0, len(names) - 1, min(most, len(names)), dtype=int)]
