"""The DALI backend: DALI uploads, shuffles and normalizes, and torch takes its output as it is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...rows.dtypes import torch_type
from ...rows.ranges import Picked
from ...runtime.buffers import Allocate
from ...transforms.base import Sample, Transform
from ..device import ROW_BYTES_SHUFFLED_ON_DEVICE
from ..placement import leading_steps, takes_type
from .custom import run_graph
from .dense import Graph, GraphSpec, build_graph
from .images import run_images
from .pipelines import Pipelines, run

_ROW_BYTES_FED_IN_PLACE = 96 << 10
_MOST_ROWS_FED_IN_PLACE = 512


class DaliFront:
    def __init__(self, device: torch.device, allocate: Allocate) -> None:
        self._pipelines = Pipelines(device)
        self._on_gpu = self._pipelines.on_gpu
        self._allocate = allocate
        self._most_rows = 1
        self.run_images = partial(run_images, self._pipelines)
        self.run_graph = partial(run_graph, self._pipelines)

    def run(
        self, picked: Picked, steps: Sequence[Transform]
    ) -> tuple[torch.Tensor, Sequence[Transform]] | None:
        sample = Sample(torch_type(picked.dtype), picked.row_shape)
        own_steps = leading_steps(steps)
        # On the CPU, gathering borrowed rows puts them in order at no cost.
        shuffles = picked.rows is not None and not picked.borrowed
        large = picked.row_bytes >= ROW_BYTES_SHUFFLED_ON_DEVICE
        if not takes_type(sample.dtype) or not (
            own_steps or (large and (shuffles or self._on_gpu))
        ):
            return None
        if shuffles and not large:  # DALI copies row by row, which tiny rows do not repay
            picked, shuffles = Picked(picked.gather(self._allocate)), False
        in_place = self._can_feed_in_place(picked)
        if in_place:
            self._most_rows = max(self._most_rows, _MOST_ROWS_FED_IN_PLACE)
        spec = GraphSpec(
            sample, own_steps, shuffles, self._on_gpu, self._most_rows if in_place else 1
        )
        pipelines = self._pipelines
        if not pipelines.has_room_for(spec):
            return None
        with pipelines.lent(spec, partial(build_graph, spec, pipelines.device_id)) as graph:
            slab = run(graph.pipeline, self._inputs(picked, graph, shuffles, in_place))
        assert isinstance(slab, torch.Tensor)
        return slab.view(picked.length, *graph.result.shape), steps[len(own_steps) :]

    def close(self) -> None:
        self._pipelines.close()

    def _can_feed_in_place(self, picked: Picked) -> bool:
        """Large borrowed rows are worth a sample each, since that saves gathering them."""
        if picked.rows is None or not picked.borrowed or picked.length > _MOST_ROWS_FED_IN_PLACE:
            return False
        base = picked.base
        usable = base.dtype.isnative and base.flags.aligned and base[:1].flags.c_contiguous
        return usable and picked.row_bytes >= _ROW_BYTES_FED_IN_PLACE

    def _inputs(
        self, picked: Picked, graph: Graph, shuffles: bool, in_place: bool
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        if in_place and picked.rows is not None:
            by_row = picked.base.reshape(len(picked.base), -1, *graph.input_view)
            inputs["rows"] = [by_row[row] for row in picked.rows.tolist()]
        else:
            slab = picked.base if shuffles else picked.gather(self._allocate)
            inputs["rows"] = self._pipelines.fed(slab.reshape(1, -1, *graph.input_view))
        if shuffles and picked.rows is not None:
            inputs["order"] = picked.rows.astype(np.int32)[None]
        for name, value in graph.constants.items():
            inputs[name] = [value] * len(inputs["rows"])
        return inputs


def check_serves(device: torch.device) -> None:
    """Raises unless a slab really gets through DALI to the device."""
    if device.type == "cuda":
        probe = np.zeros((1, ROW_BYTES_SHUFFLED_ON_DEVICE), np.uint8)
        with torch.cuda.device(device):
            DaliFront(device, np.empty).run(Picked(probe), [])
