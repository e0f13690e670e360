"""A file whose every read is a request, so that ranges are merged and asked for together."""

from __future__ import annotations

import contextlib
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..errors import StorageError
from ..kernels.runs import join_runs
from ..runtime.meter import NETWORK, timed
from .base import change_in_words
from .block_cache import CachedFile
from .readahead import Sweep

Request = tuple[int, memoryview]  # where it starts in the file, and the buffer that it fills

_MOST_REQUEST_BYTES = 2 << 20  # longer ranges are cut, since one connection is slower than several
_WAVE_BYTES = 32 << 20  # of requests whose bytes wait in buffers of their own
_SHARE_IN_VAIN = 0.03
# So many requests of one read cost more than gaps of this size do. A request takes as much
# processor time as some hundred kilobytes.
_MANY_REQUESTS, _CHEAP_GAP_BYTES = 256, 64 << 10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class RemoteStamp(NamedTuple):
    """A remote file's identity, the same on every machine. ``path`` holds no secret."""

    path: str
    size: int
    version: str  # empty where the store tells none

    @property
    def identity(self) -> RemoteStamp:
        return self


class RemoteFile(ABC):
    """A ByteSource that gives the bytes of one version of a file, or raises StorageError."""

    head = b""  # its first bytes, where they came with its size, until ``open`` takes them

    def __init__(self, origin: Any, stamp: RemoteStamp) -> None:
        self._origin, self.stamp = origin, stamp
        self._change = ""

    @abstractmethod
    def _fetch(self, requests: Sequence[Request], label: str) -> None:
        """Fill each buffer. All lie within the file, and none is empty."""

    @abstractmethod
    def release(self) -> None: ...

    @property
    def name(self) -> str:
        return self.stamp.path

    def saved(self) -> tuple[Any, ...]:
        """For a pickle, and for nothing that is shown, since it has the whole URL."""
        return (self._origin, *self.stamp)

    def check(self, label: str) -> None:
        """It makes no request, since each read has checked its own bytes."""
        if self._change:
            raise StorageError(change_in_words(label, repr(self.name), self._change))

    def holds(self, size: int) -> bool:
        return size <= self.stamp.size

    def open(self) -> CachedFile:
        """A seekable file for a library that reads metadata in small pieces."""
        head, self.head = self.head, b""
        return CachedFile(self.name, self.stamp.size, self.read, head)

    def read(self, start: int, stop: int, label: str = "its metadata") -> memoryview:
        return next(self.read_ranges(np.array([start]), np.array([stop]), label))

    def read_ranges(
        self, starts: np.ndarray, stops: np.ndarray, label: str
    ) -> Iterator[memoryview]:
        """The ranges may overlap. Up to 32 MiB of them are in flight together."""
        starts, stops = self._within(starts, stops)
        ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
        for wave in _waves(merged(starts, stops)):
            buffers = [np.empty(span.stop - span.start, np.uint8).data for span in wave]
            self._request([(s.start, b) for s, b in zip(wave, buffers, strict=True)], label)
            for span, buffer in zip(wave, buffers, strict=True):
                for start, stop in ranges[span.first : span.after]:
                    yield buffer[start - span.start : stop - span.start]

    def read_into(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray, label: str) -> None:
        """Lay ranges of the file end to end in the bytes ``out``. They ascend, and lie apart."""
        sizes = stops - starts
        places = np.concatenate([[0], np.cumsum(sizes)])
        for wave in _waves(merged(starts, stops)):
            targets = [out[places[span.first] : places[span.after]] for span in wave]
            buffers = [
                target if len(target) == stop - start else np.empty(stop - start, np.uint8)
                for (start, stop, _, _), target in zip(wave, targets, strict=True)
            ]
            self._request([(s.start, b.data) for s, b in zip(wave, buffers, strict=True)], label)
            for (start, _, first, after), buffer, target in zip(
                wave, buffers, targets, strict=True
            ):
                if buffer is not target:
                    target[:] = join_runs(buffer, starts[first:after] - start, sizes[first:after])

    def sparse_copy(
        self, starts: np.ndarray, stops: np.ndarray, label: str, copy: np.ndarray | None = None
    ) -> np.ndarray:
        """Stands in for a mapping: as long as the file, but only these ranges have been read and
        take memory. They come in any order. With ``copy``, they are added to that one."""
        if copy is None:
            flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
            pages = mmap.mmap(-1, self.stamp.size, flags=flags)
            with contextlib.suppress(AttributeError, OSError):  # or each range would take 2 MiB
                pages.madvise(mmap.MADV_NOHUGEPAGE)
            copy = np.frombuffer(pages, np.uint8)
        starts, stops = self._within(starts, stops)
        order = np.flatnonzero(stops > starts)
        order = order[np.argsort(starts[order])]
        spans = merged(starts[order], stops[order])
        self._request([(span.start, copy[span.start : span.stop].data) for span in spans], label)
        return copy

    def map(self, label: str) -> np.ndarray:
        raise OSError("a remote file cannot be mapped")

    def will_need(
        self, starts: np.ndarray, stops: np.ndarray, label: str, sweep: Sweep | None
    ) -> None:
        return None

    def _within(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = self.stamp.size
        return starts.astype(np.int64).clip(0, size), stops.astype(np.int64).clip(0, size)

    def _request(self, spans: Sequence[Request], label: str) -> None:
        self.check(label)
        requests = []
        for start, buffer in spans:
            pieces = -(-len(buffer) // _MOST_REQUEST_BYTES)
            cuts = [len(buffer) * piece // max(1, pieces) for piece in range(pieces + 1)]
            requests += [(start + low, buffer[low:high]) for low, high in pairwise(cuts)]
        if requests:
            with timed(NETWORK):
                self._fetch(requests, label)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Span(NamedTuple):
    """Bytes that are asked for as one, and the places of the ranges in them."""

    start: int
    stop: int
    first: int
    after: int


def merged(starts: np.ndarray, stops: np.ndarray) -> list[Span]:
    """Join ascending ranges across the smallest gaps, as long as little is read in vain."""
    if not len(starts):
        return []
    reach = np.maximum.accumulate(stops)
    gaps = (starts[1:] - reach[:-1]).clip(0)
    order = np.argsort(gaps, kind="stable")
    wanted = reach[-1] - starts[0] - gaps.sum()
    affordable = np.searchsorted(np.cumsum(gaps[order]), wanted * _SHARE_IN_VAIN, side="right")
    cheap = np.count_nonzero(gaps <= _CHEAP_GAP_BYTES)
    bridged = min(cheap, max(int(affordable), len(starts) - _MANY_REQUESTS))
    apart = np.diff(starts // _WAVE_BYTES) > 0
    apart[order[bridged:]] = True
    edges = [0, *(np.flatnonzero(apart) + 1).tolist(), len(starts)]
    return [Span(int(starts[a]), int(stops[a:b].max()), a, b) for a, b in pairwise(edges)]


def _waves(spans: Sequence[Span]) -> Iterator[Sequence[Span]]:
    first = size = 0
    for after, span in enumerate(spans, 1):
        size += span.stop - span.start
        if size >= _WAVE_BYTES or after == len(spans):
            yield spans[first:after]
            first, size = after, 0
