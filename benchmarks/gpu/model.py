"""A ResNet-18 in training, and a stopwatch for its steps."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_CLASSES = 10
_SMALL_IMAGE = 64  # below this side, the first layers keep the resolution, as for CIFAR


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _resnet(side: int, width: int) -> nn.Module:
    stem = [_convolution(3, width, 3, 1), nn.ReLU()]
    if side >= _SMALL_IMAGE:
        stem = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], _CLASSES)]
    return nn.Sequential(*stem, *map(_Block, widths, widths[1:]), *head)


class _HostEvent:
    """What ``torch.cuda.Event`` is to a GPU, for a device that does its work at once."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _HostEvent) -> float:
        return (end._time - self._time) * 1e3


class Training:
    def __init__(self, side: int, width: int, device: str) -> None:
        self._device = device
        # On the CPU, torch 2.13 corrupts its heap when it trains a narrow model channels-last.
        self._format = torch.channels_last if device == "cuda" else torch.contiguous_format
        self._model = _resnet(side, width).to(device, memory_format=self._format)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.01, momentum=0.9)
        self._bfloat16 = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)

    def step(self, batch: Any) -> None:
        x, rows = batch
        with torch.autocast(self._device, torch.bfloat16, enabled=self._bfloat16):
            scores = self._model(x.contiguous(memory_format=self._format))
            loss = nn.functional.cross_entropy(scores, rows % _CLASSES)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()

    def timed(self, batches: Iterator[Any], seconds: float, burst: int = 1) -> tuple[float, float]:
        """Rows a second, and the share of the time that lay between steps, by the device's clock.

        The count of steps is a multiple of ``burst``, as workers deliver at about the same time.
        """
        rows, steps = 0, []
        (start := self._mark()).synchronize()
        deadline = time.perf_counter() + seconds
        while not steps or time.perf_counter() < deadline or len(steps) % burst:
            batch = next(batches)
            began = self._mark()
            self.step(batch)
            steps.append((began, self._mark()))
            rows += len(batch[1])
            del batch
        (end := steps[-1][1]).synchronize()
        milliseconds = start.elapsed_time(end)
        in_steps = sum(began.elapsed_time(ended) for began, ended in steps)
        return rows / milliseconds * 1e3, max(0.0, 1 - in_steps / milliseconds)

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._device == "cuda" else _HostEvent()
        event.record()
        return event
