"""The DALI graph of one field. One builder serves the GPU and CPU mode.

DALI charges for each sample, so a sample is a whole slab, with the rows as its first axis.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from ...kernels.normalize import fold
from ...transforms import Normalize, Permute
from ...transforms.base import Sample, Transform
from .pipelines import new_pipeline


@dataclass(frozen=True)
class GraphSpec:
    sample: Sample
    steps: tuple[Transform, ...]
    shuffles: bool
    on_gpu: bool
    most_samples: int = 1


class Graph(NamedTuple):
    pipeline: Pipeline
    input_view: tuple[int, ...]  # a slab is fed as ``slab.reshape(-1, *input_view)``
    constants: dict[str, np.ndarray]  # fed with every slab
    result: Sample


def build_graph(spec: GraphSpec, device_id: int | None) -> Graph:
    """Defines the graph, which needs no driver; DALI builds it when it first runs."""
    pipeline = new_pipeline(spec.most_samples, device_id)
    with pipeline:
        builder = _Builder(spec)
        for step in spec.steps:
            if isinstance(step, Normalize):
                builder.normalize(step)
            elif isinstance(step, Permute):
                builder.permute(step)
            builder.sample = step._result(builder.sample)
        pipeline.set_outputs(builder.node)
    return Graph(pipeline, builder.input_view or (1,), builder.constants, builder.sample)


class _Builder:
    def __init__(self, spec: GraphSpec) -> None:
        self._on_gpu = spec.on_gpu
        self._view: tuple[int, ...] | None = None
        self.input_view: tuple[int, ...] | None = None
        self.sample = spec.sample
        self.constants: dict[str, np.ndarray] = {}
        self.node = self._input("rows", no_copy=True)
        if spec.shuffles or not spec.steps:
            self._see_as((max(1, int(np.prod(spec.sample.shape))),))
        if spec.shuffles:
            self.node = fn.sequence_rearrange(self.node, new_order=fn.external_source(name="order"))

    def normalize(self, step: Normalize) -> None:
        view, statistics, _ = fold(step, self.sample)
        self._see_as(view)
        if statistics.wide:  # fn.normalize takes no 64-bit data, and graph constants are 32-bit
            wide = fn.cast(self.node, dtype=types.FLOAT64)
            wide = (wide - self._fed(statistics.mean)) * self._fed(statistics.scale)
            self.node = fn.cast(wide, dtype=types.FLOAT)
            return
        if self.sample.dtype in (torch.bool, torch.float16):
            self.node = fn.cast(self.node, dtype=types.FLOAT)
        mean, std = (s.item() if s.size == 1 else s for s in statistics)
        self.node = fn.normalize(self.node, mean=mean, stddev=std, dtype=types.FLOAT)

    def permute(self, step: Permute) -> None:
        self._see_as(self.sample.shape)
        self.node = fn.transpose(self.node, perm=[0, *(axis + 1 for axis in step.axes)])
        self._view = step._result(self.sample).shape

    def _see_as(self, view: tuple[int, ...]) -> None:
        if self._view is None:
            self.input_view = view
        elif self._view != view:
            self.node = fn.reshape(self.node, shape=[-1, *view])
        self._view = view

    def _input(self, name: str, **options: Any) -> Any:
        node = fn.external_source(name=name, **options)
        return node.gpu() if self._on_gpu else node

    def _fed(self, value: np.ndarray) -> Any:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return self._input(name)
