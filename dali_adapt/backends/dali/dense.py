"""The DALI graph for dense rows, and feeding it. One builder serves the GPU and CPU mode.

DALI charges for each sample, so a sample is a whole slab, with the rows as its first axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from ...kernels.normalize import fold
from ...rows.dense import DenseRows
from ...rows.dtypes import RowType
from ...runtime.buffers import Allocate
from ...runtime.meter import UPLOAD, timed
from ...transforms import Normalize, Permute
from ...transforms.base import SlabTransform
from ..placement import ROW_BYTES_SHUFFLED_ON_DEVICE, takes_type
from .pipelines import Pipelines, new_pipeline, run

_ROW_BYTES_FED_IN_PLACE = 96 << 10
_MOST_ROWS_FED_IN_PLACE = 512


@dataclass(frozen=True)
class GraphSpec:
    sample: RowType
    steps: tuple[SlabTransform, ...]
    shuffles: bool
    on_gpu: bool
    most_samples: int = 1


class Graph(NamedTuple):
    pipeline: Pipeline
    input_view: tuple[int, ...]  # a slab is fed as ``slab.reshape(-1, *input_view)``
    constants: dict[str, np.ndarray]  # fed with every slab
    result: RowType


def run_dense(
    pipelines: Pipelines, allocate: Allocate, rows: DenseRows, steps: Sequence[SlabTransform]
) -> DenseRows | None:
    kind, on_gpu = rows.row_type, pipelines.on_gpu
    # On the CPU, gathering borrowed rows puts them in order at no cost.
    order = None if rows.borrowed else rows.indices
    large = kind.nbytes >= ROW_BYTES_SHUFFLED_ON_DEVICE
    useful = steps or (large and order is not None)  # torch does a plain upload without a copy
    if rows.on_device or not (useful and rows.nbytes and takes_type(kind.tensor_dtype)):
        return None
    if order is not None and not large:  # DALI copies row by row, which tiny rows do not repay
        rows, order = DenseRows(rows.gather(allocate)), None
    in_place = _can_feed_in_place(rows)
    most_samples = _MOST_ROWS_FED_IN_PLACE if in_place else 1
    spec = GraphSpec(kind, tuple(steps), order is not None, on_gpu, most_samples)
    if not pipelines.has_room_for(spec):
        return None
    with (
        timed(UPLOAD) if on_gpu else nullcontext(),
        pipelines.lent(spec, partial(build_graph, spec)) as graph,
    ):
        if in_place and rows.indices is not None:
            by_row = rows.base.reshape(len(rows.base), -1, *graph.input_view)
            inputs: dict[str, Any] = {"rows": [by_row[row] for row in rows.indices.tolist()]}
        else:
            fed = rows.gather(allocate) if order is None else rows.base
            inputs = {"rows": pipelines.fed(fed.reshape(1, -1, *graph.input_view))}
        if order is not None:
            inputs["order"] = order.astype(np.int32)[None]
        for name, value in graph.constants.items():
            inputs[name] = [value] * len(inputs["rows"])
        slab = run(graph.pipeline, inputs, pipelines.gpu)
    assert isinstance(slab, torch.Tensor)
    return DenseRows.of_tensor(slab.view(rows.length, *graph.result.shape))


def _can_feed_in_place(rows: DenseRows) -> bool:
    """Large borrowed rows are worth a sample each, since that saves gathering them."""
    if rows.indices is None or not rows.borrowed or rows.length > _MOST_ROWS_FED_IN_PLACE:
        return False
    base = rows.base
    usable = base.dtype.isnative and base.flags.aligned and base[:1].flags.c_contiguous
    return usable and rows.row_type.nbytes >= _ROW_BYTES_FED_IN_PLACE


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
        view, statistics, _ = fold(step._statistics(self.sample), self.sample.shape)
        self._see_as(view)
        if statistics.wide:  # fn.normalize takes no 64-bit data, and graph constants are 32-bit
            wide = fn.cast(self.node, dtype=types.FLOAT64)
            wide = (wide - self._fed(statistics.mean)) * self._fed(statistics.scale)
            self.node = fn.cast(wide, dtype=types.FLOAT)
            return
        if self.sample.tensor_dtype in (torch.bool, torch.float16):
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
