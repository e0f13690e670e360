"""The numbers of the rows that clips are made of, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..rows.ranges import consecutive, edges_of, range_of

Offsets = int | tuple[int, ...]  # an integer drops the time axis

FRAMES_AT_ONCE = 1 << 17  # their row numbers can outweigh the frames themselves


def clips_at_once(offsets: Offsets) -> int:
    return max(1, FRAMES_AT_ONCE // (1 if isinstance(offsets, int) else len(offsets)))


def all_frames(anchors: np.ndarray, offsets: Offsets) -> Iterator[np.ndarray]:
    """Clip after clip."""
    added, step = np.asarray(offsets), clips_at_once(offsets)
    for start in range(0, len(anchors), step):
        yield np.add.outer(anchors[start : start + step], added).ravel()


def even_runs(offsets: Offsets) -> list[range]:
    """The distinct offsets, as runs of evenly spaced ones."""
    runs: list[range] = []
    for offset in np.unique(offsets).tolist():
        if runs and (len(last := runs[-1]) == 1 or offset - last[-1] == last.step):
            runs[-1] = range(last.start, offset + 1, offset - last[-1])
        else:
            runs.append(range(offset, offset + 1))
    return runs


def merged_frames(anchors: np.ndarray, run: range) -> Iterator[np.ndarray]:
    """The frames at these offsets, each once however many of the clips share it."""
    anchors = np.sort(anchors)
    if run.step > 1:  # only clips that are a multiple of the step apart share frames
        anchors = anchors[np.argsort(anchors % run.step, kind="stable")]
    # Each clip gives its frames up to where the next takes over.
    steps, rest = np.divmod(np.diff(anchors), run.step)
    counts = np.append(np.where(rest == 0, np.minimum(steps, len(run)), len(run)), len(run))
    edges, first = edges_of(counts), 0
    while first < len(anchors):
        last = max(first + 1, int(range_of(edges, edges[first] + FRAMES_AT_ONCE)))
        own = counts[first:last]
        within = consecutive(np.zeros_like(own), own) * run.step
        yield (anchors[first:last] + run.start).repeat(own) + within
        first = last
