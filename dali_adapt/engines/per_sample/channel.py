"""Messages between two processes that take turns, through shared memory."""

from __future__ import annotations

import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

PROGRESS_BYTES = 8  # at the start of the memory


def shared_memory() -> Any:
    """A file with no name, so that it goes with its processes, however they end. It grows as it is
    written, and a container's small /dev/shm does not limit it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("dali_adapt-samples"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class Channel:
    """Arrays are copied into the memory and out of it, with the GIL released. The pipe only says
    how large they are, so neither side ever waits in the middle of a message."""

    def __init__(self, pipe: Connection, memory: Any) -> None:
        self.pipe, self.memory = pipe, memory

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, 5, buffer_callback=lambda one: _aside(one, buffers))
        parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        at = PROGRESS_BYTES
        for part in (np.array(list(map(len, parts)), np.int64).data.cast("B"), *parts):
            while part:
                done = os.pwrite(self.memory.fileno(), part, at)
                part, at = part[done:], at + done
        self.pipe.send(len(parts))

    def receive(self) -> Any:
        """Raises EOFError or a ConnectionError if the other side has gone."""
        sizes = self._read(PROGRESS_BYTES, 8 * self.pipe.recv())
        at, parts = PROGRESS_BYTES + len(sizes), []
        for size in sizes.view(np.int64).tolist():
            parts.append(self._read(at, size))
            at += size
        return pickle.loads(parts[0].data, buffers=parts[1:])

    def close(self) -> None:
        self.pipe.close()
        self.memory.close()

    def _read(self, at: int, size: int) -> np.ndarray:
        left = (part := np.empty(size, np.uint8)).data
        while left:
            if not (done := os.preadv(self.memory.fileno(), [left], at)):
                raise EOFError
            left, at = left[done:], at + done
        return part


def _aside(buffer: pickle.PickleBuffer, buffers: list[pickle.PickleBuffer]) -> bool:
    """True leaves a small array within the pickle, which spares it a system call."""
    if not (small := buffer.raw().nbytes < 32 << 10):
        buffers.append(buffer)
    return small
