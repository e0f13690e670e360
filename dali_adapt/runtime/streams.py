"""The CUDA stream on which loaders work, beside the training loop's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# One for each device, since torch keeps freed memory for the stream that allocated it.
side_streams: dict[torch.device, torch.cuda.Stream] = {}


@contextmanager
def on_side_stream(device: torch.device | None) -> Iterator[None]:
    """The current device and stream belong to the thread. Off CUDA, it does nothing."""
    if device is None or device.type != "cuda":
        yield
        return
    if device not in side_streams:
        # torch deals out 32 streams of each priority in turn. At the default one, this would also
        # be every 32nd stream that the program makes, for its model or to capture a graph.
        stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        side_streams.setdefault(device, stream)
    with torch.cuda.device(device), torch.cuda.stream(side_streams[device]):
        yield


def wait_for_stream() -> None:
    """Sleep until the current stream has done what it has been given. No other is waited for."""
    finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    finished.record(torch.cuda.current_stream())
    finished.synchronize()


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """``tensor.to(device)``, without waiting for the current stream. The tensor may be reused.

    torch keeps a pinned block of its own from reuse until the copies from it have ended.
    """
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not (device.type == "cuda" and plain and tensor.is_cpu):
        return tensor.to(device)
    if tensor.requires_grad or tensor.is_nested or tensor.is_quantized:
        return tensor.to(device)
    with torch.cuda.device(device):  # or pinning would start a context on the first GPU
        pinned = torch.empty_like(tensor, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)
