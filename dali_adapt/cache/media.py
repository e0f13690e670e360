"""Where a cache is: how much room there is, and how bytes get there."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from ..errors import DataError, describe_bytes
from ..runtime.buffers import fresh_pages
from ..runtime.machine import free_memory

_USABLE_SHARE = 0.9


class Tape(ABC):
    """Bytes that are appended piece by piece, and then only read."""

    descriptor: int | None = None  # of the file that holds them

    @abstractmethod
    def append(self, data: np.ndarray) -> None: ...

    @abstractmethod
    def finished(self) -> Any:
        """All of them, as a uint8 array or tensor."""


class Place(ABC):
    name: str
    ways_out: str

    def __init__(self) -> None:
        self._room = self._free_bytes() * _USABLE_SHARE

    @abstractmethod
    def tape(self, expected_bytes: int) -> Tape: ...

    @abstractmethod
    def _free_bytes(self) -> float: ...

    def discard(self) -> None:  # noqa: B027
        """Let go of a cache that will never be whole, whoever still refers to it."""

    def has_room(self, size: float) -> bool:
        return size <= self._room

    def require_room(self, size: float) -> None:
        if not self.has_room(size):
            raise DataError(
                f"The cache will not fit: it needs about {describe_bytes(size)}, and {self.name} "
                f"has {describe_bytes(self._room)} to spare. {self.ways_out}"
            )


class Host(Place):
    name = "host memory"
    ways_out = 'Use cache="disk", fewer fields, or no cache.'

    def tape(self, expected_bytes: int) -> Tape:
        return _MemoryTape(lambda size: fresh_pages(max(1, size)), np.asarray, expected_bytes)

    def _free_bytes(self) -> float:
        return free_memory()


class Device(Place):
    ways_out = 'Use cache="host", fewer fields, or no cache.'

    def __init__(self, device: torch.device) -> None:
        self.name = f"device {device}"
        self.device = device
        super().__init__()

    def tape(self, expected_bytes: int) -> Tape:
        return _MemoryTape(self._allocate, torch.tensor, expected_bytes)

    def _allocate(self, size: int) -> torch.Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.cuda.OutOfMemoryError as error:
            raise DataError(
                f"The cache will not fit: {self.name} cannot give it {describe_bytes(size)} more. "
                f"{self.ways_out}"
            ) from error

    def _free_bytes(self) -> float:
        if self.device.type != "cuda":
            return float("inf")
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + idle


class Disk(Place):
    ways_out = "Free some space, or give cache_dir a folder on a larger disk."

    def __init__(self, folder: str | None) -> None:
        self.folder = folder or tempfile.gettempdir()
        self.name = f"the disk of {self.folder!r}"
        self._tapes: weakref.WeakSet[_FileTape] = weakref.WeakSet()
        super().__init__()

    def tape(self, expected_bytes: int) -> Tape:
        self._tapes.add(tape := _FileTape(self))
        return tape

    def discard(self) -> None:
        for tape in self._tapes:
            tape.close()

    def _free_bytes(self) -> float:
        return shutil.disk_usage(self.folder).free


class _MemoryTape(Tape):
    def __init__(self, allocate: Any, convert: Any, expected_bytes: int) -> None:
        self._allocate, self._convert = allocate, convert
        self._memory = allocate(expected_bytes)
        self._used = 0

    def append(self, data: np.ndarray) -> None:
        end = self._used + len(data)
        if end > len(self._memory):
            self._memory, outgrown = self._allocate(end * 3 // 2), self._memory
            self._memory[: self._used] = outgrown[: self._used]
        self._memory[self._used : end] = self._convert(data)
        self._used = end

    def finished(self) -> Any:
        return self._memory[: self._used]


class _FileTape(Tape):
    """The file has no name, so nothing can be left behind, even by a killed process."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        try:
            self._file = tempfile.TemporaryFile(dir=disk.folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failed(error) from error
        self.close = weakref.finalize(self, self._file.close)
        self.descriptor = self._file.fileno()

    def append(self, data: np.ndarray) -> None:
        try:
            while len(data):
                data = data[self._file.write(data.data) :]
        except OSError as error:
            raise self._failed(error) from error

    def finished(self) -> np.ndarray:
        if not self._file.tell():
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def _failed(self, error: OSError) -> DataError:
        disk = self._disk
        return DataError(
            f"Cannot write the cache to {disk.name}: {error.strerror}. {disk.ways_out}"
        )
