"""Reading every row once, and putting each field on the shelf that suits it."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..backends.run import filler_for
from ..engines.settings import Settings
from ..errors import SampleError
from ..rows.dtypes import RowType, holds_arrays, objects
from ..rows.ragged import Packed
from ..sources.base import stored_array
from ..sources.readers.base import Reader
from ..transforms import DecodeImage
from ..transforms.chain import Program
from .columns import DenseShelf, ObjectShelf, PackedShelf, PickledShelf, Shelf, pickled
from .media import Device, Disk, Host, Place

_ROWS_TO_JUDGE_BY = 256
_SECONDS_WITHOUT_A_BAR = 0.5


def place_for(settings: Settings, device: torch.device) -> Place:
    if settings.cache == "disk":
        return Disk(settings.cache_dir)
    return Device(device) if settings.cache == "device" and device.type != "cpu" else Host()


def known_bytes(reader: Reader) -> int:
    """Of the fields whose size can be told without reading."""
    kinds = [kind for kind in reader.types if kind and not kind.dtype.hasobject]
    return reader.length * sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in kinds)


def fill(pieces: Iterable[Sequence[tuple[Shelf, Any]]], length: int) -> int:
    """Add the pieces to their shelves, and return their bytes.

    It stops as soon as it is plain that they will not fit.
    """
    sizes: Counter[Shelf] = Counter()
    try:
        _add_all(pieces, length, sizes)
        for shelf in sizes:
            shelf.close()
    except BaseException:
        for shelf in sizes:
            shelf.place.discard()
        raise
    return sizes.total()


def _add_all(
    pieces: Iterable[Sequence[tuple[Shelf, Any]]], length: int, sizes: Counter[Shelf]
) -> None:
    done = 0
    with _progress_bar(length) as bar:
        for shelved in pieces:
            count = len(shelved[0][1])
            done += count
            needs: Counter[Place] = Counter()
            for shelf, piece in shelved:
                sizes[shelf] += shelf.size_of(piece)
                judged = shelf.exact or done >= _ROWS_TO_JUDGE_BY
                judged = judged or not shelf.place.has_room(16 * sizes[shelf])
                needs[shelf.place] += sizes[shelf] * (length if judged else done) // done
            for place, need in needs.items():
                place.require_room(need)
            for shelf, piece in shelved:
                shelf.add(piece, min(sizes[shelf] * length // done, needs[shelf.place]))
            bar.update(count)


class FieldShelver:
    """Encodes one field's pieces. The first of them decides the shelf."""

    def __init__(self, program: Program, place: Place, host: Place, samples_are_rows: bool) -> None:
        self.shelf: Shelf | None = None
        self._program = program
        self._place = place
        self._host = host
        self._samples_are_rows = samples_are_rows

    def shelved(self, rows: np.ndarray, values: np.ndarray) -> tuple[Shelf, Any]:
        program = self._program
        if self._samples_are_rows or program.encoder:
            program.check(RowType(values.dtype, values.shape[1:], holds_arrays(values)))
        try:
            piece = program.encode(values)
        except SampleError as error:
            raise program.bad_row(error, rows) from None
        if isinstance(piece, np.ndarray):
            piece = self._as_first_stored(piece)
        self.shelf = self.shelf or self._shelf_for(piece)
        return self.shelf, self._for_the_shelf(piece)

    def _for_the_shelf(self, piece: Any) -> Any:
        return pickled(piece) if isinstance(self.shelf, PickledShelf) else piece

    def _as_first_stored(self, piece: np.ndarray) -> np.ndarray | Packed:
        """Variable-length rows come stacked where those of one piece happen to agree."""
        program = self._program
        if program.pad and (holds_arrays(piece) or (self._samples_are_rows and piece.ndim > 1)):
            with program.naming_the_field():
                return Packed.of(piece)
        if isinstance(dense := self.shelf, DenseShelf):
            if piece.shape[1:] != dense.row_shape or piece.dtype.hasobject:
                self._shelve_again(dense, lambda some: objects(list(some)))
            elif piece.dtype != dense.dtype:  # such as labels of 0 and of 0.5
                piece = piece.astype(common := np.result_type(piece.dtype, dense.dtype))
                if common != dense.dtype:
                    self._shelve_again(dense, lambda some: some.astype(common))
        kept_as_objects = isinstance(self.shelf, (ObjectShelf, PickledShelf))
        return objects(list(piece)) if kept_as_objects and not piece.dtype.hasobject else piece

    def _shelve_again(self, dense: DenseShelf, change: Callable[[np.ndarray], np.ndarray]) -> None:
        dense.close()
        self.shelf = None
        for start in range(0, len(dense.values), _ROWS_TO_JUDGE_BY):
            some = change(stored_array(dense.values[start : start + _ROWS_TO_JUDGE_BY], ""))
            self.shelf = self.shelf or self._shelf_for(some)
            self.shelf.add(self._for_the_shelf(some), 0)

    def _shelf_for(self, piece: np.ndarray | Packed) -> Shelf:
        program, place = self._program, self._place
        off_device = self._host if isinstance(place, Device) else place
        if isinstance(piece, Packed):
            if program.early:  # they run on the host, and may change the type that is padded
                return PackedShelf(off_device, program.label)
            return PackedShelf(place, program.label, partial(filler_for, program))
        if not piece.dtype.hasobject:
            on_host = program.pad or any(
                isinstance(step, DecodeImage) for step in program.by_sample
            )
            return DenseShelf(off_device if on_host else place, program.label)
        kind = PickledShelf if isinstance(place, Disk) else ObjectShelf
        return kind(off_device, program.label)


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Any]:
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # its thread would outlive the loader

    Bar.set_lock(threading.RLock())  # tqdm's own would fix the process's start method
    options = {"unit": " rows", "unit_scale": True, "delay": _SECONDS_WITHOUT_A_BAR}
    with Bar(total=total, desc="Filling the cache", **options) as bar:
        yield bar
