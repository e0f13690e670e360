"""What every reader that is made of other readers takes from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...rows.dtypes import RowType
from ...rows.fields import Fields
from .base import Reader


class CompositeReader(Reader):
    """A subclass says how its rows and fields are made of those of its ``parts``."""

    def __init__(
        self,
        parts: list[Reader],
        fields: Fields,
        edges: np.ndarray,
        types: Sequence[RowType | None],
    ) -> None:
        super().__init__(fields, edges, types)
        self.parts = parts
        self.columns = list(dict.fromkeys(column for part in parts for column in part.columns))
        self.has_clips = any(part.has_clips for part in parts)
        self.rows_in_a_sample = max(part.rows_in_a_sample for part in parts)
        self.reads_ahead = all(part.reads_ahead for part in parts)
        limits = [part.most_read_seconds for part in parts if part.most_read_seconds]
        self.most_read_seconds = min(limits, default=None)

    def identity(self) -> Iterator[bytes]:
        for part in self.parts:
            yield from part.identity()

    def number_as_released(self) -> list[Callable[[], None]]:
        return [undo for part in self.parts for undo in part.number_as_released()]

    def is_current(self) -> bool:
        return all(part.is_current() for part in self.parts)

    def release(self) -> None:
        for part in self.parts:
            part.release()
