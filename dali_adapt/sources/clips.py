"""Windows of consecutive rows as samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np
from torch.utils.data import Dataset

from ..errors import whole_number
from .argument_types import Window
from .base import BuiltInSource
from .clip_reader import ClipReader
from .frames import Offsets
from .readers.base import Reader
from .wrappers import require_reader


class Clips(BuiltInSource):
    """A source whose samples are windows of consecutive rows, such as video clips or time series.

    Each field gains a first axis for time. The row at offset 0 of the window is the clip's anchor.
    No clip crosses from one segment (a file, group or episode) into the next, and a gap in a
    `Subset` ends a segment. Clips overlap, so split the data for validation by segments and not by
    clips.

    Args:
        source: A source or a `TensorDataset`, or a `Subset`, `ConcatDataset` or `StackDataset` of
            those.
        window: The number of rows in a clip, or a dict from every field to its row offsets from
            the anchor, such as `{"seen": [-1, 0], "action": range(8)}`. A key is a field's name,
            key or position. An integer offset gives one row, with no time axis. A constant, which
            has one value per segment, needs no offsets and gets no time axis.
        step: The number of rows from one anchor to the next.
        per_segment: The number of random clips per segment. `DaliLoader` chooses new ones in every
            epoch, while indexing always gives the same ones. None gives every clip.
        edges: With `"drop"`, a clip lies wholly within its segment. A segment that is shorter than
            a clip gives none, and a `LoaderWarning` counts such segments. With `"repeat"`, every
            `step`-th row is an anchor, and offsets beyond the segment repeat its first or last row.
        across_segments: Whether all rows are one series, as in files that continue one another. A
            constant is then that of the anchor, unless `window` gives it offsets.

    Raises:
        TypeError: If `source` is another kind of Dataset, or a length or offset is not an integer.
        ValueError: If `window` leaves out a field or names an unknown one, or if another argument
            is out of range.
        DataError: If no segment is long enough for a clip.

    Examples:
        >>> from dali_adapt import ArraySource, Clips
        >>> steps = ArraySource({"seen": [0, 1, 2, 3], "action": [10, 11, 12, 13]})
        >>> clips = Clips(steps, {"seen": [-1, 0], "action": 1})
        >>> len(clips), clips[0]
        (2, {'seen': tensor([0, 1]), 'action': tensor(12)})
        >>> Clips(steps, 3, edges="repeat")[2]["action"]
        tensor([12, 13, 13])
    """

    _repeats = _across_segments = False  # for pickles that have neither

    def __init__(
        self,
        source: Dataset[object],
        window: Window,
        *,
        step: int = 1,
        per_segment: int | None = None,
        edges: Literal["drop", "repeat"] = "drop",
        across_segments: bool = False,
    ) -> None:
        inner = require_reader(source, "Clips", checked_often=True)
        super().__init__(inner.fields.as_argument())
        if not isinstance(edges, str) or edges not in ("drop", "repeat"):
            raise ValueError(f'edges must be "drop" or "repeat", not {edges!r}')
        if not isinstance(across_segments, (bool, np.bool_)):
            raise TypeError(f"across_segments must be True or False, not {across_segments!r}")
        self._source = source
        self._repeats, self._across_segments = edges == "repeat", bool(across_segments)
        self._offsets = _offsets_by_field(inner, window, self._across_segments)
        self._step = whole_number("step", step, least=1)
        self._per_segment = (
            None if per_segment is None else whole_number("per_segment", per_segment, least=1)
        )
        self._source_reader = reader = self._clips_of(inner)
        reader.warn_of_short_segments(known=0)

    def _new_reader(self) -> Reader:
        inner = require_reader(self._source, "Clips", checked_often=True)
        reader = self._clips_of(inner)
        if isinstance(earlier := self._source_reader, ClipReader):  # the source has changed
            reader.warn_of_short_segments(known=len(earlier.short_lengths))
        return reader

    def _clips_of(self, inner: Reader) -> ClipReader:
        options = self._step, self._per_segment, self._repeats, self._across_segments
        return ClipReader(inner, self._offsets, *options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} clips of {self._source!r})"


def _offsets_by_field(inner: Reader, window: Window, across: bool) -> list[Offsets]:
    if not isinstance(window, Mapping):
        whole = tuple(range(whole_number("window", window, least=1)))
        return [0 if index in inner.constant_fields else whole for index in inner.all_fields]
    chosen: dict[int, Offsets] = {}
    for field, offsets in window.items():
        name = f"an offset of window[{field!r}]"
        parsed: Offsets
        if isinstance(offsets, (range, list, tuple)) or np.ndim(offsets):
            parsed = tuple(whole_number(name, offset) for offset in offsets)
            if not parsed:
                raise ValueError(f"window[{field!r}] is empty: give at least one row offset")
        else:
            parsed = whole_number(name, offsets)
        chosen.update(dict.fromkeys(inner.fields.indices_of(field, "window"), parsed))
    for index in inner.constant_fields:  # across segments, even those change within a clip
        chosen[index] = chosen.get(index, 0) if across else 0
    if missing := [inner.fields.label(index) for index in inner.all_fields if index not in chosen]:
        raise ValueError(
            f"window has no offsets for {', '.join(missing)}. Give every field a range of row "
            "offsets, or one integer for a single row."
        )
    return [chosen[index] for index in inner.all_fields]
