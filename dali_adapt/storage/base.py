"""What a format asks of the place where its bytes are, and how those tell the format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from .readahead import Sweep

_SIGNATURES: dict[bytes | tuple[bytes, ...], str] = {
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy file",
    b"SQLite format 3": "a SQLite database",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "a classic netCDF file",
}


class Watched(Protocol):
    """Something that rows depend on, and that may change while they are read."""

    @property
    def stamp(self) -> Any:
        """A named tuple that tells it from what it may become."""

    def check(self, label: str) -> None:
        """Raise DataError, naming ``label`` as what was to be read, if it has changed."""

    def release(self) -> None:
        """Let go of what holds it open. It is opened again when needed."""


class ByteSource(Watched, Protocol):
    """A file's bytes. It is thread-safe."""

    def holds(self, size: int) -> bool:
        """Whether it is at least so long. One that is being written may have grown."""

    def read_ranges(
        self, starts: np.ndarray, stops: np.ndarray, label: str
    ) -> Iterator[memoryview]:
        """The bytes of each of these ascending ranges. A range past the end comes short."""

    def map(self, label: str) -> np.ndarray:
        """All bytes as an array that is read on demand. Raises OSError where there is none.

        What is read from it counts only once a later ``check`` has passed.
        """

    def will_need(
        self, starts: np.ndarray, stops: np.ndarray, label: str, sweep: Sweep | None
    ) -> None:
        """These ascending ranges of the mapping are about to be touched."""


def change_in_words(label: str, file: str, change: str) -> str:
    """The message of a ``check`` that fails."""
    return (
        f"Cannot read {label}: {file} {change} since it was opened, so its rows cannot be "
        "trusted. Make the source again, or call an HDF5Source's refresh()."
    )


def format_of(start: bytes) -> str | None:
    return next((name for sign, name in _SIGNATURES.items() if start.startswith(sign)), None)
