"""A filled cache, which is a reader like any other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..rows.ranges import compact_type, listed_on
from ..rows.slab import Rows
from ..runtime.streams import on_side_stream
from ..sources.readers.base import ReadContext, Reader
from ..sources.readers.views import ReaderView, StoredParts, assembles, map_stored
from ..transforms.chain import TransformChain
from . import fingerprint
from .columns import CachedColumn, Filled
from .filling import FieldFiller, fill, known_bytes
from .media import Host, Medium
from .stand_ins import RowNumbers, over_cached_rows, over_row_numbers

Pieces = Iterable[tuple[np.ndarray, list[Rows]]]  # row numbers, and each field of those rows


def stored_part(reader: Reader) -> Reader:
    """What a cache holds for this reader. For clips that is their frames, each of them once."""
    parts: list[Reader] = []

    def note(part: Reader) -> Reader:
        parts.append(part)
        return part

    map_stored(reader, note)
    return parts[0] if len(parts) == 1 else StoredParts(parts)


class CachedReader(ReaderView):
    """Its text has been encoded already, and ``chains`` has the steps that are left."""

    def __init__(
        self, reader: Reader, pieces: Pieces, chains: Sequence[TransformChain], medium: Medium
    ) -> None:
        """``pieces`` hold each row of ``stored_part(reader)`` once, in any order."""
        super().__init__([reader])
        self.chains = [chain.after_encoding() for chain in chains]
        stored = stored_part(reader)
        medium = Host() if medium.device and assembles(reader) else medium

        def identify() -> fingerprint.Fingerprint:
            own = stored.identify() if isinstance(stored, RowNumbers) else None
            form = fingerprint.of_form(chains, reader.has_clips)
            return {**(own or fingerprint.of_reader(stored)), **form}

        filled = medium.kept(
            partial(_filled, stored, pieces, chains, medium, reader.has_clips), identify
        )
        self._filled, self._cached, places = filled, filled.columns, filled.places
        self.row_bytes = filled.nbytes / max(1, stored.length)
        devices = {None, *(column.medium.device for column in self._cached)}
        with on_side_stream(medium.device):
            self._places = {} if places is None else {d: listed_on(places, d) for d in devices}
        self._frames = over_row_numbers(reader)
        self._patches = None
        if assembles(reader):
            self._patches = over_cached_rows(reader, stored.fields, self._cached, places)

    def fetch(self, rows: np.ndarray, wanted: Sequence[int], context: ReadContext) -> list[Rows]:
        fetched = self.fetch_slab(replace(context, rows_on=partial(listed_on, rows)))
        return [fetched[index] for index in wanted]

    def fetch_slab(self, context: ReadContext) -> list[Rows]:
        known: dict[Any, Any] = {}
        self._filled.watch(context)
        if self._patches is not None:
            return self._patches.fetch(context.rows_on(None), self.all_fields, context)
        return [
            column.pick(partial(self._numbers, context, known, index), context.allocate)
            for index, column in enumerate(self._cached)
        ]

    def _numbers(
        self, context: ReadContext, known: dict[Any, Any], index: int, device: torch.device | None
    ) -> Any:
        """Where the slab's rows are in a field's column. Only clips differ from field to field."""
        if (key := (device, index if self.has_clips else 0)) not in known:
            if self.has_clips:  # they are drawn on the host
                (frames,) = self._frames.fetch(context.rows_on(None), [index], context)
                rows = listed_on(frames.gather(), device)
            else:
                rows = context.rows_on(device)
            known[key] = self._places[device][rows] if self._places else rows
        return known[key]


def _filled(
    stored: Reader,
    pieces: Pieces,
    chains: Sequence[TransformChain],
    medium: Medium,
    has_clips: bool,
) -> Filled:
    medium.require_room(known_bytes(stored))
    host = medium if isinstance(medium, Host) else Host()
    fillers = [FieldFiller(chain, medium, host, has_clips) for chain in chains]
    places = np.empty(stored.length, compact_type(stored.length))

    def numbered_pieces() -> Iterator[list[tuple[CachedColumn, Any]]]:
        done = 0
        for rows, values in pieces:
            places[rows] = np.arange(done, done + len(rows))
            done += len(rows)
            yield [one.stored(rows, own) for one, own in zip(fillers, values, strict=True)]

    size = fill(numbered_pieces(), stored.length)
    in_order = (places[1:] > places[:-1]).all()
    return Filled([filler.column for filler in fillers], None if in_order else places, size)
