"""DALI uploads, shuffles, decodes and normalizes, and torch takes its output as it is."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from ...rows.dense import DenseRows
from ...runtime.buffers import Allocate
from ..placement import ROW_BYTES_SHUFFLED_ON_DEVICE
from .custom import run_graph
from .dense import run_dense
from .images import run_images
from .pipelines import Pipelines


class DaliExecutor:
    """``run_dense`` and ``run_images`` return None for data that they leave to a fallback."""

    def __init__(self, device: torch.device, allocate: Allocate, as_on_a_gpu: bool = False) -> None:
        pipelines = Pipelines(device)
        self.run_dense = partial(run_dense, pipelines, allocate)
        self.run_images = partial(run_images, pipelines, as_on_a_gpu)
        self.run_graph = partial(run_graph, pipelines)
        self.close = pipelines.close


def check_serves(device: torch.device) -> None:
    """Raises unless a slab really gets through DALI to the device."""
    if device.type == "cuda":
        probe = np.zeros((1, ROW_BYTES_SHUFFLED_ON_DEVICE), np.uint8)
        with torch.cuda.device(device):
            DaliExecutor(device, np.empty).run_dense(DenseRows(probe), [])
