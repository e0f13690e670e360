"""From the ``backend`` and ``device`` arguments to a backend."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

import torch

from ..errors import MissingExtraError, warn
from .base import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend
from .dali import dali_is_installed, import_dali
from .placement import Placement

_DALI_DEVICES = ("cpu", "cuda")


def check_backend(backend: Any, needs_dali: bool) -> str:
    if backend not in ("auto", "dali", "torch"):
        raise ValueError(f'backend must be "auto", "dali" or "torch", not {backend!r}')
    if needs_dali and backend == "torch":
        raise ValueError('T.Dali runs only on the DALI backend. Leave backend="torch" out.')
    if backend != "dali" and not needs_dali:
        return str(backend)
    try:
        import_dali()
    except ImportError as error:
        who, other = (
            ("T.Dali", "a callable") if needs_dali else ('backend="dali"', 'backend="torch"')
        )
        raise MissingExtraError(
            f"{who} needs NVIDIA DALI, which cannot be imported ({error}). Install the extra "
            f"dali-adapt[dali] (for CUDA 13, [dali-cu13]), or use {other}."
        ) from error
    return "dali"


def check_device(device: Any, backend: str) -> torch.device | None:
    """None stands for auto. CUDA is not started, so the process may still fork."""
    if isinstance(device, str) and device == "auto":
        return None
    if isinstance(device, bool) or not isinstance(device, (str, int, torch.device)):
        raise TypeError(
            f'device must be "auto", a name such as "cuda:0" or a device, not {device!r}'
        )
    try:
        wanted = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(
            f'device must be "auto", "cpu", "cuda" or the like, not {device!r}'
        ) from None
    if wanted.type == "cuda" and (wanted.index or 0) >= torch.cuda.device_count():
        seen = f"sees {torch.cuda.device_count()} GPU(s)"
        raise ValueError(
            f"device={device!r} was asked for, but torch {torch.__version__} "
            f"{seen if torch.backends.cuda.is_built() else 'was built without CUDA'}. "  # type: ignore[no-untyped-call]
            'Use device="auto" or "cpu", or check the driver and CUDA_VISIBLE_DEVICES.'
        )
    if wanted.type not in _DALI_DEVICES:
        if backend == "dali":
            raise ValueError(f'DALI cannot serve device {device!r}. Use backend="torch".')
        try:
            torch.empty(0, device=wanted)
        except Exception as error:
            raise ValueError(f'torch cannot use device {device!r} here. Use "auto".') from error
    return wanted


class BackendChoice:
    """What ``backend`` and ``device`` come to, each looked up when it is first needed."""

    def __init__(self, backend: str, device: torch.device | None) -> None:
        self._backend = backend
        self._device = device

    @cached_property
    def device(self) -> torch.device:
        device = self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device

    @cached_property
    def name(self) -> str:
        return _serving_backend(self._backend, self.device)

    @property
    def placement(self) -> Placement:
        gpu = self.device.type == "cuda"
        return Placement(self.name == "dali", gpu, not gpu and self._backend != "dali")

    def make_backend(self, idle_limit: int, pin: bool) -> Backend:
        device, placement = self.device, self.placement
        backend: Backend
        if device.type == "cuda":
            self._warn_of_a_shared_gpu()
            backend = CudaBackend(device, placement, idle_limit)
        else:
            backend = CpuBackend(device, placement, idle_limit, pin)
        if placement.dali:
            from .dali.executor import DaliExecutor

            backend.dali = DaliExecutor(device, backend.allocate)
        return backend

    def _warn_of_a_shared_gpu(self) -> None:
        rank = os.environ.get("LOCAL_RANK", "")
        was_chosen = self._device is not None and self._device.index is not None
        if was_chosen or self.device.index or not rank.isdecimal():
            return
        if 0 < int(rank) < torch.cuda.device_count():
            warn(
                f"This process has LOCAL_RANK={rank}, but its batches go to cuda:0, as those of "
                f"the first rank do. Call torch.cuda.set_device({rank}) before you make the "
                'loader, or pass device="cuda:0" if the ranks are meant to share that GPU.'
            )


def _serving_backend(backend: str, device: torch.device) -> str:
    if backend == "torch" or device.type not in _DALI_DEVICES:
        return "torch"
    if backend == "auto" and not dali_is_installed():
        return "torch"
    try:
        from .dali.executor import check_serves

        check_serves(device)
    except Exception as error:
        problem = (
            f"DALI cannot serve {device} ({error}). Install the build that matches the driver: "
            'dali-adapt[dali] for CUDA 12, [dali-cu13] for CUDA 13; or pass backend="torch".'
        )
        if backend == "dali":
            raise ValueError(problem) from error
        warn(f"The torch backend is used, because {problem}")
        return "torch"
    return "dali"
