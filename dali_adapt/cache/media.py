"""Where a cache is: how much room there is, and how bytes get there."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import DataError, describe_bytes
from ..rows.dtypes import torch_type
from ..runtime.buffers import AppendBuffer
from ..runtime.machine import free_memory
from ..runtime.streams import on_side_stream

if TYPE_CHECKING:
    from .columns import Filled
    from .fingerprint import Fingerprint

_USABLE_SHARE = 0.9


class Medium(ABC):
    name: str
    ways_out: str
    device: torch.device | None = None  # where rows are kept as tensors

    def __init__(self) -> None:
        self.measure_room()

    def measure_room(self) -> None:
        self._room = self._free_bytes() * _USABLE_SHARE

    def kept(self, fill: Callable[[], Filled], identify: Callable[[], Fingerprint]) -> Filled:
        """What ``fill`` gives. A medium that lasts may have it already."""
        return fill()

    @abstractmethod
    def buffer(self, expected_bytes: int) -> AppendBuffer: ...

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


class Host(Medium):
    name = "host memory"
    ways_out = 'Use cache="disk", fewer fields, or no cache.'

    def buffer(self, expected_bytes: int) -> AppendBuffer:
        return AppendBuffer(expected_bytes)

    def _free_bytes(self) -> float:
        return free_memory()


class Device(Medium):
    ways_out = 'Use cache="host", fewer fields, or no cache.'

    def __init__(self, device: torch.device) -> None:
        self.name = f"device {device}"
        self.device: torch.device = device
        super().__init__()

    def buffer(self, expected_bytes: int) -> AppendBuffer:
        return _DeviceBuffer(self, expected_bytes)

    def _free_bytes(self) -> float:
        if self.device.type != "cuda":
            return float("inf")
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + idle


class Disk(Medium):
    ways_out = "Free some space, or give cache_dir a folder on a larger disk."

    def __init__(self, folder: str | None) -> None:
        self.folder = folder or tempfile.gettempdir()
        self.name = f"the disk of {self.folder!r}"
        self._buffers: weakref.WeakSet[FileBuffer] = weakref.WeakSet()
        super().__init__()

    def buffer(self, expected_bytes: int) -> AppendBuffer:
        self._buffers.add(buffer := FileBuffer(self))
        return buffer

    def new_file(self) -> IO[bytes]:
        """It has no name, so nothing can be left behind, even by a killed process."""
        return tempfile.TemporaryFile(dir=self.folder, buffering=0)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Cannot write the cache to {self.name}: {error.strerror}. {self.ways_out}"
            ) from error

    def discard(self) -> None:
        for buffer in self._buffers:
            buffer.close()

    def _free_bytes(self) -> float:
        return shutil.disk_usage(self.folder).free


class _DeviceBuffer(AppendBuffer):
    """It is written on the stream that will read it, so nothing has to wait for the device."""

    def __init__(self, medium: Device, expected_bytes: int) -> None:
        self._medium = medium
        super().__init__(expected_bytes)

    def contents(self, dtype: np.dtype[Any]) -> Any:
        return self._memory[: self._used].view(torch_type(dtype))

    def _allocate(self, size: int) -> torch.Tensor:
        medium = self._medium
        try:
            with on_side_stream(medium.device):
                return torch.empty(size, dtype=torch.uint8, device=medium.device)
        except torch.cuda.OutOfMemoryError as error:
            raise DataError(
                f"The cache will not fit: {medium.name} cannot give it {describe_bytes(size)} "
                f"more. {medium.ways_out}"
            ) from error

    def _write(self, data: Any) -> None:
        with on_side_stream(self._medium.device):
            super()._write(torch.tensor(data))


class FileBuffer(AppendBuffer):
    def __init__(self, disk: Disk) -> None:
        self._disk, self._used = disk, 0
        with disk.writing():
            self._file = disk.new_file()
        self.close = weakref.finalize(self, self._file.close)
        self.descriptor, self.name = self._file.fileno(), self._file.name

    def _write(self, data: Any) -> None:
        with self._disk.writing():
            while len(data):
                data = data[self._file.write(data.data) :]

    def contents(self, dtype: np.dtype[Any]) -> Any:
        if not self._used:
            return np.empty(0, dtype)
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
