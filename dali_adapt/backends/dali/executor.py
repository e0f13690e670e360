"""DALI shuffles, decodes and normalizes, and runs a user's own graphs."""

from __future__ import annotations

import contextlib
from functools import partial

import numpy as np
import torch

from ...rows.dense import DenseRows
from ...runtime.buffers import Allocate
from ...runtime.streams import on_side_stream
from ..placement import ROW_BYTES_SHUFFLED_ON_DEVICE
from .custom import run_graph
from .dense import run_dense
from .images import DecoderHealth, run_images
from .pipelines import Pipelines


class DaliExecutor:
    """``run_dense`` and ``run_images`` return None for data that they leave to a fallback."""

    def __init__(self, device: torch.device, allocate: Allocate) -> None:
        pipelines = Pipelines(device)
        self.run_dense = partial(run_dense, pipelines, allocate)
        decoder = DecoderHealth()
        self.run_images = partial(run_images, pipelines, decoder)
        self.can_decode = decoder.is_usable
        self.run_graph = partial(run_graph, pipelines)
        self.close = pipelines.close


def check_serves(device: torch.device) -> None:
    """Raises unless a slab really gets through DALI to the device."""
    if device.type == "cuda":
        probe = np.zeros((1, ROW_BYTES_SHUFFLED_ON_DEVICE), np.uint8)
        with on_side_stream(device), contextlib.closing(DaliExecutor(device, np.empty)) as dali:
            dali.run_dense(DenseRows(probe, np.zeros(1, np.int64)), [])
